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
	if verdict.Allowed {
		syn.AcceptMarked(g.fd, syn.Mark|wellknown.ForwardBit)
		return
	}
	refused.give(g.fd, syn.Packet)
	pod.proxy.traffic.Failed(true, syn.Source, syn.Destination, verdict.Err())
}
