package tunnel

import (
	"cmp"
	"errors"
	"io"
	"net/http"
	"slices"
	"strconv"

	"golang.org/x/net/http2"
	"golang.org/x/sys/unix"
)

// ResetError is the peer's RST_STREAM.
type ResetError struct{ Code http2.ErrCode }

func (e *ResetError) Error() string { return "stream reset by the peer: " + e.Code.String() }

// Is makes a reset stream match a reset connection.
func (e *ResetError) Is(target error) bool { return target == error(unix.ECONNRESET) }

// Phase is how far a stream has come. The handover format holds its values.
type Phase uint8

const (
	phaseAsked    Phase = iota // the request has no answer yet
	phaseParked                // the request waits for the tunnel to move
	phaseAnswered              // a client has its answer, but no socket yet
	phaseOpen
	phaseClosed
)

func (p Phase) settingUp() bool { return p == phaseAsked || p == phaseAnswered }

// Flow is the HTTP/2 state of a stream.
type Flow struct {
	Parked     *Request
	ID         uint32
	SendWindow int32
	RecvWindow int32
	Window     int32 // the size that credit refills RecvWindow to
	Phase      Phase
}

// Stream joins one local socket to one stream of a tunnel.
type Stream struct {
	Flow
	sock socket
	w    *Worker
	// t is nil once HTTP/2 is done with the stream, which may still have data
	// to deliver.
	t        *Tunnel
	observer Observer
	answer   Answer
	// cause is why a stream left its tunnel before the peer had finished sending.
	cause  error
	ending *ending

	bulk      bool // the last read filled a record
	scheduled bool
	waiting   bool
}

// Answer receives the outcome of a request, once: a response or an error. Status
// 200 calls for Attach or Abort, now or later. After any other the stream is gone.
// The response's fields are valid only during the call.
type Answer func(s *Stream, r Response, err error)

func (t *Tunnel) newStream(id uint32) *Stream {
	s := &Stream{
		Flow: Flow{ID: id, SendWindow: t.PeerWindow, RecvWindow: t.OurWindow, Window: t.OurWindow},
		sock: socket{fd: noSocket}, w: t.w, t: t,
	}
	s.sock.enter(t.w, t.config.Account, s, maxLocalBuffer)
	s.sock.allowance = s.Window
	t.streams[id] = s
	return s
}

// Open sends a CONNECT on an Available tunnel.
func (t *Tunnel) Open(r Request, answer Answer) *Stream {
	t.LastStream = (t.LastStream + 1) | 1
	s := t.newStream(t.LastStream)
	s.answer = answer
	t.setups++
	t.sendHeaders(s.ID, false, Fields{{":method", http.MethodConnect}, {":authority", r.Authority}}, r.Fields)
	if t.LastStream == maxStreamID {
		t.Drain()
	}
	return s
}

// OnAnswer replaces what Open was given, in a tunnel that has moved.
func (s *Stream) OnAnswer(answer Answer) { s.answer = answer }

// OnCancel has f called if a request goes away before Accept or Refuse.
func (s *Stream) OnCancel(f func(error)) {
	s.answer = func(_ *Stream, _ Response, err error) { f(err) }
}

// Accept answers a request with status 200, and attaches fd.
func (s *Stream) Accept(fd int, fields Fields, observer Observer) {
	if s.t != nil {
		s.t.allowance++
		s.t.sendHeaders(s.ID, false, Fields{{":status", "200"}}, fields)
	}
	s.Attach(fd, observer)
}

// Refuse answers a request with an error status.
func (s *Stream) Refuse(status int, fields ...Field) {
	if s.t != nil {
		s.t.refuse(s.ID, status, s.sock.FinQueued, fields...)
	}
	s.answer = nil
	s.close(nil)
}

// StatusBypassed is the answer that Bypass gives.
const StatusBypassed = 299

// Bypass answers a request whose bytes will go another way. The client is not to reset the stream, so it must be ours.
func (s *Stream) Bypass() {
	if s.t != nil {
		s.t.allowance++
		s.t.sendHeaders(s.ID, true, Fields{{":status", strconv.Itoa(StatusBypassed)}}, nil)
	}
	s.answer = nil
	s.close(nil)
}

// Attach takes over fd, a connected non-blocking stream socket, and starts to
// carry its bytes.
func (s *Stream) Attach(fd int, observer Observer) {
	s.sock.fd, s.observer, s.answer = int32(fd), observer, nil
	if s.Phase == phaseClosed {
		s.sock.close(s.w, false)
		observer.Closed(&ResetError{http2.ErrCodeCancel})
		return
	}
	s.setPhase(phaseOpen)
	s.sock.startSmall()
	if early := s.sock.queue.size; early > 0 {
		observer.Carried(0, early)
	}
	if err := s.w.Watch(fd, s); err != nil {
		s.Abort(err)
	}
}

func (s *Stream) setPhase(next Phase) {
	if s.t != nil && s.Phase.settingUp() && !next.settingUp() {
		s.t.setups--
	}
	s.Phase = next
}

// Abort resets both the stream and the local connection. An Answer that is
// still outstanding is not called.
func (s *Stream) Abort(err error) {
	if t := s.t; t != nil && !t.closed {
		code := http2.ErrCodeCancel
		if s.Phase == phaseOpen {
			code = http2.ErrCodeConnect // Istio's peers take CANCEL for a clean end
		}
		t.sendReset(s.ID, code)
	}
	s.answer = nil
	s.close(orClosed(err))
}

