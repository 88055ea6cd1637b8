package expect

import (
	"context"
	"errors"
	"testing"
	"testing/synctest"
	"time"
)

func TestAWaitUsesItsWholeLimitAndSaysWhyItFailed(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		start := time.Now()
		err := Usual.Poll(t.Context(), "the pod", func(ctx context.Context) error {
			if ctx.Err() != nil {
				return ctx.Err()
			}
			return errors.New("it is pending")
		})
		Error(t, err, "waiting for the pod: it is pending")
		Equal(t, "the time waited", time.Since(start), Patience)
	})
}

func TestAWaitLooksOnceMoreAtItsLimit(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		start := time.Now()
		Eventually(t, "the last moment", func() bool { return time.Since(start) >= Patience })
	})
}
