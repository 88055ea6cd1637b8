package proxy

import (
	"fmt"
	"net/netip"
	"slices"
	"sync"

	"github.com/ambientd/ambientd/internal/mesh"
	"github.com/ambientd/ambientd/internal/mesh/flow"
	"github.com/ambientd/ambientd/internal/proxy/flows"
	"github.com/ambientd/ambientd/ztunnelapi"
)

// oldConnections are those of a pod that predate its enrolment. The agent lists them at each sweep, and resets those that are denied.
type oldConnections struct {
	mu sync.Mutex
	// listed has the list that is arriving, and open the last whole one.
	listed map[flow.Key]int
	open   []*flows.Entry
	// searches are the latest for each destination's name.
	searches map[netip.AddrPort]nameSearch
}

// nameSearch is over once it has run to its end, or has run out of time maxSearchTimeouts times.
type nameSearch struct {
	hosts    []string
	timeouts int
	over     bool
}

const maxSearchTimeouts = 3

// JudgeOld implements ztunnelapi.Judge.
func (h agentHandler) JudgeOld(uid string, old ztunnelapi.OldConnections) error {
	pod := h.p.pod(uid)
	if pod == nil || !pod.complete(h.p.store.Snapshot()) {
		return nil
	}
	p := path{Inbound: !old.Outbound, Source: old.Source, Destination: old.Destination}
	k, verdict, sure := pod.judgeOld(&p)
	k.Old = true
	k.Outcome, k.DryRun = outcomes(verdict)
	switch {
	case !sure:
	case !verdict.Allowed:
		for range old.Count {
			h.p.countFailure(k, verdict.Err())
			pod.logRefusal(&p, fmt.Errorf("the connection is older than the enrolment of pod %s: %w", pod, verdict.Err()))
		}
		return verdict.Err()
	default:
		pod.old.mu.Lock()
		defer pod.old.mu.Unlock()
		if pod.old.listed == nil {
			pod.old.listed = map[flow.Key]int{}
		}
		pod.old.listed[k] = old.Count
	}
	return nil
}

// judgeOld is not sure while something that could allow the connection is still to come.
func (pod *pod) judgeOld(p *path) (k flow.Key, verdict mesh.Verdict, sure bool) {
	snapshot := pod.proxy.store.Snapshot()
	w := pod.workload(snapshot)
	if w == nil {
		return k, verdict, false
	}
	if p.Inbound {
		target, _ := snapshot.AcceptPlaintext(pod.proxy.config.Decisions, w, p.Destination) // It only names the service.
		k, verdict = pod.flowOf(p), snapshot.Authorize(w, mesh.Connection{Source: p.Source.Addr(), Destination: p.Destination})
		k.Service = hostnameOf(target.Service)
		return k, verdict, verdict.Reason != mesh.PolicyMissing
	}
	c := pod.outboundFrom(w, p.Source.Addr(), p.Destination)
	e := snapshot.Egress(c)
	if e.Undeclared() && lacksTrustedName(c) && !pod.hasSearchedForOld(c, snapshot.HostsOn(w.Namespace, c.Destination.Port())) {
		return k, verdict, false
	}
	p.Outside, p.Host = e.Outside, e.Name
	k = pod.flowOf(p)
	if e.Entry != nil {
		k.Service = e.Entry.Hostname
	}
	return k, e.Verdict, e.Reason != mesh.PolicyMissing
}

// hasSearchedForOld starts a search unless one among the same hosts is over. The agent waits only seconds for an
// answer, so the verdict comes at its next sweep.
func (pod *pod) hasSearchedForOld(c mesh.Outbound, hosts []string) bool {
	o := &pod.old
	o.mu.Lock()
	defer o.mu.Unlock()
	s := o.searches[c.Destination]
	if !slices.Equal(s.hosts, hosts) {
		s = nameSearch{hosts: hosts}
	}
	if s.over || hosts == nil {
		return true
	}
	pod.proxy.offloaded.Go(func() {
		inTime := pod.searchName(pod.ctx, c, nameSearchTime)
		o.mu.Lock()
		defer o.mu.Unlock()
		if o.searches == nil {
			o.searches = map[netip.AddrPort]nameSearch{}
		}
		o.searches[c.Destination] = nameSearch{hosts, s.timeouts + 1, inTime || s.timeouts+1 >= maxSearchTimeouts}
	})
	return false
}

// OldListed implements ztunnelapi.Judge.
func (h agentHandler) OldListed(uid string) {
	if pod := h.p.pod(uid); pod != nil {
		pod.settleOld()
	}
}

func (pod *pod) settleOld() {
	o := &pod.old
	o.mu.Lock()
	defer o.mu.Unlock()
	if pod.ctx.Err() != nil {
		o.listed = nil
	}
	o.open, o.listed = pod.proxy.flows.Replace(o.open, o.listed), nil
}
