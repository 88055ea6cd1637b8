package proxy

import (
	"net/netip"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/ambientd/ambientd/internal/sys/nfqueue"
	"github.com/ambientd/ambientd/internal/sys/wellknown"
)

// A gate makes connect() tell the truth:
//
//  1. The pod's rules put a client's SYN in a netfilter queue, where the gate reads it.
//  2. The connection is set up as if it had been accepted, but with no socket yet.
//  3. If that succeeds, the SYN passes, is captured, and comes out of a listener
//     as the socket that the set-up is waiting for.
//  4. If it fails, the SYN is answered as the network would have, or dropped.
//
// Where no SYN was held, the listener starts the set-up itself.
type gate struct {
	home      *shard // reads the queues
	scheduled bool

	// mu guards what follows, and every heldSYN. Set-ups run on any shard.
	mu sync.Mutex
	fd int // noSocket while SYNs are not held
	// offered says that a successor is being told of held, so no SYN may pass or be read.
	offered bool
	held    map[ends]*heldSYN
	// inbound counts those of held that came from outside. Each direction has the limit to itself.
	inbound int
}

// ends are those of a connection as its client addressed it.
type ends struct {
	client, destination netip.AddrPort
	inbound             bool
}

func (e ends) path() path {
	return path{Source: e.client, Destination: e.destination, Inbound: e.inbound}
}

// ticket is what the pod counts for such a client.
func (e ends) ticket() ticket {
	if e.inbound {
		return ticket{peer: e.client.Addr(), descriptors: 1}
	}
	return ticket{descriptors: 1}
}

// heldSYN lasts from a SYN's arrival to that of its socket.
type heldSYN struct {
	nfqueue.SYN // the latest copy
	ends        ends
	first, last time.Time // when a copy came, or for last also when it passed
	state       synState
	// caller is nil while the set-up is on its way from a predecessor. If the socket comes first, it waits in fd.
	caller *caller
	fd     int
}

type synState uint8

const (
	synWaiting synState = iota
	synDue              // it is to pass once an offer has failed
	synPassed
	synGiven // it is a successor's
	synOver
)

// Ready implements loop.Handler.
func (g *gate) Ready(uint32) {
	if !g.scheduled {
		g.Turn()
	}
}

// Turn implements loop.Task.
func (g *gate) Turn() {
	g.scheduled = false
	syns, more := g.read()
	for i := range syns {
		g.take(&syns[i])
	}
	if more {
		g.scheduled = true
		g.home.Later(g)
	}
}

func (g *gate) read() (syns []nfqueue.SYN, more bool) {
	// Only the home loop changes these.
	if g.fd == noSocket || g.offered {
		return nil, false
	}
	return g.home.queues.Read(g.fd)
}

func (g *gate) take(syn *nfqueue.SYN) {
	pod := g.home.pod
	if !syn.Source.IsValid() || syn.Queue == wellknown.InboundQueue && wellknown.OpensTunnel(syn.Source.Port(), syn.Class) {
		syn.Accept(g.fd)
		return
	}
	if syn.Queue == wellknown.ForwardQueue {
		g.judgeForwarded(syn)
		return
	}
	if pod.takesOffer(syn) {
		refused.give(g.fd, syn.Packet)
		return
	}
	f := ends{client: syn.Source, destination: syn.Destination}
	if syn.Queue == wellknown.InboundQueue {
		f.inbound, f.destination = true, pod.unalias(f.destination)
	}
	t := f.ticket()
	sh := g.home.idleShard()
	c := g.hold(syn, f, t, sh)
	if c == nil {
		return
	}
	sh.run(g.home, func() {
		if f.inbound {
			sh.startPlaintext(c, pod.keepsSource.Load(), t)
		} else {
			sh.startOutbound(c, t)
		}
	})
}

