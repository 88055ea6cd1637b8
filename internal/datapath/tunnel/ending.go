package tunnel

import (
	"time"

	"golang.org/x/sys/unix"
)

// A connection's end, clean or not, travels behind its data. We have
// acknowledged that data, so its sender takes it for delivered.
//
// A socket therefore stays open until its peer has everything, however long that
// peer pauses. Closing it earlier would leave an orphan, which the kernel gives
// up after a few minutes of zero window, or which a reset would empty at once.
//
// The exception is a peer that writes to a connection that is over, and does not
// read. Without a reset it might never learn of the end.

const (
	// deafAfter is how long such a peer must have taken nothing. A slow reader's window opens only in large steps.
	deafAfter = 20 * time.Second
	// No event says that a socket has sent its last byte, so it is looked at again, less and less often.
	soonestLook, latestLook = 5 * time.Millisecond, time.Second
)

// ending follows the last bytes of a connection. Few connections need one.
type ending struct {
	left  int
	since time.Duration // when left last changed
	due   time.Duration // of the next look
}

// deaf records how many bytes are left to deliver, and reports whether their
// reader has stopped taking them and has written to the other side since.
func (e *ending) deaf(w *Worker, left int, wrote bool) bool {
	if left != e.left {
		e.left, e.since = left, w.Now()
	}
	return wrote && w.Now()-e.since >= deafAfter
}

// lookAgain has look called, unless an earlier call is still to come.
func (e *ending) lookAgain(w *Worker, look func()) {
	if e.due > w.Now() {
		return
	}
	wait := min(max((w.Now()-e.since)/2, soonestLook), latestLook)
	e.due = w.Now() + wait
	w.After(wait, look)
}

// undelivered counts the bytes that closing the socket could lose. A FIN must
// have been acknowledged. Before a reset, as in plain TCP, it is enough that all
// was sent.
func (s *socket) undelivered() int {
	if s.Broken != 0 {
		return 0
	}
	if s.FinQueued && s.count(unix.SIOCOUTQ) == 0 {
		return s.queue.size
	}
	unsent, err := unix.IoctlGetInt(int(s.fd), unix.SIOCOUTQNSD)
	switch {
	case err != nil: // not TCP: the peer of a socket pair keeps what it was sent
		return s.queue.size
	case s.FinQueued:
		return s.queue.size + s.count(unix.SIOCOUTQ)
	}
	return s.queue.size + unsent
}

func (s *socket) unread() int { return s.count(unix.SIOCINQ) }

func (s *socket) count(request uint) int {
	n, _ := unix.IoctlGetInt(int(s.fd), request)
	return n
}

// discard reads input that has nowhere to go, and reports whether there was any.
func (s *socket) discard(w *Worker) bool {
	if !s.readable || s.ReadEOF {
		return false
	}
	n, _ := s.readInto(w, w.in)
	return n > 0
}

// takeSpurned reports whether something was written to the broken socket since the last call.
func (s *socket) takeSpurned() bool {
	spurned := s.spurned
	s.spurned = false
	return spurned
}

// Pacer is an Observer that can have a reset of the local socket wait a moment.
type Pacer interface{ ResetCanGo() bool }

// holdsReset reports whether a reset must wait, and then has look called again.
func holdsReset(w *Worker, o Observer, look func()) bool {
	pacer, ok := o.(Pacer)
	if !ok || pacer.ResetCanGo() {
		return false
	}
	w.After(time.Millisecond, look)
	return true
}
