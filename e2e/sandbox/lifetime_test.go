package sandbox_test

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/ambientd/ambientd/e2e/sandbox/harness"
	"github.com/ambientd/ambientd/internal/sandbox"
	"github.com/ambientd/ambientd/internal/sys/pace"
	"github.com/ambientd/ambientd/internal/testkit/expect"
	"github.com/ambientd/ambientd/internal/testkit/setup"
)

// partitioned returns a connection whose tunnel has timed out on a ping, since node-2 forwards nothing. Its server is in db.yaml.
func partitioned(t *testing.T, deadTimeout string) (*harness.Mesh, pair) {
	t.Parallel()
	harness.Needs(t, "nft")
	m := harness.Up(t, harness.Options{
		Manifests: harness.Namespace("shop", true) + harness.Pod("shop/web", "node-1"),
		Files:     map[string]string{"db.yaml": harness.Pod("shop/db", "node-2")},
		Proxy:     sandbox.Program{Env: []string{"HTTP2_PING_INTERVAL=200ms", "HTTP2_PING_TIMEOUT=1s", "HTTP2_DEAD_TIMEOUT=" + deadTimeout}},
	})
	p := meshRoutes[0].connect(t, m, slowPort)
	m.Nft("node/node-2", "table inet partition { chain c { type filter hook forward priority 0; policy drop; }; }")
	for _, node := range []string{"node-1", "node-2"} {
		m.Eventually("a ping's time-out on "+node, func() error {
			if m.Metric(node, "ambientd_proxy_limit_reached_total", "limit=ping_timeout") == 0 {
				return errors.New("there has been none")
			}
			return nil
		})
	}
	return m, p
}

func wantReset(t *testing.T, what string, read func([]byte) (int, error)) {
	t.Helper()
	if _, err := read(make([]byte, 1)); !errors.Is(err, syscall.ECONNRESET) {
		t.Errorf("%s read %v, want a reset", what, err)
	}
}

func TestAConnectionOutlastsAPartition(t *testing.T) {
	m, p := partitioned(t, "1h")
	m.Nft("node/node-2", "delete table inet partition")
	expect.NoError(t, p.talk())
	expect.NoError(t, meshRoutes[0].connect(t, m, slowPort).talk())
}

func TestNewConnectionsAvoidATunnelWhosePacketsAreLost(t *testing.T) {
	t.Parallel()
	harness.Needs(t, "nft")
	m := harness.Up(t, harness.Options{Manifests: webAndDB})
	m.Echo("shop/db", echoPort)
	tap := m.Tap("shop/web")
	stuck := m.Dial("shop/web", m.Addr("shop/db", echoPort))
	expect.NoError(t, harness.Exchange(stuck, 1, 64))
	m.Nft("node/node-2", "table inet lossy { chain c { type filter hook forward priority 0; tcp sport %d drop; }; }", expect.Must(tap.Segments())[0].From.Port())
	expect.Must(stuck.Write([]byte("x")))
	m.Eventually("TCP to time out", func() error {
		if !strings.Contains(m.Shell("shop/web", "ss -Hti dport 15008"), "backoff:") {
			return errors.New("it has not")
		}
		return nil
	})
	expect.NoError(t, m.Ping("shop/web", m.Addr("shop/db", echoPort)))
	m.Nft("node/node-2", "delete table inet lossy")
	expect.Must(stuck.Read(make([]byte, 1)))
}

func TestAPartitionThatLastsResetsBothEnds(t *testing.T) {
	_, p := partitioned(t, "3s")
	wantReset(t, "the client", p.client.Read)
	wantReset(t, "the server", p.server.Read)
}

func TestASilentTunnelEndsOnceItsPeerIsDeleted(t *testing.T) {
	m, p := partitioned(t, "1h")
	expect.NoError(t, os.Remove(filepath.Join(m.Dir, "db.yaml"))) // The other proxy cannot hear of it.
	wantReset(t, "the client", p.client.Read)
}

