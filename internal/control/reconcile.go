package control

import (
	"context"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/ambientd/ambientd/internal/sys/pace"
)

const (
	// passInterval is the least time between two passes of a loop. It also bounds
	// the rate of a fight with another controller over one object.
	passInterval = 200 * time.Millisecond
	maxRetry     = 30 * time.Second
	writeTimeout = 10 * time.Second
)

// reconcile runs pass now and after each signal, and again with back-off while it fails.
func reconcile(ctx context.Context, wake pace.Signal, pass func(context.Context) (ok bool)) {
	backoff := pace.Backoff{First: 2 * passInterval, Max: maxRetry}
	for {
		var retry <-chan time.Time
		if pass(ctx) {
			backoff.Reset()
		} else {
			retry = time.After(backoff.Next())
		}
		if !pace.Sleep(ctx, passInterval) {
			return
		}
		select {
		case <-ctx.Done():
			return
		case <-wake:
		case <-retry:
		}
	}
}

// overtaken reports whether a write failed because the cache was behind. The
// watch event that brings it up to date starts another pass.
func overtaken(err error) bool {
	return apierrors.IsConflict(err) || apierrors.IsAlreadyExists(err)
}
