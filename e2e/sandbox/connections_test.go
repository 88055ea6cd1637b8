package sandbox_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"regexp"
	"strconv"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/ambientd/ambientd/e2e/sandbox/harness"
	"github.com/ambientd/ambientd/internal/sandbox"
	"github.com/ambientd/ambientd/internal/testkit/expect"
)

var webAndDB = harness.Namespace("shop", true) + harness.Pod("shop/web", "node-1") + harness.Pod("shop/db", "node-2")

func awaitMetric(m *harness.Mesh, node, name string, least, most float64) {
	m.Eventually(name+" on "+node, func() error {
		if got := m.Metric(node, name); got < least || got > most {
			return fmt.Errorf("got %v, want %v to %v", got, least, most)
		}
		return nil
	})
}

func liveHeap(m *harness.Mesh, node string) (size int) {
	profile := m.Get("proxy/"+node, sandbox.ProxyAdminURL+"/debug/pprof/heap?gc=1&debug=1")
	size, _ = strconv.Atoi(regexp.MustCompile(`# HeapAlloc = (\d+)`).FindStringSubmatch(profile)[1])
	return size
}

// vanish closes a connection without telling its peer.
func vanish(conn *net.TCPConn) error {
	raw, err := conn.SyscallConn()
	if err != nil {
		return err
	}
	var optionErr error
	err = raw.Control(func(fd uintptr) { optionErr = unix.SetsockoptInt(int(fd), unix.SOL_TCP, unix.TCP_REPAIR, 1) })
	return errors.Join(err, optionErr, conn.Close())
}

// Conntrack is made to forget a half-closed connection sooner than keepalive
// probes it, so nothing that the client does can reach the proxy.
func TestConnectionsOfVanishedClientsAreFreedAndIdleOnesSurvive(t *testing.T) {
	t.Parallel()
	const abandoned, healthy, closingPort = 5000, 20, 8081
	m := harness.Up(t, harness.Options{Manifests: webAndDB, Backend: "nftables", Proxy: sandbox.Program{Env: []string{
		"KEEPALIVE_TIME=3s", "KEEPALIVE_INTERVAL=1s", "KEEPALIVE_RETRIES=5", "POOL_UNUSED_RELEASE_TIMEOUT=1s", "ZTUNNEL_WORKER_THREADS=1", "RUST_LOG=warn",
	}}})
	m.Ctl("sandbox", "exec", "shop/web", "--", "sh", "-ec",
		"for state in close_wait fin_wait; do echo 1 >/proc/sys/net/netfilter/nf_conntrack_tcp_timeout_$state; done")
	m.Echo("shop/db", echoPort)
	m.Serve("shop/db", closingPort, func(*net.TCPConn) {})

	// These have a pod of their own, so that the storm of probes cannot cost them theirs.
	m.Apply("idle.yaml", harness.Pod("shop/idle", "node-1"))
	var idle []*net.TCPConn
	for range healthy {
		conn := m.Dial("shop/idle", m.Addr("shop/db", echoPort))
		if err := harness.Exchange(conn, 0, 16); err != nil {
			t.Fatal(err)
		}
		idle = append(idle, conn)
	}
	type usage struct {
		descriptors float64
		heap        int
	}
	baseline := map[string]usage{}
	for _, node := range []string{"node-1", "node-2"} {
		baseline[node] = usage{m.Metric(node, "process_open_fds"), liveHeap(m, node)}
	}

	clients, closing := make([]*net.TCPConn, abandoned), m.Addr("shop/db", closingPort)
	for i := range clients {
		clients[i] = m.Dial("shop/web", closing)
		if err := errors.Join(clients[i].SetKeepAlive(false), clients[i].SetDeadline(time.Now().Add(harness.Patience))); err != nil {
			t.Fatal(err)
		}
		if _, err := clients[i].Read(make([]byte, 1)); !errors.Is(err, io.EOF) {
			t.Fatalf("connection %d: %v", i, err)
		}
	}
	time.Sleep(1500 * time.Millisecond) // the clients' silence
	for _, conn := range clients {
		if err := vanish(conn); err != nil {
			t.Fatal(err)
		}
	}

	for node, before := range baseline {
		awaitMetric(m, node, "istio_tcp_sockets_open", healthy, healthy)
		awaitMetric(m, node, "process_open_fds", healthy, before.descriptors+2)
		m.Eventually("the heap of "+node, func() error {
			// A leak of 210 bytes for each connection would show.
			if now := liveHeap(m, node); now > before.heap+1<<20 {
				return fmt.Errorf("it has grown from %d to %d bytes", before.heap, now)
			}
			return nil
		})
	}
	for _, conn := range idle {
		if err := harness.Exchange(conn, 1, 16); err != nil {
			t.Fatalf("a healthy idle connection: %v", err)
		}
	}
}

