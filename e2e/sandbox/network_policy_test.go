package sandbox_test

import (
	"bytes"
	"errors"
	"fmt"
	"net"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/ambientd/ambientd/e2e/sandbox/harness"
	"github.com/ambientd/ambientd/internal/sandbox"
	"github.com/ambientd/ambientd/internal/testkit/expect"
)

// The sandbox has no CNI that enforces policy, so these tests play its part with a rule on the server's node.

func networkPolicy(name, app, spec string) string {
	return fmt.Sprintf("---\napiVersion: networking.k8s.io/v1\nkind: NetworkPolicy\nmetadata: {namespace: shop, name: %s}\nspec: {podSelector: {matchLabels: {app: %s}}, %s}\n", name, app, spec)
}

func allowPorts(direction string, ports ...int) string {
	var list []string
	for _, port := range ports {
		list = append(list, fmt.Sprintf("{port: %d}", port))
	}
	return fmt.Sprintf("policyTypes: [%s], %s: [{ports: [%s]}]", direction, strings.ToLower(direction), strings.Join(list, ", "))
}

// enforce lets new connections to node-2's pods through only on the ports, and ends the others with verdict.
func enforce(m *harness.Mesh, verdict string, ports ...int) {
	rules := "tcp dport 15012 accept; " // the proxy's own way to control
	for _, port := range ports {
		rules += fmt.Sprintf("tcp dport %d accept; ", port)
	}
	m.Nft("node/node-2", "table inet cni; delete table inet cni; table inet cni { chain c { type filter hook forward priority 0; %s tcp flags & (syn|ack) == syn %s; }; }", rules, verdict)
}

// openPorts returns those of 80 and 81 on which shop/web gets an echo from shop/db, which must never be readable on the wire.
func openPorts(t *testing.T, m *harness.Mesh, version int, wait time.Duration) (open []int) {
	tap, secret := m.Tap("shop/web"), []byte("a message that nobody else should read")
	defer tap.Close()
	for _, port := range []int{80, 81} {
		dialer := harness.Socket{}.Dialer(m.Sandbox, "shop/web")
		dialer.Timeout = wait
		conn, err := dialer.DialContext(t.Context(), "tcp", meshRoutes[0].address(m, version, uint16(port)))
		if err != nil {
			continue
		}
		_, err = conn.Write(secret)
		if _, readErr := conn.Read(make([]byte, len(secret))); errors.Join(err, readErr) == nil {
			open = append(open, port)
		}
		conn.Close()
	}
	for _, segment := range expect.Must(tap.Segments()) {
		if bytes.Contains(segment.Payload, secret) {
			t.Errorf("the message went to %s in plaintext", segment.To)
		}
	}
	return open
}

func awaitOpenPorts(t *testing.T, m *harness.Mesh, what string, want ...int) {
	t.Helper()
	m.Eventually(what, func() error {
		for _, version := range []int{4, 6} {
			if got := openPorts(t, m, version, time.Second); !slices.Equal(got, want) {
				return fmt.Errorf("over IPv%d the ports %v are open, want %v", version, got, want)
			}
		}
		return nil
	})
}

// policyMesh keeps tunnels for ever, unless a change retires them.
func policyMesh(t *testing.T, options harness.Options) *harness.Mesh {
	harness.Needs(t, "nft")
	options.Manifests, options.Proxy.Env = webAndDB, []string{"POOL_MAX_AGE=1h"}
	m := harness.Up(t, options)
	m.Echo("shop/db", 80)
	m.Echo("shop/db", 81)
	return m
}

func TestANetworkPolicyMeansWhatItDoesWithoutTheMesh(t *testing.T) {
	const reject = "reject with icmpx port-unreachable"
	harness.OnEachBackend(t, func(t *testing.T, backend string) {
		m := policyMesh(t, harness.Options{Backend: backend})
		older := m.Dial("shop/web", m.Addr("shop/db", 80))
		for _, c := range []struct {
			name, policy, verdict string
			admitted, want        []int
		}{
			{"deny all", networkPolicy("p", "db", "policyTypes: [Ingress]"), "reject with tcp reset", nil, nil},
			{"allow 81", networkPolicy("p", "db", allowPorts("Ingress", 81)), "drop", []int{81}, []int{81}},
			{"allow only 15008", networkPolicy("p", "db", allowPorts("Ingress", 15008)), reject, []int{15008}, []int{80, 81}},
			{"allow 81 and 15008", networkPolicy("p", "db", allowPorts("Ingress", 81, 15008)), "reject with tcp reset", []int{81, 15008}, []int{81}},
			{"egress to 80", networkPolicy("p", "web", allowPorts("Egress", 80)), "reject with tcp reset", []int{80}, []int{80}},
			{"no policy", "# none", "accept", nil, []int{80, 81}},
		} {
			m.Write("policy.yaml", c.policy)
			enforce(m, c.verdict, c.admitted...)
			awaitOpenPorts(t, m, c.name, c.want...)
			expect.NoError(t, harness.Exchange(older, 0, 100))
		}
		if m.Metric("node-1", "istio_tcp_connections_closed_total", "response_flags=NETWORK_POLICY") == 0 {
			t.Error("no rejected connection was put down to a NetworkPolicy")
		}
	})
}

