package control

import (
	"context"
	"log/slog"
	"runtime/debug"
	"sync"
	"sync/atomic"
	"time"

	"github.com/ambientd/ambientd/internal/control/translate"
	"github.com/ambientd/ambientd/internal/control/xdsserver"
	"github.com/ambientd/ambientd/internal/kube"
	"github.com/ambientd/ambientd/internal/kube/resource"
	"github.com/ambientd/ambientd/internal/sys/pace"
)

// stuckAfter is far beyond the time that translating the largest cluster takes.
const stuckAfter = 5 * time.Minute

// feed carries changes from the informers through the translator to the xDS
// server. Changes that arrive during one flush share the next.
type feed struct {
	informers map[*resource.Type]*kube.Informer[resource.Instance]
	metrics   *metrics

	changed pace.Signal
	// observeReports and writeReports wake the status writer's two loops after a
	// flush that involved more than pods, nodes and slices.
	observeReports, writeReports pace.Signal
	serving                      atomic.Bool
	flushingSince                atomic.Pointer[time.Time]

	mu            sync.Mutex
	translator    *translate.Translator
	configChanged bool // since the last flush
}

func newFeed(c *kube.Client, options translate.Options, m *metrics) *feed {
	f := &feed{
		informers:      map[*resource.Type]*kube.Informer[resource.Instance]{},
		metrics:        m,
		changed:        pace.NewSignal(),
		observeReports: pace.NewSignal(),
		writeReports:   pace.NewSignal(),
		translator:     translate.New(options),
		configChanged:  true,
	}
	for _, kind := range translate.Kinds {
		f.informers[kind] = f.follow(c, kind)
	}
	return f
}

func (f *feed) follow(c *kube.Client, kind *resource.Type) *kube.Informer[resource.Instance] {
	// These kinds change all the time, and no report depends on them.
	churns := kind == resource.Pods.Type || kind == resource.Nodes.Type || kind == resource.EndpointSlices.Type || kind == resource.NetworkPolicies.Type
	events := f.metrics.events.WithLabelValues(kind.String())
	informer := kube.Watch(c, kind.Untyped(), resource.Filter{})
	informer.Trim(func(o resource.Instance) { translate.Trim(o) })
	informer.OnChange(func(old, updated resource.Instance) {
		if updated == nil {
			// When a policy is replaced by one of its name, there must be no moment with neither.
			updated, _ = informer.Get(old.GetNamespace(), old.GetName())
		}
		f.mu.Lock()
		if updated == nil {
			f.translator.Remove(old)
		} else {
			f.translator.Set(updated)
		}
		f.configChanged = f.configChanged || !churns
		f.mu.Unlock()
		events.Inc()
		f.changed.Raise()
	})
	return informer
}

// cached returns the objects of one of translate.Kinds.
func cached[T resource.Object](f *feed, kind resource.Kind[T]) (objects []T) {
	for _, o := range f.informers[kind.Type].List() {
		objects = append(objects, o.(T))
	}
	return objects
}

// run must start only once the informers have synced.
func (f *feed) run(ctx context.Context, xds *xdsserver.Server, log *slog.Logger) {
	for {
		start := time.Now()
		f.flushingSince.Store(&start)
		resources, configChanged := f.flush()
		changes := make([]xdsserver.Change, 0, len(resources.Addresses)+len(resources.Policies))
		for name, policy := range resources.Policies {
			changes = append(changes, xdsserver.Change{Type: xdsserver.Authorization, Name: name, Message: policy})
		}
		for name, address := range resources.Addresses {
			changes = append(changes, xdsserver.Change{Type: xdsserver.Address, Name: name, Message: address})
		}
		if err := xds.Update(changes...); err != nil {
			log.Error("a resource cannot be sent; the others are", "error", err)
		}
		f.flushingSince.Store(nil)
		f.metrics.translated.Add(float64(len(changes)))
		f.metrics.flushTime.Observe(time.Since(start).Seconds())

		if !f.serving.Load() {
			xds.MarkSynced()
			f.serving.Store(true)
			log.Info("the cluster has been read and translated", "took", time.Since(start).Round(time.Millisecond))
			// The first lists are the most garbage there will ever be.
			debug.FreeOSMemory()
		}
		if configChanged {
			f.observeReports.Raise()
			f.writeReports.Raise()
		}
		select {
		case <-ctx.Done():
			return
		case <-f.changed:
		}
	}
}

func (f *feed) flush() (resources translate.Resources, configChanged bool) {
	f.mu.Lock()
	defer f.mu.Unlock()
	configChanged, f.configChanged = f.configChanged, false
	return f.translator.Flush(), configChanged
}

// reports returns false while a change is waiting for its flush, which will signal again.
func (f *feed) reports() ([]translate.Report, bool) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.configChanged {
		return nil, false
	}
	return f.translator.Reports(), true
}

func (f *feed) runsOn(node, namespace, account string) bool {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.translator.RunsOn(node, namespace, account)
}

func (f *feed) stuck() bool {
	since := f.flushingSince.Load()
	return since != nil && time.Since(*since) > stuckAfter
}
