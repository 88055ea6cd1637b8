package proxy

import (
	"context"
	"errors"
	"fmt"
	"iter"
	"net/netip"
	"slices"
	"time"

	"github.com/ambientd/ambientd/internal/datapath/tunnel"
	"github.com/ambientd/ambientd/internal/mesh"
	"github.com/ambientd/ambientd/internal/proxy/telemetry"
	"github.com/ambientd/ambientd/internal/sys/nfqueue"
)

// shard is what one pod has on one worker.
type shard struct {
	*tunnel.Worker
	pod    *pod
	index  int             // in pod.shards
	queues *nfqueue.Reader // the worker's

	first   *conn
	links   map[*link]struct{}
	pool    tunnel.Pool[poolKey]
	stopped bool
	// draining is set while the pod has no listeners.
	draining bool

	described *mesh.Workload // the record that baggage was made from
	baggage   string

	// plainDials are the outbound connects without a tunnel that are under way.
	plainDials map[*outbound]struct{}
	// dialling has the pool's connects that are under way, and declined the ports that gave no greeting, each with a deadline.
	dialling map[poolKey]*dial
	declined map[netip.AddrPort]time.Duration

	dials      map[netip.AddrPort]int
	dialsSince time.Duration
}

// conns yields the connections. The loop's body may close the one that it is given.
func (sh *shard) conns() iter.Seq[*conn] {
	return func(yield func(*conn) bool) {
		for c := sh.first; c != nil; c = c.next {
			if !c.over && !yield(c) {
				return
			}
		}
	}
}

// idleShard keeps work at home, which wakes no second thread, unless home has no time to spare.
func (sh *shard) idleShard() *shard {
	if !sh.Busy() {
		return sh
	}
	return sh.pod.nextShard()
}

// nextShard takes the shards in turn, and passes over those that are busy.
func (pod *pod) nextShard() *shard {
	next := int(pod.proxy.nextWorker.Add(1) % uint32(len(pod.shards)))
	for i := range pod.shards {
		if sh := pod.shards[(next+i)%len(pod.shards)]; !sh.Busy() {
			return sh
		}
	}
	return pod.shards[next]
}

func (pod *pod) shardOn(w *tunnel.Worker) *shard {
	return pod.shards[slices.IndexFunc(pod.shards, func(sh *shard) bool { return sh.Worker == w })]
}

// run calls f on sh's loop, from that of the shard from.
func (sh *shard) run(from *shard, f func()) {
	if sh == from {
		f()
	} else {
		sh.Post(f)
	}
}

func (sh *shard) stop() {
	sh.stopped = true
	for c := range sh.conns() {
		c.carrier.Abort(errPodStopped)
	}
	for l := range sh.links {
		l.tunnel.Close(errPodStopped)
	}
}

func (sh *shard) drain() {
	sh.draining = true
	for l := range sh.links {
		l.tunnel.Drain()
	}
}

func (sh *shard) describe(w *mesh.Workload) string {
	if w != sh.described {
		sh.described, sh.baggage = w, telemetry.Baggage(w)
	}
	return sh.baggage
}

// offload runs work in a goroutine, and then the function that it returns on the loop.
func (sh *shard) offload(work func(context.Context) func()) {
	sh.pod.proxy.offloaded.Go(func() { sh.Call(work(sh.pod.ctx)) })
}

// await calls then on the loop once has is true. After WorkloadWait or giveUp,
// then gets an error instead. what names the missing thing for that error.
func (sh *shard) await(what string, has func(*mesh.Snapshot) bool, then func(error)) (giveUp func()) {
	ctx, cancel := context.WithCancel(sh.pod.ctx)
	sh.offload(func(context.Context) func() {
		defer cancel()
		err := sh.pod.await(ctx, what, has)
		return func() { then(err) }
	})
	return cancel
}

func (pod *pod) await(ctx context.Context, what string, has func(*mesh.Snapshot) bool) error {
	p := pod.proxy
	ctx, cancel := context.WithTimeout(ctx, p.config.WorkloadWait)
	defer cancel()
	for {
		changed := p.changes.next()
		if has(p.store.Snapshot()) {
			return nil
		}
		select {
		case <-changed:
		case <-ctx.Done():
			if pod.ctx.Err() != nil {
				return errPodStopped
			}
			if errors.Is(ctx.Err(), context.Canceled) {
				return ctx.Err()
			}
			p.metrics.reached(pod, limitWorkloadWait)
			return fmt.Errorf("the control plane has not sent %s of pod %s within %s", what, pod, p.config.WorkloadWait)
		}
	}
}

func (pod *pod) known(s *mesh.Snapshot) bool { return pod.workload(s) != nil }

// complete reports whether the pod's record and all the policies that it lists have arrived.
func (pod *pod) complete(s *mesh.Snapshot) bool {
	w := pod.workload(s)
	if w == nil {
		return false
	}
	for _, key := range w.Policies {
		if s.Policy(key) == nil {
			return false
		}
	}
	return true
}
