package proxy

import (
	"fmt"
	"time"

	"github.com/ambientd/ambientd/internal/datapath/loop"
	"github.com/ambientd/ambientd/internal/mesh"
	"github.com/ambientd/ambientd/internal/proxy/identity"
)

// recheckTurn is how long a loop rechecks before it looks at its sockets again.
const recheckTurn = time.Millisecond

// sides says which of a pod's connections are to be judged again.
type sides struct {
	inbound, egress bool
	// joints is for a revocation, which reaches the other connections through their tunnels.
	joints bool
}

// rechecker works through what changes mean for one loop's connections, in short turns. It belongs to that loop.
// There is one for all of the loop's pods, so that their turns do not add up.
type rechecker struct {
	loop      *loop.Loop
	turn      time.Duration
	scheduled bool

	// Each chore is one shard's look at its tunnels. They alternate with the walk, so that neither holds up the other.
	chores       []func()
	choreWasLast bool
	// queue has each shard of wanted once. One that is wanted again during its walk gets a second walk,
	// since starting afresh would let frequent edits keep the walk from its oldest connections.
	queue  []*shard
	wanted map[*shard]sides
	// next is where the walk goes on. What comes to the shard meanwhile is judged as it arrives.
	next    *conn
	walking sides
}

func newRechecker(l *loop.Loop) *rechecker {
	return &rechecker{loop: l, turn: recheckTurn, wanted: map[*shard]sides{}}
}

func (r *rechecker) addChore(chore func()) {
	r.chores = append(r.chores, chore)
	r.schedule()
}

func (r *rechecker) addShard(sh *shard, s sides) {
	before, queued := r.wanted[sh]
	if !queued {
		r.queue = append(r.queue, sh)
	}
	r.wanted[sh] = sides{before.inbound || s.inbound, before.egress || s.egress, before.joints || s.joints}
	r.schedule()
}

func (r *rechecker) schedule() {
	if !r.scheduled {
		r.scheduled = true
		r.loop.Later(r)
	}
}

// Turn implements loop.Task.
func (r *rechecker) Turn() {
	r.scheduled = false
	for start := time.Now(); r.step(); {
		if time.Since(start) >= r.turn {
			r.schedule()
			return
		}
	}
}

// step does the least that can be done, and reports false if nothing was left.
func (r *rechecker) step() bool {
	walks := r.next != nil || len(r.queue) > 0
	r.choreWasLast = len(r.chores) > 0 && (!walks || !r.choreWasLast)
	switch {
	case r.choreWasLast:
		chore := r.chores[0]
		r.chores[0], r.chores = nil, r.chores[1:]
		chore()
	case r.next != nil:
		c := r.next
		if c.Inbound && r.walking.inbound || !c.Inbound && r.walking.egress {
			c.recheck()
		}
		if r.walking.joints && c.Inbound && c.joint != nil {
			c.joint.recheckPeers()
		}
		r.next = c.next
	case len(r.queue) > 0:
		sh := r.queue[0]
		r.queue[0], r.queue = nil, r.queue[1:]
		r.next, r.walking = sh.first, r.wanted[sh]
		delete(r.wanted, sh)
	default:
		return false
	}
	return true
}

// recheck closes a connection that policy no longer allows: an inbound one, or one that leaves the cluster.
func (c *conn) recheck() { c.judgeAgain(waited{}) }

func (c *conn) judgeAgain(had waited) {
	pod := c.shard.pod
	snapshot := pod.proxy.store.Snapshot()
	switch w := pod.workload(snapshot); {
	case !c.Actual.IsValid() || c.over || w == nil:
	case c.Inbound:
		c.obey(c.authorize(snapshot, w), pod.graceOver.Load())
	case c.Outside:
		c.recheckEgress(snapshot, w, had)
	}
}

// obey lets a connection outlast a missing policy until graceOver.
func (c *conn) obey(verdict mesh.Verdict, graceOver bool) {
	pod := c.shard.pod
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
