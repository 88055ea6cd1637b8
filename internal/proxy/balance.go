package proxy

import (
	"cmp"
	"iter"
	"net/netip"
	"slices"
	"sync"

	"github.com/ambientd/ambientd/internal/datapath/tunnel"
)

// A tunnel lives on one worker, and moves to another as it would to another
// proxy, but without encoding. It does so for two reasons:
//
//   - Its worker has no time to spare, and another has.
//   - Both of its ends are in this proxy, and one worker has time for both. A
//     request then wakes one thread fewer.
const (
	// minMovedShare is the least share of a worker's time that is worth a move.
	minMovedShare = 0.15
	// maxLoadAfterMove is low enough that the tunnel does not move back.
	maxLoadAfterMove = 0.8
)

// balance runs on w, and moves at most one of its tunnels.
func (p *Proxy) balance(w *tunnel.Worker, shares iter.Seq2[*tunnel.Tunnel, float64]) {
	if w.Busy() {
		p.relieve(shares)
		return
	}
	for t, share := range shares {
		if l := t.Owner().(*link); share >= minMovedShare && l.Server {
			other := p.clients.worker(l.Remote)
			if other != nil && other != w && other.Load()+share*w.Load() <= maxLoadAfterMove && l.movable() {
				l.moveTo(other)
				return
			}
		}
	}
}

func (p *Proxy) relieve(shares iter.Seq2[*tunnel.Tunnel, float64]) {
	idlest := slices.MinFunc(p.workers, func(a, b *tunnel.Worker) int { return cmp.Compare(a.Load(), b.Load()) })
	movable := func(t *tunnel.Tunnel) bool { return t.Owner().(*link).movable() }
	if t, ok := heaviestThatFits(shares, maxLoadAfterMove-idlest.Load(), movable); ok {
		t.Owner().(*link).moveTo(idlest)
	}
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

// movable is false while the pod lacks a policy, because a tunnel that is on its
// way would miss the check at the end of policyGrace.
func (l *link) movable() bool {
	pod := l.shard.pod
	return l.tunnel.Movable() && l.tunnel.Setups() == 0 && pod.complete(pod.proxy.store.Snapshot())
}

func (l *link) moveTo(w *tunnel.Worker) {
	from, pod := l.shard, l.shard.pod
	to := pod.shardOn(w)
	done := pod.markBusy()
	p := l.export()
	arrive := func(sh *shard) {
		sh.adopt(p)
		done()
	}
	if !to.Post(func() { arrive(to) }) {
		arrive(from)
	}
	pod.proxy.metrics.moved.Inc()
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
