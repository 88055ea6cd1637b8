package proxy

import (
	"errors"
	"maps"
	"sync"
	"time"

	"github.com/ambientd/ambientd/internal/mesh"
)

// The CNI judges a tunnel once, when it is opened. So a tunnel takes no more
// connections once the CNI's verdict may have changed. Open ones go on, as under most CNIs.

const (
	// settleTime is how long a CNI may take to act on a change. A tunnel that is
	// opened meanwhile takes connections only for unsettledAge.
	settleTime, unsettledAge = 30 * time.Second, time.Second
	// serverSlack lets a client of ours retire a tunnel before its server does.
	serverSlack = 500 * time.Millisecond
	// maxRetired is how many tunnels to one peer a shard retires for their age alone.
	maxRetired = 64
	// maxUnsettled is how many pods are followed singly. Beyond it, all count as changed.
	maxUnsettled = 4096
)

var errGuardChanged = errors.New("a NetworkPolicy or a label has changed")

// guards follows the pods about which the CNI's verdict has lately changed.
type guards struct {
	mu        sync.RWMutex
	unsettled map[string]guardChange // by UID
	all       time.Time
}

type guardChange struct {
	at time.Time
	// byPort says that tunnels went to the application's port before.
	byPort bool
}

// note reports whether the change is one of those.
func (g *guards) note(c mesh.WorkloadChange, now time.Time) bool {
	var before mesh.Guard
	if c.Old != nil {
		before = c.Old.Guard
	}
	if c.New == nil || before.Equal(c.New.Guard) {
		return false
	}
	g.mu.Lock()
	defer g.mu.Unlock()
	if len(g.unsettled) == maxUnsettled {
		maps.DeleteFunc(g.unsettled, func(_ string, c guardChange) bool { return now.Sub(c.at) > settleTime })
		if len(g.unsettled) > maxUnsettled/2 {
			g.unsettled, g.all = nil, now
		}
	}
	if g.unsettled == nil {
		g.unsettled = map[string]guardChange{}
	}
	last := g.unsettled[c.New.UID()]
	g.unsettled[c.New.UID()] = guardChange{now, before.ByPort() || last.byPort && now.Sub(last.at) < settleTime}
	return true
}

func (g *guards) lately(ends ...*mesh.Workload) (changed, byPort bool) {
	g.mu.RLock()
	defer g.mu.RUnlock()
	for _, w := range ends {
		if c, ok := g.unsettled[w.UID()]; ok && time.Since(c.at) < settleTime {
			changed, byPort = true, byPort || c.byPort
		}
	}
	return changed || !g.all.IsZero() && time.Since(g.all) < settleTime, byPort
}

func (g *guards) wentByPort(from, to *mesh.Workload) bool {
	_, byPort := g.lately(from, to)
	return byPort
}

// guardedEnds returns the tunnel's two pods, if a NetworkPolicy has a say in it.
func (l *link) guardedEnds() []*mesh.Workload {
	pod := l.shard.pod
	from, to := pod.workload(pod.proxy.store.Snapshot()), l.peerRecord()
	if l.Server {
		from, to = to, from
	}
	if from == nil || to == nil || !mesh.Guarded(from, to) {
		return nil
	}
	return []*mesh.Workload{from, to}
}

// limitAge has the tunnel stop taking connections in time. A server does that only under a policy, for a client
// that is ztunnel, since ztunnel can fail the connection that finds its tunnel draining.
func (l *link) limitAge() {
	p, ends := l.shard.pod.proxy, l.guardedEnds()
	age := p.config.Tunnels.MaxAge
	l.retire.Fire = l.reachAge
	if changed, _ := p.changes.guards.lately(ends...); changed && ends != nil {
		age, l.retire.Fire = min(age, unsettledAge), l.tunnel.Drain
	}
	switch left := time.Until(l.Expires); {
	case l.Server && ends == nil, left < age:
		age, l.retire.Fire = left, l.tunnel.Drain
	case l.Server:
		age += serverSlack
	}
	l.shard.Start(&l.retire, age)
}

// reachAge spares a tunnel that has many older ones beside it, each kept by a lasting connection. There would soon be no port for another.
func (l *link) reachAge() {
	siblings := 0
	for other := range l.shard.links {
		if other.Key == l.Key && other.Remote.Addr() == l.Remote.Addr() && other.tunnel.Draining {
			siblings++
		}
	}
	if siblings < maxRetired {
		l.tunnel.Drain()
	} else {
		l.limitAge()
	}
}

// recheckGuards acts on the pods that have just changed, by UID.
func (sh *shard) recheckGuards(changed map[string]bool) {
	own := sh.pod.workload(sh.pod.proxy.store.Snapshot())
	ownChanged := own != nil && changed[own.UID()]
	for l := range sh.links {
		if ends := l.guardedEnds(); ends != nil && (changed[ends[0].UID()] || changed[ends[1].UID()]) {
			l.limitAge()
			if !l.Server {
				l.tunnel.Drain()
			}
		}
	}
	for key, d := range maps.Clone(sh.dialling) {
		if (ownChanged || changed[key.Workload]) && d.done != nil {
			d.finish(errGuardChanged)
		}
	}
	clear(sh.declined)
}
