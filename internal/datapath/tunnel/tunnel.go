package tunnel

import (
	"errors"
	"fmt"
	"io"
	"time"

	"golang.org/x/net/http2"
	"golang.org/x/net/http2/hpack"

	"github.com/ambientd/ambientd/internal/datapath/loop"
	"github.com/ambientd/ambientd/internal/datapath/tlsrecord"
)

const (
	defaultWindow = 65535
	maxWindow     = 1<<31 - 1
	maxStreamID   = 1<<31 - 1
	// assumedStreams is a server's limit until its SETTINGS arrive.
	assumedStreams = 100
	// headerTableSize is what a peer may use until it has seen our SETTINGS.
	headerTableSize = 4096
)

// ErrRefused means that the server did not act on a request, which can
// therefore be sent again on another tunnel.
var ErrRefused = errors.New("the tunnel refused the stream")

// ClosedError is the end of a stream whose whole tunnel has gone.
type ClosedError struct{ Cause error }

func (e *ClosedError) Error() string { return "tunnel closed: " + e.Cause.Error() }
func (e *ClosedError) Unwrap() error { return e.Cause }

// Owner is told what happens to a tunnel.
type Owner interface {
	// Connect receives a server's request. The owner calls Accept or Refuse on
	// s, now or later. r.Fields is valid only during the call.
	Connect(s *Stream, r Request)
	// TunnelClosed is the last call. err is nil for an orderly end.
	TunnelClosed(t *Tunnel, err error)
}

// Config is what a tunnel takes from its surroundings. Tunnels may share one.
type Config struct {
	Limits
	Account *Account
	// PeerGone, if set, is asked while a peer does not answer pings. True spares the wait for DeadTimeout.
	PeerGone func(Owner) bool
}

// Session is the HTTP/2 state of a tunnel.
type Session struct {
	Input      Input
	LastStream uint32 // the highest stream that the client has opened
	// Resets remembers streams that we reset, whose frames may still be under way.
	Resets [16]uint32

	SendWindow int32
	RecvWindow int32
	// OurWindow and PeerWindow are what a new stream starts with.
	OurWindow, PeerWindow int32
	PeerStreams           uint32
	MaxFrameSize          int // as advertised

	SettingsSeen  bool
	SettingsAcked bool
	Draining      bool // no new stream should come, and the last one ends the tunnel
	GoneAway      bool // no new stream can come
}

// Tunnel is one HTTP/2 connection in TLS, as client or as server.
type Tunnel struct {
	Session
	w      *Worker
	config *Config
	owner  Owner
	client bool
	sock   socket
	tls    *tlsrecord.Conn
	unread []byte // the start of a record
	// decoder has the table that the peer may use until it acknowledges our SETTINGS.
	decoder *hpack.Decoder

	streams map[uint32]*Stream
	waiting []*Stream // for the socket or the connection window, in order
	setups  int       // requests that have no answer, or no socket yet
	effort  int       // in the worker's present period

	// delay rises with the time in which streams wait, and falls with the rest, as of delayedAt.
	delay, delayedAt time.Duration

	timer                       loop.Timer
	born, heard, used, refilled time.Duration
	drained                     time.Duration // when Draining began here
	pinged                      bool
	silent                      bool // the ping has timed out
	allowance                   int  // of frames that carry nothing

	scheduled bool
	ending    bool // our last frame is out, and the peer is expected to close
	closed    bool
}

// NewTunnel takes over fd, on which a TLS handshake has produced conn, and
// starts HTTP/2. If it fails, it has closed fd.
func (w *Worker) NewTunnel(fd int, conn *tlsrecord.Conn, config *Config, owner Owner) (*Tunnel, error) {
	t, err := w.startTunnel(socket{fd: int32(fd)}, conn, config, owner)
	if err != nil {
		return nil, err
	}
	t.Session = Session{
		SendWindow: defaultWindow, RecvWindow: int32(config.ConnWindow),
		OurWindow: firstWindow, PeerWindow: defaultWindow,
		PeerStreams: assumedStreams, MaxFrameSize: config.MaxFrameSize,
	}
	t.decoder = hpack.NewDecoder(headerTableSize, w.fields.add)
	ours := http2.Setting{ID: http2.SettingMaxConcurrentStreams, Val: uint32(config.MaxStreams)}
	if t.client {
		ours = http2.Setting{ID: http2.SettingEnablePush}
		_, _ = t.out().Write([]byte(http2.ClientPreface))
	} else {
		t.Input.Preface = len(http2.ClientPreface)
	}
	_ = t.framer().WriteSettings(ours,
		http2.Setting{ID: http2.SettingHeaderTableSize},
		http2.Setting{ID: http2.SettingInitialWindowSize, Val: uint32(t.OurWindow)},
		http2.Setting{ID: http2.SettingMaxFrameSize, Val: uint32(config.MaxFrameSize)},
		http2.Setting{ID: http2.SettingMaxHeaderListSize, Val: uint32(config.MaxHeaderBytes)})
	if more := t.RecvWindow - defaultWindow; more > 0 {
		t.sendWindowUpdate(0, more)
	}
	return t, nil
}

