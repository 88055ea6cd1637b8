package loop

import (
	"encoding/binary"

	"golang.org/x/sys/unix"
)

// Post runs f on the loop, after everything posted earlier. It reports false,
// and f never runs, if the loop has stopped.
func (l *Loop) Post(f func()) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.stopped {
		return false
	}
	l.posted = append(l.posted, f)
	if len(l.posted) == 1 {
		var one [8]byte
		binary.NativeEndian.PutUint64(one[:], 1)
		_, _ = unix.Write(l.wake, one[:]) // fails only after 2^64 writes
	}
	return true
}

// Call is Post, and waits for f to return. The loop itself must not use it.
func (l *Loop) Call(f func()) bool {
	done := make(chan struct{})
	if !l.Post(func() { f(); close(done) }) {
		return false
	}
	<-done
	return true
}

// mailbox runs what was posted. Each write to an eventfd is a new edge, so the
// counter is never read.
type mailbox struct{ l *Loop }

func (m mailbox) Ready(uint32) {
	m.l.mu.Lock()
	posted := m.l.posted
	m.l.posted = nil
	m.l.mu.Unlock()
	for _, f := range posted {
		f()
	}
}

func (l *Loop) stop() {
	l.mu.Lock()
	l.stopped = true
	l.mu.Unlock()
	mailbox{l}.Ready(0)
	unix.Close(l.wake)
	unix.Close(l.epoll)
}
