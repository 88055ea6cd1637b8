package tunnel

import (
	"time"

	"golang.org/x/net/http2"
)

// A stream's window is the most that can queue for its application. It starts
// small, doubles while the application reads fast, and halves when it slows.
//
// The tunnel's window is given back as soon as data arrives, whether or not
// the application reads it, so a stalled stream never blocks another. Only an
// Account that is over its limit holds it back.
const (
	firstWindow = 256 << 10
	// maxGrowth bounds what the streams of one tunnel gain, in all.
	maxGrowth = 32 << 20
	// A quarter of a window in less than fastQuarter doubles it, and in more
	// than slowQuarter halves it.
	fastQuarter, slowQuarter = 100 * time.Millisecond, time.Second
	withheldRetry            = 100 * time.Millisecond
)

// credit gives the peer back the window that the application has consumed.
func (s *Stream) credit() {
	t := s.t
	if t == nil || s.sock.FinQueued {
		return
	}
	held := s.RecvWindow + int32(s.sock.queue.size)
	if s.Window-held < s.Window/4 {
		return
	}
	resized, now := s.Window, s.w.Now()
	switch took := now - s.credited; {
	case took < fastQuarter && s.sock.queue.size == 0:
		resized += max(0, min(s.Window, int32(t.config.MaxStreamWindow)-s.Window, maxGrowth-t.growth))
	case took > slowQuarter:
		resized = max(s.Window/2, t.OurWindow)
	}
	t.growth += resized - s.Window
	s.Window, s.credited = resized, now
	if more := s.Window - held; more > 0 {
		s.RecvWindow += more
		t.sendWindowUpdate(s.ID, more)
	}
}

func (t *Tunnel) creditTunnel() {
	more := int32(t.config.ConnWindow) - t.RecvWindow
	if t.closed || int(more) < t.config.ConnWindow/4 {
		return
	}
	if account := t.config.Account; t.buffered > 0 && account.full() {
		if !t.withheld {
			t.withheld = true
			account.reached(LimitBufferedBytes)
			t.armTimer()
		}
		return
	}
	t.withheld = false
	t.RecvWindow += more
	t.sendWindowUpdate(0, more)
}

// canSend reports whether streams may add data.
func (t *Tunnel) canSend() bool { return t.SendWindow > 0 && t.sock.queue.size == 0 }

func (t *Tunnel) wakeWaiting() {
	if len(t.waiting) == 0 || !t.canSend() {
		return
	}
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
