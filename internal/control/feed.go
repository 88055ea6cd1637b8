package control

import (
	"context"
	"log/slog"
	"runtime/debug"
	"sync"
	"sync/atomic"
	"time"

	"google.golang.org/protobuf/proto"
	corev1 "k8s.io/api/core/v1"

	"github.com/ambientd/ambientd/internal/control/translate"
	"github.com/ambientd/ambientd/internal/control/xdsserver"
	"github.com/ambientd/ambientd/internal/kube"
	"github.com/ambientd/ambientd/internal/kube/crd"
	"github.com/ambientd/ambientd/internal/kube/resource"
	"github.com/ambientd/ambientd/internal/sys/pace"
)

// stuckAfter is far beyond the time that translating the largest cluster takes.
const stuckAfter = 5 * time.Minute

// feed carries changes from the informers through the translator to the xDS
// server. Changes that arrive during one flush share the next.
type feed struct {
	namespaces     *kube.Informer[*corev1.Namespace]
	serviceEntries *kube.Informer[*crd.ServiceEntry]
	metrics        *metrics

	changed pace.Signal
	// reportsChanged wakes the status writer's two loops after a flush that
	// involved more than pods, nodes and slices.
	reportsChanged [2]pace.Signal
	serving        atomic.Bool
	flushingSince  atomic.Pointer[time.Time]

	mu            sync.Mutex
	translator    *translate.Translator
	configChanged bool // since the last flush
}

func newFeed(c *kube.Client, options translate.Options, m *metrics) *feed {
	f := &feed{
		metrics:        m,
		changed:        pace.NewSignal(),
		reportsChanged: [2]pace.Signal{pace.NewSignal(), pace.NewSignal()},
		translator:     translate.New(options),
		configChanged:  true,
	}
	const config, churn = true, false
	follow(f, c, resource.Pods, churn).Trim(translate.TrimPod)
	follow(f, c, resource.Nodes, churn).Trim(translate.TrimNode)
	follow(f, c, resource.EndpointSlices, churn).Trim(translate.TrimSlice)
	f.namespaces = follow(f, c, resource.Namespaces, config)
	f.serviceEntries = follow(f, c, resource.ServiceEntries, config)
	follow(f, c, resource.Services, config)
	follow(f, c, resource.WorkloadEntries, config)
	follow(f, c, resource.AuthorizationPolicies, config)
	follow(f, c, resource.PeerAuthentications, config)
	follow(f, c, resource.Gateways, config)
	follow(f, c, resource.GatewayClasses, config)
	return f
}

func follow[T resource.Object](f *feed, c *kube.Client, kind resource.Kind[T], isConfig bool) *kube.Informer[T] {
	events := f.metrics.events.WithLabelValues(kind.String())
	informer := kube.Watch(c, kind, resource.Filter{})
	informer.OnChange(func(old, updated T) {
		var none T
		if updated == none {
			// When a policy is replaced by one of its name, there must be no moment with neither.
			updated, _ = informer.Get(old.GetNamespace(), old.GetName())
		}
		f.mu.Lock()
		if updated == none {
			f.translator.Remove(old)
		} else {
			f.translator.Set(updated)
		}
		f.configChanged = f.configChanged || isConfig
		f.mu.Unlock()
		events.Inc()
		f.changed.Raise()
	})
	return informer
}

// run must start only once the informers have synced.
func (f *feed) run(ctx context.Context, xds *xdsserver.Server, log *slog.Logger) {
	for {
		start := time.Now()
		f.flushingSince.Store(&start)
		resources, configChanged := f.flush()
		changes := make([]xdsserver.Change, 0, len(resources.Addresses)+len(resources.Policies))
		for name, policy := range resources.Policies {
			changes = append(changes, xdsserver.Change{Type: xdsserver.Authorization, Name: name, Message: orNil(policy)})
		}
		for name, address := range resources.Addresses {
			changes = append(changes, xdsserver.Change{Type: xdsserver.Address, Name: name, Message: orNil(address)})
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
			for _, s := range f.reportsChanged {
				s.Raise()
			}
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

// orNil keeps a nil pointer from becoming a message that is not nil.
func orNil[M interface {
	comparable
	proto.Message
}](message M) proto.Message {
	var none M
	if message == none {
		return nil
	}
	return message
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
