package explain

import (
	"cmp"
	"slices"

	"github.com/ambientd/ambientd/internal/control/translate"
	"github.com/ambientd/ambientd/internal/mesh"
	"github.com/ambientd/ambientd/internal/mesh/netpol"
	"github.com/ambientd/ambientd/internal/sys/wellknown"
)

// checkNetwork marks each hop that a NetworkPolicy stops. The CNI sees a tunnel's port, not the one inside it.
func (e *explainer) checkNetwork() {
	for _, path := range e.Paths {
		from := e.Source
		for i := range path.Hops {
			hop := &path.Hops[i]
			if hop.MTLS {
				hop.TunnelPort = e.tunnelPort(from, *hop, i > 0 && path.Hops[i-1].Role != "")
				hop.Joined = i == 0 && e.joins(*hop)
			}
			if hop.Role != "" && hop.To.Address != from.Address {
				hop.NetworkPolicy = netpol.Refusal(e.NetworkPolicies, e.end(from), e.end(hop.To), cmp.Or(hop.TunnelPort, hop.Port))
			}
			if hop.Role != "" {
				from = hop.To
			}
		}
	}
}

func (e *explainer) joins(hop Hop) bool {
	return hop.Role == "endpoint" && e.client != nil && !e.ztunnels[e.client.Node] && mesh.Joins(e.client, e.Snapshot.WorkloadAt(e.network(), hop.To.Address))
}

func (e *explainer) tunnelPort(from Peer, hop Hop, fromWaypoint bool) uint16 {
	port := hop.Port
	if hop.Role == "endpoint" {
		port = wellknown.HBONEPort
	}
	client, server := e.Snapshot.WorkloadAt(e.network(), from.Address), e.Snapshot.WorkloadAt(e.network(), hop.To.Address)
	if client == nil || server == nil || !mesh.NeedsAppPort(client, server) {
		return port
	}
	obstacle := e.AppPortObstacle(client.Node, server.Node)
	switch {
	case fromWaypoint || hop.Role != "endpoint":
		obstacle = "a waypoint or a gateway is on the way"
	case obstacle == "" && !mesh.MayUseAppPort(client, server, hop.Port):
		obstacle = "no proxy of ours captures that port in " + server.String()
	case obstacle == "":
		return hop.Port
	}
	e.note("the CNI sees port %d and not the application's, since %s; a NetworkPolicy then opens all of a pod's ports or none", port, obstacle)
	return port
}

// AppPortObstacle says why tunnels between pods on these nodes cannot go to applications' ports, or is empty if they can.
func (w *World) AppPortObstacle(nodes ...string) string {
	if w.options.AppPortTunnels == translate.Never {
		return "control is istiod, or has --app-port-tunnels=never"
	}
	if i := slices.IndexFunc(nodes, func(node string) bool { return w.ztunnels[node] }); i >= 0 {
		return "the proxy of " + nodes[i] + " is ztunnel"
	}
	return ""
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
