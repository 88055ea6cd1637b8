package kube

import (
	"context"
	"errors"
	"io"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/client-go/tools/cache"

	"github.com/ambientd/ambientd/internal/kube/resource"
)

// Informer is a live cache of one kind. The objects that it hands out are shared, and read-only.
type Informer[T resource.Object] struct {
	client *Client
	shared cache.SharedIndexInformer
	trim   func(T)
}

// Watch returns an informer, which the client's Run keeps up to date. A custom
// kind that the cluster lacks is empty until its definition is installed.
func Watch[T resource.Object](c *Client, kind resource.Kind[T], f resource.Filter) *Informer[T] {
	i := &Informer[T]{client: c}
	i.shared = cache.NewSharedIndexInformerWithOptions(c.backend.ListWatch(kind.Type, f), kind.NewObject(),
		cache.SharedIndexInformerOptions{ObjectDescription: kind.Plural})
	// These two fail only on an informer that has started.
	_ = i.shared.SetTransform(func(item any) (any, error) {
		if o, ok := item.(T); ok {
			o.SetManagedFields(nil)
			if i.trim != nil {
				i.trim(o)
			}
		}
		return item, nil
	})
	_ = i.shared.SetWatchErrorHandlerWithContext(func(ctx context.Context, _ *cache.Reflector, err error) {
		if ctx.Err() == nil && !errors.Is(err, io.EOF) && !apierrors.IsResourceExpired(err) && !apierrors.IsGone(err) {
			c.log.Warn("cannot watch; keeping the last known state and retrying", "kind", kind.String(), "error", err)
		}
	})

	c.mu.Lock()
	defer c.mu.Unlock()
	c.pending = append(c.pending, i.shared.RunWithContext)
	c.synced = append(c.synced, i.shared.HasSynced)
	c.added.Raise()
	return i
}

// Trim sets a function that drops unneeded fields from each object before it is
// cached. It may see an object twice. Call Trim before the client runs.
func (i *Informer[T]) Trim(trim func(T)) { i.trim = trim }

// OnChange calls handle for each object there is, and then for each change, one
// call at a time. old is nil for a new object, and updated is nil for a deleted
// one. An object that was replaced by one of the same name is deleted, then new.
func (i *Informer[T]) OnChange(handle func(old, updated T)) {
	var none T
	registration, err := i.shared.AddEventHandler(cache.ResourceEventHandlerFuncs{
		AddFunc: func(item any) { handle(none, item.(T)) },
		UpdateFunc: func(before, after any) {
			old, updated := before.(T), after.(T)
			if old.GetUID() != updated.GetUID() {
				handle(old, none)
				old = none
			}
			handle(old, updated)
		},
		DeleteFunc: func(item any) {
			if missed, ok := item.(cache.DeletedFinalStateUnknown); ok {
				item = missed.Obj
			}
			if old, ok := item.(T); ok {
				handle(old, none)
			}
		},
	})
	if err != nil {
		return // The client has stopped, so nothing will change.
	}
	i.client.mu.Lock()
	defer i.client.mu.Unlock()
	i.client.synced = append(i.client.synced, registration.HasSynced)
}

// Get returns a cached object. The namespace is empty for a cluster-wide kind.
func (i *Informer[T]) Get(namespace, name string) (T, bool) {
	item, _, _ := i.shared.GetStore().GetByKey(cache.NewObjectName(namespace, name).String())
	o, ok := item.(T)
	return o, ok
}

// List returns the cached objects in no particular order.
func (i *Informer[T]) List() []T {
	items := i.shared.GetStore().List()
	out := make([]T, len(items))
	for n, item := range items {
		out[n] = item.(T)
	}
	return out
}

// HasSynced reports whether the cache holds a complete list.
func (i *Informer[T]) HasSynced() bool { return i.shared.HasSynced() }
