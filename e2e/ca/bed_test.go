//go:build e2e

package ca

import (
	"context"
	"io"
	"log/slog"
	"net"
	"net/url"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/tools/clientcmd"

	"github.com/ambientd/ambientd/e2e/lab"
	"github.com/ambientd/ambientd/internal/control"
	"github.com/ambientd/ambientd/internal/kube"
	"github.com/ambientd/ambientd/internal/mesh"
	"github.com/ambientd/ambientd/internal/mesh/dump"
	"github.com/ambientd/ambientd/internal/proxy/controlconn"
	"github.com/ambientd/ambientd/internal/proxy/identity"
	"github.com/ambientd/ambientd/internal/proxy/xdsclient"
	"github.com/ambientd/ambientd/internal/testkit/expect"
	"github.com/ambientd/ambientd/internal/testkit/setup"
)

const (
	system = "istio-system"
	webID  = "spiffe://cluster.local/ns/shop/sa/web"
	dbID   = "spiffe://cluster.local/ns/shop/sa/db"
)

// bed is an API server with shop/web on node n1 and shop/db on n2. The code under test runs in this process.
type bed struct {
	*lab.Cluster
	t          *testing.T
	kubeconfig string
}

func newBed(t *testing.T) *bed {
	b := &bed{Cluster: lab.New(t, lab.Options{APIOnly: true}), t: t, kubeconfig: filepath.Join(t.TempDir(), "kubeconfig")}
	config := expect.Must(clientcmd.LoadFromFile(b.Kubeconfig))
	b.must(clientcmd.ResolveLocalPaths(config))
	for _, c := range config.Clusters {
		server := expect.Must(url.Parse(c.Server))
		c.Server, c.TLSServerName = "https://"+b.forward(server.Host), server.Hostname()
	}
	b.must(clientcmd.WriteToFile(*config, b.kubeconfig))
	b.must(b.EnsureNamespace(t.Context(), system, "ztunnel"))
	b.must(b.EnsureNamespace(t.Context(), "shop", "web", "db"))
	b.pod("shop", "web", "n1")
	b.pod("shop", "db", "n2")
	return b
}

func (b *bed) on(t *testing.T) *bed { return &bed{b.Cluster, t, b.kubeconfig} }

func (b *bed) must(err error) {
	b.t.Helper()
	expect.NoError(b.t, err)
}

// forward returns a loopback address that leads to one in the cluster's network.
func (b *bed) forward(address string) string {
	lis := expect.Must(net.Listen("tcp", "127.0.0.1:0"))
	b.t.Cleanup(func() { lis.Close() })
	relay := func(to, from net.Conn) {
		_, _ = io.Copy(to, from)
		to.Close()
	}
	go func() {
		for {
			near, err := lis.Accept()
			if err != nil {
				return
			}
			far, err := b.DialContext(context.Background(), "tcp", address)
			if err != nil {
				near.Close()
				continue
			}
			go relay(near, far)
			go relay(far, near)
		}
	}()
	return lis.Addr().String()
}

func (b *bed) pod(namespace, account, node string) *corev1.Pod {
	pods := b.Client.CoreV1().Pods(namespace)
	pod := expect.Must(pods.Create(b.t.Context(), &corev1.Pod{
		ObjectMeta: metav1.ObjectMeta{GenerateName: account + "-"},
		Spec:       corev1.PodSpec{NodeName: node, ServiceAccountName: account, Containers: []corev1.Container{{Name: "c", Image: "none"}}},
	}, metav1.CreateOptions{}))
	pod.Status = corev1.PodStatus{Phase: corev1.PodRunning, PodIP: map[string]string{"web": "10.0.0.1", "db": "10.0.0.2", "ztunnel": "10.0.0.3"}[account]}
	return expect.Must(pods.UpdateStatus(b.t.Context(), pod, metav1.UpdateOptions{}))
}

func (b *bed) proxyToken(audience string) string {
	return expect.Must(b.PodToken(b.t.Context(), b.pod(system, "ztunnel", "n1"), audience))
}

func (b *bed) client() *kube.Client {
	return expect.Must(kube.New(kube.Config{Kubeconfig: b.kubeconfig}))
}

// newPort returns control's TLS port, and its client. Neither runs yet.
func (b *bed) newPort(o control.Options) (*control.TLSPort, *kube.Client) {
	client := b.client()
	runsOn := func(node, _, account string) bool { return node == "n1" && account == "web" }
	return expect.Must(control.NewTLSPort(o, client, runsOn, nil)), client
}

// replica starts one replica of control's TLS port, as the leader.
func (b *bed) replica(o control.Options) (*control.TLSPort, controlconn.Options) {
	o.Log = slog.New(slog.NewTextHandler(b.t.Output(), nil))
	server, client := b.newPort(o)
	lis := expect.Must(net.Listen("tcp", "127.0.0.1:0"))
	server.XDS().MarkSynced()
	setup.Start(b.t, client.Run)
	setup.Start(b.t, server.Lead)
	setup.Start(b.t, func(ctx context.Context) error { return server.Run(ctx, lis) })
	expect.Eventually(b.t, "control", server.Ready)
	return server, controlconn.Options{Address: lis.Addr().String(), AltHostname: "localhost", RootCA: string(server.Roots()), ClusterID: "Kubernetes"}
}

type proxy struct {
	*identity.Store
	t    *testing.T
	xds  *xdsclient.Client
	mesh *mesh.Store
}

// proxy starts a node proxy's two clients.
func (b *bed) proxy(conn controlconn.Options, token string) proxy {
	conn.Token = token
	p := proxy{Store: expect.Must(identity.New(identity.Options{CA: conn, Shared: true})), t: b.t, mesh: mesh.NewStore()}
	p.xds = expect.Must(xdsclient.New(xdsclient.Options{Conn: conn, PodName: "p", PodNamespace: system, InstanceIP: "10.0.0.3", NodeName: "n1", Trust: p.Store}, p.mesh))
	setup.Start(b.t, p.Run)
	setup.Start(b.t, p.xds.Run)
	return p
}

func (p proxy) hold(id string) *identity.Certificate {
	p.t.Helper()
	p.Hold(id)
	expect.Eventually(p.t, "a certificate", func() bool { return p.Lookup(id) != nil })
	return p.Lookup(id)
}

func (p proxy) refused(id, reason string) {
	p.t.Helper()
	defer p.Hold(id)()
	expect.Eventually(p.t, "a refusal with "+reason, func() bool {
		return slices.ContainsFunc(p.Dump(), func(s dump.Identity) bool { return s.Identity == id && strings.Contains(s.State, reason) })
	})
}
