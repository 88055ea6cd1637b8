package live

import (
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"github.com/ambientd/ambientd/internal/testkit/expect"
)

func TestEachQuestionGoesToItsPathOnTheAPIServer(t *testing.T) {
	asked := make(chan string, 16)
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.Method == http.MethodGet { // A refused stream is tried again with POST.
			asked <- r.URL.RequestURI()
		}
		w.WriteHeader(http.StatusNotFound)
	}))
	defer server.Close()
	kubeconfig := filepath.Join(t.TempDir(), "kubeconfig")
	expect.NoError(t, os.WriteFile(kubeconfig, []byte(`{"apiVersion": "v1", "kind": "Config", "current-context": "c",
		"contexts": [{"name": "c", "context": {"cluster": "c"}}], "clusters": [{"name": "c", "cluster": {"server": "`+server.URL+`/prefix"}}]}`), 0o600))
	m, ctx := expect.Must(InCluster(kubeconfig, "")), t.Context()
	in := Instance{Namespace: "mesh", Name: "p", Running: true, Pod: &corev1.Pod{Spec: corev1.PodSpec{Containers: []corev1.Container{{Name: "c"}}}}}
	wantPath := func(want string) {
		t.Helper()
		expect.Equal(t, "the path", strings.TrimPrefix(<-asked, "/prefix/api/v1/namespaces/mesh/pods/p/"), want)
	}
	_, err := m.Clashes(ctx, in, "shop")
	expect.Error(t, err, "exec in mesh/p")
	wantPath("exec?command=%2Fusr%2Flocal%2Fbin%2Fambientd&command=clashes&command=shop&container=c&stderr=true&stdout=true")
	_, err = m.ConfigDump(ctx, in)
	expect.Error(t, err, "port-forward to mesh/p")
	wantPath("portforward")
	_, err = m.Log(ctx, in, true)
	expect.Error(t, err, "could not find")
	wantPath("log?container=c&limitBytes=8388608&previous=true&tailLines=2000")
	_, err = Foreign[struct{}](ctx, m, "example.com/v1/things")
	expect.NoError(t, err)
	wantPath("/prefix/apis/example.com/v1/things?timeout=1m0s")
}
