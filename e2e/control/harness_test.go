//go:build e2e

// Package control tests the control plane's program against a real API server.
package control

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"sync"
	"testing"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/metadata"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/ambientd/ambientd/e2e/lab"
	"github.com/ambientd/ambientd/internal/sys/pace"
	"github.com/ambientd/ambientd/internal/testkit/expect"
	"github.com/ambientd/ambientd/internal/testkit/mirror"
)

const system = "istio-system"

// cluster is an API server with no nodes and no controllers.
type cluster struct {
	*lab.Cluster
	program string
	token   string // of a node proxy
}

// slowly pauses long between checks, since many of them ask the API server.
var slowly = expect.Wait{Limit: expect.Patience, Pauses: pace.Backoff{First: 100 * time.Millisecond, Max: 100 * time.Millisecond}}

func newCluster(t *testing.T) *cluster {
	ctx, bin := t.Context(), t.TempDir()
	expect.NoError(t, lab.Build(ctx, bin, "cmd/ambientd"))
	c := &cluster{Cluster: lab.New(t, lab.Options{APIOnly: true}), program: filepath.Join(bin, "ambientd")}
	expect.NoError(t, c.EnsureNamespace(ctx, system, "ztunnel"))
	proxy, err := c.Client.CoreV1().Pods(system).Create(ctx, &corev1.Pod{
		ObjectMeta: metav1.ObjectMeta{Name: "proxy"},
		Spec:       corev1.PodSpec{NodeName: "elsewhere", ServiceAccountName: "ztunnel", Containers: []corev1.Container{{Name: "c", Image: "none"}}},
	}, metav1.CreateOptions{})
	expect.NoError(t, err)
	c.token, err = c.PodToken(ctx, proxy, "istio-ca")
	expect.NoError(t, err)
	return c
}

// replica is one control process.
type replica struct {
	*lab.Process
	name, xds, http string
}

// startControl returns when the replica is ready. Replicas that run together need different numbers.
func (c *cluster) startControl(t *testing.T, number int, args ...string) *replica {
	t.Helper()
	r := &replica{name: fmt.Sprint("replica-", number), xds: fmt.Sprint("127.0.0.1:", 16000+number), http: fmt.Sprint("127.0.0.1:", 16100+number)}
	var err error
	r.Process, err = c.StartProcess(nil, c.program, append([]string{
		"control", "--kubeconfig", c.Kubeconfig, "--name", r.name, "--listen", r.xds, "--http-listen", r.http, "--cacerts", t.TempDir(),
	}, args...)...)
	expect.NoError(t, err)
	t.Cleanup(func() {
		if r.Stop(); t.Failed() {
			log, _ := os.ReadFile(r.Log)
			t.Logf("%s:\n%s", r.name, log[max(0, len(log)-4000):])
		}
	})
	slowly.Soon(t, r.name+" is ready", func() error { _, err := c.page(r, "/readyz"); return err })
	return r
}

func (c *cluster) page(r *replica, path string) (string, error) {
	response, err := c.HTTPClient().Get("http://" + r.http + path)
	if err != nil {
		return "", err
	}
	defer response.Body.Close()
	body, err := io.ReadAll(response.Body)
	if response.StatusCode != http.StatusOK {
		return "", fmt.Errorf("%s: %s", response.Status, body)
	}
	return string(body), err
}

// root waits for a namespace's copy of the root.
func (c *cluster) root(t *testing.T, namespace string) (pem string) {
	t.Helper()
	slowly.Soon(t, namespace+" has the root", func() error {
		configMap, err := c.Client.CoreV1().ConfigMaps(namespace).Get(t.Context(), "istio-ca-root-cert", metav1.GetOptions{})
		if err == nil {
			pem = configMap.Data["root-cert.pem"]
		}
		return err
	})
	return pem
}

// follow subscribes to a replica with the published root and a real token.
func (c *cluster) follow(t *testing.T, r *replica) *mirror.Mirror {
	roots := x509.NewCertPool()
	roots.AppendCertsFromPEM([]byte(c.root(t, system)))
	return c.subscribe(t, r.xds, credentials.NewTLS(&tls.Config{RootCAs: roots, ServerName: "istiod.istio-system.svc"}),
		"authorization", "Bearer "+c.token, "clusterid", "Kubernetes")
}

func (c *cluster) followIstiod(t *testing.T) *mirror.Mirror {
	return c.subscribe(t, lab.IstiodPlaintext, insecure.NewCredentials())
}

func (c *cluster) subscribe(t *testing.T, address string, transport credentials.TransportCredentials, headers ...string) *mirror.Mirror {
	conn, err := grpc.NewClient("passthrough:///"+address, grpc.WithTransportCredentials(transport),
		grpc.WithContextDialer(func(ctx context.Context, address string) (net.Conn, error) { return c.DialContext(ctx, "tcp", address) }))
	expect.NoError(t, err)
	m := new(mirror.Mirror)
	var wg sync.WaitGroup
	wg.Go(func() { m.Run(metadata.AppendToOutgoingContext(t.Context(), headers...), conn, system, "proxy") })
	t.Cleanup(func() { wg.Wait(); conn.Close() })
	return m
}
