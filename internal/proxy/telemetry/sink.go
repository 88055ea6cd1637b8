package telemetry

import (
	"io"
	"sync"
	"sync/atomic"
	"time"

	"github.com/ambientd/ambientd/internal/sys/pace"
)

const (
	// maxPendingLog is how much may wait for a slow reader before lines are dropped.
	maxPendingLog = 4 << 20
	// keptLogBuffer is the largest buffer that outlives a burst.
	keptLogBuffer = 256 << 10
	// writePause lets lines gather, so a busy proxy pays for one wake-up and
	// one write for many of them.
	writePause = 10 * time.Millisecond
	// closeWait bounds how long a stuck reader can delay the process's exit.
	closeWait = 2 * time.Second
)

// sink takes lines without ever waiting for its writer.
type sink struct {
	out     io.Writer
	dropped atomic.Uint64

	mu      sync.Mutex
	pending []byte

	wake       pace.Signal
	stop, done chan struct{}
	stopOnce   sync.Once
}

func newSink(out io.Writer) *sink {
	return &sink{out: out, wake: pace.NewSignal(), stop: make(chan struct{}), done: make(chan struct{})}
}

func (s *sink) add(line []byte) {
	s.mu.Lock()
	waiting := len(s.pending)
	fits := waiting+len(line) <= maxPendingLog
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
}

// run writes until close. It calls report when lines have been dropped.
func (s *sink) run(report func(dropped uint64)) {
	defer close(s.done)
	var spare []byte
	var reported uint64
	for stopping := false; !stopping; {
		select {
		case <-s.wake:
		case <-s.stop:
			stopping = true
		}
		spare = s.write(spare)
		if dropped := s.dropped.Load(); dropped > reported {
			report(dropped - reported)
			reported, spare = dropped, s.write(spare)
		}
		select {
		case <-time.After(writePause):
		case <-s.stop:
		}
		spare = s.shrink(spare)
	}
}

// shrink gives back the buffers of a burst once it is over.
func (s *sink) shrink(spare []byte) []byte {
	s.mu.Lock()
	defer s.mu.Unlock()
	if len(s.pending) == 0 && max(cap(s.pending), cap(spare)) > keptLogBuffer {
		s.pending, spare = nil, nil
	}
	return spare
}

// write swaps spare for what is pending, writes that, and returns the next spare.
func (s *sink) write(spare []byte) []byte {
	s.mu.Lock()
	batch := s.pending
	s.pending = spare
	s.mu.Unlock()
	if len(batch) > 0 {
		_, _ = s.out.Write(batch) // There is nowhere left to report a failure.
	}
	return batch[:0]
}

func (s *sink) close() {
	s.stopOnce.Do(func() { close(s.stop) })
	select {
	case <-s.done:
	case <-time.After(closeWait):
	}
}
