package tunnel

import (
	"time"

	"golang.org/x/net/http2"
	"golang.org/x/sys/unix"
)

// A stream's window is the most that can wait for its application, here and in
// the kernel. It is the allowance of the stream's socket (hold.go).
//
// The tunnel's window is given back as soon as data arrives, whether or not
// the application reads it, so a stalled stream never blocks another.

// credit gives the peer back the window that the application has consumed.
func (s *Stream) credit() {
	t, sock := s.t, &s.sock
	if t == nil || sock.FinQueued || !s.creditDue(int32(sock.queue.size)) {
		return
	}
	backlog := sock.backlog(s.w, s.Window)
	if !s.creditDue(backlog) {
		return
	}
	if size := sock.resize(s.w, s.Window, backlog, int32(t.config.MaxStreamWindow)); size != s.Window {
		s.Window = size
		backlog = sock.backlog(s.w, size)
	}
	s.grant(s.Window - s.RecvWindow - backlog)
	sock.allowance = s.RecvWindow + backlog
	sock.recount(s.w)
}

func (s *Stream) creditDue(backlog int32) bool { return s.Window-s.RecvWindow-backlog >= s.Window/4 }

func (s *Stream) grant(more int32) {
	if more > 0 {
		s.RecvWindow += more
		s.t.sendWindowUpdate(s.ID, more)
	}
}

func (t *Tunnel) creditTunnel() {
	more := int32(t.config.ConnWindow) - t.RecvWindow
	if t.closed || int(more) < t.config.ConnWindow/4 {
		return
	}
	t.RecvWindow += more
	t.sendWindowUpdate(0, more)
}

// sendRoom returns how much data streams may add.
func (t *Tunnel) sendRoom() int { return min(int(t.SendWindow), t.sock.room(t.w)) }

// congestedAfter is the delay at which a tunnel, and not its streams, is taken to be the bottleneck.
const congestedAfter = 100 * time.Millisecond

// noteDelay comes before each change of the waiting streams.
func (t *Tunnel) noteDelay() {
	span := t.w.Now() - t.delayedAt
	if len(t.waiting) == 0 {
		span = -span
	}
	t.delay, t.delayedAt = min(max(t.delay+span, 0), 2*congestedAfter), t.w.Now()
}

// congested reports whether streams have lately spent most of the time waiting for the socket or the tunnel's window,
// or TCP has timed out and is sending the same bytes again.
func (t *Tunnel) congested() bool {
	t.noteDelay()
	if t.delay >= congestedAfter {
		return true
	}
	if t.w.Now()-t.heard < congestedAfter {
		return false
	}
	info, err := unix.GetsockoptTCPInfo(int(t.sock.fd), unix.SOL_TCP, unix.TCP_INFO)
	return err == nil && info.Retransmits > 0
}

func (t *Tunnel) wakeWaiting() {
	if len(t.waiting) == 0 || t.sendRoom() <= 0 {
		return
	}
	t.noteDelay()
	for _, s := range t.waiting {
		s.waiting = false
		s.schedule()
	}
	clear(t.waiting)
	t.waiting = t.waiting[:0]
}

// widen adds to a send window, and reports whether the result is legal.
func widen(window *int32, by int64) bool {
	sum := int64(*window) + by
	if sum > maxWindow {
		return false
	}
	*window = int32(sum)
	return true
}

func (t *Tunnel) onWindowUpdate(stream, increment uint32) error {
	if stream == 0 {
		if increment == 0 {
			return violation("WINDOW_UPDATE of zero")
		}
		if !widen(&t.SendWindow, int64(increment)) {
			return &protocolError{http2.ErrCodeFlowControl, "connection window overflows"}
		}
		t.wakeWaiting()
		return nil
	}
	s, err := t.stream(stream)
	switch {
	case s == nil:
		return err
	case increment == 0:
		return t.streamFault(stream, http2.ErrCodeProtocol)
	case !widen(&s.SendWindow, int64(increment)):
		return t.streamFault(stream, http2.ErrCodeFlowControl)
	}
	s.resume()
	return nil
}
