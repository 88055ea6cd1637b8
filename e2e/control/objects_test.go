//go:build e2e

package control

import (
	"context"
	"encoding/json"
	"fmt"
	"slices"
	"testing"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/dynamic"
	"k8s.io/client-go/rest"

	"github.com/ambientd/ambientd/internal/testkit/corpus"
	"github.com/ambientd/ambientd/internal/testkit/expect"
)

var resourceOf = map[string]schema.GroupResource{
	"Pod":                 {Resource: "pods"},
	"Node":                {Resource: "nodes"},
	"Namespace":           {Resource: "namespaces"},
	"Service":             {Resource: "services"},
	"EndpointSlice":       {Group: "discovery.k8s.io", Resource: "endpointslices"},
	"ServiceEntry":        {Group: "networking.istio.io", Resource: "serviceentries"},
	"WorkloadEntry":       {Group: "networking.istio.io", Resource: "workloadentries"},
	"AuthorizationPolicy": {Group: "security.istio.io", Resource: "authorizationpolicies"},
	"PeerAuthentication":  {Group: "security.istio.io", Resource: "peerauthentications"},
	"Gateway":             {Group: "gateway.networking.k8s.io", Resource: "gateways"},
	"GatewayClass":        {Group: "gateway.networking.k8s.io", Resource: "gatewayclasses"},
}

// objects puts the corpus's clusters on an API server, doing by hand what
// kubelets and controllers would.
type objects struct{ client dynamic.Interface }

func newObjects(t *testing.T, c *cluster) objects {
	for _, namespace := range []string{system, "root", "a", "b", "c"} {
		expect.NoError(t, c.EnsureNamespace(t.Context(), namespace, "default", "robot"))
	}
	config := rest.CopyConfig(c.Config)
	config.QPS, config.WarningHandler = -1, rest.NoWarnings{}
	client, err := dynamic.NewForConfig(config)
	expect.NoError(t, err)
	return objects{client}
}

func (o objects) api(kind, namespace string) dynamic.ResourceInterface {
	return o.client.Resource(resourceOf[kind].WithVersion("v1")).Namespace(namespace)
}

// create adds a case's objects until the test ends.
func (o objects) create(t *testing.T, c corpus.Case) {
	t.Helper()
	ctx := context.WithoutCancel(t.Context())
	podUIDs := map[string]types.UID{}
	var age metav1.Time
	for i, manifest := range c.Manifests() {
		var u unstructured.Unstructured
		data, err := json.Marshal(manifest)
		expect.NoError(t, err)
		expect.NoError(t, u.UnmarshalJSON(data))
		if created := u.GetCreationTimestamp(); i > 0 && created.After(age.Time) {
			// The API server stamps objects with whole seconds.
			time.Sleep(time.Until(time.Now().Truncate(time.Second).Add(time.Second)))
		}
		age = u.GetCreationTimestamp()
		api, name := o.api(u.GetKind(), u.GetNamespace()), u.GetName()
		if u.GetKind() == "Namespace" {
			// With no controller, a deleted namespace would stay for ever.
			expect.NoError(t, setMetadata(ctx, api, name, u.GetLabels(), u.GetAnnotations()))
			t.Cleanup(func() { expect.NoError(t, setMetadata(ctx, api, name, nil, nil)) })
			continue
		}

		status, terminating := u.Object["status"], u.GetDeletionTimestamp() != nil
		delete(u.Object, "status")
		u.SetUID("")
		u.SetDeletionTimestamp(nil)
		complete(&u, podUIDs)
		created, err := api.Create(ctx, &u, metav1.CreateOptions{FieldValidation: metav1.FieldValidationStrict})
		if err != nil {
			t.Fatalf("creating %s: %v", data, err)
		}
		t.Cleanup(func() {
			if err := api.Delete(ctx, name, metav1.DeleteOptions{GracePeriodSeconds: new(int64(0))}); !apierrors.IsNotFound(err) {
				expect.NoError(t, err)
			}
		})
		if u.GetKind() == "Pod" {
			podUIDs[u.GetNamespace()+"/"+name] = created.GetUID()
		}
		if status != nil {
			patch, err := json.Marshal(corpus.Fields{"status": status})
			expect.NoError(t, err)
			_, err = api.Patch(ctx, name, types.MergePatchType, patch, metav1.PatchOptions{}, "status")
			expect.NoError(t, err)
		}
		if terminating {
			expect.NoError(t, api.Delete(ctx, name, metav1.DeleteOptions{}))
		}
	}
}

// complete adds what the API server demands and translation ignores, and puts real UIDs in references to pods.
func complete(u *unstructured.Unstructured, podUIDs map[string]types.UID) {
	switch u.GetKind() {
	case "Pod":
		spec, _ := u.Object["spec"].(corpus.Fields)
		if spec == nil {
			spec = corpus.Fields{}
		}
		if u.Object["spec"] = spec; spec["containers"] == nil {
			spec["containers"] = []any{corpus.Fields{}}
		}
		initContainers, _ := spec["initContainers"].([]any)
		for i, container := range slices.Concat(spec["containers"].([]any), initContainers) {
			container.(corpus.Fields)["name"], container.(corpus.Fields)["image"] = fmt.Sprint("c", i), "none"
		}
	case "EndpointSlice":
		for _, endpoint := range u.Object["endpoints"].([]any) {
			if target, ok := endpoint.(corpus.Fields)["targetRef"].(corpus.Fields); ok && target["uid"] == target["name"] {
				target["uid"] = string(podUIDs[fmt.Sprint(target["namespace"], "/", target["name"])])
			}
		}
	}
}

func setMetadata(ctx context.Context, api dynamic.ResourceInterface, name string, labels, annotations map[string]string) error {
	u, err := api.Get(ctx, name, metav1.GetOptions{})
	if err != nil {
		return err
	}
	u.SetLabels(labels)
	u.SetAnnotations(annotations)
	_, err = api.Update(ctx, u, metav1.UpdateOptions{})
	return err
}

// list returns every object that translation reads.
func (o objects) list(ctx context.Context) (all []metav1.Object, err error) {
	for kind := range resourceOf {
		list, err := o.api(kind, "").List(ctx, metav1.ListOptions{})
		if err != nil {
			return nil, err
		}
		for _, item := range list.Items {
			object, err := corpus.Decode(item.Object)
			if err != nil {
				return nil, err
			}
			all = append(all, object)
		}
	}
	return all, nil
}
