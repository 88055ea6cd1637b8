package expect

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"testing"
	"time"

	"github.com/ambientd/ambientd/internal/sys/pace"
)

// Patience is how long a test waits for something: far longer than it should take.
const Patience = 2 * time.Minute

// A Wait repeats a check until it passes.
type Wait struct {
	Limit  time.Duration
	Pauses pace.Backoff
}

// Usual suits a check that costs little.
var Usual = Wait{Limit: Patience, Pauses: pace.Backoff{First: time.Millisecond, Max: 20 * time.Millisecond}}

// Poll calls check until it returns nil. When the limit passes or ctx ends, check gets one more try.
func (w Wait) Poll(ctx context.Context, what string, check func(context.Context) error) error {
	ctx, cancel := context.WithTimeout(ctx, w.Limit)
	defer cancel()
	var last error
	for {
		err := check(ctx)
		if err == nil {
			return nil
		}
		if ctx.Err() != nil {
			// The error before this one is preferred, since this one may only say that ctx has ended.
			return fmt.Errorf("gave up waiting for %s: %w", what, cmp.Or(last, err))
		}
		last = err
		w.Pauses.Sleep(ctx)
	}
}

// Soon calls check until it returns nil.
func (w Wait) Soon(t testing.TB, what string, check func() error) {
	t.Helper()
	// Not t.Context(), which has ended by the time that a clean-up waits.
	NoError(t, w.Poll(context.Background(), what, func(context.Context) error { return check() }))
}

// Soon calls check until it returns nil, for as long as [Patience].
func Soon(t testing.TB, what string, check func() error) {
	t.Helper()
	Usual.Soon(t, what, check)
}

// Eventually is [Soon] for a condition that has no reason to give.
func Eventually(t testing.TB, what string, done func() bool) {
	t.Helper()
	Soon(t, what, func() error {
		if !done() {
			return errors.New("it did not happen")
		}
		return nil
	})
}
