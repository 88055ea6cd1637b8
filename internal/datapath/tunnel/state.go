package tunnel

import (
	"errors"
	"fmt"

	"golang.org/x/net/http2"

	"github.com/ambientd/ambientd/internal/datapath/tlsrecord"
)

// SocketState is a socket at rest. Whoever holds it owns the descriptor.
type SocketState struct {
	FD     int
	Ends   Ends
	Queued []byte
}

// StreamState is a stream at rest. A request without an answer has no socket.
type StreamState struct {
	Flow   Flow
	Socket SocketState
}

// State is a tunnel at rest. It holds keys: never log or store it.
type State struct {
	Session Session
	TLS     tlsrecord.State
	Socket  SocketState
	Unread  []byte
	Streams []StreamState
}

func (s *socket) export(w *Worker) SocketState {
	state := SocketState{Ends: s.Ends, Queued: s.queue.bytes()}
	state.FD = s.release(w)
	return state
}

func (state SocketState) socket() socket {
	s := socket{fd: int32(state.FD), Ends: state.Ends, thorough: state.Ends.Broken != 0}
	s.lowWater = -1
	s.queue.push(state.Queued)
	return s
}

// Park takes back a server's request that has no answer yet, for whoever
// imports the tunnel. OnCancel's function is not called.
func (s *Stream) Park(r Request) {
	s.setPhase(phaseParked)
	s.Parked, s.answer = &r, nil
}

// Unpark passes parked requests to the owner.
func (t *Tunnel) Unpark() {
	for _, s := range t.streams {
		if s.Phase == phaseParked {
			t.dispatch(s, *s.Parked)
		}
	}
}

// Movable reports whether the tunnel is plain data now: no header table is in
// use, and it is not about to close.
func (t *Tunnel) Movable() bool { return t.SettingsAcked && !t.ending && !t.closed }

// Setups counts the streams that have no socket yet and are not parked.
func (t *Tunnel) Setups() int { return t.setups }

// Export takes a Movable tunnel out of its worker, with no callback and no
// harm to the peer. A server must have parked its unanswered requests.
// The observers are those of the state's streams, and nil for requests.
func (t *Tunnel) Export() (State, []Observer) {
	for _, s := range t.streams {
		s.suitEarlierReleases()
	}
	t.stop()
	state := State{Session: t.Session, TLS: t.tls.Export(), Socket: t.sock.export(t.w), Unread: t.unread}
	var observers []Observer
	for _, s := range t.streams {
		state.Streams = append(state.Streams, s.Export())
		observers = append(observers, s.observer)
	}
	return state, observers
}

// suitEarlierReleases lets a proxy that is rolled back to go on with the stream.
// It refuses a Window below the first, and gives window only when data arrives
// or leaves the queue. One byte of window makes sure that some does.
func (s *Stream) suitEarlierReleases() {
	s.Window = max(s.Window, s.t.OurWindow)
	if s.RecvWindow == 0 && s.sock.queue.size == 0 && !s.sock.FinQueued {
		s.grant(1)
	}
}

// Detached reports whether the stream has left its tunnel and only has data
// left to deliver. Such a stream is exported on its own.
func (s *Stream) Detached() bool { return s.t == nil && s.Phase != phaseClosed }

// Cut reports whether a Detached stream is to end in a reset.
func (s *Stream) Cut() bool { return s.Detached() && !s.sock.FinQueued }

// Closed reports whether the stream is over.
func (s *Stream) Closed() bool { return s.Phase == phaseClosed }

// Export takes the stream out of its worker.
func (s *Stream) Export() StreamState {
	state := StreamState{Flow: s.Flow, Socket: s.sock.export(s.w)}
	s.Phase, s.t = phaseClosed, nil
	return state
}

// Export takes the relay out of its worker.
func (r *Relay) Export() (local, remote SocketState) {
	local, remote = r.local.export(r.w), r.remote.export(r.w)
	r.closed = true
	return local, remote
}

