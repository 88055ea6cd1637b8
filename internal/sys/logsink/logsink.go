// Package logsink keeps a log's reader from holding up the program that writes it.
package logsink

import (
	"io"
	"sync"
	"sync/atomic"
	"time"

	"github.com/ambientd/ambientd/internal/sys/pace"
)

const (
	// MaxPending is how much may wait for a slow reader before lines are dropped.
	MaxPending = 4 << 20
	// keptLogBuffer is the largest buffer that outlives a burst.
	keptLogBuffer = 256 << 10
	// writePause lets lines gather, so a busy program pays for one wake-up and
	// one write for many of them.
	writePause = 10 * time.Millisecond
	// closeWait bounds how long a stuck reader can delay the process's exit.
	closeWait = 2 * time.Second
)

// Sink takes lines without ever waiting for its writer.
type Sink struct {
	out     io.Writer
	dropped atomic.Uint64

	mu      sync.Mutex
	pending []byte

	wake       pace.Signal
	stop, done chan struct{}
	stopOnce   sync.Once
}

// New returns a Sink that writes to out while Run runs.
func New(out io.Writer) *Sink {
	return &Sink{out: out, wake: pace.NewSignal(), stop: make(chan struct{}), done: make(chan struct{})}
}

// Write queues one line, or drops it if too much is waiting. It never fails.
func (s *Sink) Write(line []byte) (int, error) {
	s.mu.Lock()
	waiting := len(s.pending)
	fits := waiting+len(line) <= MaxPending
	if fits {
		s.pending = append(s.pending, line...)
	}
	s.mu.Unlock()
	if !fits {
		s.dropped.Add(1)
	}
	if waiting == 0 {
		s.wake.Raise()
	}
	return len(line), nil
}

// Dropped counts the lines that did not fit.
func (s *Sink) Dropped() uint64 { return s.dropped.Load() }

// Done is closed when Run has returned.
func (s *Sink) Done() <-chan struct{} { return s.done }

// Run writes until Close. It calls report when lines have been dropped.
func (s *Sink) Run(report func(dropped uint64)) {
	defer close(s.done)
	var spare []byte
	var reported uint64
	for stopping := false; !stopping; {
		select {
		case <-s.wake:
		case <-s.stop:
			stopping = true
		}
		spare = s.flush(spare)
		if dropped := s.dropped.Load(); dropped > reported {
			report(dropped - reported)
			reported, spare = dropped, s.flush(spare)
		}
		select {
		case <-time.After(writePause):
		case <-s.stop:
		}
		spare = s.shrink(spare)
	}
}

// shrink gives back the buffers of a burst once it is over.
func (s *Sink) shrink(spare []byte) []byte {
	s.mu.Lock()
	defer s.mu.Unlock()
	if len(s.pending) == 0 && max(cap(s.pending), cap(spare)) > keptLogBuffer {
		s.pending, spare = nil, nil
	}
	return spare
}

// flush swaps spare for what is pending, writes that, and returns the next spare.
func (s *Sink) flush(spare []byte) []byte {
	s.mu.Lock()
	batch := s.pending
	s.pending = spare
	s.mu.Unlock()
	if len(batch) > 0 {
		_, _ = s.out.Write(batch) // There is nowhere left to report a failure.
	}
	return batch[:0]
}

// Close writes what is pending. Later lines are lost.
func (s *Sink) Close() {
	s.stopOnce.Do(func() { close(s.stop) })
	select {
	case <-s.done:
	case <-time.After(closeWait):
	}
}
