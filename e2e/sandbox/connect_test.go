package sandbox_test

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/ambientd/ambientd/e2e/sandbox/harness"
	"github.com/ambientd/ambientd/internal/sandbox"
	"github.com/ambientd/ambientd/internal/testkit/expect"
)

// insideAndOut has a client and a server in the mesh, and the same outside it.
var insideAndOut = webAndDB + harness.Pod("legacy/web", "node-1") + harness.Pod("legacy/db", "node-2")

// route is a client and its server.
type route struct{ from, to string }

var (
	plainRoute = route{"legacy/web", "legacy/db"}
	// meshRoutes lead through a tunnel, out of the mesh and into it.
	meshRoutes = []route{{"shop/web", "shop/db"}, {"shop/web", "legacy/db"}, {"legacy/web", "shop/db"}}
)

func (r route) address(m *harness.Mesh, version int, port uint16) string {
	return netip.AddrPortFrom(m.IP(r.to, version), port).String()
}

// connectWithin returns how a connect has ended after so long.
func connectWithin(ctx context.Context, m *harness.Mesh, limit time.Duration, from, address string) string {
	ctx, cancel := context.WithTimeout(ctx, limit)
	defer cancel()
	conn, err := m.Sandbox.Dial(ctx, from, "tcp", address)
	if err == nil {
		conn.Close()
	}
	return harness.Outcome(err)
}

func TestConnectFailsAsTheNetworkMakesIt(t *testing.T) {
	harness.Needs(t, "nft")
	harness.OnEachBackend(t, func(t *testing.T, backend string) {
		m := harness.Up(t, harness.Options{Manifests: insideAndOut, Backend: backend})
		// A kernel sends only a few ICMP errors a second to one host.
		m.Shell("node/node-2", "echo 0 >/proc/sys/net/ipv4/icmp_ratelimit; echo 0 >/proc/sys/net/ipv6/icmp/ratelimit")
		for _, rule := range []string{
			"accept", "drop", "reject with tcp reset", "reject with icmpx port-unreachable",
			"reject with icmpx host-unreachable", "reject with icmpx no-route", "reject with icmpx admin-prohibited",
		} {
			m.Nft("node/node-2", "table inet t; delete table inet t; table inet t { chain c { type filter hook forward priority 0; tcp flags syn %s; }; }", rule)
			// A tunnel that is open would pass the rule.
			m.Restart(sandbox.Proxy, sandbox.RestartOptions{Node: "node-1", Kill: true})
			limit := harness.Patience
			if rule == "drop" {
				limit = 1500 * time.Millisecond
			}
			var connecting sync.WaitGroup
			for _, version := range []int{4, 6} {
				plain := plainRoute.address(m, version, echoPort)
				for _, r := range meshRoutes {
					address := r.address(m, version, echoPort)
					connecting.Go(func() {
						got := connectWithin(t.Context(), m, limit, r.from, address)
						if want := connectWithin(t.Context(), m, limit, plainRoute.from, plain); got != want || got == harness.OK {
							t.Errorf("%s, from %s to %s: %s, and without the mesh %s", rule, r.from, address, got, want)
						}
					})
				}
			}
			connecting.Wait()
		}
	})
}

func TestWhatTheMeshWillNotCarryIsRefused(t *testing.T) {
	const denial = `---
apiVersion: security.istio.io/v1
kind: AuthorizationPolicy
metadata: {namespace: shop, name: nobody}
spec: {}
`
	harness.OnEachBackend(t, func(t *testing.T, backend string) {
		m := harness.Up(t, harness.Options{Manifests: insideAndOut + denial + harness.Service("shop/empty", "10.96.0.9", 80, 80), Backend: backend})
		server := m.Echo("shop/db", echoPort)
		for _, dial := range [][2]string{
			{"shop/web", "10.96.0.9:80"},
			{"shop/web", m.Addr("shop/db", echoPort)}, {"shop/web", m.Addr6("shop/db", echoPort)},
			{"legacy/web", m.Addr("shop/db", echoPort)}, {"legacy/web", m.Addr6("shop/db", echoPort)},
		} {
			expect.Equal(t, fmt.Sprint(dial), connectWithin(t.Context(), m, harness.Patience, dial[0], dial[1]), "ECONNREFUSED")
		}
		expect.Equal(t, "connections that the server saw", len(server.Clients()), 0)
	})
}

// This is what libpq does with host=a,b, and nc -z with each of the two.
func TestAClientFailsOverFromADeadHostEveryTime(t *testing.T) {
	const tries = 200
	harness.OnEachBackend(t, func(t *testing.T, backend string) {
		m := harness.Up(t, harness.Options{Manifests: insideAndOut, Backend: backend})
		servers := map[string]*harness.Server{"shop/db": m.Echo("shop/db", echoPort), "legacy/db": m.Echo("legacy/db", echoPort)}
		for _, r := range meshRoutes {
			dead, live := m.Addr(r.to, echoPort+1), m.Addr(r.to, echoPort)
			for try := range tries {
				if _, err := m.TryDial(r.from, dead); !errors.Is(err, syscall.ECONNREFUSED) {
					t.Fatalf("%v, try %d: a closed port gave %v", r, try, err)
				}
				expect.NoError(t, m.Ping(r.from, live))
			}
		}
		expect.Equal(t, "connections that the servers saw", len(servers["shop/db"].Clients())+len(servers["legacy/db"].Clients()), tries*len(meshRoutes))
	})
}