// Conntrack keeps a half-closed connection for 60 seconds after its last packet.
func TestConnectionsAreProbedBeforeConntrackForgetsThem(t *testing.T) {
	t.Parallel()
	m := harness.Up(t, harness.Options{Manifests: webAndDB + harness.Pod("outside/legacy", "node-1"), Backend: "nftables"})
	m.Echo("shop/db", echoPort)
	for _, from := range []string{"shop/web", "outside/legacy"} {
		if err := harness.Exchange(m.Dial(from, m.Addr("shop/db", echoPort)), 0, 16); err != nil {
			t.Fatal(err)
		}
	}
	// An established socket, and the centiseconds left of its keepalive timer.
	keepalive := regexp.MustCompile(` 01 \S+ 02:(\S+)`)
	m.Eventually("the keepalive timers", func() error {
		var sockets string
		for _, pod := range []string{"shop/web", "shop/db"} {
			sockets += m.Ctl("sandbox", "exec", pod, "--", "sh", "-c", "cat /proc/net/tcp*")
		}
		timers := keepalive.FindAllStringSubmatch(sockets, -1)
		for _, timer := range timers {
			if left, err := strconv.ParseInt(timer[1], 16, 64); err != nil || left >= 60*100 {
				t.Fatalf("a socket is next probed in %d seconds:\n%s", left/100, sockets)
			}
		}
		// The proxies have two sockets in web and four in db, and the applications three.
		if len(timers) < 9 {
			return fmt.Errorf("too few run:\n%s", sockets)
		}
		return nil
	})
}

func TestClientsSeeNoFailureWhenABackendExitsBeforeItIsRemoved(t *testing.T) {
	t.Parallel()
	m := harness.Up(t, harness.Options{
		Manifests: webAndDB + harness.Service("shop/db", "10.96.0.7", 80, echoPort),
		Files:     map[string]string{"old.yaml": harness.Pod("shop/old", "node-2", "app=db")},
	})
	m.Echo("shop/db", echoPort)
	old := m.Listen("shop/old", echoPort)

	// The old backend finishes the connections that it has before it exits.
	var inFlight sync.RWMutex
	var served, servedByOld atomic.Int64
	var running sync.WaitGroup
	ctx, stop := context.WithCancel(t.Context())
	defer func() { stop(); running.Wait(); old.Close() }()
	go func() {
		for conn, err := old.Accept(); err == nil; conn, err = old.Accept() {
			_, _ = io.CopyN(conn, conn, 64)
			conn.Close()
			servedByOld.Add(1)
		}
	}()
	for range 4 {
		running.Go(func() {
			for ; ctx.Err() == nil; time.Sleep(5 * time.Millisecond) {
				inFlight.RLock()
				err := m.Ping("shop/web", "10.96.0.7:80")
				inFlight.RUnlock()
				if served.Add(1); err != nil {
					t.Errorf("a client saw: %v", err)
				}
			}
		})
	}
	awaitMore := func(count *atomic.Int64) {
		goal := count.Load() + 20
		m.Eventually("more connections", func() error {
			if count.Load() < goal {
				return errors.New("too few")
			}
			return nil
		})
	}
	awaitMore(&servedByOld)
	inFlight.Lock()
	old.Close()
	inFlight.Unlock()
	awaitMetric(m, "node-1", "ambientd_proxy_connect_retries_total", 20, 1e9)
	m.Remove("old.yaml")
	awaitMore(&served)
}

