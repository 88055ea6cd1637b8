package sandbox_test

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/ambientd/ambientd/e2e/sandbox/harness"
	"github.com/ambientd/ambientd/internal/ctl/traffic"
	"github.com/ambientd/ambientd/internal/sandbox"
	"github.com/ambientd/ambientd/internal/sys/pace"
	"github.com/ambientd/ambientd/internal/sys/rawfd"
	"github.com/ambientd/ambientd/internal/testkit/expect"
	"github.com/ambientd/ambientd/internal/testkit/setup"
)

const slowPort = 8000

// stall makes a port whose backlog is full, so that a dial to it hangs.
func stall(t *testing.T, m *harness.Mesh, pod string) (l *net.TCPListener) {
	l = m.Listen(pod, slowPort)
	expect.NoError(t, rawfd.Use(l, func(fd int) error { return unix.Listen(fd, 0) }))
	m.Dial(pod, fmt.Sprint("127.0.0.1:", slowPort))
	return l
}

// keepKnocking leaves a new connection waiting on an address five times a second.
func keepKnocking(t *testing.T, m *harness.Mesh, from, address string) {
	setup.Start(t, func(ctx context.Context) error {
		for range 500 {
			dialLater(ctx, t, m, from, address)
			if !pace.Sleep(ctx, 200*time.Millisecond) {
				break
			}
		}
		return nil
	})
}

func TestAnUpgradeBesideARetriedSlowPortCostsNoConnection(t *testing.T) {
	for name, next := range map[string]func(*testing.T) sandbox.Program{
		"upgrade":  func(*testing.T) sandbox.Program { return sandbox.Program{} },
		"rollback": releasedProxy,
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			program := next(t)
			m := harness.Up(t, harness.Options{Manifests: upgradeMesh})
			m.Echo("shop/db", upgradeEcho)
			var healthy []*net.TCPConn
			for range 20 {
				conn := m.Dial("shop/web", m.Addr("shop/db", upgradeEcho))
				expect.NoError(t, harness.Exchange(conn, 0, 16))
				healthy = append(healthy, conn)
			}
			stall(t, m, "shop/db")
			keepKnocking(t, m, "shop/web", m.Addr("shop/db", slowPort))
			m.Eventually("requests without an answer", func() error {
				if n := m.Metric("node-2", "ambientd_proxy_connections"); n < 25 {
					return fmt.Errorf("the server's proxy has %v connections", n)
				}
				return nil
			})
			for _, node := range []string{"node-2", "node-1"} {
				m.Restart(sandbox.Proxy, sandbox.RestartOptions{Node: node, Program: &program})
				for i, conn := range healthy {
					if err := harness.Exchange(conn, uint64(i), 100); err != nil {
						t.Fatalf("connection %d, after the proxy of %s was replaced: %v", i, node, err)
					}
				}
			}
		})
	}
}

func TestClientsOfASlowPortReachItOnceAfterAnUpgrade(t *testing.T) {
	t.Parallel()
	m := harness.Up(t, harness.Options{Manifests: upgradeMesh, Proxy: sandbox.Program{Env: []string{"CONNECT_TIMEOUT=10m"}}})
	listeners := map[string]*net.TCPListener{"shop/db": stall(t, m, "shop/db"), "outside/legacy": stall(t, m, "outside/legacy")}
	// Through a tunnel, in plaintext into the mesh, and as plain TCP out of it.
	paths := [][2]string{{"shop/web", "shop/db"}, {"outside/legacy", "shop/db"}, {"shop/web", "outside/legacy"}}
	var clients sync.WaitGroup
	var released atomic.Bool
	for i, path := range paths {
		connected := dialLater(t.Context(), t, m, path[0], m.Addr(path[1], slowPort))
		clients.Go(func() {
			conn, err := connected()
			if err == nil && !released.Load() {
				err = errors.New("connect succeeded while the backlog was full")
			} else if err == nil {
				err = harness.Exchange(conn, uint64(i), 1000)
			}
			if err != nil {
				t.Errorf("%v: %v", path, err)
			}
		})
	}
	awaitDialling(m, "shop/db", 2)
	for range 2 {
		m.Restart(sandbox.Proxy, sandbox.RestartOptions{})
	}
	released.Store(true)
	var accepted atomic.Int32
	for _, l := range listeners {
		expect.NoError(t, rawfd.Use(l, func(fd int) error { return unix.Listen(fd, 16) }))
		expect.Must(l.Accept()).Close() // the one that filled the backlog
		go func() {
			for conn, err := l.Accept(); err == nil; conn, err = l.Accept() {
				accepted.Add(1)
				go func() { _, _ = io.Copy(conn, conn); conn.Close() }()
			}
		}()
	}
	clients.Wait()
	expect.Equal(t, "connections that the servers saw", int(accepted.Load()), len(paths))
}

func TestCountersAndTopCarryOnAcrossUpgrades(t *testing.T) {
	t.Parallel()
	m := harness.Up(t, harness.Options{Manifests: upgradeMesh})
	m.Echo("shop/db", upgradeEcho)
	var conns []*net.TCPConn
	for range 5 {
		conns = append(conns, m.Dial("shop/web", m.Addr("shop/db", upgradeEcho)))
		expect.NoError(t, harness.Exchange(conns[len(conns)-1], 0, 1000))
	}
	want := func(open, bytes float64) {
		t.Helper()
		m.Eventually("the counters", func() error {
			for _, node := range []string{"node-1", "node-2"} {
				for name, want := range map[string]float64{
					"connections_opened_total": 5, "connections_closed_total": 5 - open, "sockets_open": open,
					"received_bytes_total": bytes, "sent_bytes_total": bytes,
				} {
					if got := m.Metric(node, "istio_tcp_"+name); got != want {
						return fmt.Errorf("%s of %s is %v, want %v", name, node, got, want)
					}
				}
			}
			return nil
		})
		var flows []traffic.Flow
		expect.NoError(t, json.Unmarshal([]byte(m.Ctl("top", "-A", "--interval=100ms", "-o", "json")), &flows))
		pair := traffic.Pair{Source: "shop/web", Destination: "shop/db", Security: traffic.MTLS}
		if !slices.Equal(flows, []traffic.Flow{{Pair: pair, Open: open, Connections: 5, BytesUp: bytes, BytesDown: bytes}}) {
			t.Errorf("top shows %+v, want %v open of 5, and %v bytes", flows, open, bytes)
		}
	}
	expect.NoError(t, errors.Join(conns[0].Close(), conns[1].Close()))
	want(3, 5000)
	m.Restart(sandbox.Proxy, sandbox.RestartOptions{})
	want(3, 5000)
	expect.NoError(t, errors.Join(harness.Exchange(conns[2], 1, 500), conns[2].Close()))
	want(2, 5500)
	m.Restart(sandbox.Proxy, sandbox.RestartOptions{})
	want(2, 5500)
}
