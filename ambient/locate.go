package ambient

import (
	"context"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/ambientd/ambientd/netns"
)

// endedNetns is a netns that a pod had. After CNI DEL it can linger with the pod's address, so a search
// refuses it. That is only for lingerLimit, because the kernel reuses the IDs of namespaces.
type endedNetns struct {
	id   netns.ID
	path string
	// deletedAt is zero unless the runtime said that the netns is over.
	deletedAt time.Time
}

const lingerLimit = time.Minute

func (e *endedNetns) lingersAs(ns *podNetns) bool {
	return e != nil && e.id == ns.ID() && e.path == ns.path && time.Since(e.deletedAt) < lingerLimit
}

// searchBasis is what a search for a non-member's netns depends on. A member's
// stale address can lead the agent to capture a netns that is not its own, and
// the real owner must then look again, or it keeps rules with no proxy.
type searchBasis struct {
	ips       string
	abandoned uint64
}

// claims says which pod each held netns belongs to.
type claims struct {
	// abandoned counts those that a search found, and that were captured and then let go.
	abandoned atomic.Uint64
	owners    sync.Map // netns.ID to *podRecord
}

// drop closes the pod's netns, if it has one.
func (c *claims) drop(p *podRecord) {
	if p.netns == nil {
		return
	}
	c.owners.CompareAndDelete(p.netns.ID(), p)
	if p.netns.cni == nil && p.netns.written != nil {
		c.abandoned.Add(1)
	}
	p.netns.close()
	p.netns, p.memory = nil, netnsMemory{}
}

// locate returns the pod's present netns, which it has claimed if it is a new one. If the result is
// netnsUnsearched, the next call must bring a search. A failed search matters only if the pod mayBeCaptured.
func (h *K8sHandlers) locate(p *podRecord, found *searchResult, mayBeCaptured bool) (*podNetns, netnsState, error) {
	held, ips := p.netns, searchIPs(p)
	if held != nil && held.isMounted() && held.refreshIPs(ips) {
		return held, netnsHeld, nil
	}
	if len(ips) > 0 {
		if found == nil {
			return held, netnsUnsearched, nil
		}
		if next := h.claims.admit(p, found.take(p.uid)); next != nil {
			next.refreshIPs(ips)
			return next, netnsHeld, nil
		}
		if found.err != nil && mayBeCaptured {
			return held, netnsUnknown, found.err
		}
	}
	// The runtime's word stands even without the address, which a pod that
	// runs a virtual machine moves off its interface.
	if held != nil && held.cni != nil && held.isMounted() {
		return held, netnsHeld, nil
	}
	return nil, netnsNone, nil
}

// admit takes over what a search found, and returns it as the pod's netns unless it has ended or is
// another pod's: the address in a pod's status can be stale, and given out again.
func (c *claims) admit(p *podRecord, next *podNetns) *podNetns {
	if next == nil {
		return nil
	}
	if held := p.netns; held != nil && held.ID() == next.ID() {
		held.path = next.path
		next.close()
		return held
	}
	if !p.ended.lingersAs(next) {
		if _, taken := c.owners.LoadOrStore(next.ID(), p); !taken {
			return next
		}
	}
	next.close()
	return nil
}

// adoptAnnounced makes next the pod's netns on the runtime's word, which
// outranks any search. It may let go of the pod's lock for a while.
func (h *K8sHandlers) adoptAnnounced(ctx context.Context, p *podRecord, next *podNetns) {
	isNext := func(held *podNetns) bool { return held != nil && held.ID() == next.ID() }
	owner, _ := h.claims.owners.Swap(next.ID(), p)
	if rival, _ := owner.(*podRecord); rival != nil && rival != p {
		// The other pod must be done with this netns before we look into it.
		// Two pods can each hold the other's, so their locks are never held together.
		p.unlock()
		h.pods.each([]*podRecord{rival}, func(rival *podRecord) {
			if isNext(rival.netns) {
				h.endNetns(ctx, rival)
			}
		})
		h.pods.dirty.Add(rival.uid)
		p.lock()
	}
	if isNext(p.netns) {
		p.netns.close()
	} else {
		h.endNetns(ctx, p)
	}
	p.netns, p.memory, p.expect = next, netnsMemory{}, expectNothing
}

// endNetns lets go of the pod's netns, here and in the proxy.
func (h *K8sHandlers) endNetns(ctx context.Context, p *podRecord) {
	if p.netns == nil {
		return
	}
	h.dataplane.release(ctx, p.uid)
	// An earlier entry stays, since its netns may still linger.
	if p.ended == nil {
		p.ended = &endedNetns{}
	}
	h.claims.drop(p)
}

// searchIPs returns the addresses that the API and the runtime give for a pod.
func searchIPs(p *podRecord) []netip.Addr {
	ips := statusIPs(p.object.Load())
	if p.netns != nil && p.netns.cni != nil {
		ips = append(ips, p.netns.cni.IPs...)
	}
	slices.SortFunc(ips, netip.Addr.Compare)
	return slices.Compact(ips)
}
