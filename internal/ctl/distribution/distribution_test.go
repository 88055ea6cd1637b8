package distribution

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/ambientd/ambientd/internal/ctl/explain"
	"github.com/ambientd/ambientd/internal/ctl/live"
	"github.com/ambientd/ambientd/internal/kube"
	"github.com/ambientd/ambientd/internal/mesh/dump"
	"github.com/ambientd/ambientd/internal/testkit/expect"
)

const pod = "{apiVersion: v1, kind: Pod, metadata: {namespace: shop, name: db, labels: {app: db}, annotations: {ambient.istio.io/redirection: enabled}}, status: {podIP: 10.0.0.1}}\n"

func withPolicy(kind, spec string) string {
	return pod + "---\n{apiVersion: security.istio.io/v1, kind: " + kind + ", metadata: {namespace: shop, name: db}, spec: " + spec + "}\n"
}

// proxies has the dump of each node's proxy.
type proxies struct {
	live.Access
	dumps [][]byte
}

func (p proxies) Parts(context.Context) (parts live.Parts, _ error) {
	for i := range p.dumps {
		parts.Proxies = append(parts.Proxies, live.Instance{Part: live.Proxy, Node: string(rune('a' + i)), Running: true})
	}
	return parts, nil
}

func (p proxies) Get(_ context.Context, in live.Instance, _ int, _ string) ([]byte, error) {
	return p.dumps[in.Node[0]-'a'], nil
}

// meshOf has some manifests in its API, and proxies that hold others.
func meshOf(t *testing.T, manifests string, held ...string) *live.Mesh {
	t.Helper()
	var access proxies
	for _, text := range held {
		var page bytes.Buffer
		expect.NoError(t, dump.Write(&page, expect.Must(explain.Observe(t.Context(), meshOf(t, text))).Snapshot, dump.Local{}))
		access.dumps = append(access.dumps, page.Bytes())
	}
	dir := t.TempDir()
	expect.NoError(t, os.WriteFile(filepath.Join(dir, "mesh.yaml"), []byte(manifests), 0o600))
	return &live.Mesh{Cluster: expect.Must(kube.New(kube.Config{Manifests: dir, StateDir: t.TempDir()})), Access: access}
}

func TestAWaitEndsWhenEnoughProxiesAgreeWithTheAPI(t *testing.T) {
	const selector = "selector: {matchLabels: {app: db}}"
	closed, open := withPolicy("AuthorizationPolicy", "{"+selector+"}"), withPolicy("AuthorizationPolicy", "{"+selector+", rules: [{}]}")
	strict, audit := withPolicy("PeerAuthentication", "{mtls: {mode: STRICT}}"), withPolicy("AuthorizationPolicy", "{action: AUDIT}")
	all, half, gone := Wait{Threshold: 1}, Wait{Threshold: 0.5}, Wait{Threshold: 1, Deletion: true}
	for _, c := range []struct {
		wait   Wait
		object string
		mesh   *live.Mesh
		want   string
	}{
		{all, "ap/db", meshOf(t, open, open, open), "done: 2 of 2, refused false"},
		{all, "ap/db", meshOf(t, open, open, closed), "1 of 2 proxies: the proxy on b has another version of policy shop/db"},
		{half, "ap/db", meshOf(t, open, open, closed), "done: 1 of 2"},
		{all, "ap/db", meshOf(t, open, strings.Replace(open, "labels: {app: db}, ", "", 1)), "lacks the policy on shop/db"},
		{all, "ap/db", meshOf(t, open), "a proxy to run"},
		{all, "ap/db", meshOf(t, audit, pod), "done: 1 of 1, refused true"},
		{all, "PeerAuthentications.security.istio.io/shop/db", meshOf(t, strict, pod), "1 of 1 proxies: the proxy on a lacks"},
		{all, "pa/db", meshOf(t, strict, strict), "done: 1 of 1"},
		{all, "po/new", meshOf(t, "{apiVersion: v1, kind: Pod, metadata: {namespace: shop, name: new}}", pod), "to mean something to a proxy"},
		{gone, "ap/db", meshOf(t, open, open), "AuthorizationPolicy shop/db to be deleted"},
		{gone, "ap/db", meshOf(t, pod, open), "still has policy shop/db"},
		{gone, "ap/db", meshOf(t, pod, pod), "done: 1 of 1"},
	} {
		expect.NoError(t, c.wait.Parse(c.object, "shop"))
		got := expect.Must(c.wait.WaitingFor(t.Context(), c.mesh))
		if got == "" {
			got = fmt.Sprintf("done: %d of %d, refused %t", c.wait.Current, c.wait.Proxies, c.wait.Refused)
		}
		if !strings.Contains(got, c.want) {
			t.Errorf("%s: got %q, want %q", c.object, got, c.want)
		}
	}
}

func TestAMissingObjectIsHopelessOnlyAtTheFirstLook(t *testing.T) {
	var w Wait
	expect.NoError(t, w.Parse("svc/none", "shop"))
	for _, hopeless := range []bool{true, false} {
		_, err := w.WaitingFor(t.Context(), meshOf(t, pod))
		expect.Error(t, err, "not found")
		expect.Equal(t, "hopeless", errors.As(err, new(live.Hopeless)), hopeless)
	}
}

func TestBadNamesAreRefused(t *testing.T) {
	for text, want := range map[string]string{"ap": "is not KIND", "ap//db": "is not KIND", "ap/a/b/c": "is not KIND", "secret/db": "is not AuthorizationPolicy"} {
		expect.Error(t, new(Wait).Parse(text, "shop"), want)
	}
}
