package proxy

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/ambientd/ambientd/internal/datapath/tunnel"
	"github.com/ambientd/ambientd/internal/testkit/expect"
	"github.com/ambientd/ambientd/internal/testkit/nstest"
)

// fill opens connections until one is refused.
func fill(t *testing.T, open func() (net.Conn, error)) (conns []net.Conn) {
	t.Helper()
	for range 1000 {
		conn, err := open()
		if errors.Is(err, os.ErrDeadlineExceeded) {
			t.Fatal("a connection was left hanging instead of being refused")
		} else if err != nil {
			return conns
		}
		conns = append(conns, conn)
	}
	t.Fatal("nothing was refused")
	return nil
}

func TestAtTheDescriptorLimitTheProxyRefusesAndRecovers(t *testing.T) {
	n := newNode(t)
	p := n.start("MAX_DESCRIPTORS=200").waitReady()
	expect.NoError(t, unix.Prlimit(p.cmd.Process.Pid, unix.RLIMIT_NOFILE, &unix.Rlimit{Cur: 200, Max: 200}, nil))
	before := p.descriptors()
	conns := fill(t, n.relayed)
	for range 200 {
		if _, err := n.relayed(); err == nil {
			t.Fatal("a connection was taken beyond the limit")
		}
	}
	if len(conns) < 50 || p.reached("descriptors") < 200 {
		t.Errorf("%d connections were taken, and %v refusals counted", len(conns), p.reached("descriptors"))
	}
	p.waitLog("a limit was reached")
	if lines := strings.Count(p.logged(), "a limit was reached"); lines > 10 {
		t.Errorf("%d warnings", lines)
	}
	for _, conn := range conns {
		expect.NoError(t, errors.Join(echo(conn, "undisturbed"), conn.Close()))
	}
	expect.Soon(t, "the descriptors to be released", func() error {
		if now := p.descriptors(); now > before+2 {
			return fmt.Errorf("%d are open, and %d were before", now, before)
		}
		return nil
	})
	_, err := n.relayed()
	expect.NoError(t, err)
}

func TestWhenTheKernelRefusesDescriptorsAcceptingResumesUnaided(t *testing.T) {
	n := newNode(t)
	p := n.start().waitReady()
	var limit unix.Rlimit
	expect.NoError(t, unix.Prlimit(p.cmd.Process.Pid, unix.RLIMIT_NOFILE, nil, &limit))
	expect.NoError(t, unix.Prlimit(p.cmd.Process.Pid, unix.RLIMIT_NOFILE, &unix.Rlimit{Cur: 3, Max: limit.Max}, nil))
	done := make(chan error, 1)
	go func() { _, err := n.relayed(); done <- err }()
	p.waitLog("limit=\"descriptors\"")
	expect.NoError(t, unix.Prlimit(p.cmd.Process.Pid, unix.RLIMIT_NOFILE, &limit, nil))
	expect.NoError(t, <-done)
}

func TestAGreedyPeerLeavesRoomForAnother(t *testing.T) {
	n := newNode(t)
	p := n.start("MAX_CONNECTIONS_PER_POD=90").waitReady()
	greedy := n.dialer(n.peer)
	if got := len(fill(t, func() (net.Conn, error) { return n.tunnelled(greedy) })); got != 79 || p.reached("peer_connections") != 1 {
		t.Errorf("the peer got %d streams besides its tunnel, want 79", got)
	}
	_, err := n.tunnelled(n.dialer(n.pod))
	expect.NoError(t, err)
	if got := len(fill(t, n.relayed)); got != 8 || p.reached("pod_connections") != 1 {
		t.Errorf("the pod got %d more connections, want 8", got)
	}
}

func TestSilentHandshakesAreLimitedAndTimedOut(t *testing.T) {
	n := newNode(t)
	p := n.start("MAX_HANDSHAKES_PER_POD=9", "HANDSHAKE_TIMEOUT=2s").waitReady()
	var conns []net.Conn
	for range 20 {
		if conn, err := nstest.Dial(t.Context(), n.peer, "tcp", podIP+":15008"); err == nil {
			defer conn.Close()
			conns = append(conns, conn)
		}
	}
	for _, conn := range conns {
		_ = conn.SetDeadline(time.Now().Add(patience))
		if _, err := conn.Read(make([]byte, 1)); errors.Is(err, os.ErrDeadlineExceeded) {
			t.Fatal("a silent client was kept")
		}
	}
	p.waitMetric("ambientd_proxy_connections", 0)
	if refused, late := p.reached("handshakes"), p.reached("handshake_timeout"); refused == 0 || late < 8 || refused+late != 20 {
		t.Errorf("%v were refused and %v timed out", refused, late)
	}
}

func TestGreedyPodsAlwaysLeaveDescriptorsForANewcomer(t *testing.T) {
	free := 10000
	for pod := range 3 {
		var q quota
		for q.take(ticket{descriptors: 1}, 1<<30, free) == "" {
			free--
		}
		if q.count() == 0 || free == 0 {
			t.Fatalf("pod %d got %d descriptors and left %d", pod, q.count(), free)
		}
	}
	var q quota
	peer := ticket{peer: netip.MustParseAddr("10.0.0.1"), descriptors: 1}
	for i, want := range []tunnel.Limit{"", limitConnections} {
		if got := q.take(peer, 1, free); got != want {
			t.Errorf("connection %d: %q, want %q", i, got, want)
		}
	}
	q.add(peer, -1)
	if len(q.byPeer) != 0 || q.descriptors != 0 {
		t.Errorf("an empty quota still holds %v and %d descriptors", q.byPeer, q.descriptors)
	}
}
