package mesh

import (
	"net/netip"
	"slices"
	"strings"
	"time"

	"github.com/ambientd/ambientd/internal/mesh/xds/workload"
)

// What only our control sends. Under istiod all of it is zero.

// Audience is the namespaces that see something. Nil is all.
type Audience []string

// Includes is also true for the empty namespace, which sees everything.
func (a Audience) Includes(namespace string) bool {
	return a == nil || namespace == "" || slices.Contains(a, namespace)
}

// Part is what one ServiceEntry adds to a service.
type Part struct {
	Ports       []uint16
	Audience    Audience
	Passthrough bool
	// Policies holds the keys of those that say which clients may use it.
	Policies []string
	// Addresses are those of the service's VIPs and CIDRs that it gave, if there are other parts.
	Addresses []netip.Prefix
}

// Outer is an address at which kube-proxy or the CNI's port mapper opens a service's or a pod's port.
type Outer struct {
	// Address has no IP for a node port.
	Address netip.AddrPort
	Port    uint16
	// SourceRanges are nil unless only some clients may use it.
	SourceRanges []netip.Prefix
	// Local is a node port's externalTrafficPolicy.
	Local bool
}

// Guard is what NetworkPolicies mean for a pod's tunnels.
type Guard struct {
	Ingress, Egress workload.PortRules
	// Stamp changes when the CNI may come to another verdict about the pod.
	Stamp uint64
	// OnlyHBONEPort says that no other port leads to our proxy, and UncapturedPorts that these do not.
	OnlyHBONEPort   bool
	UncapturedPorts []uint16
}

func (d *decoder) extension(err error) {
	if err != nil {
		d.failf("%w", err)
	}
}

func (d *decoder) profileExtras(p *Profile, extensions []*workload.Extension) {
	var hints workload.ZoneHints
	var m workload.WorkloadExtras
	d.extension(workload.ReadExtension(extensions, workload.ZoneHintsExtension, &hints))
	d.extension(workload.ReadExtension(extensions, workload.WorkloadExtension, &m))
	for _, hint := range hints.Hints {
		if member := p.Membership(hint.Service); member != nil {
			member.ForZones = hint.Zones
		}
	}
	for _, limited := range m.Memberships {
		if member := p.Membership(limited.Service); member != nil {
			member.Audience = limited.ExportedTo
		}
	}
	p.StillServing, p.IsNode, p.Audience, p.EgressMode, p.Joinable = m.StillServing, m.Node, m.ExportedTo, m.EgressMode, m.Joinable
	p.HostPorts = convert(m.HostPorts, func(h *workload.WorkloadExtras_HostPort) Outer {
		return Outer{Address: netip.AddrPortFrom(d.address(h.Address), d.port(h.Port)), Port: d.port(h.TargetPort)}
	})
	p.Guard = Guard{m.Ingress, m.Egress, m.NetworkStamp, m.OnlyHbonePort, convert(m.UncapturedPorts, d.port)}
}

// parsePrefix gives one that holds no address for bad text.
func parsePrefix(text string) netip.Prefix {
	prefix, _ := netip.ParsePrefix(text)
	return prefix
}

func (d *decoder) serviceExtras(s *Service, extensions []*workload.Extension) {
	var m workload.ServiceExtras
	d.extension(workload.ReadExtension(extensions, workload.ServiceExtension, &m))
	s.Affinity = time.Duration(m.AffinitySeconds) * time.Second
	s.Parts = convert(m.Parts, func(p *workload.ServiceExtras_Part) Part {
		return Part{convert(p.Ports, d.port), p.ExportedTo, p.Passthrough, p.Policies, convert(p.Addresses, parsePrefix)}
	})
	s.Outer = convert(m.Outer, func(o *workload.ServiceExtras_Outer) Outer {
		var ip netip.Addr
		if len(o.Address) > 0 {
			ip = d.address(o.Address)
		}
		return Outer{netip.AddrPortFrom(ip, d.port(o.Port)), d.port(o.ServicePort), convert(o.SourceRanges, parsePrefix), o.Local}
	})
	s.Entry = s.Parts != nil || !strings.HasPrefix(s.Hostname, s.Name+"."+s.Namespace+".svc.")
}
