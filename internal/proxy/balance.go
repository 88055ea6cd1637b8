package proxy

import (
	"cmp"
	"iter"
	"net/netip"
	"slices"
	"sync"

	"github.com/ambientd/ambientd/internal/datapath/tunnel"
	"github.com/ambientd/ambientd/internal/proxy/handover"
)

// A tunnel or a relay lives on one worker, and moves to another as it would to another
// proxy, but without encoding. It does so for two reasons:
//
//   - Its worker has no time to spare, and another has.
//   - Both of its ends are in this proxy, and one worker has time for both. A
//     request then wakes one thread fewer.
const (
	// minMovedShare is the least share of a worker's time that is worth a move.
	minMovedShare = 0.15
	// minRelayShare keeps the many short connections of a busy worker where they are.
	minRelayShare = 0.01
	// maxLoadAfterMove is low enough that the tunnel does not move back.
	maxLoadAfterMove = 0.8
)

// balance runs on w, and moves at most one of its tunnels, or some of its relays.
func (p *Proxy) balance(w *tunnel.Worker, effort *tunnel.Effort) {
	if w.Busy() {
		p.relieve(w, effort)
		return
	}
	for t, share := range effort.Tunnels {
		if l := t.Owner().(*link); share >= minMovedShare && l.Server {
			other := p.clients.worker(l.Remote)
			if other != nil && other != w && other.Load()+share*w.Load() <= maxLoadAfterMove && l.movable() {
				l.moveTo(other)
				return
			}
		}
	}
}

func (p *Proxy) relieve(w *tunnel.Worker, effort *tunnel.Effort) {
	idlest := slices.MinFunc(p.workers, func(a, b *tunnel.Worker) int { return cmp.Compare(a.Load(), b.Load()) })
	room := maxLoadAfterMove - idlest.Load()
	movable := func(t *tunnel.Tunnel) bool { return t.Owner().(*link).movable() }
	if t, ok := heaviestThatFits(effort.Tunnels, room, movable); ok {
		t.Owner().(*link).moveTo(idlest)
		return
	}
	// A little over half of the difference, so that one of two equal relays fits.
	room = min(room, 0.6*(w.Load()-idlest.Load()))
	for _, r := range someThatFit(effort.Relays, room, func(r *tunnel.Relay) bool { return relayed(r).movable() }) {
		relayed(r).moveTo(idlest)
	}
}

// someThatFit returns nothing unless together they are worth a move.
func someThatFit[T any](shares iter.Seq2[T, float64], room float64, movable func(T) bool) (chosen []T) {
	var sum float64
	for candidate, share := range shares {
		if share >= minRelayShare && sum+share <= room && movable(candidate) {
			chosen, sum = append(chosen, candidate), sum+share
		}
	}
	if sum < minMovedShare {
		return nil
	}
	return chosen
}

func heaviestThatFits[T any](shares iter.Seq2[T, float64], room float64, movable func(T) bool) (best T, found bool) {
	least := minMovedShare
	for candidate, share := range shares {
		if share >= least && share <= room && movable(candidate) {
			best, least, found = candidate, share, true
		}
	}
	return best, found
}

// settled is false while the pod lacks a policy, because what is on its way
// between workers would miss the check at the end of policyGrace.
func (pod *pod) settled() bool { return pod.complete(pod.proxy.store.Snapshot()) }

func (l *link) movable() bool {
	return l.tunnel.Movable() && l.tunnel.Setups() == 0 && l.shard.pod.settled()
}

func (l *link) moveTo(w *tunnel.Worker) {
	done := l.shard.pod.markBusy()
	l.shard.sendTo(w, l.export(), done)
	l.shard.pod.proxy.metrics.moved.Inc()
}

// relayed returns a relay's connection, which for a joint is the client's half.
func relayed(r *tunnel.Relay) *conn {
	if j, joined := r.Observer().(*joint); joined {
		return j.client
	}
	return r.Observer().(*conn)
}

// movable is for a connection that a relay carries. The server's half of a joint finds its pod again by UID.
func (c *conn) movable() bool {
	if c.joint == nil {
		return c.shard.pod.settled()
	}
	server := c.joint.server.shard.pod
	return c.shard.pod.settled() && server.settled() && server.proxy.pod(server.UID) == server
}

func (c *conn) moveTo(w *tunnel.Worker) {
	done := c.shard.pod.markBusy()
	p := c.shard.newParcel()
	p.Relays = append(p.Relays, c.exportRelay(c.carrier.(*tunnel.Relay)))
	c.shard.sendTo(w, p, done)
}

func (sh *shard) sendTo(w *tunnel.Worker, p *handover.Parcel, arrived func()) {
	arrive := func(at *shard) {
		at.adopt(p)
		arrived()
	}
	if to := sh.pod.shardOn(w); !to.Post(func() { arrive(to) }) {
		arrive(sh)
	}
}

// clientEnds says which worker has the client tunnel with a local address. It
// is only a hint: two pods' networks may use the same address.
type clientEnds struct {
	mu      sync.Mutex
	workers map[netip.AddrPort]*tunnel.Worker
}

// set forgets the address if w is nil.
func (c *clientEnds) set(local netip.AddrPort, w *tunnel.Worker) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if w == nil {
		delete(c.workers, local)
	} else {
		c.workers[local] = w
	}
}

func (c *clientEnds) worker(local netip.AddrPort) *tunnel.Worker {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.workers[local]
}
