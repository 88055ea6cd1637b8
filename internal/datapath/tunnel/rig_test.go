package tunnel

import (
	"bytes"
	"context"
	"crypto/tls"
	"errors"
	"io"
	"net"
	"os"
	"sync"
	"testing"
	"time"

	"golang.org/x/net/http2"

	"github.com/ambientd/ambientd/internal/datapath/tlsrecord"
	"github.com/ambientd/ambientd/internal/testkit/expect"
)

const patience = time.Minute

func startWorker(t testing.TB) *Worker {
	w, err := NewWorker()
	expect.NoError(t, err)
	ctx, cancel := context.WithCancel(context.Background())
	done := make(chan error, 1)
	go func() { done <- w.Run(ctx) }()
	t.Cleanup(func() { cancel(); expect.NoError(t, <-done) })
	return w
}

// localPair returns a descriptor for a worker, and its other end.
func localPair(t testing.TB) (int, *net.UnixConn) {
	pair, err := SocketPair()
	expect.NoError(t, err)
	file := os.NewFile(uintptr(pair[1]), "test")
	defer file.Close()
	conn, err := net.FileConn(file)
	expect.NoError(t, err)
	t.Cleanup(func() { conn.Close() })
	expect.NoError(t, conn.SetDeadline(time.Now().Add(patience)))
	return pair[0], conn.(*net.UnixConn)
}

func records(t testing.TB, client bool) *tlsrecord.Conn {
	state := tlsrecord.State{Suite: tls.TLS_AES_128_GCM_SHA256, Client: client}
	state.Read.Secret, state.Write.Secret = bytes.Repeat([]byte{1}, 32), bytes.Repeat([]byte{2}, 32)
	if client {
		state.Read, state.Write = state.Write, state.Read
	}
	conn, err := tlsrecord.Resume(state)
	expect.NoError(t, err)
	return conn
}

// peer is the far end of a tunnel, which tests drive frame by frame.
type peer struct {
	*http2.Framer
	socket        *net.UnixConn
	read, write   *tlsrecord.Conn
	unread, ready []byte
}

func (p *peer) Read(b []byte) (int, error) {
	for len(p.ready) == 0 {
		data, size, err := p.read.Open(p.unread)
		if err != nil {
			return 0, err
		}
		p.ready, p.unread = data, p.unread[size:]
		if size == 0 {
			buf := make([]byte, 32<<10)
			n, err := p.socket.Read(buf)
			if err != nil {
				return 0, err
			}
			p.unread = append(p.unread, buf[:n]...)
		}
	}
	n := copy(b, p.ready)
	p.ready = p.ready[n:]
	return n, nil
}

func (p *peer) seal(b []byte, recordSize int) (sealed []byte) {
	for len(b) > 0 {
		n, start := min(len(b), recordSize), len(sealed)
		sealed = p.write.Seal(append(append(sealed, make([]byte, tlsrecord.HeaderSize)...), b[:n]...), start)
		b = b[n:]
	}
	return sealed
}

func (p *peer) Write(b []byte) (int, error) {
	_, err := p.socket.Write(p.seal(b, tlsrecord.MaxPlaintext))
	return len(b), err
}

func block(pairs ...string) (b []byte) {
	for i := 0; i < len(pairs); i += 2 {
		b = appendField(b, Field{pairs[i], pairs[i+1]})
	}
	return b
}

func writeConnect(f *http2.Framer, id uint32, authority string) error {
	return f.WriteHeaders(http2.HeadersFrameParam{StreamID: id, EndHeaders: true, BlockFragment: block(":method", "CONNECT", ":authority", authority)})
}

// frames returns what write gives to a Framer.
func frames(write func(*http2.Framer)) []byte {
	var buf bytes.Buffer
	f := http2.NewFramer(&buf, nil)
	f.AllowIllegalWrites = true
	write(f)
	return buf.Bytes()
}

