package proxy

import (
	"context"
	"sync"
	"time"

	"github.com/ambientd/ambientd/internal/datapath/tunnel"
	"github.com/ambientd/ambientd/internal/mesh"
	"github.com/ambientd/ambientd/internal/sys/pace"
)

// policyGrace is how long open connections outlast a policy that their pod
// lists but that is not there. The two arrive separately, so this is normal for
// a moment whenever a policy is created or deleted.
const policyGrace = 5 * time.Second

// changes collects what has happened to the mesh since followChanges last looked.
type changes struct {
	wake   pace.Signal // has followChanges look again
	guards guards

	mu     sync.Mutex
	signal chan struct{}
	news   news
	// loaded says that the first workloads have come, which were news only to this process.
	loaded bool
}

// news is what has changed. Its sets hold workloads' UIDs.
type news struct {
	reach              mesh.Reach
	enrolled           bool
	removed, reguarded map[string]bool
}

func noNews() news { return news{removed: map[string]bool{}, reguarded: map[string]bool{}} }

func newChanges() *changes {
	return &changes{wake: pace.NewSignal(), signal: make(chan struct{}), news: noNews()}
}

// next returns a channel that the next change closes.
func (c *changes) next() <-chan struct{} {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.signal
}

func (c *changes) publish(change mesh.Change) {
	c.mu.Lock()
	defer c.mu.Unlock()
	n := &c.news
	n.reach.Add(change)
	for _, w := range change.Workloads {
		if w.New == nil {
			n.removed[w.Old.UID()] = true
			continue
		}
		n.enrolled = n.enrolled || w.New.HBONE && (w.Old == nil || !w.Old.HBONE)
		reguarded := c.loaded && c.guards.note(w, time.Now())
		if reguarded && w.Old != nil {
			n.reguarded[w.New.UID()] = true
		}
	}
	c.loaded = c.loaded || len(change.Workloads) > 0
	close(c.signal)
	c.signal = make(chan struct{})
	c.wake.Raise()
}

func (c *changes) take() news {
	c.mu.Lock()
	defer c.mu.Unlock()
	taken := c.news
	c.news = noNews()
	return taken
}

// podView is what followChanges last saw of a pod.
type podView struct {
	workload *mesh.Workload
	// incomplete is when a policy went missing. It is zero while none is.
	incomplete time.Time
}

// followChanges applies changes of the mesh to what is already open: it keeps
// certificates ready, closes connections that are now denied, and retires
// tunnels to workloads that are gone or revoked.
func (p *Proxy) followChanges(ctx context.Context) error {
	views := map[*pod]podView{}
	recheckers := map[*tunnel.Worker]*rechecker{}
	for _, w := range p.workers {
		recheckers[w] = newRechecker(w.Loop)
	}
	revocations := p.certs.RevocationsChanged()
	var again <-chan time.Time
	for {
		revoked := false
		select {
		case <-ctx.Done():
			return nil
		case <-p.changes.wake:
		case <-again:
		case <-revocations:
			revocations, revoked = p.certs.RevocationsChanged(), true
		}
		news := p.changes.take()
		snapshot, previous := p.store.Snapshot(), views
		views, again = make(map[*pod]podView, len(previous)), nil
		forTunnels := revoked || news.enrolled || len(news.removed)+len(news.reguarded) > 0
		for _, pod := range p.allPods() {
			view, stale := pod.follow(snapshot, previous[pod], &news.reach)
			views[pod], stale.joints = view, revoked
			if !view.incomplete.IsZero() && !pod.graceOver.Load() {
				again = time.After(policyGrace / 10)
			}
			for _, sh := range pod.shards {
				r := recheckers[sh.Worker]
				if stale != (sides{}) {
					sh.Post(func() { r.addShard(sh, stale) })
				}
				if forTunnels {
					sh.Post(func() { r.addChore(func() { sh.hear(news, revoked) }) })
				}
			}
		}
	}
}

func (sh *shard) hear(n news, revoked bool) {
	if revoked || len(n.removed) > 0 {
		sh.recheckLinks(n.removed)
	}
	if len(n.reguarded) > 0 {
		sh.recheckGuards(n.reguarded)
	}
	if n.enrolled && len(sh.plainDials) > 0 {
		sh.reconsiderDials()
	}
}

// follow returns the new view, and the connections whose verdicts may have changed since the last.
func (pod *pod) follow(snapshot *mesh.Snapshot, view podView, reach *mesh.Reach) (podView, sides) {
	w := pod.workload(snapshot)
	if w == nil {
		return podView{}, sides{}
	}
	if pod.UID != ownUID || w.HBONE {
		pod.holdCertificate(w.Identity)
	}
	changed := w != view.workload
	stale := sides{inbound: changed || reach.Inbound(w), egress: changed || reach.Egress(w)}
	view.workload = w
	switch {
	case !stale.inbound:
	case pod.complete(snapshot):
		view.incomplete = time.Time{}
	case view.incomplete.IsZero():
		view.incomplete = time.Now()
	}
	overdue := !view.incomplete.IsZero() && time.Since(view.incomplete) > policyGrace
	wasOverdue := pod.graceOver.Swap(overdue)
	stale.inbound = stale.inbound || overdue && !wasOverdue
	return view, stale
}
