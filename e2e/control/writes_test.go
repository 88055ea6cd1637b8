//go:build e2e

package control

import (
	"errors"
	"fmt"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"os"
	"path/filepath"
	"sync"
	"testing"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/client-go/rest"

	"github.com/ambientd/ambientd/e2e/lab"
	"github.com/ambientd/ambientd/internal/kube"
	"github.com/ambientd/ambientd/internal/kube/resource"
	"github.com/ambientd/ambientd/internal/testkit/corpus"
	"github.com/ambientd/ambientd/internal/testkit/expect"
)

// client reaches the API server, which is in another network namespace, through a relay.
func (c *cluster) client(t *testing.T) *kube.Client {
	target, err := url.Parse(c.Config.Host)
	expect.NoError(t, err)
	relay := httputil.NewSingleHostReverseProxy(target)
	relay.Transport, err = rest.TransportFor(c.Config)
	expect.NoError(t, err)
	server := httptest.NewServer(relay)
	t.Cleanup(server.Close)
	kubeconfig := filepath.Join(t.TempDir(), "kubeconfig")
	expect.NoError(t, os.WriteFile(kubeconfig, fmt.Appendf(nil,
		"{current-context: c, contexts: [{name: c, context: {cluster: c}}], clusters: [{name: c, cluster: {server: %q}}]}", server.URL), 0o600))
	client, err := kube.New(kube.Config{Kubeconfig: kubeconfig, Writer: "test"})
	expect.NoError(t, err)
	var wg sync.WaitGroup
	wg.Go(func() { _ = client.Run(t.Context()) })
	t.Cleanup(wg.Wait)
	return client
}

func TestWritesReachOnlyTheObjectThatWasMeant(t *testing.T) {
	c, ctx := &cluster{Cluster: lab.New(t, lab.Options{APIOnly: true})}, t.Context()
	newObjects(t, c).create(t, corpus.Case{Objects: []corpus.Fields{
		{"Node": "n1"},
		{"Pod": "a/here", "labels": corpus.Fields{"app": "x"}, "ip": "10.1.0.1", "spec": corpus.Fields{"nodeName": "n1"}},
		{"Pod": "a/there", "spec": corpus.Fields{"nodeName": "n2"}},
	}})
	client := c.client(t)
	pods := kube.Watch(client, resource.Pods, resource.Filter{Node: "n1"})
	expect.NoError(t, client.WaitForSync(ctx))
	if n := len(pods.List()); n != 1 {
		t.Fatalf("the node's informer has %d pods", n)
	}
	pod := pods.List()[0]
	predecessor := pod.DeepCopy()
	predecessor.UID = "00000000-0000-0000-0000-000000000000"

	change := kube.Metadata{Labels: map[string]*string{"l": new("1")}, Annotations: map[string]*string{"a": new("2")}}
	if err := client.PatchPod(ctx, "a", "here", predecessor.UID, change); !apierrors.IsConflict(err) {
		t.Errorf("a patch for another UID gave %v", err)
	}
	if err := client.Evict(ctx, predecessor); !apierrors.IsConflict(err) {
		t.Errorf("an eviction for another UID gave %v", err)
	}
	expect.NoError(t, client.PatchPod(ctx, "a", "here", pod.UID, change))
	slowly.Soon(t, "the informer shows the patch", func() error {
		if got, _ := pods.Get("a", "here"); got.Labels["l"] != "1" || got.Annotations["a"] != "2" {
			return errors.New("it does not")
		}
		return nil
	})

	for range 2 {
		client.Event(pod, corev1.EventTypeWarning, "Repaired", "rules were missing")
	}
	c.awaitOutput(t, "Repaired 2", "-n", "a", "get", "events", "-o", "jsonpath={.items[*].reason} {.items[*].count}")

	taint := corev1.Taint{Key: "ours", Effect: corev1.TaintEffectNoSchedule}
	expect.NoError(t, client.SetNodeTaint(ctx, "n1", taint, true))
	c.awaitOutput(t, "[node.kubernetes.io/not-ready ours]", "get", "node", "n1", "-o", `jsonpath={"["}{.spec.taints[*].key}{"]"}`)
	expect.NoError(t, client.SetNodeTaint(ctx, "n1", taint, false))
	c.awaitOutput(t, "[node.kubernetes.io/not-ready]", "get", "node", "n1", "-o", `jsonpath={"["}{.spec.taints[*].key}{"]"}`)

	expect.NoError(t, c.Apply(ctx, "apiVersion: policy/v1\nkind: PodDisruptionBudget\nmetadata: {name: b, namespace: a}\nspec: {minAvailable: 1, selector: {matchLabels: {app: x}}}\n"))
	if err := client.Evict(ctx, pod); !apierrors.IsTooManyRequests(err) {
		t.Errorf("an eviction against a budget gave %v", err)
	}
	_, err := c.Kubectl(ctx, "-n", "a", "delete", "pdb", "b")
	expect.NoError(t, err)
	expect.NoError(t, client.Evict(ctx, pod))
	if got, err := kube.Get(ctx, client, resource.Pods, "a", "here"); err != nil || got.DeletionTimestamp == nil {
		t.Errorf("the evicted pod is not being deleted (%v)", err)
	}
}
