package proxy

import (
	"context"
	"errors"
	"maps"
	"slices"
	"time"

	"github.com/ambientd/ambientd/internal/datapath/tunnel"
	"github.com/ambientd/ambientd/internal/proxy/handover"
	"github.com/ambientd/ambientd/internal/sys/rawfd"
)

const (
	// settleTime is how long a handover waits for handshakes and dials that are
	// under way. What is still not done by then stays, and drains.
	settleTime = 15 * time.Second
	// parkTime is how long new requests on one tunnel may be held, so that the
	// ones before them can be answered and the tunnel can move.
	parkTime = 20 * time.Millisecond
	// looseBatch is the most connections without a tunnel in one parcel.
	looseBatch = 64
)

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

func (g giver) Give(ctx context.Context, offer handover.Offer) error {
	run := &giving{p: g.p, offer: offer, declined: map[*pod]bool{}}
	err := run.give(ctx)
	if err != nil { // the listeners that have gone may have no owner now
		g.p.listenEverywhere()
	}
	return err
}

// giving is one handover.
type giving struct {
	p     *Proxy
	offer handover.Offer
	// declined are the pods that the successor will not take.
	declined map[*pod]bool
}

func (g *giving) give(ctx context.Context) error {
	// Listeners go first, so that what is left here can only shrink.
	for _, pod := range g.p.agentPods() {
		if err := g.outcome(pod, g.giveListeners(pod)); err != nil {
			return err
		}
	}
	for deadline := time.Now().Add(settleTime); ; time.Sleep(time.Millisecond) {
		left := 0
		for _, pod := range g.p.agentPods() {
			for _, sh := range pod.shards {
				if g.declined[pod] || pod.open.count() == 0 {
					break
				}
				if err := g.outcome(pod, g.giveShard(ctx, sh)); err != nil {
					return err
				}
			}
			if !g.declined[pod] {
				left += pod.open.count()
			}
		}
		if left == 0 || time.Now().After(deadline) || ctx.Err() != nil {
			return ctx.Err()
		}
	}
}

func (g *giving) outcome(pod *pod, err error) error {
	if errors.Is(err, handover.ErrDeclined) {
		g.declined[pod] = true
		g.p.log.Warn("a pod's connections stay with this proxy", "pod", pod.String(), "error", err)
		return nil
	}
	return err
}

// giveListeners goes on accepting while it offers: two processes may share a listener.
func (g *giving) giveListeners(pod *pod) error {
	pod.mu.Lock()
	defer pod.mu.Unlock()
	p := pod.shards[0].newParcel()
	p.DNS = pod.dns.sockets
	p.Listeners = each(pod.listeners, func(l *listener) handover.Listener { return l.Listener })
	_, err := g.offer(p)
	if err == nil {
		pod.closeListenersLocked()
	}
	return err
}

func (g *giving) giveShard(ctx context.Context, sh *shard) error {
	var links []*link
	sh.Call(func() { links = slices.Collect(maps.Keys(sh.links)) })
	for _, l := range links {
		if err := g.send(sh, l.pack(ctx)); err != nil {
			return err
		}
	}
	for {
		var p *handover.Parcel
		sh.Call(func() { p = sh.packLoose() })
		if p == nil {
			return nil
		}
		if err := g.send(sh, p); err != nil {
			return err
		}
	}
}

// send offers a parcel, and resumes it here if it does not change hands.
func (g *giving) send(sh *shard, p *handover.Parcel) error {
	if p == nil {
		return nil
	}
	fds, err := g.offer(p)
	if err != nil {
		sh.Call(func() { sh.adopt(p) })
		return err
	}
	rawfd.CloseAll(fds)
	g.p.metrics.given.Add(float64(p.Connections()))
	return nil
}

func (sh *shard) newParcel() *handover.Parcel {
	return &handover.Parcel{Pod: sh.pod.UID, Netns: handover.Netns(sh.pod.ns.ID()), Shard: sh.index}
}

// pack takes the tunnel out of its shard, or returns nil if it cannot move yet.
func (l *link) pack(ctx context.Context) (p *handover.Parcel) {
	ctx, cancel := context.WithTimeout(ctx, parkTime)
	defer cancel()
	sh, t := l.shard, l.tunnel
	settled := poll(ctx, time.Millisecond, func() (settled bool) {
		sh.Call(func() {
			t.Park()
			if t.Movable() {
				p = l.export()
			}
			settled = t.Ending()
		})
		return settled
	})
	if !settled {
		sh.Call(t.Unpark)
	}
	return p
}

func (l *link) export() *handover.Parcel {
	state, observers := l.tunnel.Export()
	l.forget()
	p := l.shard.newParcel()
	p.Link = &handover.Link{State: packLinkState(l.linkState), Tunnel: packTunnel(state), Conns: make([]handover.Conn, len(observers))}
	for i, observer := range observers {
		if observer != nil {
			p.Link.Conns[i] = observer.(*conn).export()
		}
	}
	return p
}

func (sh *shard) packLoose() *handover.Parcel {
	p := sh.newParcel()
	for c := range sh.conns() {
		switch carrier := c.carrier.(type) {
		case *tunnel.Relay:
			local, remote := carrier.Export()
			p.Relays = append(p.Relays, handover.RelayedConn{Relay: handover.Relay{Local: packSocket(local), Remote: packSocket(remote)}, Conn: c.export()})
		case *tunnel.Stream:
			if carrier.Detached() {
				p.Streams = append(p.Streams, handover.DetachedStream{Stream: packStream(carrier.Export()), Conn: c.export()})
			}
		}
		if p.Connections() == looseBatch {
			break
		}
	}
	if p.Connections() == 0 {
		return nil
	}
	return p
}

func (c *conn) export() handover.Conn {
	c.forget()
	state := handover.Conn{Path: packPath(c.path)}
	if c.record != nil {
		state.Record = packRecord(c.record.Save())
		c.record.Release()
	}
	return state
}
