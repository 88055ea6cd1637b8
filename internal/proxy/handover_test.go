package proxy

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/ambientd/ambientd/internal/datapath/tlsrecord"
	"github.com/ambientd/ambientd/internal/proxy/handover"
	"github.com/ambientd/ambientd/internal/sys/rawfd"
	"github.com/ambientd/ambientd/internal/testkit/expect"
)

// wire stands between two proxies, and passes on one message at a time.
type wire struct {
	t        *testing.T
	old, new *net.UnixConn
}

// intercept moves the old proxy's socket aside, and starts a new proxy that
// finds the wire in its place.
func intercept(n *node) (*wire, *process) {
	t := n.t
	w := &wire{t: t}
	expect.Soon(t, "the handover socket", func() (err error) {
		w.old, err = net.DialUnix("unix", nil, &net.UnixAddr{Name: n.path("handover.sock")})
		return err
	})
	l, err := net.ListenUnix("unix", &net.UnixAddr{Name: n.path("wire.sock")})
	expect.NoError(t, err)
	defer l.Close()
	successor := n.start("HANDOVER_SOCKET=" + n.path("wire.sock"))
	w.new, err = l.AcceptUnix()
	expect.NoError(t, err)
	t.Cleanup(w.close)
	return w, successor
}

func (w *wire) close() { w.old.Close(); w.new.Close() }

// wireMessage has no more descriptors than one batch.
type wireMessage struct {
	header, payload []byte
	fds             []int
}

func (w *wire) read(from *net.UnixConn) wireMessage {
	m := wireMessage{header: make([]byte, 9)}
	_, err := io.ReadFull(from, m.header)
	expect.NoError(w.t, err)
	if binary.BigEndian.Uint32(m.header[1:]) > 0 {
		control := make([]byte, 1024)
		_, n, _, _, err := from.ReadMsgUnix(make([]byte, 1), control)
		expect.NoError(w.t, err)
		messages, err := unix.ParseSocketControlMessage(control[:n])
		expect.NoError(w.t, err)
		m.fds, err = unix.ParseUnixRights(&messages[0])
		expect.NoError(w.t, err)
	}
	m.payload = make([]byte, binary.BigEndian.Uint32(m.header[5:]))
	_, err = io.ReadFull(from, m.payload)
	expect.NoError(w.t, err)
	return m
}

// write ignores errors, since the receiver may have been killed.
func (m wireMessage) write(to *net.UnixConn) {
	_, _ = to.Write(m.header)
	if len(m.fds) > 0 {
		_, _, _ = to.WriteMsgUnix([]byte{0}, unix.UnixRights(m.fds...), nil)
		rawfd.CloseAll(m.fds)
	}
	_, _ = to.Write(m.payload)
}

// steps are the messages of a handover of listeners, one tunnel, one relay, the flows and the counters.
var steps = strings.Fields("hello welcome begin " + strings.Repeat("offer accept commit ", 5) + "done")

// kinds are in the order of their numbers.
var kinds = strings.Fields("none hello welcome begin offer accept decline commit done")

// take reads the next message, which must be the step's, and says where it is going.
func (w *wire) take(step string) (m wireMessage, to *net.UnixConn) {
	from, to := w.old, w.new
	if step == "hello" || step == "begin" || step == "accept" {
		from, to = to, from
	}
	if m = w.read(from); kinds[m.header[0]] != step {
		w.t.Fatalf("the next message is %s, want %s", kinds[m.header[0]], step)
	}
	return m, to
}

// busy exchanges numbered messages on a connection until one fails.
type busy struct {
	rounds atomic.Int64
	failed chan error
}

func keepBusy(conn net.Conn) *busy {
	b := &busy{failed: make(chan error, 1)}
	go func() {
		var err error
		for err == nil {
			err = echo(conn, strings.Repeat(fmt.Sprint(b.rounds.Add(1), " "), 300))
		}
		b.failed <- err
	}()
	return b
}

// outcome is nil if the connection still makes progress.
func (b *busy) outcome(t *testing.T, wantAlive bool) (err error) {
	start := b.rounds.Load()
	expect.Soon(t, "a connection's fate", func() error {
		select {
		case err = <-b.failed:
			return nil
		default:
		}
		if !wantAlive || b.rounds.Load() < start+10 {
			return errors.New("it neither fails nor goes on as it should")
		}
		return nil
	})
	return err
}

// A record sealed twice under one sequence number, by the old process and the
// new, would reach the peer as a record that fails authentication. So would one
// that either of them skipped.
func TestKillingEitherSideAtEveryStepReusesNoKey(t *testing.T) {
	for _, victim := range []string{"old", "new"} {
		for at, step := range steps {
			t.Run(fmt.Sprintf("%s dies at %d %s", victim, at, step), func(t *testing.T) {
				t.Parallel()
				killAtStep(t, victim == "old", at)
			})
		}
	}
}

