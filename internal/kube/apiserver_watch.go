package kube

import (
	"context"
	"errors"
	"net/url"
	"sync"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/tools/cache"

	"github.com/ambientd/ambientd/internal/kube/resource"
	"github.com/ambientd/ambientd/internal/sys/pace"
)

const (
	// definitionPoll is how often a missing custom kind is asked for again.
	// Asking needs no right beyond listing the kind itself.
	definitionPoll = 3 * time.Second
	// definitionGrace is how long a kind that was served must be missing before
	// it counts as empty. An API server that is starting may not know it yet, and
	// believing that would drop every policy.
	definitionGrace = 30 * time.Second
	maxRedial       = 6 * time.Second
)

// apiWatch feeds one informer.
type apiWatch struct {
	*apiServer
	kind   *resource.Type
	filter resource.Filter

	mu            sync.Mutex
	served        bool      // the kind was there at the last list that counted
	missing       bool      // it was not, and the informer holds an empty list
	notFoundSince time.Time // zero while lists succeed
}

func (a *apiServer) ListWatch(r *resource.Type, f resource.Filter) cache.ListerWatcher {
	w := &apiWatch{apiServer: a, kind: r, filter: f}
	lw := &cache.ListWatch{ListWithContextFunc: w.list, WatchFuncWithContext: w.watch}
	if r.Custom {
		return resource.ListThenWatch{ListWatch: lw}
	}
	return lw
}

func (w *apiWatch) list(ctx context.Context, options metav1.ListOptions) (runtime.Object, error) {
	list, err := redial(ctx, w.apiServer, func() (runtime.Object, error) { return w.listPage(ctx, w.kind, w.filter, options) })
	w.mu.Lock()
	defer w.mu.Unlock()
	if err == nil {
		if w.missing {
			w.log.Info("kind is now installed", "kind", w.kind.String())
		}
		w.served, w.missing, w.notFoundSince = true, false, time.Time{}
	}
	if !w.kind.Custom || !apierrors.IsNotFound(err) {
		return list, err
	}
	if w.notFoundSince.IsZero() {
		w.notFoundSince = time.Now()
	}
	if w.served && time.Since(w.notFoundSince) < definitionGrace {
		return nil, err
	}
	if !w.missing {
		w.log.Info("kind is not installed; it will be read when it is", "kind", w.kind.String())
	}
	w.served, w.missing = false, true
	return w.kind.NewList(), nil
}

func (w *apiWatch) watch(ctx context.Context, options metav1.ListOptions) (watch.Interface, error) {
	w.mu.Lock()
	missing := w.missing
	w.mu.Unlock()
	if missing {
		return nil, w.awaitDefinition(ctx)
	}
	options.Watch = true
	return redial(ctx, w.apiServer, func() (watch.Interface, error) { return w.listRequest(w.kind, w.filter, options).Watch(ctx) })
}

// awaitDefinition waits until the kind is served, and then returns the error
// that makes a reflector list again.
func (w *apiWatch) awaitDefinition(ctx context.Context) error {
	err := wait.PollUntilContextCancel(ctx, definitionPoll, false, func(ctx context.Context) (bool, error) {
		_, err := w.listPage(ctx, w.kind, w.filter, metav1.ListOptions{Limit: 1})
		return err == nil || apierrors.IsForbidden(err), nil
	})
	if err != nil {
		return err
	}
	return apierrors.NewResourceExpired(w.kind.Plural + " are now served")
}

// redial repeats a call while it does not reach the server. A reflector would
// back off for up to a minute, and all that time no new pod could join the mesh.
// Errors that the server itself sends are left to that slower back-off.
func redial[T any](ctx context.Context, a *apiServer, call func() (T, error)) (T, error) {
	backoff := pace.Backoff{First: maxRedial / 8, Max: maxRedial, Jitter: 1.0 / 3}
	for {
		result, err := call()
		if _, unreached := errors.AsType[*url.Error](err); !unreached || ctx.Err() != nil {
			if err == nil && a.away.Swap(false) {
				a.log.Info("the API server answers again")
			}
			return result, err
		}
		if !a.away.Swap(true) {
			a.log.Warn("cannot reach the API server; keeping the last known state and retrying", "error", err)
		}
		if !backoff.Sleep(ctx) {
			return result, ctx.Err()
		}
	}
}
