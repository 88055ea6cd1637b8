package control

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/metadata"

	"github.com/ambientd/ambientd/internal/control/authn"
	"github.com/ambientd/ambientd/internal/control/ca"
	"github.com/ambientd/ambientd/internal/control/translate"
	"github.com/ambientd/ambientd/internal/kube"
	"github.com/ambientd/ambientd/internal/kube/resource"
	"github.com/ambientd/ambientd/internal/mesh/xds/workload"
	"github.com/ambientd/ambientd/internal/testkit/expect"
	"github.com/ambientd/ambientd/internal/testkit/mirror"
)

const (
	podManifest = `{apiVersion: v1, kind: Pod, metadata: {namespace: shop, name: web, labels: {app: web}}, status: {podIP: 10.0.0.1}}`
	podUID      = "Kubernetes//Pod/shop/web"
	denyPolicy  = `{apiVersion: security.istio.io/v1, kind: AuthorizationPolicy, metadata: {namespace: shop, name: deny},
  spec: {action: DENY, selector: {matchLabels: {app: web}}, rules: [{to: [{operation: {ports: ["80"]}}]}]}}`
)

// fixture is control on a manifest directory, with one subscriber.
type fixture struct {
	*testing.T
	dir, state string
	http       string
	mirror     *mirror.Mirror
	stop       func()
}

func newFixture(t *testing.T, manifests map[string]string) *fixture {
	t.Parallel()
	f := &fixture{T: t, dir: t.TempDir(), state: t.TempDir()}
	for name, text := range manifests {
		f.write(name, text)
	}
	f.start()
	t.Cleanup(func() { f.stop() })
	return f
}

func (f *fixture) write(name, text string) {
	f.Helper()
	expect.NoError(f, os.WriteFile(filepath.Join(f.dir, name), []byte(text), 0o600))
}

func (f *fixture) start() {
	f.Helper()
	server, err := New(Options{Cluster: kube.Config{Manifests: f.dir, StateDir: f.state}, Name: "only", Log: slog.New(slog.NewTextHandler(f.Output(), nil))})
	expect.NoError(f, err)
	grpcListener, err := net.Listen("tcp", "127.0.0.1:0")
	expect.NoError(f, err)
	httpListener, err := net.Listen("tcp", "127.0.0.1:0")
	expect.NoError(f, err)
	ctx, cancel := context.WithCancel(f.Context())
	var wg sync.WaitGroup
	f.http, f.mirror, f.stop = httpListener.Addr().String(), new(mirror.Mirror), func() { cancel(); wg.Wait() }
	wg.Go(func() {
		if err := server.Run(ctx, grpcListener, httpListener); err != nil {
			f.Error(err)
		}
	})
	f.awaitPage("/readyz", "ok")

	root, err := os.ReadFile(filepath.Join(f.state, "root-cert.pem"))
	expect.NoError(f, err)
	roots := x509.NewCertPool()
	roots.AppendCertsFromPEM(root)
	token, err := authn.MintToken(f.state, authn.Caller{Namespace: "istio-system", ServiceAccount: "ztunnel", Pod: "proxy", Node: "n1"}, time.Hour)
	expect.NoError(f, err)
	conn, err := grpc.NewClient(grpcListener.Addr().String(), grpc.WithTransportCredentials(credentials.NewTLS(&tls.Config{RootCAs: roots, ServerName: "localhost"})))
	expect.NoError(f, err)
	m := f.mirror
	wg.Go(func() {
		defer conn.Close()
		m.Run(metadata.AppendToOutgoingContext(ctx, "authorization", "Bearer "+token), conn, "istio-system", "proxy")
	})
}

func (f *fixture) awaitPage(path, want string) {
	f.Helper()
	expect.Soon(f, fmt.Sprintf("%s has %q", path, want), func() error {
		response, err := http.Get("http://" + f.http + path)
		if err != nil {
			return err
		}
		defer response.Body.Close()
		body, err := io.ReadAll(response.Body)
		if response.StatusCode != http.StatusOK || !strings.Contains(string(body), want) {
			return fmt.Errorf("%s: %s", response.Status, body)
		}
		return err
	})
}

func (f *fixture) awaitServed(what string, met func(translate.Resources) bool) (resources translate.Resources) {
	f.Helper()
	expect.Soon(f, what, func() (err error) {
		if resources, err = f.mirror.Resources(); err == nil && !met(resources) {
			err = fmt.Errorf("it serves %v", resources)
		}
		return err
	})
	return resources
}

func (f *fixture) awaitState(what string, met func(*kube.Client) bool) {
	f.Helper()
	expect.Soon(f, what, func() error {
		reader, err := kube.New(kube.Config{Manifests: f.dir, StateDir: f.state, Writer: "test"})
		if err == nil && !met(reader) {
			err = errors.New("not yet")
		}
		return err
	})
}

func stored[T resource.Object](t *testing.T, c *kube.Client, kind resource.Kind[T]) []T {
	t.Helper()
	objects, err := kube.List(t.Context(), c, kind, resource.Filter{})
	expect.NoError(t, err)
	return objects
}

func anything(translate.Resources) bool { return true }