func (w *Worker) startTunnel(sock socket, conn *tlsrecord.Conn, config *Config, owner Owner) (*Tunnel, error) {
	now := w.Now()
	t := &Tunnel{
		w: w, config: config, owner: owner, client: conn.Client(), sock: sock, tls: conn,
		streams: map[uint32]*Stream{},
		born:    now, heard: now, used: now, refilled: now, drained: now, allowance: config.ControlBurst,
	}
	if err := w.Watch(int(sock.fd), t); err != nil {
		t.sock.close(w, false)
		return nil, err
	}
	t.sock.enter(w, config.Account, nil, maxBuffer)
	t.timer.Fire = t.tick
	t.armTimer()
	return t, nil
}

// Ready implements loop.Handler.
func (t *Tunnel) Ready(events uint32) {
	t.sock.notice(t.w, events)
	t.wakeWaiting()
	if !t.scheduled {
		t.Turn()
	}
}

// Turn implements loop.Task.
func (t *Tunnel) Turn() {
	t.scheduled = false
	if t.closed {
		return
	}
	var err error
	if t.sock.queue.size > maxUnsent {
		t.config.Account.reached(LimitUnsentFrames)
		err = errors.New("the peer asks for replies and does not read them")
	} else if t.sock.readable {
		err = t.receive()
	}
	switch {
	case t.closed:
	case err != nil:
		t.fail(err)
	case t.GoneAway && len(t.streams) == 0 && !t.ending:
		t.end()
	case t.sock.readable:
		t.schedule()
	}
}

func (t *Tunnel) schedule() {
	if !t.scheduled {
		t.scheduled = true
		t.w.Later(t)
	}
}

// Owner returns the owner that the tunnel was made with.
func (t *Tunnel) Owner() Owner { return t.owner }

// Available reports whether Open may be called.
func (t *Tunnel) Available() bool {
	return t.Usable() && !t.silent && len(t.streams) < min(t.config.MaxStreams, int(t.PeerStreams))
}

// Usable reports whether a client's tunnel can take a stream once it has room.
func (t *Tunnel) Usable() bool { return t.client && !t.closed && !t.Draining }

var drainPing = [8]byte{'d', 'r', 'a', 'i', 'n'}

// Drain takes no more streams, and closes the tunnel after the last one.
func (t *Tunnel) Drain() {
	if t.closed || t.Draining {
		return
	}
	t.Draining, t.drained = true, t.w.Now()
	if t.client {
		t.GoneAway = true
		t.schedule()
		return
	}
	// Requests that cross this GOAWAY are served. The ping's reply marks the last.
	t.sendGoAway(maxStreamID, http2.ErrCodeNo, "")
	t.sendPing(false, drainPing)
}

// goAway names the last request that a draining server takes.
func (t *Tunnel) goAway() {
	t.GoneAway = true
	t.sendGoAway(t.LastStream, http2.ErrCodeNo, "")
}

// end closes an empty tunnel in good order. The socket stays until the peer
// closes too, since a late frame would otherwise draw a reset that discards
// data which is still under way.
func (t *Tunnel) end() {
	t.ending, t.Draining, t.GoneAway = true, true, true
	t.sendGoAway(t.lastServed(), http2.ErrCodeNo, "")
	t.sendAlert(tlsrecord.CloseNotify)
	t.schedule()
}

func (t *Tunnel) lastServed() uint32 {
	if t.client {
		return 0
	}
	return t.LastStream
}

// protocolError is a peer's fault that ends the whole tunnel.
type protocolError struct {
	code   http2.ErrCode
	reason string
}

func (e *protocolError) Error() string { return fmt.Sprintf("http2: %s: %s", e.code, e.reason) }

func violation(reason string) error { return &protocolError{http2.ErrCodeProtocol, reason} }

// fail tells the peer what it did wrong, if anything, and closes.
func (t *Tunnel) fail(err error) {
	if fault, ok := errors.AsType[*tlsrecord.Fault](err); ok {
		t.sendAlert(fault.Alert)
	} else if fault, ok := errors.AsType[*protocolError](err); ok {
		t.sendGoAway(t.lastServed(), fault.code, fault.reason)
		t.sendAlert(tlsrecord.CloseNotify)
	} else if t.ending || errors.Is(err, io.EOF) && len(t.streams) == 0 {
		err = nil
	} else if errors.Is(err, io.EOF) {
		err = io.ErrUnexpectedEOF
	}
	t.Close(err)
}

// Close ends the tunnel at once, and resets its connections for the reason given.
func (t *Tunnel) Close(err error) {
	if t.closed {
		return
	}
	t.stop()
	t.sock.close(t.w, true)
	for _, s := range t.streams {
		s.lost(&ClosedError{orClosed(err)})
	}
	t.owner.TunnelClosed(t, err)
}

func orClosed(err error) error {
	if err == nil {
		return io.ErrClosedPipe
	}
	return err
}

// stop writes out what the tunnel has begun, and keeps it from doing more.
func (t *Tunnel) stop() {
	if t.w.out.tunnel == t {
		t.w.out.flush()
	}
	t.closed, t.waiting = true, nil
	t.w.Stop(&t.timer)
}
