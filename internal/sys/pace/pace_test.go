package pace

import (
	"context"
	"errors"
	"io"
	"sync"
	"testing"
	"testing/synctest"
	"time"
)

func TestWaitsEndWithTheirContext(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		ctx, cancel := context.WithTimeout(t.Context(), 3500*time.Millisecond)
		defer cancel()
		if !Sleep(ctx, time.Second) {
			t.Error("a sleep was cut short")
		}
		calls := 0
		if Every(ctx, time.Second, func() { calls++ }); calls != 3 {
			t.Errorf("got %d calls in 2.5 s, want 3", calls)
		}
		if Sleep(ctx, time.Second) {
			t.Error("a sleep outlasted its context")
		}
	})
}

func TestASignalHoldsOneRaise(t *testing.T) {
	s := NewSignal()
	s.Raise()
	if s.Raise(); len(s) != 1 {
		t.Errorf("it holds %d", len(s))
	}
}

func TestAFaultIsNewOnceUntilItChangesOrClears(t *testing.T) {
	var f Fault
	for i, step := range []struct {
		err  error
		want bool
	}{{nil, false}, {io.EOF, true}, {io.EOF, false}, {io.ErrClosedPipe, true}, {nil, false}, {io.ErrClosedPipe, true}} {
		if got := f.IsNew(t.Context(), step.err); got != step.want {
			t.Errorf("attempt %d, with %v: got %v", i+1, step.err, got)
		}
	}
	ended, cancel := context.WithCancel(t.Context())
	if cancel(); f.IsNew(ended, ended.Err()) {
		t.Error("stopping counted as a failure")
	}
}

func TestWaitEndsWithABroadcastOrItsContext(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
		defer cancel()
		cond := sync.NewCond(new(sync.Mutex))
		cond.L.Lock()
		defer cond.L.Unlock()
		time.AfterFunc(time.Second, cond.Broadcast)
		if err := Wait(ctx, cond); err != nil {
			t.Errorf("after a broadcast: %v", err)
		}
		for _, when := range []string{"as the context ends", "after it has ended"} {
			if err := Wait(ctx, cond); !errors.Is(err, context.DeadlineExceeded) {
				t.Errorf("%s: %v", when, err)
			}
		}
	})
}
