package sandbox_test

import (
	"context"
	"errors"
	"fmt"
	"hash/crc32"
	"io"
	"net"
	"os"
	"path/filepath"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/ambientd/ambientd/e2e/sandbox/harness"
	"github.com/ambientd/ambientd/internal/sandbox"
)

const (
	upgradeEcho, upgradeDownload = 8080, 8081
	downloadSize                 = 12 << 20
)

var upgradeMesh = harness.Namespace("shop", true) + harness.Namespace("outside", false) +
	harness.Pod("shop/web", "node-1") + harness.Pod("shop/db", "node-2") + harness.Pod("outside/legacy", "node-1") + harness.Pod("shop/cache", "node-1")

// upgradeLoad is traffic of every kind that a handover has to move.
type upgradeLoad struct {
	t       *testing.T
	idle    []*net.TCPConn
	stalled []*net.TCPConn // half-closed, with a reply that waits in the proxies
	stop    context.CancelFunc
	running sync.WaitGroup
	// exchanges and dials count the progress of busy and of new connections.
	exchanges, dials atomic.Int64
}

func startUpgradeLoad(t *testing.T, m *harness.Mesh, connections int) *upgradeLoad {
	for _, pod := range []string{"shop/web", "shop/db", "outside/legacy", "shop/cache"} {
		m.Echo(pod, upgradeEcho)
		m.Serve(pod, upgradeDownload, func(conn *net.TCPConn) {
			_, _ = io.Copy(io.Discard, conn)
			_, _ = io.CopyN(conn, harness.Stream(1), downloadSize)
		})
	}
	// Tunnels in both directions, plain TCP out of the mesh, plaintext into it, and joined sockets.
	paths := [][2]string{{"shop/web", "shop/db"}, {"shop/db", "shop/web"}, {"shop/web", "outside/legacy"}, {"outside/legacy", "shop/db"}, {"shop/web", "shop/cache"}}
	ctx, stop := context.WithCancel(t.Context())
	load := &upgradeLoad{t: t, stop: stop}
	t.Cleanup(func() { stop(); load.running.Wait() })
	repeat := func(what string, pause time.Duration, count *atomic.Int64, step func(round uint64) error) {
		load.running.Go(func() {
			for round := uint64(0); ctx.Err() == nil; round++ {
				if err := step(round); err != nil {
					t.Errorf("%s, round %d: %v", what, round, err)
					return
				}
				count.Add(1)
				time.Sleep(pause)
			}
		})
	}
	for _, path := range paths {
		from, echo := path[0], m.Addr(path[1], upgradeEcho)
		for i := range connections / 4 {
			conn := m.Dial(from, echo)
			if err := harness.Exchange(conn, 0, 16); err != nil {
				t.Fatal(err)
			}
			if i >= 6 {
				load.idle = append(load.idle, conn)
				continue
			}
			size := int64(100) << (2 * i)
			repeat(fmt.Sprint("busy connection ", path), 5*time.Millisecond, &load.exchanges, func(round uint64) error { return harness.Exchange(conn, round, size) })
		}
		repeat(fmt.Sprint("new connection ", path), 5*time.Millisecond, &load.dials, func(uint64) error { return m.Ping(from, echo) })
		conn := m.Dial(from, m.Addr(path[1], upgradeDownload))
		if err := conn.CloseWrite(); err != nil {
			t.Fatal(err)
		}
		load.stalled = append(load.stalled, conn)
	}
	return load
}

func (l *upgradeLoad) finish() {
	l.stop()
	l.running.Wait()
	for i, conn := range l.idle {
		if err := harness.Exchange(conn, uint64(i), 100); err != nil {
			l.t.Fatalf("idle connection %d: %v", i, err)
		}
	}
	want := crc32.NewIEEE()
	_, _ = io.CopyN(want, harness.Stream(1), downloadSize)
	for i, conn := range l.stalled {
		got := crc32.NewIEEE()
		_ = conn.SetDeadline(time.Now().Add(harness.Patience))
		if n, err := io.Copy(got, conn); err != nil || got.Sum32() != want.Sum32() {
			l.t.Errorf("stalled download %d: %d bytes with checksum %08x, want %08x: %v", i, n, got.Sum32(), want.Sum32(), err)
		}
	}
	l.t.Logf("%d exchanges on busy connections, and %d new connections", l.exchanges.Load(), l.dials.Load())
	if l.exchanges.Load() == 0 || l.dials.Load() == 0 {
		l.t.Error("the load made no progress")
	}
}

func TestAThousandConnectionsSurviveTwentyUpgradesOfBothEnds(t *testing.T) {
	m := harness.Up(t, harness.Options{Manifests: upgradeMesh})
	load := startUpgradeLoad(t, m, 1000)
	for range 20 {
		m.Restart(sandbox.Proxy, sandbox.RestartOptions{})
	}
	for _, node := range []string{"node-1", "node-2"} {
		if n := m.Metric(node, "ambientd_proxy_handover_adopted_total"); n < 750 {
			t.Errorf("the last proxy on %s adopted %v connections, want 750 or more", node, n)
		}
	}
	load.finish()

	// The access log has the whole life of a connection that moved.
	for _, conn := range load.stalled {
		conn.Close()
	}
	m.WaitLog(m.Node("node-1").Proxy, "connection complete", `dst.workload="db"`, fmt.Sprint("bytes_recv=", downloadSize))

	// Policy still reaches it too.
	m.Apply("deny.yaml", "{apiVersion: security.istio.io/v1, kind: AuthorizationPolicy, metadata: {name: nothing, namespace: shop}, spec: {}}")
	for _, conn := range []*net.TCPConn{load.idle[0], load.idle[len(load.idle)-1]} {
		_ = conn.SetDeadline(time.Now().Add(harness.Patience))
		if _, err := conn.Read(make([]byte, 1)); !errors.Is(err, syscall.ECONNRESET) {
			t.Errorf("a moved connection that policy now denies: %v, want a reset", err)
		}
	}
}