// next skips frames until one of type F.
func next[F http2.Frame](t testing.TB, p *peer) F {
	t.Helper()
	for {
		frame, err := p.ReadFrame()
		if err != nil {
			t.Fatalf("waiting for %T: %v", *new(F), err)
		}
		if f, ok := frame.(F); ok {
			return f
		}
	}
}

// rig is one tunnel under test. As a server it accepts every request except
// those for "hold:1", and puts the application's end in apps.
type rig struct {
	*peer
	t      testing.TB
	w      *Worker
	config *Config
	tunnel *Tunnel
	apps   chan *net.UnixConn
	closed chan error
	park   bool // requests are parked instead

	mu      sync.Mutex
	limits  map[Limit]int
	streams []*Stream
}

func newRig(t testing.TB, client bool, change func(*Config)) *rig {
	r := &rig{t: t, w: startWorker(t), apps: make(chan *net.UnixConn, 10000), closed: make(chan error, 1), limits: map[Limit]int{}}
	r.config = &Config{Limits: DefaultLimits(), Account: &Account{MaxBuffered: DefaultMaxBuffered, OnLimit: func(l Limit) {
		r.mu.Lock()
		defer r.mu.Unlock()
		r.limits[l]++
	}}}
	r.config.SettingsTimeout, r.config.PingInterval = 2*patience, 2*patience
	if change != nil {
		change(r.config)
	}
	fd, socket := localPair(t)
	r.peer = &peer{socket: socket, read: records(t, !client), write: records(t, !client)}
	r.Framer = http2.NewFramer(r.peer, r.peer)
	r.AllowIllegalWrites, r.AllowIllegalReads = true, true
	var err error
	r.w.Call(func() { r.tunnel, err = r.w.NewTunnel(fd, records(t, client), r.config, r) })
	expect.NoError(t, err)
	t.Cleanup(func() {
		r.w.Call(func() {
			r.tunnel.Close(nil)
			for _, s := range r.streams {
				s.Abort(nil)
			}
		})
		if held, lent := r.config.Account.Buffered(), r.config.Account.lent.Load(); held != 0 || lent != 0 {
			t.Errorf("%d bytes are still counted as buffered, and %d as lent", held, lent)
		}
	})
	return r
}

// newServer returns a server with which SETTINGS have been exchanged.
func newServer(t testing.TB, change func(*Config)) *rig {
	r := newRig(t, false, change)
	_, err := io.WriteString(r.peer, http2.ClientPreface)
	expect.NoError(t, errors.Join(err, r.WriteSettings(), r.WriteSettingsAck()))
	return r
}

func (r *rig) Connect(s *Stream, request Request) {
	r.streams = append(r.streams, s)
	if r.park {
		s.Park(Request{Authority: request.Authority})
	} else if request.Authority != "hold:1" {
		fd, app := localPair(r.t)
		s.Accept(fd, nil, silent{})
		r.apps <- app
	}
}

func (r *rig) TunnelClosed(_ *Tunnel, err error) { r.closed <- err }

func (r *rig) reached(l Limit) int {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.limits[l]
}

// open makes a stream on a server, and returns the application's end.
func (r *rig) open(id uint32) *net.UnixConn {
	r.t.Helper()
	expect.NoError(r.t, writeConnect(r.Framer, id, "app:80"))
	next[*http2.HeadersFrame](r.t, r.peer)
	return <-r.apps
}

// sync returns once the tunnel has acted on all that was sent to it.
func (r *rig) sync() {
	r.t.Helper()
	expect.NoError(r.t, r.WritePing(false, [8]byte{}))
	next[*http2.PingFrame](r.t, r.peer)
}

func (r *rig) end() error {
	r.t.Helper()
	select {
	case err := <-r.closed:
		return err
	case <-time.After(patience):
		r.t.Fatal("the tunnel stays open")
		return nil
	}
}

type silent struct{}

func (silent) Carried(int, int) {}
func (silent) Closed(error)     {}

func expectAll(t testing.TB, r io.Reader, want string) {
	t.Helper()
	if got, err := io.ReadAll(r); err != nil || string(got) != want {
		t.Fatalf("read %.60q, %v; want %.60q", got, err, want)
	}
}
