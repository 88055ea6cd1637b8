package telemetry

import (
	"cmp"
	"context"
	"log/slog"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/ambientd/ambientd/internal/mesh"
	"github.com/ambientd/ambientd/internal/sys/pace"
)

// The defaults of TrafficOptions.
const (
	DefaultRetention = 5 * time.Minute
	DefaultMaxSeries = 20_000
)

// TrafficOptions configure Traffic.
type TrafficOptions struct {
	AccessFilter AccessFilter
	// Retention is how long a series outlives its last connection once one of
	// its workloads, or its service, is gone. It leaves time for a last scrape.
	Retention time.Duration
	// MaxSeries bounds the label sets. Further ones are counted together,
	// with "overflow" as both workloads.
	MaxSeries int
}

// Traffic keeps the metrics and the access log of connections.
type Traffic struct {
	opts        TrafficOptions
	store       *mesh.Store
	logs        *Logs
	accessLevel *slog.LevelVar
	epoch       time.Time
	revoked     [2]atomic.Uint64 // outbound, inbound
	withheld    atomic.Bool

	mu      sync.RWMutex
	series  map[Labels]*series
	lookups map[Labels]*series // on-demand DNS, by source and Service.Hostname
}

type series struct {
	labels Labels
	// users rises only under Traffic.mu, so a series that is idle under the
	// write lock can be deleted.
	users    atomic.Int64
	lastUsed atomic.Int64

	opened, request, response atomic.Uint64
	closed                    [flagCount]atomic.Uint64
	given                     atomic.Uint64 // to another process
}

// NewTraffic returns empty metrics. The store tells which workloads still exist.
func NewTraffic(opts TrafficOptions, store *mesh.Store, logs *Logs) *Traffic {
	opts.Retention = cmp.Or(opts.Retention, DefaultRetention)
	opts.MaxSeries = cmp.Or(opts.MaxSeries, DefaultMaxSeries)
	return &Traffic{
		opts: opts, store: store, logs: logs, accessLevel: logs.level(accessScope), epoch: time.Now(),
		series: map[Labels]*series{}, lookups: map[Labels]*series{},
	}
}

func (t *Traffic) now() time.Duration { return time.Since(t.epoch) }

// acquire returns the series to count in, and a lasting copy of the labels.
func (t *Traffic) acquire(labels *Labels) (*series, *Labels) {
	s := t.use(t.series, labels, false)
	if s != nil {
		return s, &s.labels
	}
	own, overflow := *labels, Peer{Workload: "overflow"}
	shared := Labels{Inbound: own.Inbound, MutualTLS: own.MutualTLS, Source: overflow, Destination: overflow}
	return t.use(t.series, &shared, true), &own
}

// use returns nil if the series is new and the family is full, unless forced.
func (t *Traffic) use(family map[Labels]*series, labels *Labels, force bool) *series {
	t.mu.RLock()
	s, full := family[*labels], len(family) >= t.opts.MaxSeries
	if s != nil {
		s.users.Add(1)
	}
	t.mu.RUnlock()
	if s != nil || full && !force {
		return s
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	s = family[*labels]
	if s == nil {
		s = &series{labels: *labels}
		family[*labels] = s
	}
	s.users.Add(1)
	return s
}

func (s *series) release(now time.Duration) {
	s.lastUsed.Store(int64(now))
	s.users.Add(-1)
}

// CountLookup counts a connection whose next hop had to be resolved by DNS.
func (t *Traffic) CountLookup(source *mesh.Workload, hostname string) {
	labels := Labels{Service: Service{Hostname: hostname}}
	labels.Source, _ = describe(source)
	labels.Source.Region, labels.Source.Zone = "", ""
	s := t.use(t.lookups, &labels, false)
	if s != nil {
		s.opened.Add(1)
		s.release(t.now())
	}
}

// CountRevoked counts a peer that was refused for a revoked certificate. Close
// does so itself for a connection that has a Record.
func (t *Traffic) CountRevoked(inbound bool) { t.revoked[side(inbound)].Add(1) }

func side(inbound bool) int {
	if inbound {
		return 1
	}
	return 0
}

func (t *Traffic) list(family map[Labels]*series) []*series {
	t.mu.RLock()
	defer t.mu.RUnlock()
	return slices.AppendSeq(make([]*series, 0, len(family)), maps.Values(family))
}

// Run expires series until ctx ends.
func (t *Traffic) Run(ctx context.Context) error {
	pace.Every(ctx, max(t.opts.Retention/5, 10*time.Millisecond), func() {
		t.expire(t.series)
		t.expire(t.lookups)
	})
	return nil
}

// workloadKey is what a series has in common with the pods that it is about.
type workloadKey struct{ namespace, workload, version string }

func (p *Peer) key() workloadKey { return workloadKey{p.Namespace, p.Workload, p.Version} }

func (t *Traffic) expire(family map[Labels]*series) {
	cutoff := int64(t.now() - t.opts.Retention)
	busy := func(s *series) bool { return s.users.Load() > 0 || s.lastUsed.Load() > cutoff }
	idle := slices.DeleteFunc(t.list(family), busy)
	if len(idle) == 0 {
		return
	}
	exists := map[workloadKey]bool{}
	for _, s := range idle {
		exists[s.labels.Source.key()], exists[s.labels.Destination.key()] = false, false
	}
	snapshot := t.store.Snapshot()
	for w := range snapshot.Workloads() {
		key := workloadKey{w.Namespace, w.WorkloadName, w.CanonicalRevision}
		if _, wanted := exists[key]; wanted {
			exists[key] = true
		}
	}
	// A peer of which nothing is known cannot be deleted.
	remains := func(p *Peer) bool { return *p == Peer{} || exists[p.key()] }
	for _, s := range idle {
		service := s.labels.Service
		if remains(&s.labels.Source) && remains(&s.labels.Destination) &&
			(service.Namespace == "" || snapshot.Service(service.Namespace+"/"+service.Hostname) != nil) {
			continue
		}
		t.mu.Lock()
		if !busy(s) {
			delete(family, s.labels)
		}
		t.mu.Unlock()
	}
}
