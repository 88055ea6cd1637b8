package explain

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/ambientd/ambientd/internal/mesh"
)

// What a proxy's routes do not show: egress, NAT on a node, and UDP.

// outsideAddress stands for whichever one DNS gives for a host outside the cluster.
func outsideAddress() netip.Addr { return netip.MustParseAddr("198.19.255.254") }

// outsideHost follows an ExternalName. It returns "" for a name that looks like that of a service, misspelt.
func (w *World) outsideHost(n name) string {
	suffix := ".svc." + w.options.ClusterDomain
	host := cmp.Or(w.aliases[n.name+"."+n.namespace+suffix], w.aliases[n.name+suffix], w.aliases[n.name])
	if parts := strings.Split(n.name, "."); host == "" && n.text == n.name && len(parts) > 1 && w.namespaces[parts[1]] == nil && !slices.Contains(parts, "svc") {
		host = n.name
	}
	if strings.HasSuffix(host, w.options.ClusterDomain) || len(validation.IsDNS1123Subdomain(host)) > 0 {
		return ""
	}
	return host
}

// judgeEgress returns the decision of the source's proxy on a destination outside the cluster, or nil if it has no say.
func (e *explainer) judgeEgress(c mesh.Outbound) *Hop {
	verdict := e.Snapshot.Egress(c)
	if verdict.Reason == mesh.NoAllowPolicy && !verdict.HasDryRun {
		return nil
	}
	if e.ztunnels[e.client.Node] {
		e.note("the proxy of %s is ztunnel, which enforces nothing on egress", e.client.Node)
		return nil
	}
	hop := &Hop{Decision: e.Describe(verdict.Decision, e.client)}
	if verdict.HasDryRun {
		hop.DryRun = new(e.Describe(verdict.DryRun, e.client))
	}
	if verdict.Entry != nil {
		e.Service = verdict.Entry.Hostname
	}
	if hosts := e.Snapshot.HostsOn(e.client.Namespace, c.Destination.Port()); verdict.Reason == mesh.NotDeclared && c.Names == nil && hosts != nil {
		hop.Decision = Decision{Verdict: Depends, Reason: "egress is restricted, so the address must be one that DNS gives for " + FirstOf(hosts)}
	}
	return hop
}

// throughNode follows a client that no proxy carries to a node port, a host port, an external IP or a load balancer.
func (e *explainer) throughNode() bool {
	svc, pod, outer := e.Snapshot.Inside(e.Source.Address, e.Destination)
	if pod != nil {
		at := netip.AddrPortFrom(addressOf(slices.Collect(pod.Addresses()), e.Destination.Addr()), outer.Port)
		e.add(1, e.arrive(e.client, e.Source.Address, pod, at, false))
	} else if svc != nil {
		e.Service = svc.Hostname
		e.note("kube-proxy chooses the endpoint, and may show it a node's address for the client's")
		e.spread(1, svc, outer.Port, nil, func(endpoint *mesh.Workload, at netip.AddrPort) Hop {
			return e.arrive(nil, netip.Addr{}, endpoint, at, false)
		})
	}
	return pod != nil || svc != nil
}

// doubtNode makes the verdict depend on whether an address is a node's, where manifests cannot show that.
func (e *explainer) doubtNode() {
	ip, port := e.Destination.Addr(), e.Destination.Port()
	known, workload := e.Snapshot.Lookup(e.network(), ip, "")
	if inside, pod, _ := e.Snapshot.Inside(e.Source.Address, e.Destination); e.nodesKnown || known != nil || workload != nil || inside != nil || pod != nil || e.host != "" {
		return
	}
	var what []string
	for svc := range e.Snapshot.Services() {
		if slices.ContainsFunc(svc.Outer, func(o mesh.Outer) bool { return o.Address == netip.AddrPortFrom(netip.Addr{}, port) }) {
			what = append(what, "the node port of service "+svc.Hostname)
		}
	}
	for name, pod := range e.pods {
		if slices.ContainsFunc(portsOf(pod), func(p corev1.ContainerPort) bool { return p.HostPort == int32(port) }) {
			what = append(what, "a host port of pod "+name)
		}
	}
	if slices.Sort(what); what != nil {
		e.Verdict = Depends
		e.note("if %s is a node's address, this is %s; give the pods their nodeName and the Node its status.addresses", ip, FirstOf(what))
	}
}

func portsOf(pod *corev1.Pod) (ports []corev1.ContainerPort) {
	if pod != nil {
		for _, c := range slices.Concat(pod.Spec.InitContainers, pod.Spec.Containers) {
			ports = append(ports, c.Ports...)
		}
	}
	return ports
}

// protocolsOf says whether a service, or else a pod, declares a port for TCP and for anything else.
func (w *World) protocolsOf(svc *mesh.Service, target *mesh.Workload, port uint16) (tcp, other bool) {
	see := func(number int32, protocol corev1.Protocol) {
		isTCP := cmp.Or(protocol, corev1.ProtocolTCP) == corev1.ProtocolTCP
		tcp, other = tcp || number == int32(port) && isTCP, other || number == int32(port) && !isTCP
	}
	if svc == nil {
		for _, p := range portsOf(w.podOf(target)) {
			see(p.ContainerPort, p.Protocol)
		}
	} else if object := w.services[svc.Namespace][svc.Name]; object != nil && !svc.Entry {
		for _, p := range object.Spec.Ports {
			see(p.Port, p.Protocol)
		}
	}
	return tcp, other
}

// datagram explains UDP, which no proxy sees.
func (e *explainer) datagram(svc *mesh.Service, target *mesh.Workload) {
	e.Source.Captured, e.Source.Capture = false, "the mesh does not carry UDP"
	hop := Hop{To: e.peer(target, e.Destination.Addr()), Role: "endpoint", Port: e.Destination.Port()}
	hop.To.Captured, hop.To.Capture = false, e.Source.Capture
	hop.Decision = Decision{Verdict: Allow, Reason: "no policy of the mesh applies to UDP"}
	switch _, declared := e.protocolsOf(svc, target, hop.Port); {
	case mesh.IsVirtual(hop.To.Address):
		hop.Decision = Decision{Verdict: Unreachable, Reason: "only the proxy serves the entry's address"}
	case svc != nil && !svc.Entry && !declared:
		hop.Decision = Decision{Verdict: Unreachable, Reason: fmt.Sprintf("%s has no UDP port %d", svc.Hostname, hop.Port)}
	case len(e.NetworkPolicies) > 0:
		e.note("NetworkPolicies were not checked for UDP")
	}
	e.add(1, hop)
}

// doubtAddress makes a hop's verdict depend on its client's address, if that is not known and a policy turns on it.
func (e *explainer) doubtAddress(hop *Hop, server *mesh.Workload, c mesh.Connection) {
	if c.Source.IsValid() && !assumedRange().Contains(c.Source) {
		return
	}
	_, sources := e.named(server)
	for _, source := range sources {
		if c.Source = source.Addr(); e.Snapshot.Authorize(server, c).Allowed != (hop.Verdict == Allow) {
			hop.Decision = Decision{Verdict: Depends, Reason: fmt.Sprintf("the client's address is not known, and the verdict is another from %s", source)}
			return
		}
	}
}