func TestConnectionsToZtunnelSurviveTwentyUpgrades(t *testing.T) {
	m := harness.Up(t, harness.Options{Manifests: upgradeMesh, NodeProxy: map[string]sandbox.Program{"node-2": harness.Ztunnel(t)}})
	load := startUpgradeLoad(t, m, 1000)
	for range 20 {
		m.Restart(sandbox.Proxy, sandbox.RestartOptions{Node: "node-1"})
	}
	load.finish()
}

func TestRestartingTheAgentOrControlDisturbsNoConnection(t *testing.T) {
	m := harness.Up(t, harness.Options{Manifests: upgradeMesh})
	load := startUpgradeLoad(t, m, 40)
	for _, part := range []sandbox.Part{sandbox.Agent, sandbox.Control} {
		for _, kill := range []bool{false, true} {
			m.Restart(part, sandbox.RestartOptions{Kill: kill})
		}
	}
	load.finish()
}

func TestAKilledProxyFailsClosedUntilItIsBack(t *testing.T) {
	m := harness.Up(t, harness.Options{Manifests: upgradeMesh})
	servers := map[string]*harness.Server{}
	for _, pod := range []string{"shop/web", "shop/db", "outside/legacy"} {
		servers[pod] = m.Echo(pod, upgradeEcho)
	}
	paths := [][2]string{{"shop/web", "shop/db"}, {"shop/db", "shop/web"}, {"shop/web", "outside/legacy"}, {"outside/legacy", "shop/web"}}
	var open []*net.TCPConn
	for _, path := range paths {
		open = append(open, m.Dial(path[0], m.Addr(path[1], upgradeEcho)))
		if err := harness.Exchange(open[len(open)-1], 0, 16); err != nil {
			t.Fatal(err)
		}
	}
	if err := m.Stop(t.Context(), sandbox.Proxy, "node-1"); err != nil {
		t.Fatal(err)
	}
	for i, path := range paths {
		_ = open[i].SetDeadline(time.Now().Add(harness.Patience))
		if _, err := open[i].Read(make([]byte, 1)); !errors.Is(err, syscall.ECONNRESET) {
			t.Errorf("%v: the open connection saw %v, want a reset", path, err)
		}
		before := len(servers[path[1]].Clients())
		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		if conn, err := m.Sandbox.Dial(ctx, path[0], "tcp", m.Addr(path[1], upgradeEcho)); err == nil {
			_ = conn.SetDeadline(time.Now().Add(time.Second))
			_, _ = conn.Read(make([]byte, 1))
			conn.Close()
		}
		if cancel(); len(servers[path[1]].Clients()) != before {
			t.Errorf("%v: a connection got through with no proxy", path)
		}
	}
	start := time.Now()
	m.Restart(sandbox.Proxy, sandbox.RestartOptions{Node: "node-1"})
	for _, path := range paths {
		if err := m.Ping(path[0], m.Addr(path[1], upgradeEcho)); err != nil {
			t.Errorf("%v: the first connection after the proxy's return: %v", path, err)
		}
	}
	t.Logf("every path worked %s after the proxy was started", time.Since(start))
}

// releasedProxy returns the last release's proxy, or skips the test.
func releasedProxy(t *testing.T) sandbox.Program {
	dir := os.Getenv("RELEASED_DIR")
	if dir == "" {
		t.Skip("RELEASED_DIR is not set")
	}
	return sandbox.Program{Path: filepath.Join(dir, "bin/ambient-proxy")}
}

func TestAPodWithNATIsReachedAfterItsAgentIsRolledBack(t *testing.T) {
	t.Parallel()
	harness.Needs(t, "nft")
	agent := sandbox.Program{Path: filepath.Join(filepath.Dir(releasedProxy(t).Path), "ambientd")}
	m := harness.Up(t, harness.Options{Manifests: insideAndOut})
	m.Echo("shop/db", echoPort)
	m.Nft("shop/db", "table ip own { chain c { type nat hook prerouting priority -100; tcp dport 80 redirect to :%d; }; }", echoPort)
	m.Eventually("the redirected port", func() error { return m.Ping("shop/web", m.Addr("shop/db", 80)) })
	pairs := connectEach(t, m, meshRoutes)
	m.Restart(sandbox.Agent, sandbox.RestartOptions{Program: &agent})
	talkOnEach(t, "after the rollback", append(pairs, connectEach(t, m, meshRoutes)...))
}

func TestConnectionsSurviveAnUpgradeFromTheLastReleaseAndARollback(t *testing.T) {
	released := releasedProxy(t)
	m := harness.Up(t, harness.Options{Manifests: upgradeMesh, Proxy: released})
	load := startUpgradeLoad(t, m, 200)
	for _, next := range []sandbox.Program{{}, released, {}, released} {
		m.Restart(sandbox.Proxy, sandbox.RestartOptions{Program: &next})
		if n := m.Metric("node-1", "ambientd_proxy_handover_adopted_total"); n < 150 {
			t.Errorf("proxy %q adopted %v connections, want 150 or more", next.Path, n)
		}
	}
	load.finish()
}
