package tunnel

import (
	"bytes"
	"encoding/gob"
	"errors"
	"io"
	"net"
	"testing"

	"golang.org/x/net/http2"
	"golang.org/x/sys/unix"

	"github.com/ambientd/ambientd/internal/testkit/expect"
)

// move exports the tunnel once it has read all that was sent, and imports what
// survives an encoding.
func (r *rig) move() {
	r.t.Helper()
	expect.Eventually(r.t, "the tunnel to be movable", func() (moved bool) {
		var err error
		r.w.Call(func() {
			if unread, _ := unix.IoctlGetInt(int(r.tunnel.sock.fd), unix.SIOCINQ); unread > 0 || !r.tunnel.Movable() || r.tunnel.Setups() > 0 {
				return
			}
			exported, _ := r.tunnel.Export()
			var buf bytes.Buffer
			var state State
			if err = errors.Join(gob.NewEncoder(&buf).Encode(exported), gob.NewDecoder(&buf).Decode(&state), state.Check()); err != nil {
				return
			}
			r.tunnel, err = r.w.Import(state, r.config, r, func(_ int, s *Stream) Observer {
				r.streams = append(r.streams, s)
				return silent{}
			})
			r.tunnel.Unpark()
			moved = true
		})
		expect.NoError(r.t, err)
		return moved
	})
}

func TestATunnelCanMoveAfterEveryByte(t *testing.T) {
	r := newServer(t, nil)
	r.sync()
	for _, b := range r.seal(conversation(1), 4) {
		_, err := r.socket.Write([]byte{b})
		expect.NoError(t, err)
		r.move()
	}
	app := <-r.apps
	expectAll(t, app, "hello world")
	_, err := io.WriteString(app, "reply")
	expect.NoError(t, err)
	if got := next[*http2.DataFrame](t, r.peer).Data(); string(got) != "reply" {
		t.Errorf("reply = %q", got)
	}
}

func TestAParkedRequestMovesWithItsEarlyData(t *testing.T) {
	r := newServer(t, nil)
	r.w.Call(func() { r.park = true })
	_, err := r.Write(conversation(1))
	expect.NoError(t, err)
	r.sync()
	if len(r.apps) > 0 {
		t.Fatal("a parked request was served")
	}
	r.w.Call(func() { r.park = false })
	r.move()
	expectAll(t, <-r.apps, "hello world")
}

// joined returns the two application ends of a stream between two real tunnels.
func joined(t *testing.T) (client, server *net.UnixConn) {
	r := &rig{t: t, w: startWorker(t), apps: make(chan *net.UnixConn, 1), closed: make(chan error, 2)}
	config := &Config{Limits: DefaultLimits(), Account: &Account{MaxBuffered: DefaultMaxBuffered}}
	pair, err := SocketPair()
	expect.NoError(t, err)
	fd, client := localPair(t)
	var ends [2]*Tunnel
	for i := range ends {
		r.w.Call(func() { ends[i], err = r.w.NewTunnel(pair[i], records(t, i == 0), config, r) })
		expect.NoError(t, err)
		t.Cleanup(func() { r.w.Call(func() { ends[i].Close(nil) }) })
	}
	r.w.Call(func() {
		ends[0].Open(Request{Authority: "app:80"}, func(s *Stream, _ Response, _ error) { s.Attach(fd, silent{}) })
	})
	return client, <-r.apps
}

func TestTheSteadyDataPathAllocatesNothing(t *testing.T) {
	client, server := joined(t)
	buf := make([]byte, 100<<10)
	for _, size := range []int{1, len(buf)} {
		exchange := func() {
			for _, ends := range [...][2]*net.UnixConn{{client, server}, {server, client}} {
				_, writeErr := ends[0].Write(buf[:size])
				_, readErr := io.ReadFull(ends[1], buf[:size])
				expect.NoError(t, errors.Join(writeErr, readErr))
			}
		}
		if n := testing.AllocsPerRun(300, exchange); n != 0 {
			t.Errorf("%v allocations for each exchange of %d bytes", n, size)
		}
	}
}

func TestPhasesKeepTheNumbersThatAHandoverWrites(t *testing.T) {
	if got := [...]Phase{phaseAsked, phaseParked, phaseOpen}; got != [...]Phase{0, 1, 3} {
		t.Errorf("they are %v", got)
	}
}
