package proxy

import (
	"context"
	"errors"
	"maps"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/ambientd/ambientd/internal/datapath/tunnel"
	"github.com/ambientd/ambientd/internal/mesh/flow"
	"github.com/ambientd/ambientd/internal/proxy/handover"
	"github.com/ambientd/ambientd/internal/sys/pace"
	"github.com/ambientd/ambientd/internal/sys/rawfd"
)

// looseBatch is the most connections without a tunnel in one parcel.
const looseBatch = 64

// giver is the proxy as a predecessor.
type giver struct{ p *Proxy }

func (g giver) Pods() map[string]handover.Pod {
	pods, snapshot := map[string]handover.Pod{}, g.p.store.Snapshot()
	for _, pod := range g.p.agentPods() {
		w := pod.workload(snapshot)
		pods[pod.UID] = handover.Pod{Certified: w != nil && g.p.certs.Lookup(w.Identity) != nil}
	}
	return pods
}

func (g giver) Give(ctx context.Context, to *handover.Successor) error {
	run := &giving{p: g.p, to: to, declined: map[*pod]bool{}}
	err := run.give(ctx)
	if err != nil { // the listeners that have gone may have no owner now
		g.p.listenEverywhere()
	}
	return err
}

// giving is one handover.
type giving struct {
	p  *Proxy
	to *handover.Successor
	// declined are the pods of which the successor has refused something.
	declined map[*pod]bool
}

// The revisions of the format from which a successor can be given more.
const (
	// takesSetups: connections that are not yet set up, the pod's namespace, and the counters.
	takesSetups = 1
	// takesSYNs: the gate, a set-up that waits for its client's socket, and a stream that is to end in a reset.
	takesSYNs = 2
)

// releaseWait is how long the sockets of released SYNs are waited for. A later one starts a new set-up in the successor.
const releaseWait = 200 * time.Millisecond

func (g *giving) give(ctx context.Context) error {
	// Listeners go first, so that what is left here can only shrink.
	for _, pod := range g.p.agentPods() {
		if err := g.outcome(pod, g.giveListeners(pod)); err != nil {
			return err
		}
	}
	for deadline := time.Now().Add(g.settleTime()); ; {
		left, err := g.giveConnections()
		if err != nil {
			return err
		}
		if left == 0 || time.Now().After(deadline) {
			return g.giveCounts()
		}
		if !pace.Sleep(ctx, 2*time.Millisecond) {
			return ctx.Err()
		}
	}
}

// settleTime is long enough for everything that cannot move to finish, or else
// to fail by its own time-out. What is still here after it stays, and drains.
func (g *giving) settleTime() time.Duration {
	limits := &g.p.config.Limits
	// A new tunnel waits for its certificate, its handshake and the peer's
	// SETTINGS. One that is ending waits for its peer to close.
	tunnels := max(3*limits.HandshakeTimeout, limits.PingTimeout*3/2)
	if g.to.Revision >= takesSetups {
		return tunnels
	}
	attempt := 2*limits.ConnectTimeout + limits.HandshakeTimeout + answerGrace
	return max(tunnels, time.Duration(limits.ConnectAttempts)*attempt)
}

// giveConnections offers all that can move now, and counts what is worth waiting for.
func (g *giving) giveConnections() (left int, err error) {
	for _, pod := range g.p.agentPods() {
		if g.declined[pod] || pod.open.count() == 0 {
			continue
		}
		for _, sh := range pod.shards {
			if err := g.giveShard(sh); err != nil {
				return 0, err
			}
		}
		if !g.declined[pod] {
			left += pod.open.count()
		}
	}
	return left, g.to.KeepWaiting()
}

func (g *giving) outcome(pod *pod, err error) error {
	if errors.Is(err, handover.ErrDeclined) {
		if !g.declined[pod] {
			g.p.log.Warn("connections of a pod stay with this proxy", "pod", pod.String(), "error", err)
		}
		g.declined[pod] = true
		return nil
	}
	return err
}

// giveListeners goes on accepting while it offers: two processes may share a listener.
func (g *giving) giveListeners(pod *pod) error {
	pod.mu.Lock()
	defer pod.mu.Unlock()
	p := pod.shards[0].newParcel()
	p.DNS, p.Affinities = pod.dns.sockets, pod.sessions.export()
	p.Lookups = packLookups(pod.lookups.All())
	p.Listeners = each(pod.listeners, func(l *listener) handover.Listener { return l.Listener })
	if g.to.Revision >= takesSetups && pod.ctx.Err() == nil {
		p.Workload = &handover.Workload{Name: pod.Name, Namespace: pod.Namespace, ServiceAccount: pod.ServiceAccount, NetnsFD: pod.ns.FD()}
	}
	if g.to.Revision >= takesSYNs {
		p.Gate = pod.gate.offer()
	} else {
		pod.gate.release()
		releasing, cancel := context.WithTimeout(pod.ctx, releaseWait)
		defer cancel()
		poll(releasing, time.Millisecond, func() bool { return !pod.gate.expects() })
	}
	_, err := g.to.Offer(p)
	if err == nil {
		pod.closeListenersLocked()
	}
	pod.gate.endOffer(err == nil)
	if err != nil {
		for _, l := range pod.listeners {
			l.home.Post(func() { l.Ready(0) })
		}
		pod.openGate()
	}
	return err
}

