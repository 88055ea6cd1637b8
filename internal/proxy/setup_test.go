package proxy

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"slices"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/ambientd/ambientd/hbone"
	"github.com/ambientd/ambientd/internal/proxy/handover"
	"github.com/ambientd/ambientd/internal/proxy/telemetry"
	"github.com/ambientd/ambientd/internal/sys/rawfd"
	"github.com/ambientd/ambientd/internal/testkit/expect"
	"github.com/ambientd/ambientd/internal/testkit/nstest"
	"github.com/ambientd/ambientd/internal/testkit/setup"
	"github.com/ambientd/ambientd/ztunnelapi"
)

// With these, nothing that is being set up ends by itself, and whatever the old
// proxy keeps is reset when it exits.
var stubborn = []string{"CONNECT_TIMEOUT=1h", "CONNECTION_TERMINATION_DEADLINE=0s"}

const slowAddress = podIP + ":8000"

// slowPort is a port of the pod whose backlog is full, so that dials hang until release.
func (n *node) slowPort() (release func()) {
	t := n.t
	l := nstest.Listen(t, n.pod, ":8000")
	expect.NoError(t, rawfd.Use(l.(*net.TCPListener), func(fd int) error { return unix.Listen(fd, 0) }))
	filler, err := nstest.Dial(t.Context(), n.pod, "tcp", slowAddress)
	expect.NoError(t, err)
	t.Cleanup(func() { filler.Close() })
	return func() {
		expect.NoError(t, rawfd.Use(l.(*net.TCPListener), func(fd int) error { return unix.Listen(fd, 16) }))
		go func() {
			for conn, err := l.Accept(); err == nil; conn, err = l.Accept() {
				go func() { _, _ = io.Copy(struct{ io.Writer }{conn}, struct{ io.Reader }{conn}); conn.Close() }()
			}
		}()
	}
}

// waitDial returns once a socket in the pod is in SYN_SENT towards the slow port.
func (n *node) waitDial() {
	expect.Eventually(n.t, "a dial to the slow port", func() bool {
		var table []byte
		nstest.Do(n.t, n.pod, func() (err error) {
			table, err = os.ReadFile("/proc/thread-self/net/tcp")
			return err
		})
		return bytes.Contains(table, []byte(":1F40 02 "))
	})
}

func (n *node) must(conn net.Conn, err error) net.Conn {
	n.t.Helper()
	expect.NoError(n.t, err)
	return conn
}

func inBackground(open func() (net.Conn, error)) <-chan error {
	done := make(chan error, 1)
	go func() { _, err := open(); done <- err }()
	return done
}

func (n *node) slowStream(d *hbone.Dialer) (net.Conn, error) {
	s, err := d.Dial(n.t.Context(), podIP+":15008", slowAddress, nil)
	if err != nil {
		return nil, err
	}
	defer s.Close()
	return s, echo(s, "hello")
}

func (p *process) terminate() {
	expect.NoError(p.t, p.cmd.Process.Signal(syscall.SIGTERM))
	<-p.exited
}

func (n *node) replace(old *process) *process {
	successor := n.start(stubborn...).waitReady()
	old.terminate()
	return successor
}

func TestDialsInProgressMoveAndHoldNothingBack(t *testing.T) {
	for name, open := range map[string]func(*node, *hbone.Dialer) (net.Conn, error){
		"for a request":            (*node).slowStream,
		"for plain TCP":            func(n *node, _ *hbone.Dialer) (net.Conn, error) { return n.outbound("127.0.0.1:8000") },
		"at both ends of a tunnel": func(n *node, _ *hbone.Dialer) (net.Conn, error) { return n.outbound(slowAddress) },
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			n := newNode(t)
			release := n.slowPort()
			p := n.start(stubborn...).waitReady()
			d := n.dialer(n.peer)
			inbound, outbound := n.must(n.tunnelled(d)), n.must(n.outbound(echoAddress))
			slow := inBackground(func() (net.Conn, error) { return open(n, d) })
			n.waitDial()
			n.replace(n.replace(p))
			expect.NoError(t, errors.Join(echo(inbound, "healthy"), echo(outbound, "healthy")))
			release()
			expect.NoError(t, <-slow)
		})
	}
}