func TestEditsToManifestsReachAProxy(t *testing.T) {
	f := newFixture(t, map[string]string{"pod.yaml": podManifest, "policy.yaml": denyPolicy})
	pod := func(r translate.Resources) *workload.Workload { return r.Addresses[podUID].GetWorkload() }
	if first := f.awaitServed("it answers", anything); len(pod(first).GetAuthorizationPolicies()) != 1 || first.Policies["shop/deny"] == nil {
		t.Fatalf("the first answer is not the whole mesh: %v", first)
	}
	f.awaitPage("/debug/proxies", "proxy.istio-system")

	f.write("service.yaml", `{apiVersion: v1, kind: Service, metadata: {namespace: shop, name: web}, spec: {selector: {app: web}, ports: [{port: 80}]}}`)
	f.awaitServed("the pod is in the Service", func(r translate.Resources) bool {
		const name = "shop/web.shop.svc.cluster.local"
		return len(r.Addresses[name].GetService().GetAddresses()) == 1 && pod(r).GetServices()[name] != nil
	})
	expect.NoError(f, os.Remove(filepath.Join(f.dir, "policy.yaml")))
	f.awaitServed("the policy is gone", func(r translate.Resources) bool {
		return len(r.Policies) == 0 && len(pod(r).GetAuthorizationPolicies()) == 0
	})
	expect.NoError(f, os.Remove(filepath.Join(f.dir, "pod.yaml")))
	f.awaitServed("the pod is gone", func(r translate.Resources) bool { return pod(r) == nil })
}

func TestBrokenPolicyFileStaysInForceThroughARestart(t *testing.T) {
	f := newFixture(t, map[string]string{"policy.yaml": denyPolicy})
	f.write("policy.yaml", strings.Replace(denyPolicy, "rules", "rulez", 1))
	f.awaitPage("/metrics", "\nambientd_control_broken_manifests 1\n")
	f.stop()
	f.start()
	if served := f.awaitServed("it answers", anything); len(served.Policies["shop/deny"].GetGroups()) != 1 {
		t.Errorf("after the restart it serves %v", served.Policies)
	}
}

func TestEntryKeepsItsAllocatedAddressesThroughARestart(t *testing.T) {
	f := newFixture(t, map[string]string{"entry.yaml": `{apiVersion: networking.istio.io/v1, kind: ServiceEntry, metadata: {name: e}, spec: {hosts: [example.com], resolution: DNS}}`})
	addresses := func(r translate.Resources) []*workload.NetworkAddress {
		return r.Addresses["default/example.com"].GetService().GetAddresses()
	}
	before := addresses(f.awaitServed("the host has two addresses", func(r translate.Resources) bool { return len(addresses(r)) == 2 }))
	f.stop()
	f.start()
	if after := addresses(f.awaitServed("it answers", anything)); fmt.Sprint(after) != fmt.Sprint(before) {
		t.Errorf("the addresses were %v, and the first answer after the restart has %v", before, after)
	}
}

func TestProblemIsReportedOnItsObjectUntilItIsMended(t *testing.T) {
	f := newFixture(t, map[string]string{"policy.yaml": strings.Replace(denyPolicy, `"80"`, "http", 1)})
	condition := func(reason, message string) func(*kube.Client) bool {
		return func(c *kube.Client) bool {
			conditions := stored(t, c, resource.AuthorizationPolicies)[0].Status.Conditions
			return len(conditions) == 1 && conditions[0].Reason == reason && strings.HasPrefix(conditions[0].Message, message)
		}
	}
	f.awaitState("the status names the value", condition("UnsupportedValue", `invalid port "http"`))
	f.awaitState("there is an event", func(c *kube.Client) bool { return len(stored(t, c, resource.Events)) == 1 })
	f.awaitPage("/metrics", "\nambientd_control_objects_with_problems 1\n")

	f.write("policy.yaml", denyPolicy)
	f.awaitState("the status is clear", condition("Accepted", ""))
	f.awaitPage("/metrics", "\nambientd_control_objects_with_problems 0\n")
}

func TestNewNamespaceGetsTheRoot(t *testing.T) {
	f := newFixture(t, nil)
	root, err := os.ReadFile(filepath.Join(f.state, "root-cert.pem"))
	expect.NoError(f, err)
	f.write("pod.yaml", podManifest)
	f.awaitState("both namespaces have it", func(c *kube.Client) bool {
		maps := stored(t, c, resource.ConfigMaps)
		return len(maps) == 2 && maps[0].Data[ca.RootsFile] == string(root) && maps[1].Data[ca.RootsFile] == string(root)
	})
}

func TestAPolicyThatNothingEnforcesAtItsTargetSaysSo(t *testing.T) {
	const policy = `{apiVersion: security.istio.io/v1, kind: AuthorizationPolicy, metadata: {namespace: a, name: p},
  spec: {targetRefs: [{kind: Service, group: "", name: e}]}}`
	const service = `{apiVersion: v1, kind: Service, metadata: {namespace: a, name: e, labels: {istio.io/use-waypoint: way}},
  spec: {clusterIP: 10.96.0.9, ports: [{port: 80}]}}`
	const waypoint = `{apiVersion: gateway.networking.k8s.io/v1, kind: Gateway, metadata: {namespace: a, name: way},
  spec: {gatewayClassName: istio-waypoint, listeners: [{name: mesh, port: 15008, protocol: HBONE}]},
  status: {addresses: [{type: IPAddress, value: 10.2.0.1}]}}`
	refused := func(why string) func(*kube.Client) bool {
		return func(c *kube.Client) bool {
			conditions := stored(t, c, resource.AuthorizationPolicies)[0].Status.Conditions
			return len(conditions) == 1 && conditions[0].Status == "False" && strings.Contains(conditions[0].Message, why)
		}
	}
	f := newFixture(t, map[string]string{"policy.yaml": policy})
	f.awaitState("the status names the missing target", refused("Service e, does not exist"))
	f.write("service.yaml", service)
	f.awaitState("the status names the missing waypoint", refused("Service e has no waypoint"))
	f.write("waypoint.yaml", waypoint)
	f.awaitState("the policy is left to the waypoint", func(c *kube.Client) bool {
		return len(stored(t, c, resource.AuthorizationPolicies)[0].Status.Conditions) == 0
	})
}