// setLabel enrols shop, or takes it out, in a mesh that has insideAndOut.
func setLabel(m *harness.Mesh, enrolled bool) {
	m.Apply("mesh.yaml", strings.Replace(insideAndOut, harness.Namespace("shop", true), harness.Namespace("shop", enrolled), 1))
	m.WaitEnrolled("shop/web", enrolled)
	m.WaitEnrolled("shop/db", enrolled)
}

func talkOnEach(t *testing.T, when string, pairs []pair) {
	t.Helper()
	for _, p := range pairs {
		if err := p.talk(); err != nil {
			t.Fatalf("%s: %v", when, err)
		}
	}
}

func TestOpenConnectionsFinishThroughTheProxyWhenPodsLeave(t *testing.T) {
	harness.Needs(t, "nft")
	harness.OnEachBackend(t, func(t *testing.T, backend string) {
		m := harness.Up(t, harness.Options{Manifests: insideAndOut, Backend: backend})
		server, pairs := m.Echo("shop/db", echoPort), connectEach(t, m, meshRoutes)
		setLabel(m, false)
		checkCrossing(t, m, "shop/web", "shop/db", server, 4, inClear)
		talkOnEach(t, "after leaving", pairs)
		if status := m.Ctl("status", "shop/web"); !strings.Contains(status, "leaving") {
			t.Errorf("status does not say that the pod is leaving:\n%s", status)
		}
		for _, part := range []sandbox.Part{sandbox.Agent, sandbox.Proxy} {
			m.Restart(part, sandbox.RestartOptions{})
			talkOnEach(t, fmt.Sprint("with a new ", part), pairs)
		}

		pairs = append(pairs, connectEach(t, m, meshRoutes)...)
		setLabel(m, true)
		checkCrossing(t, m, "shop/web", "shop/db", server, 4, inTunnel)
		talkOnEach(t, "after joining again", pairs)
		setLabel(m, false)
		talkOnEach(t, "after leaving again", pairs)

		// Those that never passed through the proxy keep nothing in place.
		for _, p := range pairs[:len(meshRoutes)] {
			expect.NoError(t, errors.Join(p.client.Close(), p.server.Close()))
		}
		m.Eventually("the rules' removal", func() error {
			if rules := m.Shell("shop/web", "nft list tables") + m.Shell("shop/db", "nft list tables"); rules != "" {
				return errors.New(rules)
			}
			return nil
		})
		talkOnEach(t, "without the rules", pairs[len(meshRoutes):])
	})
}

func TestNoConnectionFailsWhileTheLabelComesAndGoes(t *testing.T) {
	harness.OnEachBackend(t, func(t *testing.T, backend string) {
		m := harness.Up(t, harness.Options{Manifests: insideAndOut, Backend: backend})
		m.Echo("shop/db", echoPort)
		m.Echo("legacy/db", echoPort)
		for _, r := range meshRoutes {
			address := m.Addr(r.to, echoPort)
			defer setup.Start(t, func(ctx context.Context) (err error) {
				for err == nil && pace.Sleep(ctx, 2*time.Millisecond) {
					err = m.Ping(r.from, address)
				}
				return err
			})()
		}
		for round := range 5 {
			setLabel(m, round%2 == 1)
		}
		m.Eventually("the proxies to leave the pods", func() error {
			if sockets := m.Shell("shop/web", "cat /proc/net/tcp6") + m.Shell("shop/db", "cat /proc/net/tcp6"); strings.Contains(sockets, fmt.Sprintf(":%04X 0000", hbonePort)) {
				return errors.New("one listens")
			}
			return nil
		})
	})
}

func TestACleanupResetsBothEnds(t *testing.T) {
	harness.OnEachBackend(t, func(t *testing.T, backend string) {
		m := harness.Up(t, harness.Options{Manifests: insideAndOut, Backend: backend})
		pairs := connectEach(t, m, meshRoutes)
		expect.NoError(t, m.Stop(t.Context(), sandbox.Agent, ""))
		for _, node := range []string{"node-1", "node-2"} {
			_, err := cleanUp(t, m, node)
			expect.NoError(t, err)
		}
		for _, p := range pairs {
			wantReset(t, fmt.Sprint("the client of ", p.route), p.client.Read)
			wantReset(t, fmt.Sprint("the server of ", p.route), p.server.Read)
		}
	})
}