// Check reports whether Import can take the state.
func (state State) Check() error {
	s, in := &state.Session, &state.Session.Input
	switch {
	case state.Socket.FD < 0:
		return errors.New("the tunnel has no socket")
	case len(state.Unread) > tlsrecord.MaxRecord:
		return errors.New("the partial record is too long")
	case in.Preface < 0, in.Preface > len(http2.ClientPreface), in.Left < 0, in.Padding < 0:
		return errors.New("the parser's position is out of range")
	case !s.SettingsAcked, s.OurWindow < defaultWindow, s.RecvWindow < 0, s.PeerWindow < 0, s.LastStream > maxStreamID:
		return errors.New("the HTTP/2 session is out of range")
	}
	seen := map[uint32]bool{}
	for _, stream := range state.Streams {
		f := stream.Flow
		request := f.Phase == phaseParked && f.Parked != nil
		if state.TLS.Client {
			request = f.Phase == phaseAsked
		}
		whole := request && stream.Socket.FD == noSocket || stream.Check() == nil
		if !whole || seen[f.ID] || f.ID%2 == 0 || f.ID > s.LastStream || f.Window < s.OurWindow {
			return fmt.Errorf("stream %d is out of range", f.ID)
		}
		seen[f.ID] = true
	}
	_, err := tlsrecord.Resume(state.TLS)
	return err
}

// Asked reports whether the stream is a client's request that waits for its answer.
func (f Flow) Asked() bool { return f.Phase == phaseAsked }

// Answered reports whether the stream is a client's request that has been accepted, and waits for Attach.
func (f Flow) Answered() bool { return f.Phase == phaseAnswered }

// Check reports whether ImportStream can take the state.
func (state StreamState) Check() error {
	if state.Flow.Phase == phaseOpen && state.Socket.FD >= 0 || state.Flow.Answered() && state.Socket.FD == noSocket {
		return nil
	}
	return errors.New("the stream is not open")
}

// Import resumes a tunnel whose state passed Check, and takes over its
// descriptors. adopt is called with the index of each stream that is not parked.
// It gives an open stream's observer, and nil for a request, which needs OnAnswer if it
// is Asked. The owner calls Unpark once it is ready for requests.
func (w *Worker) Import(state State, config *Config, owner Owner, adopt func(int, *Stream) Observer) (*Tunnel, error) {
	conn, err := tlsrecord.Resume(state.TLS)
	var t *Tunnel
	if sock := state.Socket.socket(); err != nil {
		sock.close(w, false)
	} else {
		t, err = w.startTunnel(sock, conn, config, owner)
	}
	if err != nil {
		for _, stream := range state.Streams {
			sock := socket{fd: int32(stream.Socket.FD)}
			sock.close(w, false)
		}
		return nil, err
	}
	t.Session, t.unread = state.Session, state.Unread
	for i, stream := range state.Streams {
		s := t.newStream(stream.Flow.ID)
		s.restore(stream, config.Account, func(s *Stream) Observer { return adopt(i, s) })
	}
	t.creditTunnel()
	return t, nil
}

// ImportStream resumes a Detached stream.
func (w *Worker) ImportStream(state StreamState, account *Account, adopt func(*Stream) Observer) {
	(&Stream{w: w}).restore(state, account, adopt)
}

func (s *Stream) restore(state StreamState, account *Account, adopt func(*Stream) Observer) {
	s.Flow, s.sock = state.Flow, state.Socket.socket()
	s.sock.enter(s.w, account, s, maxLocalBuffer)
	s.sock.allowance = s.Window
	switch s.Phase {
	case phaseAsked, phaseAnswered:
		if s.t != nil {
			s.t.setups++
		}
		adopt(s)
	case phaseOpen:
		s.observer = adopt(s)
		if err := s.w.Watch(int(s.sock.fd), s); err != nil {
			s.Abort(err)
		}
	}
}

// ImportRelay resumes a relay, as NewRelay starts one.
func (w *Worker) ImportRelay(local, remote SocketState, account *Account, observer Observer) *Relay {
	return w.startRelay(local.socket(), remote.socket(), account, observer)
}