// dialling counts the sockets in a pod that wait for an answer from the slow port.
func dialling(m *harness.Mesh, pod string) int {
	return strings.Count(m.Shell(pod, "cat /proc/net/tcp /proc/net/tcp6"), fmt.Sprintf(":%04X 02 ", slowPort))
}

func awaitDialling(m *harness.Mesh, pod string, want int) {
	m.Eventually("the dials in "+pod, func() error {
		if got := dialling(m, pod); got != want {
			return fmt.Errorf("there are %d, want %d", got, want)
		}
		return nil
	})
}

// dialLater connects in the background. The connection closes with the test.
func dialLater(ctx context.Context, t *testing.T, m *harness.Mesh, from, address string) (wait func() (net.Conn, error)) {
	ctx, cancel := context.WithTimeout(ctx, harness.Patience)
	wait = sync.OnceValues(func() (net.Conn, error) { return m.Sandbox.Dial(ctx, from, "tcp", address) })
	go wait() //nolint:errcheck // Whoever waits gets the error.
	t.Cleanup(func() {
		cancel()
		if conn, err := wait(); err == nil {
			conn.Close()
		}
	})
	return wait
}

func TestRetransmissionsMakeOneDialWhichEndsWithItsClient(t *testing.T) {
	harness.OnEachBackend(t, func(t *testing.T, backend string) {
		m := harness.Up(t, harness.Options{Manifests: insideAndOut, Backend: backend, Proxy: sandbox.Program{Env: []string{"CONNECT_TIMEOUT=1h"}}})
		stall(t, m, "shop/db")
		stall(t, m, "legacy/db")
		ctx, giveUp := context.WithCancel(t.Context())
		defer giveUp()
		for _, r := range meshRoutes {
			dialLater(ctx, t, m, r.from, m.Addr(r.to, slowPort))
		}
		awaitDialling(m, "shop/db", 2)
		time.Sleep(2500 * time.Millisecond) // two retransmissions
		expect.Equal(t, "dials in the server's pod", dialling(m, "shop/db"), 2)
		expect.Equal(t, "the application's two connects and the dial out of the mesh", dialling(m, "shop/web"), 3)
		giveUp()
		awaitDialling(m, "shop/db", 0)
		awaitDialling(m, "shop/web", 0)
	})
}

func TestSYNsBeyondThePodsLimitPassAtOnce(t *testing.T) {
	t.Parallel()
	const limit = 3
	m := harness.Up(t, harness.Options{Manifests: webAndDB, Proxy: sandbox.Program{Env: []string{"CONNECT_TIMEOUT=1h", fmt.Sprint("MAX_HELD_SYNS_PER_POD=", limit)}}})
	stall(t, m, "shop/db")
	m.Echo("shop/db", echoPort)
	for range limit {
		dialLater(t.Context(), t, m, "shop/web", m.Addr("shop/db", slowPort))
	}
	awaitDialling(m, "shop/db", limit)
	expect.NoError(t, m.Ping("shop/web", m.Addr("shop/db", echoPort)))
	expect.Equal(t, "times that the limit was reached", m.Metric("node-1", "ambientd_proxy_limit_reached_total", "limit=held_syns"), 1)
}

func TestStatusSaysWhenSYNsAreNotHeld(t *testing.T) {
	t.Parallel()
	m := harness.Up(t, harness.Options{Manifests: webAndDB, NodeProxy: map[string]sandbox.Program{"node-1": {Env: []string{"MAX_HELD_SYNS_PER_POD=0"}}}})
	m.Echo("shop/db", echoPort)
	expect.NoError(t, m.Ping("shop/web", m.Addr("shop/db", echoPort)))
	if err := m.Ping("shop/web", m.Addr("shop/db", echoPort+1)); !errors.Is(err, syscall.ECONNRESET) {
		t.Errorf("a closed port gave %v", err)
	}
	if status := m.Ctl("status"); !strings.Contains(status, "node node-1: SYNs are not held") {
		t.Errorf("status is silent about it:\n%s", status)
	}
}

func TestAConnectThatBeganBeforeItsPodExistedGoesByTunnel(t *testing.T) {
	t.Parallel()
	harness.Needs(t, "nft")
	const address = "10.244.2.77"
	m := harness.Up(t, harness.Options{Manifests: webAndDB, Proxy: sandbox.Program{Env: []string{"CONNECT_TIMEOUT=1h"}}})
	m.Nft("node/node-2", "table ip unassigned { chain c { type filter hook forward priority 0; ip daddr %s drop; }; }", address)
	connected := dialLater(t.Context(), t, m, "shop/web", fmt.Sprint(address, ":", slowPort))
	awaitDialling(m, "shop/web", 2)
	m.Apply("new.yaml", harness.Pod("shop/new", "node-2")+"status: {podIP: "+address+"}\n"+strictShop)
	m.Echo("shop/new", slowPort)
	m.WaitEnrolled("shop/new", true)
	m.Nft("node/node-2", "delete table ip unassigned")
	conn, err := connected()
	expect.NoError(t, err)
	expect.NoError(t, harness.Exchange(conn, 0, 100))
}
