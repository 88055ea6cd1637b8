package kube

import (
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/http/httptest"
	"path/filepath"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/ambientd/ambientd/internal/kube/resource"
)

func kubeconfigFor(t *testing.T, url string) string {
	dir := t.TempDir()
	write(t, dir, "kubeconfig", fmt.Sprintf("{current-context: c, contexts: [{name: c, context: {cluster: c}}], clusters: [{name: c, cluster: {server: %q}}]}", url))
	return filepath.Join(dir, "kubeconfig")
}

func apiServerAt(t *testing.T, url string) *apiServer {
	c, err := New(Config{Kubeconfig: kubeconfigFor(t, url)})
	if err != nil {
		t.Fatal(err)
	}
	return c.backend.(*apiServer)
}

func TestACallEndsAtTheClientsTimeout(t *testing.T) {
	server := httptest.NewServer(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) { <-r.Context().Done() }))
	defer server.Close()
	c, err := New(Config{Kubeconfig: kubeconfigFor(t, server.URL), Timeout: 10 * time.Millisecond})
	if err == nil {
		_, err = List(t.Context(), c, resource.Pods, resource.Filter{})
	}
	if failure, ok := errors.AsType[net.Error](err); !ok || !failure.Timeout() {
		t.Errorf("got %v, want a timeout", err)
	}
}

func TestTokenReviewsAndTheLeaseEachHaveTheirOwnRate(t *testing.T) {
	server := httptest.NewServer(http.NotFoundHandler())
	defer server.Close()
	a := apiServerAt(t, server.URL)
	// The clock stands still, so no allowance returns.
	synctest.Test(t, func(t *testing.T) {
		spend := func(r *resource.Type) (n int) {
			for a.clients[r.GVK.GroupVersion()].GetRateLimiter().TryAccept() {
				n++
			}
			return n
		}
		got := [...]int{spend(resource.TokenReviews.Type), spend(resource.ConfigMaps.Type), spend(resource.WorkloadEntries.Type), spend(resource.Leases.Type)}
		if want := [...]int{requestBurst, requestBurst, 0, requestBurst}; got != want {
			t.Errorf("token reviews, ConfigMaps, WorkloadEntries and Leases, in turn, were allowed %v requests, want %v", got, want)
		}
	})
}

// A real API server cannot be made to forget a kind for a moment, so this one is a stand-in.
func TestKindThatWasServedIsNotEmptyAtTheFirstNotFound(t *testing.T) {
	var installed atomic.Bool
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if !installed.Load() {
			http.NotFound(w, r)
			return
		}
		w.Header().Set("Content-Type", "application/json")
		fmt.Fprint(w, `{"apiVersion": "security.istio.io/v1", "kind": "AuthorizationPolicyList", "metadata": {},
			"items": [{"metadata": {"name": "good"}}, {"metadata": {"name": "bad"}, "spec": {"rules": 7}}]}`)
	}))
	defer server.Close()
	w := &apiWatch{apiServer: apiServerAt(t, server.URL), kind: resource.AuthorizationPolicies.Type}
	expect := func(when string, items int) {
		t.Helper()
		if list, err := w.list(t.Context(), metav1.ListOptions{}); err != nil || meta.LenList(list) != items {
			t.Fatalf("%s: got %v, %v; want %d items", when, list, err, items)
		}
	}

	expect("before the kind is installed", 0)
	installed.Store(true)
	expect("with one good and one unreadable object", 2)
	installed.Store(false)
	if _, err := w.list(t.Context(), metav1.ListOptions{}); !apierrors.IsNotFound(err) {
		t.Fatalf("the first miss gave %v, so the informer would be emptied", err)
	}
	w.notFoundSince = time.Now().Add(-definitionGrace)
	expect("when it has stayed away", 0)
}
