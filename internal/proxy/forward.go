package proxy

import (
	"github.com/ambientd/ambientd/internal/mesh"
	"github.com/ambientd/ambientd/internal/sys/nfqueue"
	"github.com/ambientd/ambientd/internal/sys/wellknown"
)

// judgeForwarded applies policy to a SYN from outside that the pod would pass on
// to another host. The proxy does not carry such a connection, since a dial of
// its own would go round the pod's firewall and NAT.
func (g *gate) judgeForwarded(syn *nfqueue.SYN) {
	pod := g.home.pod
	snapshot := pod.proxy.store.Snapshot()
	if !pod.complete(snapshot) {
		silence.give(g.fd, syn.Packet)
		return
	}
	verdict := snapshot.Authorize(pod.workload(snapshot), mesh.Connection{Source: syn.Source.Addr(), Destination: syn.Destination})
	p := path{Inbound: true, Source: syn.Source, Destination: syn.Destination}
	if !verdict.Allowed {
		refused.give(g.fd, syn.Packet)
		pod.turnAway(p, verdict.Err())
		return
	}
	syn.AcceptMarked(g.fd, syn.Mark|wellknown.ForwardBit)
	k := pod.flowOf(&p)
	k.Outcome, k.DryRun = outcomes(verdict)
	pod.proxy.flows.Count(&k)
}