func TestADroppedTunnelIsNamedThoughItsClientGivesUpFirst(t *testing.T) {
	t.Parallel()
	harness.Needs(t, "nft")
	m := harness.Up(t, harness.Options{
		Manifests: webAndDB + networkPolicy("p", "db", "policyTypes: [Ingress]"), Proxy: sandbox.Program{Env: []string{"CONNECT_TIMEOUT=1h"}},
	})
	m.Echo("shop/db", 80)
	enforce(m, "drop")
	expect.Equal(t, "the connect", connectWithin(t.Context(), m, time.Second, "shop/web", m.Addr("shop/db", 80)), harness.NoAnswer)
	expect.Eventually(t, "the flag", func() bool {
		return m.Metric("node-1", "istio_tcp_connections_closed_total", "response_flags=NETWORK_POLICY") == 1
	})
}

func TestALabelChangeEndsWhatATunnelWasAllowed(t *testing.T) {
	t.Parallel()
	policy := networkPolicy("p", "db", "ingress: [{from: [{podSelector: {matchLabels: {role: client}}}]}]")
	m := policyMesh(t, harness.Options{})
	withRole := func(role string) {
		m.Apply("mesh.yaml", harness.Namespace("shop", true)+harness.Pod("shop/web", "node-1", "role="+role)+harness.Pod("shop/db", "node-2")+policy)
	}
	withRole("client")
	awaitOpenPorts(t, m, "with the label", 80, 81)
	withRole("visitor")
	// The CNI is late, so a tunnel is opened under its old verdict.
	awaitOpenPorts(t, m, "before the CNI has acted", 80, 81)
	enforce(m, "reject with tcp reset")
	awaitOpenPorts(t, m, "without the label")
}

func TestACNIsOwnPoliciesAreJudgedByPortIfControlIsToldSo(t *testing.T) {
	t.Parallel()
	m := policyMesh(t, harness.Options{Control: sandbox.Program{Args: []string{"--app-port-tunnels=always"}}})
	enforce(m, "reject with tcp reset", 81)
	awaitOpenPorts(t, m, "the CNI's own policy", 81)
	held := m.Dial("shop/web", m.Addr("shop/db", 81))
	m.Restart(sandbox.Proxy, sandbox.RestartOptions{})
	expect.NoError(t, harness.Exchange(held, 0, 1<<20))
	awaitOpenPorts(t, m, "after an upgrade", 81)
	if output := m.Ctl("explain", "shop/web", "shop/db:81"); !strings.Contains(output, "on the application's port") {
		t.Errorf("explain does not name the tunnel's port:\n%s", output)
	}
}

func TestATunnelIsGivenUpAtItsAge(t *testing.T) {
	t.Parallel()
	harness.Needs(t, "nft")
	m := harness.Up(t, harness.Options{Manifests: webAndDB, Proxy: sandbox.Program{Env: []string{"POOL_MAX_AGE=1s"}}})
	m.Echo("shop/db", 80)
	older := m.Dial("shop/web", m.Addr("shop/db", 80))
	enforce(m, "reject with tcp reset")
	awaitOpenPorts(t, m, "a policy that control does not know")
	expect.NoError(t, harness.Exchange(older, 0, 100))
}

// The server's pod lets the port past its proxy, as one that has just left the mesh would.
func TestAnApplicationGetsNoByteOfATunnel(t *testing.T) {
	t.Parallel()
	harness.Needs(t, "nft")
	m := harness.Up(t, harness.Options{Manifests: webAndDB + networkPolicy("p", "db", allowPorts("Ingress", 80, 81, 15008)), Backend: "nftables"})
	expect.NoError(t, m.Stop(t.Context(), sandbox.Agent, "node-2"))
	m.Nft("shop/db", "insert rule inet ambientd excluded_inbound tcp dport { 80, 81 } accept")
	received := make(chan string, 10)
	for port, greeting := range map[uint16]string{80: "", 81: "220 ready"} {
		m.Serve("shop/db", port, func(conn *net.TCPConn) {
			fmt.Fprint(conn, greeting)
			first := make([]byte, 100)
			n, _ := conn.Read(first)
			received <- string(first[:n])
		})
		fmt.Fprint(m.Dial("shop/web", m.Addr("shop/db", port)), "hello")
		got := []string{<-received, <-received}
		if slices.Sort(got); !slices.Equal(got, []string{"", "hello"}) {
			t.Errorf("port %d got %q, want an empty connection and the client's", port, got)
		}
	}
}
