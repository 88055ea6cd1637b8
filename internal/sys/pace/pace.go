// Package pace has the parts of a background loop: waiting, waking, and not repeating itself in the log.
package pace

import (
	"context"
	"sync"
	"time"
)

// Sleep reports whether d passed before ctx ended.
func Sleep(ctx context.Context, d time.Duration) bool {
	select {
	case <-ctx.Done():
		return false
	case <-time.After(d):
		return true
	}
}

// Every calls f at once and then at each interval, until ctx ends.
func Every(ctx context.Context, interval time.Duration, f func()) {
	ticker := time.NewTicker(interval)
	defer ticker.Stop()
	for {
		f()
		select {
		case <-ctx.Done():
			return
		case <-ticker.C:
		}
	}
}

// UntilBeat returns the time to the clock's next multiple of interval. Loops that pause for
// that long wake together, and waking the runtime costs more than most periodic checks do.
func UntilBeat(interval time.Duration) time.Duration {
	return interval - time.Duration(time.Now().UnixNano())%interval
}

// Wait is cond.Wait that also ends with ctx, and then returns its error.
func Wait(ctx context.Context, cond *sync.Cond) error {
	defer context.AfterFunc(ctx, func() {
		// With the lock, the broadcast cannot come before the wait.
		cond.L.Lock()
		defer cond.L.Unlock()
		cond.Broadcast()
	})()
	cond.Wait()
	return ctx.Err()
}

// Abandonable waits for a call that nothing can cancel, such as a read of standard input. If ctx ends
// first the call goes on unwatched, so this is only for a program that is then about to exit.
func Abandonable[T any](ctx context.Context, call func() (T, error)) (T, error) {
	var value, none T
	done := make(chan error, 1)
	go func() {
		var err error
		value, err = call()
		done <- err
	}()
	select {
	case err := <-done:
		return value, err
	case <-ctx.Done():
		return none, ctx.Err()
	}
}

// Signal wakes the one goroutine that receives from it. Raising it many times is like raising it once.
type Signal chan struct{}

// NewSignal returns a Signal that is not raised.
func NewSignal() Signal { return make(Signal, 1) }

// Raise never blocks.
func (s Signal) Raise() {
	select {
	case s <- struct{}{}:
	default:
	}
}

// Fault remembers how the last attempt at something ended, so that a failure that lasts is logged once.
type Fault struct {
	last string
}

// IsNew records an attempt, and reports whether it failed in another way than the one before it.
// A failure after ctx has ended says nothing.
func (f *Fault) IsNew(ctx context.Context, err error) bool {
	if err == nil || ctx.Err() != nil {
		f.last = ""
		return false
	}
	isNew := err.Error() != f.last
	f.last = err.Error()
	return isNew
}