// hold returns the caller of a new connection, which the pod has then counted. It has dealt with any other SYN.
func (g *gate) hold(syn *nfqueue.SYN, f ends, t ticket, sh *shard) *caller {
	g.mu.Lock()
	defer g.mu.Unlock()
	pod, now := g.home.pod, time.Now()
	if h := g.held[f]; h != nil && h.Sequence == syn.Sequence {
		g.retransmitted(h, syn, now)
		return nil
	} else if h != nil {
		g.abandon(h)
	}
	waiting := len(g.held) - g.inbound
	if f.inbound {
		waiting = g.inbound
	}
	if waiting >= pod.proxy.config.Limits.HeldSYNs {
		// To drop it would let a flood, or one dead server, stop the pod's other connections.
		pod.proxy.metrics.reached(pod, limitHeldSYNs)
		syn.Accept(g.fd)
		return nil
	}
	if !pod.admit(t, f.path()) {
		refused.give(g.fd, syn.Packet)
		return nil
	}
	h := &heldSYN{SYN: *syn, ends: f, first: now, last: now, fd: noSocket}
	h.caller = &caller{ends: f, fd: noSocket, shard: sh, syn: h, origin: *syn}
	g.add(h)
	return h.caller
}

func (g *gate) add(h *heldSYN) {
	if g.held[h.ends] == nil && h.ends.inbound {
		g.inbound++
	}
	g.held[h.ends] = h
}

// retransmitted keeps the newer copy, since the kernel drops what is queued whenever a chain is deleted in the pod.
func (g *gate) retransmitted(h *heldSYN, syn *nfqueue.SYN, now time.Time) {
	if h.state == synPassed {
		syn.Accept(g.fd)
	} else {
		h.Drop(g.fd)
	}
	h.SYN, h.last = *syn, now
}

// pass lets a SYN through, and reports whether its socket may come.
func (g *gate) pass(h *heldSYN) bool {
	g.mu.Lock()
	defer g.mu.Unlock()
	h.last = time.Now()
	if h.state == synWaiting {
		h.state = synDue
	}
	if h.state == synDue && !g.offered {
		g.letThrough(h)
	}
	return h.state != synOver || h.fd != noSocket
}

func (g *gate) letThrough(h *heldSYN) {
	h.state, h.last = synPassed, time.Now()
	h.Accept(g.fd)
}

// fail answers a SYN, unless it has passed.
func (g *gate) fail(h *heldSYN, a answer) {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.end(h, a)
}

func (g *gate) end(h *heldSYN, a answer) {
	if h.state == synWaiting || h.state == synDue {
		a.give(g.fd, h.Packet)
	}
	if g.held[h.ends] == h {
		delete(g.held, h.ends)
		if h.ends.inbound {
			g.inbound--
		}
	}
	h.state = synOver
}

// arrive takes over an accepted socket, if a set-up is waiting for it.
func (g *gate) arrive(f ends, fd int) bool {
	g.mu.Lock()
	h := g.expecting(f)
	if h == nil {
		g.mu.Unlock()
		return false
	}
	h.fd = fd
	c := h.caller
	if c != nil {
		g.end(h, silence)
	}
	g.mu.Unlock()
	if c != nil {
		c.shard.run(g.home, func() { c.arrived(fd) })
	}
	return true
}

// expecting finds the SYN of an accepted socket. NAT gives a client another port
// if it has used this one for another destination. Its connections to one
// destination are then interchangeable.
func (g *gate) expecting(f ends) *heldSYN {
	if h := g.held[f]; h != nil && h.fd == noSocket {
		return h
	}
	for other, h := range g.held {
		if h.state == synPassed && h.fd == noSocket && other.client.Addr() == f.client.Addr() && other.destination == f.destination && other.inbound == f.inbound {
			return h
		}
	}
	return nil
}

// look returns a copy of what the gate knows of h.
func (g *gate) look(h *heldSYN) heldSYN {
	g.mu.Lock()
	defer g.mu.Unlock()
	return *h
}

// shut closes the queues. The caller holds g.mu, on the home loop.
func (g *gate) shut() {
	if g.fd != noSocket {
		g.home.Unwatch(g.fd)
		unix.Close(g.fd)
	}
	g.fd, g.offered = noSocket, false
}
