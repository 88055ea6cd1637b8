package sandbox_test

import (
	"bytes"
	"fmt"
	"io"
	"net"
	"net/netip"
	"testing"

	"golang.org/x/sync/errgroup"

	"github.com/ambientd/ambientd/e2e/sandbox/harness"
	"github.com/ambientd/ambientd/internal/sandbox"
)

const (
	echoPort  = 7000
	hbonePort = 15008
)

// shopPods has two pods on one node, a third on another, and one that is never
// in the mesh.
func shopPods() string {
	return harness.Pod("shop/web", "node-1") + harness.Pod("shop/cache", "node-1") + harness.Pod("shop/db", "node-2") +
		harness.Pod("legacy/billing", "node-2")
}

// crossing is how a message travelled through a pod's interface.
type crossing struct{ readable, tunnelled bool }

var (
	inTunnel = crossing{tunnelled: true}
	inClear  = crossing{readable: true}
)

// checkCrossing sends a message on a new connection to an echo server, and
// checks how it left the client's pod and whom the server took it to be from.
func checkCrossing(t *testing.T, m *harness.Mesh, from, to string, server *harness.Server, version int, want crossing) {
	t.Helper()
	m = m.For(t)
	tap, message := m.Tap(from), []byte("a message that nobody else should read")
	defer tap.Close()
	destination := m.IP(to, version)
	conn := m.Dial(from, netip.AddrPortFrom(destination, echoPort).String())
	defer conn.Close()
	if _, err := conn.Write(message); err != nil {
		t.Fatal(err)
	}
	if err := conn.CloseWrite(); err != nil {
		t.Fatal(err)
	}
	if echoed, err := io.ReadAll(conn); err != nil || !bytes.Equal(echoed, message) {
		t.Fatalf("%s echoed %q, %v", to, echoed, err)
	}
	segments, err := tap.Segments()
	if err != nil {
		t.Fatal(err)
	}
	var got crossing
	for _, segment := range segments {
		got.readable = got.readable || bytes.Contains(segment.Payload, message)
		got.tunnelled = got.tunnelled || segment.To == netip.AddrPortFrom(destination, hbonePort) && len(segment.Payload) > len(message)
	}
	// A message in the clear may pass beside the last words of an old tunnel.
	if got.readable != want.readable || want.tunnelled && !got.tunnelled {
		t.Errorf("from %s to %s the message went %+v, want %+v", from, to, got, want)
	}
	clients := server.Clients()
	if got, want := clients[len(clients)-1].Addr(), m.IP(from, version); got != want {
		t.Errorf("%s saw the client as %s, want %s", to, got, want)
	}
}

// checkEveryPath runs a mesh whose nodes have the given proxies through every
// kind of path.
func checkEveryPath(t *testing.T, proxies map[string]sandbox.Program, bulk int64) {
	m := harness.Up(t, harness.Options{Manifests: harness.Namespace("shop", true) + shopPods(), NodeProxy: proxies})
	servers := map[string]*harness.Server{}
	for _, pod := range m.Info().Pods {
		servers[pod.Name] = m.Echo(pod.Name, echoPort)
	}
	for _, path := range []struct {
		name, from, to string
		want           crossing
	}{
		{"across nodes", "shop/web", "shop/db", inTunnel},
		{"across nodes and back", "shop/db", "shop/web", inTunnel},
		{"on one node", "shop/web", "shop/cache", inTunnel},
		{"out of the mesh", "shop/web", "legacy/billing", inClear},
		{"into the mesh", "legacy/billing", "shop/web", inClear},
	} {
		for _, version := range []int{4, 6} {
			t.Run(fmt.Sprintf("%s over IPv%d", path.name, version), func(t *testing.T) {
				checkCrossing(t, m, path.from, path.to, servers[path.to], version, path.want)
			})
		}
	}

	t.Run("both proxies know both identities", func(t *testing.T) {
		m := m.For(t)
		for node, reporter := range map[string]string{"node-1": "source", "node-2": "destination"} {
			m.Eventually("the "+reporter+"'s report", func() error {
				if n := m.Metric(node, "istio_tcp_connections_opened_total", "reporter="+reporter,
					"source_principal=spiffe://cluster.local/ns/shop/sa/web",
					"destination_principal=spiffe://cluster.local/ns/shop/sa/db"); n != 2 {
					return fmt.Errorf("it counts %v connections, want 2", n)
				}
				return nil
			})
		}
	})

	t.Run("the server may speak first", func(t *testing.T) {
		m := m.For(t)
		m.Serve("shop/db", 25, func(conn *net.TCPConn) { fmt.Fprint(conn, "220 ready") })
		if greeting, err := io.ReadAll(m.Dial("shop/web", m.Addr("shop/db", 25))); string(greeting) != "220 ready" || err != nil {
			t.Errorf("read %q, %v", greeting, err)
		}
	})

	t.Run("a closed port ends the connection", func(t *testing.T) {
		m := m.For(t)
		if err := m.Ping("shop/web", m.Addr("shop/db", 9)); err == nil {
			t.Error("a port without a listener echoed")
		}
	})

	t.Run("bulk arrives intact over 50 connections", func(t *testing.T) {
		const connections = 50
		m := m.For(t)
		var group errgroup.Group
		for i := range connections {
			from, to := "shop/web", "shop/db"
			if i%2 == 1 {
				from, to = to, from
			}
			conn := m.Dial(from, m.Addr(to, echoPort))
			group.Go(func() error { return harness.Exchange(conn, uint64(i), bulk/connections) })
		}
		if err := group.Wait(); err != nil {
			t.Error(err)
		}
	})
}

func TestEveryPathThroughOurProxies(t *testing.T) {
	t.Parallel()
	checkEveryPath(t, nil, 1e9)
}

func TestEveryPathWithZtunnelAsTheProxy(t *testing.T) {
	t.Parallel()
	checkEveryPath(t, map[string]sandbox.Program{"node-1": harness.Ztunnel(t), "node-2": harness.Ztunnel(t)}, 50e6)
}

func TestEveryPathWithZtunnelAtTheFarEnd(t *testing.T) {
	t.Parallel()
	checkEveryPath(t, map[string]sandbox.Program{"node-2": harness.Ztunnel(t)}, 1e9)
}