func TestANewPodsConnectionsWaitForItsIdentityAndPolicy(t *testing.T) {
	t.Parallel()
	const policies = `---
apiVersion: security.istio.io/v1
kind: AuthorizationPolicy
metadata: {namespace: shop, name: only-new}
spec: {selector: {matchLabels: {app: db}}, rules: [{from: [{source: {serviceAccounts: [shop/new, shop/impatient]}}]}]}
`
	m := harness.Up(t, harness.Options{
		Manifests: webAndDB + policies + harness.Pod("outside/legacy", "node-1"),
		// This is longer than the 5 seconds that ztunnel waits.
		NodeProxy: map[string]sandbox.Program{"node-2": {Env: []string{"WORKLOAD_WAIT_TIMEOUT=6s"}}, "node-1": {Env: []string{"WORKLOAD_WAIT_TIMEOUT=10m"}}},
	})
	db, legacy := m.Echo("shop/db", echoPort), m.Echo("outside/legacy", echoPort)
	if err := m.Stop(t.Context(), sandbox.Control, ""); err != nil {
		t.Fatal(err)
	}
	m.Apply("new.yaml", harness.Pod("shop/new", "node-1")+harness.Pod("shop/impatient", "node-2")+`---
apiVersion: security.istio.io/v1
kind: PeerAuthentication
metadata: {namespace: shop, name: new}
spec: {selector: {matchLabels: {app: new}}, mtls: {mode: STRICT}}
`)
	newcomer := m.Echo("shop/new", echoPort)
	tunnelled := dialLater(t.Context(), t, m, "shop/new", m.Addr("shop/db", echoPort))
	plain := dialLater(t.Context(), t, m, "shop/new", m.Addr("outside/legacy", echoPort))
	denied := dialLater(t.Context(), t, m, "outside/legacy", m.Addr("shop/new", echoPort))

	if err := m.Ping("shop/impatient", m.Addr("shop/db", echoPort)); !errors.Is(err, syscall.ECONNREFUSED) {
		t.Errorf("after the wait's limit: %v", err)
	}
	m.WaitLog(m.Node("node-2").Proxy, "the control plane has not sent the record of pod shop/impatient")
	if n := len(db.Clients()) + len(legacy.Clients()); n > 0 {
		t.Errorf("%d connections left a pod that has no identity yet", n)
	}

	m.Restart(sandbox.Control, sandbox.RestartOptions{})
	for _, connected := range []func() (net.Conn, error){tunnelled, plain} {
		conn, err := connected()
		expect.NoError(t, err)
		expect.NoError(t, harness.Exchange(conn, 1, 100))
	}
	if _, err := denied(); !errors.Is(err, syscall.ECONNREFUSED) || len(newcomer.Clients()) > 0 {
		t.Errorf("plaintext got in ahead of the pod's policy: %v", err)
	}
}

func TestStalledConnectionsHoldBackNoNeighbourAndResumeIntact(t *testing.T) {
	t.Parallel()
	const stalled, bulkPort, window, endless = 8, 8081, 4 << 20, 64 << 20
	m := harness.Up(t, harness.Options{Manifests: webAndDB, Proxy: sandbox.Program{Env: []string{"ZTUNNEL_WORKER_THREADS=1", "HTTP2_PING_INTERVAL=50ms"}}})
	m.Echo("shop/db", echoPort)
	listener, small := m.Listen("shop/db", bulkPort), m.Dial("shop/web", m.Addr("shop/db", echoPort))

	var senders, receivers [stalled]*net.TCPConn
	var sent [stalled]int64
	var filling sync.WaitGroup
	for i := range stalled {
		senders[i] = m.Dial("shop/web", m.Addr("shop/db", bulkPort))
		conn, err := listener.AcceptTCP()
		if err != nil {
			t.Fatal(err)
		}
		defer conn.Close()
		receivers[i] = conn
		filling.Go(func() {
			var err error
			source := harness.Stream(uint64(i))
			for n := int64(0); err == nil && sent[i] < endless; sent[i] += n {
				_ = senders[i].SetWriteDeadline(time.Now().Add(time.Second))
				n, err = io.CopyN(senders[i], source, 32<<10)
			}
			if !errors.Is(err, os.ErrDeadlineExceeded) {
				t.Errorf("after %d bytes that nobody read: %v", sent[i], err)
			}
		})
	}
	filling.Wait()

	for round := range uint64(200) {
		if err := harness.Exchange(small, round, 100); err != nil {
			t.Fatalf("beside the stalled connections: %v", err)
		}
	}
	if got := m.Metric("node-1", "ambientd_proxy_connections"); got != stalled+2 {
		t.Errorf("%v connections and tunnels, so they share none", got)
	}
	if got := m.Metric("node-1", "ambientd_proxy_buffered_bytes") + m.Metric("node-2", "ambientd_proxy_buffered_bytes"); got > stalled*window {
		t.Errorf("the proxies hold %v bytes", got)
	}

	for i := range stalled {
		want := make([]byte, sent[i])
		_, _ = harness.Stream(uint64(i)).Read(want)
		err := errors.Join(senders[i].CloseWrite(), receivers[i].SetDeadline(time.Now().Add(harness.Patience)))
		got, readErr := io.ReadAll(receivers[i])
		if err := errors.Join(err, readErr); err != nil || !bytes.Equal(got, want) {
			t.Errorf("connection %d delivered %d bytes for %d, or other ones: %v", i, len(got), len(want), err)
		}
	}
	awaitMetric(m, "node-2", "ambientd_proxy_buffered_bytes", 0, 0)
}
