package manifests

import (
	"context"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/tools/cache"

	"github.com/ambientd/ambientd/internal/kube/resource"
	"github.com/ambientd/ambientd/internal/sys/pace"
)

// directoryWatch feeds one informer. In place of a log of versions it remembers
// what the informer was last told, so nothing is lost between list and watch,
// and a slow informer costs one entry for each object. The directory's mutex
// guards the maps.
type directoryWatch struct {
	d      *Directory
	kind   *resource.Type
	filter resource.Filter
	told   map[resource.Key][]byte
	stale  map[resource.Key]struct{}
	wake   pace.Signal
}

func (d *Directory) ListWatch(r *resource.Type, f resource.Filter) cache.ListerWatcher {
	w := &directoryWatch{d: d, kind: r, filter: f, stale: map[resource.Key]struct{}{}, wake: pace.NewSignal()}
	d.locked(func() { d.watches = append(d.watches, w) })
	return resource.ListThenWatch{ListWatch: &cache.ListWatch{ListWithContextFunc: w.list, WatchFuncWithContext: w.watch}}
}

func (w *directoryWatch) notify(k resource.Key) {
	if k.Type != w.kind {
		return
	}
	w.stale[k] = struct{}{}
	w.wake.Raise()
}

func (w *directoryWatch) list(context.Context, metav1.ListOptions) (runtime.Object, error) {
	w.d.mu.Lock()
	defer w.d.mu.Unlock()
	w.told, w.stale = map[resource.Key][]byte{}, map[resource.Key]struct{}{}
	return w.d.collect(w.kind, w.filter, func(k resource.Key, data []byte) { w.told[k] = data })
}

func (w *directoryWatch) watch(ctx context.Context, _ metav1.ListOptions) (watch.Interface, error) {
	matches, err := w.filter.Matcher()
	if err != nil {
		return nil, err
	}
	events := make(chan watch.Event)
	watcher := watch.NewProxyWatcher(events)
	go func() {
		defer close(events)
		for {
			for _, event := range w.takeChanges(matches) {
				select {
				case events <- event:
				case <-watcher.StopChan():
					return
				}
			}
			select {
			case <-w.wake:
			case <-watcher.StopChan():
				return
			case <-ctx.Done():
				return
			}
		}
	}()
	return watcher, nil
}

func (w *directoryWatch) takeChanges(matches func(resource.Instance) bool) (events []watch.Event) {
	w.d.mu.Lock()
	defer w.d.mu.Unlock()
	stale := w.stale
	w.stale = map[resource.Key]struct{}{}
	for k := range stale {
		told := w.told[k]
		if data := w.d.objects[w.kind][k]; data != nil {
			o, err := decodeStored(k, data)
			if err != nil {
				w.d.log.Error("keeping the last good version of an object", "error", err)
				continue
			}
			if matches(o) {
				event := watch.Event{Type: watch.Modified, Object: o}
				if told == nil {
					event.Type = watch.Added
				}
				w.told[k], events = data, append(events, event)
				continue
			}
		}
		if told != nil {
			last, _ := decodeStored(k, told) // It decoded when it was told.
			delete(w.told, k)
			events = append(events, watch.Event{Type: watch.Deleted, Object: last})
		}
	}
	return events
}
