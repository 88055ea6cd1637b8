package sandbox_test

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/miekg/dns"

	"github.com/ambientd/ambientd/e2e/sandbox/harness"
	"github.com/ambientd/ambientd/internal/control/authn"
	"github.com/ambientd/ambientd/internal/sandbox"
	"github.com/ambientd/ambientd/internal/testkit/expect"
	"github.com/ambientd/ambientd/internal/testkit/setup"
)

// A node is a machine that control knows no workload for, so one plays the VM.
const (
	machine = "node/machine"

	vmManifests = `---
{apiVersion: networking.istio.io/v1, kind: WorkloadGroup, metadata: {namespace: shop, name: legacy},
 spec: {metadata: {labels: {app: legacy}}, template: {serviceAccount: legacy}}}
---
{apiVersion: security.istio.io/v1, kind: PeerAuthentication, metadata: {namespace: shop, name: strict}, spec: {mtls: {mode: STRICT}}}
---
{apiVersion: networking.istio.io/v1, kind: ServiceEntry, metadata: {namespace: shop, name: six},
 spec: {hosts: [web.example], addresses: ["fd00:96::10"], resolution: STATIC, location: MESH_INTERNAL,
   ports: [{name: tcp, number: 80, targetPort: 8080, protocol: TCP}], workloadSelector: {labels: {app: web}}}}
`
)

// startVM runs the proxy on the machine, as its systemd unit would.
func startVM(t *testing.T, m *harness.Mesh, bundle string) (stop func(syscall.Signal)) {
	log := expect.Must(os.CreateTemp(filepath.Join(m.Sandbox.StateDir(), "logs"), "vm-*.log"))
	defer log.Close()
	args := []string{filepath.Join(harness.Binaries(t), "ambient-proxy"), "vm", bundle}
	running := expect.Must(m.Sandbox.Start(t.Context(), machine, sandbox.Command{Args: args, Stdout: log, Stderr: log}))
	m.WaitLog(sandbox.Process{Log: log.Name()}, "capturing")
	return func(signal syscall.Signal) {
		expect.NoError(t, running.Signal(signal))
		expect.Must(running.Wait())
	}
}

func lookUpOnVM(ctx context.Context, m *harness.Mesh, name string) (string, error) {
	conn, err := m.Sandbox.Dial(ctx, machine, "udp", sandbox.DNSAddr)
	if err != nil {
		return "", err
	}
	defer conn.Close()
	answer, _, err := new(dns.Client).ExchangeWithConn(new(dns.Msg).SetQuestion(name, dns.TypeAAAA), &dns.Conn{Conn: conn})
	if err != nil {
		return "", err
	}
	return fmt.Sprint(answer.Answer), nil
}

func TestVMJoinsRestartsWithoutItsTokenAndLeaves(t *testing.T) {
	t.Parallel()
	m := harness.Up(t, harness.Options{Manifests: harness.Namespace("shop", true) + harness.Pod("shop/web", "node-1") +
		harness.Namespace("outside", false) + harness.Pod("outside/visitor", "node-1") + harness.Pod("outside/idle", "machine") +
		harness.Service("shop/web", "10.96.0.10", 80, 8080) + harness.Service("shop/legacy", "10.96.0.11", 80, 8080) + vmManifests})
	m.Echo("shop/web", 8080)
	server := m.Echo(machine, 8080)
	m.Echo(machine, 22)
	m.Echo(machine, 2222)
	refused := func(from, address string) func() error {
		return func() error {
			if m.Ping(from, address) == nil {
				return errors.New("the call was answered")
			}
			return nil
		}
	}
	m.Eventually("STRICT to keep the machine out", refused(machine, m.Addr("shop/web", 8080)))

	if r := m.TryCtl("vm", "bundle", "shop/missing", "--control", sandbox.ControlAddr, "-o", t.TempDir()); !strings.Contains(r.Stderr, "WorkloadGroup shop/missing") {
		t.Errorf("a missing group gave %+v", r)
	}
	bundle, state := t.TempDir(), t.TempDir()
	m.Ctl("vm", "bundle", "shop/legacy", "--control", sandbox.ControlAddr, "-o", bundle, "--exclude-port", "2222",
		"--env", "OUTPUT_CERTS="+state, "--env", "TERMINATION_GRACE_PERIOD_SECONDS=1")
	stop := startVM(t, m, bundle)
	inMesh := func() {
		t.Helper()
		m.Eventually("a call from the VM", func() error { return m.Ping(machine, "10.96.0.10:80") })
		m.Eventually("a call to the VM", func() error { return m.Ping("shop/web", "10.96.0.11:80") })
	}
	inMesh()
	if clients := server.Clients(); clients[len(clients)-1].Addr() != m.IP("shop/web", 4) {
		t.Errorf("the VM's application saw %v", clients)
	}
	m.Eventually("STRICT on the VM", refused("outside/visitor", m.Addr(machine, 8080)))
	for _, port := range []uint16{22, 2222} {
		expect.NoError(t, m.Ping("outside/visitor", m.Addr(machine, port)))
	}
	if slices.ContainsFunc(m.Node("machine").IPs, func(ip netip.Addr) bool { return ip.Is6() }) {
		expect.NoError(t, m.Ping(machine, net.JoinHostPort("fd00:96::10", "80")))
		m.Eventually("a mesh name on the VM", func() error {
			answer, err := lookUpOnVM(t.Context(), m, "web.example.")
			if !strings.Contains(answer, "fd00:96::10") {
				return errors.Join(err, errors.New("the answer is "+answer))
			}
			return nil
		})
	}

	first, _ := dumpedCertificate(t, m, machine, "legacy")
	stop(syscall.SIGKILL)
	expect.NoError(t, refused("outside/visitor", m.Addr(machine, 8080))())
	expired := expect.Must(authn.MintToken(m.Info().ClusterState, authn.Caller{Namespace: "shop", ServiceAccount: "legacy"}, -time.Hour))
	setup.WriteFiles(t, bundle, map[string][]byte{"istio-token": []byte(expired)})
	stop = startVM(t, m, bundle)
	inMesh()
	// Each step of a rotation makes the VM renew, with nothing but its certificate to show.
	m.Ctl("ca", "rotate")
	if last, _ := dumpedCertificate(t, m, machine, "legacy"); last.Issuer.String() == first.Issuer.String() {
		t.Error("the VM has not renewed")
	}
	stop(syscall.SIGTERM)
	stop = startVM(t, m, bundle)
	inMesh()

	stop(syscall.SIGTERM)
	expect.Must(harness.Output(t.Context(), m.Sandbox, machine, filepath.Join(harness.Binaries(t), "ambient-proxy"), "vm-leave"))
	expect.NoError(t, m.Ping("outside/visitor", m.Addr(machine, 8080)))
}
