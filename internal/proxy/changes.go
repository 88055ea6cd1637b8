package proxy

import (
	"cmp"
	"context"
	"fmt"
	"sync"
	"time"

	"github.com/ambientd/ambientd/internal/mesh"
	"github.com/ambientd/ambientd/internal/proxy/identity"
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
	// entries are ServiceEntries, by which egress is judged.
	policies, entries, enrolled bool
	removed, reguarded          map[string]bool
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
	n.policies = n.policies || len(change.Policies) > 0
	for _, s := range change.Services {
		n.entries = n.entries || cmp.Or(s.Old, s.New).Entry
	}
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
	// incomplete is when a policy went missing. It is zero again once policyGrace is over.
	incomplete time.Time
}

// followChanges applies changes of the mesh to what is already open: it keeps
// certificates ready, closes connections that are now denied, and retires
// tunnels to workloads that are gone or revoked.
func (p *Proxy) followChanges(ctx context.Context) error {
	views := map[*pod]podView{}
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
		for _, pod := range p.allPods() {
			view := pod.follow(snapshot, previous[pod], news.policies || news.entries)
			views[pod] = view
			if !view.incomplete.IsZero() {
				again = time.After(policyGrace / 10)
			}
			if revoked || news.enrolled || len(news.removed)+len(news.reguarded) > 0 {
				for _, sh := range pod.shards {
					sh.Post(func() { sh.hear(news, revoked) })
				}
			}
		}
	}
}

func (sh *shard) hear(n news, revoked bool) {
	if revoked || len(n.removed) > 0 {
		sh.recheckLinks(n.removed)
	}
	if revoked {
		sh.recheckJoints()
	}
	if len(n.reguarded) > 0 {
		sh.recheckGuards(n.reguarded)
	}
	if n.enrolled && len(sh.plainDials) > 0 {
		sh.reconsiderDials()
	}
}

func (pod *pod) follow(snapshot *mesh.Snapshot, view podView, policiesChanged bool) podView {
	w := pod.workload(snapshot)
	if w == nil {
		return podView{}
	}
	if pod.UID != ownUID || w.HBONE {
		pod.holdCertificate(w.Identity)
	}
	overdue := !view.incomplete.IsZero() && time.Since(view.incomplete) > policyGrace
	if w == view.workload && !policiesChanged && !overdue {
		return view
	}
	view.workload = w
	if overdue || pod.complete(snapshot) {
		view.incomplete = time.Time{}
	} else if view.incomplete.IsZero() {
		view.incomplete = time.Now()
	}
	for _, sh := range pod.shards {
		sh.Post(func() {
			for c := range sh.conns() {
				c.recheck(overdue)
			}
		})
	}
	return view
}

// recheck closes a connection that policy no longer allows: an inbound one, or one that leaves the cluster.
func (c *conn) recheck(graceOver bool) {
	pod := c.shard.pod
	snapshot := pod.proxy.store.Snapshot()
	w := pod.workload(snapshot)
	if !c.Inbound && !c.Outside || !c.Actual.IsValid() || c.over || w == nil {
		return
	}
	var verdict mesh.Verdict
	if c.Inbound {
		verdict = c.authorize(snapshot, w)
	} else {
		verdict = c.judgeEgress(snapshot, w)
	}
	switch {
	case verdict.Allowed:
		outcome, dryRun := outcomes(verdict)
		c.flow = pod.proxy.flows.Rejudge(c.flow, outcome, dryRun)
	case verdict.Reason != mesh.PolicyMissing || graceOver:
		if c.flow != nil {
			pod.proxy.countFailure(c.flow.Key(), verdict.Err())
		}
		c.carrier.Abort(fmt.Errorf("connection closed due to policy change: %w", verdict.Err()))
	}
}

func (sh *shard) recheckLinks(removed map[string]bool) {
	for l := range sh.links {
		l.recheck(removed[l.Key.Workload])
	}
}

func (l *link) recheck(workloadGone bool) {
	if l.shard.pod.proxy.certs.Revoked(l.Peer) {
		l.tunnel.Close(identity.ErrRevoked)
	} else if workloadGone {
		l.tunnel.Drain()
	}
}
