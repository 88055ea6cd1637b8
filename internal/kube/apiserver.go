package kube

import (
	"context"
	"encoding/json"
	"fmt"
	"log/slog"
	"slices"
	"sync/atomic"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/runtime/serializer"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"
	"k8s.io/client-go/util/flowcontrol"

	"github.com/ambientd/ambientd/internal/kube/resource"
	"github.com/ambientd/ambientd/internal/sys/version"
)

const (
	requestsPerSecond = 200
	requestBurst      = 400
)

func newRateLimiter() flowcontrol.RateLimiter {
	return flowcontrol.NewTokenBucketRateLimiter(requestsPerSecond, requestBurst)
}

// apiServer is the backend for a real cluster.
type apiServer struct {
	config  *rest.Config
	clients map[schema.GroupVersion]*rest.RESTClient
	log     *slog.Logger
	away    atomic.Bool // for logging an outage once
}

func newAPIServer(cfg Config, log *slog.Logger) (*apiServer, error) {
	rules := clientcmd.NewDefaultClientConfigLoadingRules()
	rules.ExplicitPath = cfg.Kubeconfig
	config, err := clientcmd.NewNonInteractiveDeferredLoadingClientConfig(rules, &clientcmd.ConfigOverrides{CurrentContext: cfg.Context}).ClientConfig()
	if clientcmd.IsEmptyConfig(err) {
		return nil, fmt.Errorf("no cluster is configured: give --kubeconfig or --manifests, or run in a pod")
	} else if err != nil {
		return nil, fmt.Errorf("loading the kubeconfig: %w", err)
	}
	config.UserAgent = "ambientd/" + version.String()
	config.Timeout = cfg.Timeout
	config.RateLimiter = newRateLimiter()
	httpClient, err := rest.HTTPClientFor(config)
	if err != nil {
		return nil, fmt.Errorf("preparing the connection to %s: %w", config.Host, err)
	}

	a := &apiServer{config: config, clients: map[schema.GroupVersion]*rest.RESTClient{}, log: log}
	scheme := runtime.NewScheme()
	codecs := serializer.NewCodecFactory(scheme).WithoutConversion()
	for _, r := range resource.All {
		gv := r.GVK.GroupVersion()
		scheme.AddKnownTypeWithName(r.GVK, r.NewObject())
		scheme.AddKnownTypeWithName(gv.WithKind(r.GVK.Kind+"List"), r.NewList())
		if a.clients[gv] != nil {
			continue
		}
		metav1.AddToGroupVersion(scheme, gv)
		c := rest.CopyConfig(config)
		c.GroupVersion, c.NegotiatedSerializer, c.APIPath = &gv, codecs, "/apis"
		if gv.Group == "" {
			c.APIPath = "/api"
		}
		// Strangers decide how many tokens are reviewed, and a leader that waits for its Lease loses it.
		if r == resource.TokenReviews.Type || r == resource.Leases.Type {
			c.RateLimiter = newRateLimiter()
		}
		if !r.Custom {
			c.ContentType = runtime.ContentTypeProtobuf
			c.AcceptContentTypes = runtime.ContentTypeProtobuf + "," + runtime.ContentTypeJSON
		}
		if a.clients[gv], err = rest.RESTClientForConfigAndClient(c, httpClient); err != nil {
			return nil, fmt.Errorf("preparing the client for %s: %w", gv, err)
		}
	}
	return a, nil
}

func (a *apiServer) Run(context.Context) error { return nil }

func (a *apiServer) request(verb string, r *resource.Type, namespace string) *rest.Request {
	return a.clients[r.GVK.GroupVersion()].Verb(verb).NamespaceIfScoped(namespace, r.Namespaced && namespace != "").Resource(r.Plural)
}

func (a *apiServer) listRequest(r *resource.Type, f resource.Filter, options metav1.ListOptions) *rest.Request {
	set := fields.Set{}
	if f.Name != "" {
		set["metadata.name"] = f.Name
	}
	if f.Node != "" {
		set["spec.nodeName"] = f.Node
	}
	options.FieldSelector, options.LabelSelector = set.AsSelector().String(), f.Labels
	return a.request("GET", r, f.Namespace).SpecificallyVersionedParams(&options, metav1.ParameterCodec, metav1.SchemeGroupVersion)
}

func (a *apiServer) listPage(ctx context.Context, r *resource.Type, f resource.Filter, options metav1.ListOptions) (runtime.Object, error) {
	list := r.NewList()
	return list, a.listRequest(r, f, options).Do(ctx).Into(list)
}

func (a *apiServer) List(ctx context.Context, r *resource.Type, f resource.Filter) (runtime.Object, error) {
	list, err := a.listPage(ctx, r, f, metav1.ListOptions{})
	if r.Custom && apierrors.IsNotFound(err) {
		return r.NewList(), nil
	}
	return list, err
}

func (a *apiServer) Get(ctx context.Context, k resource.Key) (resource.Instance, error) {
	out := k.NewObject()
	return out, a.request("GET", k.Type, k.Namespace).Name(k.Name).Do(ctx).Into(out)
}

// Encoding sets and then restores an object's kind, so both writes send a copy:
// the caller's object may be one that an informer shares.

func (a *apiServer) Create(ctx context.Context, r *resource.Type, o resource.Instance) (resource.Instance, error) {
	out := r.NewObject()
	return out, a.request("POST", r, o.GetNamespace()).Body(o.DeepCopyObject()).Do(ctx).Into(out)
}

func (a *apiServer) Update(ctx context.Context, r *resource.Type, o resource.Instance) (resource.Instance, error) {
	out := r.NewObject()
	return out, a.request("PUT", r, o.GetNamespace()).Name(o.GetName()).Body(o.DeepCopyObject()).Do(ctx).Into(out)
}

func (a *apiServer) Delete(ctx context.Context, k resource.Key) error {
	return a.request("DELETE", k.Type, k.Namespace).Name(k.Name).Do(ctx).Error()
}

func (a *apiServer) Patch(ctx context.Context, k resource.Key, subresource string, patch []byte) error {
	request := a.request("PATCH", k.Type, k.Namespace).Name(k.Name).SetHeader("Content-Type", string(types.MergePatchType))
	if subresource != "" {
		request = request.SubResource(subresource)
	}
	err := request.Body(patch).Do(ctx).Error()
	// The server takes another UID in a patch for an attempt to change that field.
	if status, ok := err.(apierrors.APIStatus); ok && apierrors.IsInvalid(err) && status.Status().Details != nil {
		if slices.ContainsFunc(status.Status().Details.Causes, func(c metav1.StatusCause) bool { return c.Field == "metadata.uid" }) {
			return resource.Replaced(k)
		}
	}
	return err
}

func (a *apiServer) Evict(ctx context.Context, k resource.Key, uid types.UID) error {
	eviction, err := json.Marshal(map[string]any{
		"apiVersion":    "policy/v1",
		"kind":          "Eviction",
		"metadata":      metav1.ObjectMeta{Namespace: k.Namespace, Name: k.Name},
		"deleteOptions": metav1.NewPreconditionDeleteOptions(string(uid)),
	})
	if err != nil {
		return err
	}
	return a.request("POST", k.Type, k.Namespace).Name(k.Name).SubResource("eviction").MaxRetries(0).
		SetHeader("Content-Type", runtime.ContentTypeJSON).Body(eviction).Do(ctx).Error()
}