func (g *giving) giveShard(sh *shard) error {
	// A parcel that does not change hands resumes here, once it can no longer be packed again.
	var kept []*handover.Parcel
	defer sh.Call(func() {
		for _, p := range kept {
			sh.adopt(p)
		}
	})
	var links []*link
	sh.Call(func() { links = slices.Collect(maps.Keys(sh.links)) })
	for {
		var p *handover.Parcel
		sh.Call(func() {
			for ; p == nil && len(links) > 0; links = links[1:] {
				p = links[0].pack(g.to.Revision)
			}
			if p == nil {
				p = sh.packLoose(g.to.Revision)
			}
		})
		if p == nil {
			return nil
		}
		err := g.send(p)
		if err != nil {
			kept = append(kept, p)
		}
		if err := g.outcome(sh.pod, err); err != nil {
			return err
		}
	}
}

func (g *giving) send(p *handover.Parcel) error {
	fds, err := g.to.Offer(p)
	if err != nil {
		return err
	}
	rawfd.CloseAll(fds)
	for _, c := range p.Conns() {
		g.p.metrics.given.Inc()
		if c.Record != nil {
			g.p.traffic.CountGiven(unpackLabels(c.Record.Facts.Labels))
		}
	}
	return nil
}

// giveFlows sends a copy of the table, so that it is still here if the successor dies.
func (g *giving) giveFlows() error {
	const batch = 1024
	p := &handover.Parcel{Coverage: each(g.p.flows.Coverage(), func(c flow.Coverage) handover.Coverage { return handover.Coverage(c) })}
	var err error
	for f := range g.p.flows.All() {
		if p.Flows = append(p.Flows, packFlow(f)); len(p.Flows) < batch {
			continue
		}
		if _, err = g.to.Offer(p); err != nil {
			break
		}
		p = &handover.Parcel{}
	}
	if err == nil {
		_, err = g.to.Offer(p)
	}
	if errors.Is(err, handover.ErrDeclined) {
		return nil
	}
	return err
}

// giveCounts comes last, when they have stopped rising.
func (g *giving) giveCounts() error {
	if g.to.Revision < takesSetups {
		return nil
	}
	if err := g.giveFlows(); err != nil {
		return err
	}
	totals := g.p.traffic.TakeTotals()
	_, err := g.to.Offer(&handover.Parcel{Totals: each(totals, packTotals)})
	if err != nil {
		g.p.traffic.AddTotals(totals)
	}
	if errors.Is(err, handover.ErrDeclined) {
		return nil
	}
	return err
}

func (sh *shard) newParcel() *handover.Parcel {
	return &handover.Parcel{Pod: sh.pod.UID, Netns: handover.Netns(sh.pod.ns.ID()), Shard: sh.index}
}

// pack takes the tunnel out of its shard, or returns nil if it cannot move yet.
func (l *link) pack(revision int) *handover.Parcel {
	t := l.tunnel
	if l.Server && t.Movable() && t.Setups() > 0 {
		l.parkRequests()
	}
	if !t.Movable() {
		return nil
	}
	for _, o := range l.requests() {
		// A server that has come to the meeting has answered, so that is a short wait.
		if !o.caller.canMove(revision) || l.shard.pod.proxy.meetings.end(o.meeting) != nil {
			return nil
		}
	}
	return l.export()
}

func (l *link) export() *handover.Parcel {
	requests := l.requests()
	state, observers := l.tunnel.Export()
	l.forget()
	p := l.shard.newParcel()
	p.Link = &handover.Link{State: packLinkState(l.linkState), Tunnel: packTunnel(state), Conns: make([]handover.Conn, len(observers))}
	for i, stream := range state.Streams {
		if stream.Flow.Asked() || stream.Flow.Answered() {
			p.Link.Conns[i] = requests[stream.Flow.ID].export()
		} else if observers[i] != nil {
			p.Link.Conns[i] = observers[i].(*conn).export()
		}
	}
	return p
}

// packLoose takes connections that are in no tunnel out of the shard, or returns nil.
func (sh *shard) packLoose(revision int) *handover.Parcel {
	p := sh.newParcel()
	size := func() int { return len(p.Relays) + len(p.Streams) + len(p.Setups) }
	for c := range sh.conns() {
		if c.finishDial(); c.over || c.joint != nil && c.Inbound { // That half goes with the client's.
			continue
		}
		switch carrier := c.carrier.(type) {
		case *outbound:
			switch s := carrier.stream; {
			case !carrier.caller.canMove(revision):
			case s == nil:
				p.Setups = append(p.Setups, carrier.export())
			case s.Detached():
				p.Streams = append(p.Streams, handover.DetachedStream{Stream: packStream(s.Export()), Conn: carrier.export()})
			case s.Closed():
				carrier.Abort(unix.ECONNRESET)
			}
		case *inbound:
			if carrier.caller != nil && carrier.caller.canMove(revision) {
				p.Setups = append(p.Setups, carrier.export())
			}
		case *tunnel.Relay:
			p.Relays = append(p.Relays, c.exportRelay(carrier))
		case *tunnel.Stream:
			if carrier.Detached() && (!carrier.Cut() || revision >= takesSYNs) {
				p.Streams = append(p.Streams, handover.DetachedStream{Stream: packStream(carrier.Export()), Conn: c.export()})
			}
		}
		if size() == looseBatch {
			break
		}
	}
	if size() == 0 {
		return nil
	}
	return p
}

func (c *conn) exportRelay(r *tunnel.Relay) handover.RelayedConn {
	local, remote := r.Export()
	return handover.RelayedConn{Relay: handover.Relay{Local: packSocket(local), Remote: packSocket(remote)}, Conn: c.export()}
}

func (c *conn) export() handover.Conn {
	c.forget()
	state := handover.Conn{Path: packPath(c.path)}
	if c.record != nil {
		state.Record = packRecord(c.record.Save())
		c.record.Release()
	}
	if c.flow != nil {
		state.Flow = new(packFlowKey(c.flow.Key()))
	}
	if c.joint != nil && !c.Inbound {
		state.Joint = c.joint.export()
	}
	return state
}