func killAtStep(t *testing.T, killOld bool, at int) {
	n := newNode(t)
	old := n.start().waitReady()
	d := n.dialer(n.peer)
	tunnelled, err := n.tunnelled(d)
	expect.NoError(t, err)
	relayed, err := n.relayed()
	expect.NoError(t, err)
	load := map[string]*busy{"tunnel": keepBusy(tunnelled), "relay": keepBusy(relayed)}

	w, successor := intercept(n)
	victim, survivor := successor, old
	if killOld {
		victim, survivor = old, successor
	}
	committed, offered := map[string]bool{}, ""
	for i, step := range steps[:at+1] {
		m, to := w.take(step)
		if step == "offer" {
			p, err := handover.Decode(m.payload, m.fds)
			expect.NoError(t, err)
			offered = "listeners"
			if p.Link != nil {
				offered = "tunnel"
			} else if len(p.Relays) > 0 {
				offered = "relay"
			}
		}
		committed[offered] = committed[offered] || step == "commit"
		if i == at {
			victim.kill()
			if step == "accept" && !killOld {
				break // had it arrived, the outcome would be that of the next step
			}
		}
		m.write(to)
	}
	w.close()

	for name, b := range load {
		wantAlive := committed[name] == killOld
		err := b.outcome(t, wantAlive)
		_, garbled := errors.AsType[*tlsrecord.Fault](err)
		switch {
		case garbled, errors.Is(err, errCorrupt):
			t.Errorf("%s: two processes have used it: %v", name, err)
		case wantAlive && err != nil:
			t.Errorf("%s: it belongs to the survivor, but failed: %v", name, err)
		case name == "relay" && !wantAlive && !errors.Is(err, syscall.ECONNRESET) && !errors.Is(err, syscall.EPIPE):
			t.Errorf("%s: %v, want a reset", name, err)
		}
	}
	survivor.waitReady()
	expect.Soon(t, "new connections", func() error {
		_, tunnelErr := n.tunnelled(n.dialer(n.peer))
		_, relayErr := n.relayed()
		return errors.Join(tunnelErr, relayErr)
	})
}

func TestAnInterruptedHandoverIsBegunAgain(t *testing.T) {
	n := newNode(t)
	n.start().waitReady()
	conn, err := n.tunnelled(n.dialer(n.peer))
	expect.NoError(t, err)
	w, successor := intercept(n)
	for _, step := range steps[:7] { // up to the tunnel's offer
		m, to := w.take(step)
		m.write(to)
	}
	expect.NoError(t, os.Symlink("handover.sock", n.path("wire.sock")))
	w.close()
	successor.waitReady().waitMetric("ambientd_proxy_handover_adopted_total", 1)
	_, err = n.relayed()
	expect.NoError(t, errors.Join(err, echo(conn, "moved")))
}

func TestADeclinedTunnelResumesAndDrainsInTheOldProxy(t *testing.T) {
	n := newNode(t)
	old := n.start("CONNECTION_TERMINATION_DEADLINE=5m").waitReady()
	conn, err := n.tunnelled(n.dialer(n.peer))
	expect.NoError(t, err)
	b := keepBusy(conn)
	w, successor := intercept(n)
	w.carry(fmt.Sprint(handover.Revision), spoilTunnel)
	successor.waitReady()
	old.waitLog("stay with this proxy")
	old.waitLog("another proxy has taken over")
	expect.NoError(t, old.cmd.Process.Signal(syscall.SIGTERM))
	_, err = n.tunnelled(n.dialer(n.peer))
	expect.NoError(t, errors.Join(err, b.outcome(t, true)))
	conn.Close()
	<-old.exited
}

func TestWithNoCommonVersionBothProxiesServe(t *testing.T) {
	n := newNode(t)
	old := n.start("CONNECTION_TERMINATION_DEADLINE=5m").waitReady()
	conn, err := n.relayed()
	expect.NoError(t, err)
	w, successor := intercept(n)
	hello := w.read(w.new)
	hello.payload = bytes.Replace(hello.payload, []byte("1"), []byte("9"), 1)
	hello.write(w.old)
	w.read(w.old).write(w.new)
	successor.waitReady().waitLog("no handover format in common")

	expect.NoError(t, old.cmd.Process.Signal(syscall.SIGTERM))
	expect.Soon(t, "the old proxy to drain", func() error {
		if old.ready() == nil {
			return errors.New("it is ready")
		}
		return nil
	})
	expect.NoError(t, echo(conn, "still there"))
	conn.Close()
	<-old.exited
	_, err = n.relayed()
	expect.NoError(t, err)
}

func TestASuccessorWithoutTheCertificateWaits(t *testing.T) {
	n := newNode(t)
	n.start().waitReady()
	conn, err := n.tunnelled(n.dialer(n.peer))
	expect.NoError(t, err)
	expect.NoError(t, os.Rename(n.path("pod.pem"), n.path("away.pem")))
	successor := n.start()
	expect.Soon(t, "the successor to say why it waits", func() error {
		if err := successor.ready(); err == nil || !strings.Contains(err.Error(), "certificate for "+podID) {
			return fmt.Errorf("its readiness is %w", err)
		}
		return nil
	})
	_, err = n.tunnelled(n.dialer(n.peer))
	expect.NoError(t, errors.Join(err, os.Rename(n.path("away.pem"), n.path("pod.pem"))))
	successor.waitReady().waitMetric("ambientd_proxy_handover_adopted_total", 2)
	expect.NoError(t, echo(conn, "moved"))
}

func TestOnlyAProxyThatHasHadItsPodsIsReadyWithoutTheAgent(t *testing.T) {
	n := newNode(t)
	old := n.start().waitReady()
	successor := n.start().waitReady()
	n.stopAgent()
	successor.waitMetric(`ambientd_proxy_connected{to="agent"}`, 0)
	expect.NoError(t, successor.ready())

	// The old proxy takes the node back, although no agent sends it the pods again.
	successor.kill()
	old.waitLog("serves again")
	expect.Soon(t, "a connection", func() error {
		expect.NoError(t, old.ready())
		_, err := n.relayed()
		return err
	})

	for _, settings := range [][]string{nil, {"HANDOVER_SOCKET=" + n.path("nobody.sock")}} {
		fresh := n.start(settings...)
		fresh.waitLog("not connected to the node agent")
		expect.Soon(t, "an answer", func() error {
			_, err := fresh.get("http://127.0.0.1:15021/healthz/live")
			return err
		})
		expect.Error(t, fresh.ready(), "node agent")
	}
}
