package explain

import (
	"github.com/ambientd/ambientd/internal/mesh/netpol"
	"github.com/ambientd/ambientd/internal/sys/wellknown"
)

// checkNetwork marks each hop that a NetworkPolicy stops. The CNI sees a tunnel's port, not the one inside it.
func (e *explainer) checkNetwork() {
	for _, path := range e.Paths {
		from := e.Source
		for i := range path.Hops {
			hop := &path.Hops[i]
			port := hop.Port
			if hop.MTLS && hop.Role == "endpoint" {
				port = wellknown.HBONEPort
			}
			if hop.Role != "" && hop.To.Address != from.Address {
				hop.NetworkPolicy = netpol.Refusal(e.NetworkPolicies, e.end(from), e.end(hop.To), port)
			}
			from = hop.To
		}
	}
}

func (w *World) end(peer Peer) netpol.End {
	end := netpol.End{Pod: w.pods[peer.Name]}
	if end.Pod != nil {
		end.NamespaceLabels = w.namespace(end.Pod.Namespace).Labels
	}
	if !assumedRange().Contains(peer.Address) {
		end.Address = peer.Address
	}
	return end
}

// Blocked returns the first refusal by a NetworkPolicy, or "".
func (e *Explanation) Blocked() string {
	for _, path := range e.Paths {
		for _, hop := range path.Hops {
			if hop.NetworkPolicy != "" {
				return hop.NetworkPolicy
			}
		}
	}
	return ""
}