// slowPeer is the remote pod's proxy. It answers a request for port 81 with the
// next status from answers, and any other at once. As the gateway of double
// HBONE it passes the inner tunnel on to itself.
type slowPeer struct {
	answers chan int
	asked   atomic.Int32
}

func (n *node) startSlowPeer() *slowPeer {
	peer := &slowPeer{answers: make(chan int)}
	server := &hbone.Server{TLS: n.ca.Config(remoteID), Handler: func(r *hbone.Request) {
		status := http.StatusOK
		outer := strings.HasPrefix(r.Authority, "far.") && r.Header.Values(telemetry.NetworkHeader) == nil
		if strings.HasSuffix(r.Authority, ":81") {
			peer.asked.Add(1)
			select {
			case status = <-peer.answers:
			case <-r.Context().Done():
				return
			}
		}
		if status != http.StatusOK {
			r.Refuse(status)
		} else if s, err := r.Accept(nil); err == nil {
			defer s.Close()
			if outer {
				n.loopBack(s)
			} else {
				_, _ = io.Copy(s, s)
			}
		}
	}}
	l := nstest.Listen(n.t, n.peer, remoteIP+":15008")
	setup.Start(n.t, func(ctx context.Context) error { return server.Serve(ctx, l) })
	return peer
}

func (n *node) loopBack(s *hbone.Stream) {
	conn, err := nstest.Dial(n.t.Context(), n.peer, "tcp", remoteIP+":15008")
	if err != nil {
		n.t.Error(err)
		return
	}
	defer conn.Close()
	go func() { _, _ = io.Copy(s, conn) }()
	_, _ = io.Copy(conn, s)
}

func (peer *slowPeer) ask(n *node, ip string) <-chan error {
	done := inBackground(func() (net.Conn, error) { return n.outbound(ip + ":81") })
	expect.Eventually(n.t, "the request", func() bool { return peer.asked.Load() == 1 })
	return done
}

func TestAnUnansweredRequestMovesAndIsNotSentTwice(t *testing.T) {
	for _, status := range []int{http.StatusOK, http.StatusServiceUnavailable} {
		t.Run(http.StatusText(status), func(t *testing.T) {
			t.Parallel()
			n := newNode(t)
			peer := n.startSlowPeer()
			p := n.start(stubborn...).waitReady()
			healthy := n.must(n.outbound(remoteIP + ":80"))
			slow := peer.ask(n, remoteIP)
			p = n.replace(n.replace(p))
			expect.NoError(t, echo(healthy, "healthy"))
			peer.answers <- status
			if status == http.StatusOK {
				expect.NoError(t, <-slow)
			} else {
				expect.Error(t, <-slow, "reset")
				p.waitLog(`dst.workload="cache"`)
			}
			expect.Equal(t, "requests", peer.asked.Load(), 1)
		})
	}
}

func TestBothRequestsOfDoubleHBONECanMoveUnanswered(t *testing.T) {
	n := newNode(t)
	peer := n.startSlowPeer()
	p := n.start(stubborn...).waitReady()
	healthy := n.must(n.outbound(farIP + ":80"))
	slow := peer.ask(n, farIP)
	for request := range int32(2) {
		expect.Eventually(t, "a request", func() bool { return peer.asked.Load() == request+1 })
		p = n.replace(p)
		peer.answers <- http.StatusOK
	}
	expect.NoError(t, errors.Join(<-slow, echo(healthy, "healthy")))
	expect.Equal(t, "requests", peer.asked.Load(), 2)
}

