package proxy

import (
	"github.com/ambientd/ambientd/internal/proxy/handover"
	"github.com/ambientd/ambientd/internal/sys/nfqueue"
	"github.com/ambientd/ambientd/internal/sys/wellknown"
)

// The queues move with the listeners, and so does the list of held SYNs. Their
// set-ups follow, and each claims its SYN by the connection's addresses.

// offer stops the gate and describes it, or returns nil if it has no queues. endOffer must follow.
func (g *gate) offer() (state *handover.Gate) {
	g.change(func() {
		if g.fd == noSocket {
			return
		}
		g.offered, state = true, &handover.Gate{FD: g.fd}
		for _, h := range g.held {
			state.SYNs = append(state.SYNs, handover.SYN{
				Client: h.ends.client, Destination: h.ends.destination, Inbound: h.ends.inbound,
				ID: h.ID, Sequence: h.Sequence, Mark: h.Mark, Device: h.Device, First: h.first, Last: h.last, Passed: h.state == synPassed,
			})
		}
	})
	return state
}

func (g *gate) endOffer(taken bool) {
	g.change(func() {
		for _, h := range g.held {
			switch {
			case taken && h.caller == nil:
				h.state = synGiven
				g.abandon(h)
			case taken:
				h.state = synGiven
			case h.state == synDue:
				g.letThrough(h)
			}
		}
		g.offered = false
		if taken {
			clear(g.held)
			g.inbound = 0
			g.shut()
		}
		g.home.Later(g)
	})
}

func (g *gate) adopt(state *handover.Gate) error {
	var inherited []*heldSYN
	for _, s := range state.SYNs {
		h := &heldSYN{ends: ends{s.Client, s.Destination, s.Inbound}, first: s.First, last: s.Last, fd: noSocket, SYN: nfqueue.SYN{
			Packet: nfqueue.Packet{Queue: wellknown.OutboundQueue, ID: s.ID},
			Source: s.Client, Destination: s.Destination, Sequence: s.Sequence, Mark: s.Mark, Device: s.Device,
		}}
		if s.Inbound {
			h.Queue = wellknown.InboundQueue
		}
		if s.Passed {
			h.state = synPassed
		}
		inherited = append(inherited, h)
	}
	g.home.Post(func() { g.home.After(arrivalWait, g.dropUnclaimed) })
	return g.open(state.FD, inherited)
}

// claim returns the client of a set-up that has come from a predecessor, or nil if that has gone.
func (g *gate) claim(f ends, sh *shard) *caller {
	g.mu.Lock()
	defer g.mu.Unlock()
	h := g.held[f]
	if h == nil || h.caller != nil {
		return nil
	}
	h.caller = &caller{ends: f, fd: h.fd, shard: sh, syn: h, origin: h.SYN}
	if h.fd != noSocket {
		g.end(h, silence)
		h.caller.syn = nil
	}
	return h.caller
}

// dropUnclaimed gives up the SYNs whose set-ups have not come. A client that is still waiting sends its SYN again.
func (g *gate) dropUnclaimed() {
	g.mu.Lock()
	var connected []*caller
	for f, h := range g.held {
		if h.caller != nil {
			continue
		}
		g.end(h, silence)
		if h.fd != noSocket {
			connected = append(connected, &caller{ends: f, fd: h.fd, shard: g.home})
		}
	}
	g.mu.Unlock()
	for _, c := range connected {
		g.home.restart(c, g.home.pod.keepsSource.Load())
	}
}
