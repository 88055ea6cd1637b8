package pace

import (
	"context"
	"math/rand/v2"
	"time"
)

// Backoff gives the pauses between attempts at something that keeps failing. They double from First up to Max.
type Backoff struct {
	First, Max time.Duration
	// Jitter is the largest share of a pause that is cut off at random, so that many clients do not retry in step.
	Jitter float64

	pauses int
}

// Nth returns the pause that follows n earlier ones.
func (b Backoff) Nth(n int) time.Duration {
	pause := b.Max
	if b.First <= b.Max>>n {
		pause = b.First << n
	}
	return pause - time.Duration(rand.Float64()*b.Jitter*float64(pause))
}

// Next returns the next pause.
func (b *Backoff) Next() time.Duration {
	b.pauses++
	return b.Nth(b.pauses - 1)
}

// Sleep reports whether the next pause passed before ctx ended.
func (b *Backoff) Sleep(ctx context.Context) bool { return Sleep(ctx, b.Next()) }

// Reset makes First the next pause.
func (b *Backoff) Reset() { b.pauses = 0 }

// IsReset reports whether no pause has been taken since the start or the last Reset.
func (b *Backoff) IsReset() bool { return b.pauses == 0 }
