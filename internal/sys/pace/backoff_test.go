package pace_test

import (
	"testing"
	"time"

	"github.com/ambientd/ambientd/internal/sys/pace"
	"github.com/ambientd/ambientd/internal/testkit/expect"
)

func TestPausesDoubleUpToTheLimitAndStartOver(t *testing.T) {
	b := pace.Backoff{First: time.Second, Max: 5 * time.Second}
	for _, seconds := range []time.Duration{1, 2, 4, 5, 5} {
		expect.Equal(t, "the pause", b.Next(), seconds*time.Second)
	}
	expect.Equal(t, "the pause after a million", b.Nth(1e6), b.Max)
	b.Reset()
	expect.Equal(t, "the pause after a reset", b.Next(), time.Second)
	expect.Equal(t, "a first pause over the limit", pace.Backoff{First: time.Hour, Max: time.Minute}.Nth(0), time.Minute)
}

func TestJitterOnlyShortensAPause(t *testing.T) {
	b, seen := pace.Backoff{First: time.Second, Max: time.Second, Jitter: 0.2}, map[time.Duration]bool{}
	for range 100 {
		pause := b.Next()
		if pause < 800*time.Millisecond || pause > time.Second {
			t.Fatalf("paused for %s", pause)
		}
		seen[pause] = true
	}
	if len(seen) == 1 {
		t.Error("every pause was the same")
	}
}