func TestAClientThatWaitsForATunnelMoves(t *testing.T) {
	n := newNode(t)
	silent := nstest.Listen(t, n.peer, remoteIP+":15008")
	old := n.start(append(stubborn, "HANDSHAKE_TIMEOUT=1h")...).waitReady()
	waiting := inBackground(func() (net.Conn, error) { return n.outbound(remoteIP + ":80") })
	defer expect.Must(silent.Accept()).Close()
	silent.Close()
	n.startSlowPeer()
	n.replace(old)
	expect.NoError(t, <-waiting)
}

// carry passes on a whole handover, and shows each parcel to visit before it does.
func (w *wire) carry(revision string, visit func(offer *wireMessage, p *handover.Parcel)) {
	hello := w.read(w.new)
	hello.payload = bytes.Replace(hello.payload, fmt.Appendf(nil, `"revision":%d`, handover.Revision), []byte(`"revision":`+revision), 1)
	hello.write(w.old)
	w.read(w.old).write(w.new)
	w.read(w.new).write(w.old)
	for {
		m := w.read(w.old)
		if kinds[m.header[0]] != "offer" {
			m.write(w.new)
			return
		}
		visit(&m, expect.Must(handover.Decode(m.payload, m.fds)))
		m.write(w.new)
		reply := w.read(w.new)
		reply.write(w.old)
		if kinds[reply.header[0]] == "accept" {
			w.read(w.old).write(w.new)
		}
	}
}

func TestASuccessorOfTheFirstRevisionGetsEachConnectionOnceItIsSetUp(t *testing.T) {
	n := newNode(t)
	release, peer := n.slowPort(), n.startSlowPeer()
	old := n.start(stubborn...).waitReady()
	d := n.dialer(n.peer)
	inbound, outbound := n.must(n.tunnelled(d)), n.must(n.outbound(remoteIP+":80"))
	slowIn, slowOut := inBackground(func() (net.Conn, error) { return n.slowStream(d) }), peer.ask(n, remoteIP)
	n.waitDial()
	w, successor := intercept(n)
	w.carry("0", func(_ *wireMessage, p *handover.Parcel) {
		unanswered := p.Link != nil && slices.ContainsFunc(p.Link.Conns, func(c handover.Conn) bool { return c.Setup != nil })
		if unanswered || p.Setups != nil || p.Totals != nil || p.Workload != nil {
			t.Errorf("the successor cannot read %+v", p)
		}
		if p.Link != nil && p.Link.State.Server { // It has not waited for its dial.
			peer.answers <- http.StatusOK
			release()
		}
	})
	successor.waitReady()
	old.terminate()
	expect.NoError(t, errors.Join(echo(inbound, "healthy"), echo(outbound, "healthy"), <-slowIn, <-slowOut))
}

func spoilTunnel(offer *wireMessage, p *handover.Parcel) {
	if p.Link != nil {
		offer.payload[0] ^= 0xff
	}
}

func TestADeclinedParcelHoldsNoOtherBack(t *testing.T) {
	n := newNode(t)
	old := n.start(stubborn...).waitReady()
	n.must(n.tunnelled(n.dialer(n.peer)))
	relayed := n.must(n.relayed())
	w, successor := intercept(n)
	w.carry("1", spoilTunnel)
	successor.waitReady()
	old.terminate()
	expect.NoError(t, echo(relayed, "moved"))
}

func TestAPodWhoseNetnsTheAgentHasLostMoves(t *testing.T) {
	n := newNode(t)
	old := n.start(stubborn...).waitReady()
	conn := n.must(n.tunnelled(n.dialer(n.peer)))
	n.stopAgent()
	n.startAgent(func(agent *ztunnelapi.Server) { agent.Keep("uid") })
	n.replace(n.replace(old))
	expect.NoError(t, echo(conn, "moved"))
	n.must(n.tunnelled(n.dialer(n.peer)))
}
