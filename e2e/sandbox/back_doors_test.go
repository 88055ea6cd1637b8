package sandbox_test

import (
	"errors"
	"net"
	"net/netip"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/ambientd/ambientd/e2e/sandbox/harness"
	"github.com/ambientd/ambientd/internal/testkit/expect"
	"github.com/ambientd/ambientd/netns/redirect"
)

func TestTheNodeSkipsPolicyOnlyOnProbePorts(t *testing.T) {
	const health, data = 7001, 7002
	db := strings.Replace(harness.Pod("shop/db", "node-2"), "image: none",
		"image: none, ports: [{name: health, containerPort: 7001}], readinessProbe: {tcpSocket: {port: health}}", 1)
	host := strings.Replace(harness.Pod("shop/host", "node-2"), "spec:\n", "spec:\n  hostNetwork: true\n", 1)
	harness.OnEachBackend(t, func(t *testing.T, backend string) {
		m := harness.Up(t, harness.Options{Backend: backend, Manifests: harness.Namespace("shop", true) + db + host})
		m.Echo("shop/db", health)
		server := m.Echo("shop/db", data)
		for _, address := range []string{m.Addr("shop/db", data), m.Addr6("shop/db", data)} {
			conn := m.Dial("node/node-2", address)
			expect.NoError(t, harness.Exchange(conn, 1, 64))
			clients := server.Clients()
			expect.Equal(t, "the client that the server sees", clients[len(clients)-1].Addr().Unmap(), netip.MustParseAddrPort(conn.LocalAddr().String()).Addr())
		}

		m.Apply("deny.yaml", policyDocument("AuthorizationPolicy", "shop/deny", "{}"))
		for _, addr := range []func(string, uint16) string{m.Addr, m.Addr6} {
			m.Eventually("the node to be refused", func() error {
				if m.Ping("node/node-2", addr("shop/db", data)) == nil {
					return errors.New("it is answered")
				}
				return nil
			})
			expect.NoError(t, m.Ping("node/node-2", addr("shop/db", health)))
		}
		wantOutput(t, m.TryCtl("explain", "pod/shop/host", m.Addr("shop/db", data), "--expect", "deny"), 0, "DENY")
		wantOutput(t, m.TryCtl("explain", "pod/shop/host", m.Addr("shop/db", health), "--expect", "allow"), 0, "probes")

		// With the probe address on the node, the pod's answer would reach one who poses as the kubelet.
		harness.Needs(t, "ip")
		m.Shell("node/node-2", "ip addr add %s/32 dev lo", redirect.DefaultProbeIPv4)
		posing := harness.Socket{}.Dialer(m.Sandbox, "node/node-2")
		posing.LocalAddr, posing.Timeout = &net.TCPAddr{IP: redirect.DefaultProbeIPv4.AsSlice()}, time.Second
		conn, err := posing.Dial("tcp", m.Addr("shop/db", health))
		expect.NoError(t, err)
		defer conn.Close()
		_, err = posing.Dial("tcp", m.Addr("shop/db", data))
		expect.Equal(t, "a dial from the probe address", harness.Outcome(err), harness.NoAnswer)
	})
}

func TestConnectionsOlderThanTheEnrolmentObeyPolicy(t *testing.T) {
	const denied, allowed, excluded = 7001, 7002, 7003
	db := strings.Replace(harness.Pod("shop/db", "node-2"), "labels:", `annotations: {ambient.istio.io/exclude-inbound-ports: "7003"}, labels:`, 1)
	harness.OnEachBackend(t, func(t *testing.T, backend string) {
		m := harness.Up(t, harness.Options{
			Backend: backend, Manifests: db + harness.Pod("shop/web", "node-1"),
			Files: map[string]string{"namespace.yaml": harness.Namespace("shop", false)},
		})
		for _, port := range []uint16{denied, allowed, excluded} {
			m.Echo("shop/db", port)
		}
		m.Echo("node/node-1", denied)
		doomed := []*net.TCPConn{m.Dial("shop/web", m.Addr("shop/db", denied)), m.Dial("shop/web", m.Addr6("shop/db", denied))}
		spared := map[string]*net.TCPConn{
			"an allowed connection":  m.Dial("shop/web", m.Addr("shop/db", allowed)),
			"an excluded connection": m.Dial("shop/web", m.Addr("shop/db", excluded)),
			"the pod's own dial":     m.Dial("shop/db", m.Addr("node/node-1", denied)),
		}
		m.Apply("namespace.yaml", harness.Namespace("shop", true))
		m.WaitEnrolled("shop/db", true)
		m.WaitEnrolled("shop/web", true)
		m.Ctl("wait", "pod", "shop/db")
		spared["a tunnelled connection"] = m.Dial("shop/web", m.Addr("shop/db", denied))
		for _, conn := range doomed {
			expect.NoError(t, harness.Exchange(conn, 1, 64))
		}

		m.Apply("policy.yaml", policyDocument("AuthorizationPolicy", "shop/db",
			`{rules: [{from: [{source: {namespaces: [shop]}}]}, {to: [{operation: {ports: ["7002"]}}]}]}`))
		for _, conn := range doomed {
			expect.NoError(t, conn.SetReadDeadline(time.Now().Add(time.Minute)))
			_, err := conn.Read(make([]byte, 1))
			expect.Equal(t, "a denied connection", harness.Outcome(err), unix.ErrnoName(unix.ECONNRESET))
		}
		m.WaitLog(m.Node("node-2").Proxy, "older than the enrolment", "shop/db", "allow policies exist, but none allowed")
		for what, conn := range spared {
			if err := harness.Exchange(conn, 2, 64); err != nil {
				t.Errorf("%s: %v", what, err)
			}
		}
	})
}