// lost ends a stream that the peer has reset, or whose tunnel has gone. What has
// arrived is still delivered. What the kernel has not taken needs room in the
// account, since streams that have left their tunnel have no limit of their own.
func (s *Stream) lost(err error) {
	switch {
	case s.Phase != phaseOpen && s.Phase != phaseAnswered:
		s.close(err)
	case s.sock.queue.size > 0 && s.sock.account.full():
		s.sock.account.reached(LimitBufferedBytes)
		s.close(err)
	default:
		s.cause = err
		s.leave()
		s.schedule()
	}
}

// finishAlone serves a stream that has left its tunnel, until its socket's peer has everything.
func (s *Stream) finishAlone() {
	sock := &s.sock
	wrote := sock.discard(s.w)
	left := sock.undelivered()
	if left > 0 && s.ending == nil {
		s.ending = new(ending)
	}
	switch {
	case left == 0 && sock.Broken == 0 && !sock.ReadEOF && holdsReset(s.w, s.observer, s.schedule):
	case left == 0 && sock.FinQueued:
		s.close(nil)
	case left == 0, s.ending.deaf(s.w, left, wrote):
		s.close(cmp.Or[error](s.cause, &ResetError{http2.ErrCodeConnect}))
	case sock.readable && !sock.ReadEOF:
		s.schedule()
	default:
		s.ending.lookAgain(s.w, s.schedule)
	}
}

func (s *Stream) close(err error) {
	if s.Phase == phaseClosed {
		return
	}
	s.setPhase(phaseClosed)
	// A peer that finished and then left takes nothing more, which only a reset can say.
	s.sock.close(s.w, err == nil && s.sock.ReadEOF)
	s.leave()
	if answer := s.answer; answer != nil {
		s.answer = nil
		answer(s, Response{}, err)
	} else if s.observer != nil {
		s.observer.Closed(err)
	}
}

func (s *Stream) leave() {
	t := s.t
	if t == nil {
		return
	}
	s.t = nil
	delete(t.streams, s.ID)
	if s.Phase.settingUp() {
		t.setups--
	}
	if s.waiting {
		t.noteDelay()
		t.waiting = slices.DeleteFunc(t.waiting, func(other *Stream) bool { return other == s })
	}
	t.used = t.w.Now()
	if t.GoneAway && len(t.streams) == 0 {
		t.schedule()
	}
}

func (s *Stream) deliver(pieces [][]byte) {
	if len(pieces) > 0 {
		s.sock.write(s.w, pieces)
		if s.observer != nil {
			s.observer.Carried(0, totalSize(pieces))
		}
	}
	s.credit()
	if s.sock.Broken != 0 {
		s.schedule()
	}
}

func (s *Stream) peerEnded() {
	s.sock.finish(s.w)
	s.leaveIfDone()
}

func (s *Stream) leaveIfDone() {
	if s.sock.ReadEOF && s.sock.FinQueued {
		s.leave()
		s.finishAlone()
	}
}

// Ready implements loop.Handler.
func (s *Stream) Ready(events uint32) {
	s.sock.notice(s.w, events)
	s.credit()
	if !s.scheduled {
		s.Turn()
	}
}

func (s *Stream) schedule() {
	if !s.scheduled {
		s.scheduled = true
		s.w.Later(s)
	}
}

// resume sends on, if the stream's send window has opened.
func (s *Stream) resume() {
	if s.sock.readable && !s.sock.ReadEOF && s.SendWindow > 0 {
		s.schedule()
	}
}

// Turn implements loop.Task.
func (s *Stream) Turn() {
	s.scheduled = false
	switch {
	case s.Phase != phaseOpen:
	case s.t != nil:
		s.pump()
	default:
		s.finishAlone()
	}
}

// waitsInVain reports whether a broken socket, whose stream has no window, has no cause to wait for more.
func (s *Stream) waitsInVain() bool {
	if s.ending == nil {
		s.ending = new(ending)
	}
	left := s.sock.unread()
	return left == 0 && s.sock.cut() || s.ending.deaf(s.w, left, s.sock.takeSpurned())
}

// pump moves one batch from the local socket into the tunnel.
func (s *Stream) pump() {
	t, sock := s.t, &s.sock
	switch {
	case sock.gone(), sock.Broken != 0 && s.SendWindow <= 0 && s.waitsInVain():
		s.Abort(sock.Broken)
		return
	case sock.ReadEOF, !sock.readable:
		return
	case s.SendWindow <= 0, s.waiting:
		sock.noteUnread(s.w)
		return
	}
	room := t.sendRoom()
	if room <= 0 {
		t.noteDelay()
		s.waiting = true
		t.waiting = append(t.waiting, s)
		sock.noteUnread(s.w)
		return
	}
	n, err := t.out().readData(s, min(int(s.SendWindow), room))
	if n > 0 {
		s.SendWindow -= int32(n)
		t.SendWindow -= int32(n)
		sock.noteRead(s.w, n)
		s.w.effort.spend(t, n)
		s.observer.Carried(n, 0)
	}
	switch {
	case errors.Is(err, io.EOF):
		t.sendEnd(s.ID)
		s.leaveIfDone()
		if sock.Broken != 0 {
			s.schedule()
		}
	case err != nil:
		s.Abort(err)
	case sock.readable:
		s.schedule()
	}
}
