package sandbox_test

import (
	"net"
	"net/netip"
	"testing"

	"github.com/ambientd/ambientd/e2e/sandbox/harness"
	"github.com/ambientd/ambientd/internal/sandbox"
	"github.com/ambientd/ambientd/internal/testkit/expect"
	"github.com/ambientd/ambientd/internal/testkit/nstest"
)

// The client closes first, so each connection leaves a TIME_WAIT wherever the proxy has dialled.
func TestShortConnectionsTakeNoPortsFromTheServersPod(t *testing.T) {
	const ports = 100
	harness.OnEachBackend(t, func(t *testing.T, backend string) {
		m := harness.Up(t, harness.Options{Manifests: insideAndOut, Backend: backend})
		m.Shell("shop/db", "echo 40000 %d >/proc/sys/net/ipv4/ip_local_port_range", 40000+ports-1)
		m.Echo("shop/db", echoPort)
		m.Echo("legacy/db", echoPort)
		for _, from := range []string{"shop/web", "legacy/web"} {
			for i := range 5 * ports {
				if err := m.Ping(from, m.Addr("shop/db", echoPort)); err != nil {
					t.Fatalf("connection %d from %s: %v", i, from, err)
				}
			}
		}
		expect.NoError(t, m.Ping("shop/db", m.Addr("legacy/db", echoPort)))
	})
}

// Each connection comes from the very port that the proxy has used in the client's name for the one before.
func TestAPlaintextClientCanUseThePortsOfTheProxysDials(t *testing.T) {
	harness.OnEachBackend(t, func(t *testing.T, backend string) {
		m := harness.Up(t, harness.Options{Manifests: insideAndOut, Backend: backend})
		server := m.Echo("shop/db", echoPort)
		for _, version := range []int{4, 6} {
			var conns []net.Conn
			for port := uint16(1024); len(conns) < 20; {
				dialer := harness.Socket{}.Dialer(m.Sandbox, "legacy/web")
				dialer.LocalAddr = net.TCPAddrFromAddrPort(netip.AddrPortFrom(m.IP("legacy/web", version), port))
				conn, err := dialer.DialContext(t.Context(), "tcp", meshRoutes[2].address(m, version, echoPort))
				expect.NoError(t, err)
				defer conn.Close()
				expect.NoError(t, harness.Exchange(conn, uint64(port), 100))
				seen := server.Clients()
				conns, port = append(conns, conn), seen[len(seen)-1].Port()
				expect.Equal(t, "the client's address", seen[len(seen)-1].Addr(), m.IP("legacy/web", version))
			}
			for i, conn := range conns {
				if err := harness.Exchange(conn, uint64(i), 100_000); err != nil {
					t.Fatalf("the connection from %s: %v", conn.LocalAddr(), err)
				}
			}
		}
	})
}

// The kernel picks a port that is free for one destination, so a busy client soon has one port for two.
func TestAClientCanUseOnePortForTwoOfAServers(t *testing.T) {
	harness.OnEachBackend(t, func(t *testing.T, backend string) {
		m := harness.Up(t, harness.Options{Manifests: insideAndOut, Backend: backend})
		for _, server := range []string{"shop/db", "legacy/db"} {
			m.Echo(server, echoPort)
			m.Echo(server, echoPort+1)
		}
		for i, r := range meshRoutes {
			for _, version := range []int{4, 6} {
				shareAPort(t, m, r, version, uint16(20000+i))
			}
		}
	})
}

// istio-cni leaves early demultiplexing on.
func TestTheProxyAloneLetsAClientUseOnePortForTwo(t *testing.T) {
	t.Parallel()
	if nstest.KernelBefore(6, 7) {
		t.Skip("needs Linux 6.7")
	}
	m := harness.Up(t, harness.Options{Manifests: insideAndOut, Backend: "nftables"})
	m.Echo("shop/db", echoPort)
	m.Echo("shop/db", echoPort+1)
	expect.NoError(t, m.Stop(t.Context(), sandbox.Agent, m.Pod("shop/db").Node))
	m.Shell("shop/db", "echo 1 >/proc/sys/net/ipv4/ip_early_demux")
	for _, version := range []int{4, 6} {
		shareAPort(t, m, meshRoutes[2], version, 20000)
	}
}

func shareAPort(t *testing.T, m *harness.Mesh, r route, version int, port uint16) {
	var conns []net.Conn
	for _, to := range []uint16{echoPort, echoPort + 1} {
		dialer := harness.Socket{ReuseAddress: true}.Dialer(m.Sandbox, r.from)
		dialer.LocalAddr = net.TCPAddrFromAddrPort(netip.AddrPortFrom(m.IP(r.from, version), port))
		conn, err := dialer.DialContext(t.Context(), "tcp", r.address(m, version, to))
		expect.NoError(t, err)
		defer conn.Close()
		expect.NoError(t, harness.Exchange(conn, 0, 10))
		conns = append(conns, conn)
	}
	for i, conn := range conns {
		if err := harness.Exchange(conn, uint64(i), 100_000); err != nil {
			t.Fatalf("from %s to %s: %v", conn.LocalAddr(), conn.RemoteAddr(), err)
		}
	}
}
