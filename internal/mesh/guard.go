package mesh

import (
	"slices"
	"strings"

	"github.com/ambientd/ambientd/internal/mesh/xds/workload"
)

// A CNI judges a connection by its destination port. So where NetworkPolicies
// name ports, a tunnel goes to the application's own, and carries only that.

// Guarded reports whether a NetworkPolicy has a say in a connection between two workloads.
func Guarded(from, to *Workload) bool {
	return from.Guard.Egress != workload.PortRules_NO_POLICY || to.Guard.Ingress != workload.PortRules_NO_POLICY
}

// Joins reports whether a proxy that has both workloads passes a connection's bytes straight from one to the other.
func Joins(from, to *Workload) bool {
	return to != nil && from.Joinable && to.Joinable && from.Node != "" && from.Node == to.Node
}

// NeedsAppPort reports whether the CNI must see the application's port to judge such a connection as it would without the mesh.
func NeedsAppPort(from, to *Workload) bool {
	return (from.Guard.Egress == workload.PortRules_BY_PORT || to.Guard.Ingress == workload.PortRules_BY_PORT) && from.UID() != to.UID()
}

// WantsHBONEPort reports whether a policy admits such a connection only on port 15008.
func WantsHBONEPort(from, to *Workload) bool {
	return from.Guard.Egress == workload.PortRules_HBONE_PORT || to.Guard.Ingress == workload.PortRules_HBONE_PORT
}

// MayUseAppPort reports whether our proxy would get a tunnel to a port of an application. Capture does not see a pod call itself.
func MayUseAppPort(from, to *Workload, port uint16) bool {
	captured := to.isPod() && !to.NativeTunnel && to.AppTunnel == nil && !to.Guard.OnlyHBONEPort && !slices.Contains(to.Guard.UncapturedPorts, port)
	return captured && from.UID() != to.UID() && !(Options{SOCKS5: true}).proxyPort(port)
}

// ByPort reports whether the pod's policies name applications' ports.
func (g Guard) ByPort() bool {
	return g.Ingress == workload.PortRules_BY_PORT || g.Egress == workload.PortRules_BY_PORT
}

// Equal reports whether nothing has changed for the pod's tunnels.
func (g Guard) Equal(other Guard) bool {
	return g.Stamp == other.Stamp && g.Ingress == other.Ingress && g.Egress == other.Egress &&
		g.OnlyHBONEPort == other.OnlyHBONEPort && slices.Equal(g.UncapturedPorts, other.UncapturedPorts)
}

func (w *Workload) isPod() bool { return strings.Contains(w.UID(), "//Pod/") }
