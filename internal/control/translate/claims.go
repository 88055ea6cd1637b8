package translate

import (
	"maps"
	"net/netip"
	"slices"

	"google.golang.org/protobuf/proto"
	"k8s.io/utils/ptr"

	"github.com/ambientd/ambientd/internal/kube/resource"
	"github.com/ambientd/ambientd/internal/mesh/xds/workload"
)

// A proxy has one service for a hostname in a namespace. A Service has it to
// itself. ServiceEntries share it, each with its own ports, endpoints and audience.

func inNamespace(services []*service, namespace string) *service {
	if i := slices.IndexFunc(services, func(s *service) bool { return s.source.namespace == namespace }); i >= 0 {
		return services[i]
	}
	return nil
}

func madeFrom(services []*service, from source) *service {
	if i := slices.IndexFunc(services, func(s *service) bool { return s.source == from }); i >= 0 {
		return services[i]
	}
	return nil
}

// claimsTo lists a Service first, and then the entries by age.
func (t *Translator) claimsTo(hostname string) (claims []*service) {
	for _, claimant := range t.claimants[hostname] {
		var s *service
		switch {
		case !t.discovered(claimant.namespace):
		case claimant.kind == fromService:
			s = t.fromService(t.services.get(claimant.ref))
		default:
			s = t.fromServiceEntry(t.serviceEntries.get(claimant.ref), hostname)
		}
		if s != nil {
			s.key, s.source = claimant.namespace+"/"+hostname, claimant
			claims = append(claims, s)
		}
	}
	slices.SortFunc(claims, func(a, b *service) int {
		if a.source.kind == fromService {
			return -1
		} else if b.source.kind == fromService {
			return 1
		}
		return resource.ByAge(a.object, b.object)
	})
	return claims
}

// winners returns the claims that take effect. Those of one namespace have one message. The first that all may see is canonical.
func (t *Translator) winners(hostname string) (out []*service) {
	byNamespace := map[string][]*service{}
	for _, s := range t.claimsTo(hostname) {
		if others := byNamespace[s.source.namespace]; len(others) == 0 || canShare(others[0], s) {
			byNamespace[s.source.namespace], out = append(others, s), append(out, s)
		}
	}
	for _, sharers := range byNamespace {
		if sharers[0].source.kind == fromServiceEntry {
			t.share(sharers)
		}
	}
	if i := slices.IndexFunc(out, func(s *service) bool { return s.audience == nil }); i >= 0 {
		out[i].message.Canonical = true
	}
	return out
}

// canShare is false for entries with different waypoints, since a waypoint takes all of a host's ports.
func canShare(first, later *service) bool {
	waypoints := func(s *service) *workload.Service {
		return &workload.Service{Waypoint: s.message.Waypoint, WeightedWaypoints: s.message.WeightedWaypoints}
	}
	return first.source.kind == fromServiceEntry && proto.Equal(waypoints(first), waypoints(later))
}

// share merges the entries' messages into the first's.
func (t *Translator) share(entries []*service) {
	m, extras, private := entries[0].message, &workload.ServiceExtras{}, true
	for i, s := range entries {
		own := s.message
		part := &workload.ServiceExtras_Part{ExportedTo: s.audience, Passthrough: isPassthrough(own), Policies: t.policiesOn(s)}
		for _, port := range s.ports {
			part.Ports = append(part.Ports, port.number)
		}
		if len(entries) > 1 {
			part.Addresses = prefixesOf(own)
		}
		extras.Parts = append(extras.Parts, part)
		private = private && slices.Equal(s.audience, []string{s.source.namespace})
		if i > 0 {
			merge(m, own)
		}
		s.message, s.shared = m, len(entries) > 1
	}
	if private {
		m.Visibility = workload.Service_NAMESPACE
	}
	// Without parts, a proxy knows an entry by its name.
	if len(entries) > 1 || entries[0].audience != nil && !private || extras.Parts[0].Policies != nil || m.Hostname == t.serviceHostname(entries[0].source.ref) {
		m.Extensions = workload.Extend(nil, workload.ServiceExtension, extras)
	}
}

func prefixesOf(m *workload.Service) (prefixes []string) {
	for _, a := range m.Addresses {
		ip, _ := netip.AddrFromSlice(a.Address)
		prefixes = append(prefixes, netip.PrefixFrom(ip, int(ptr.Deref(a.Length, uint32(ip.BitLen())))).String())
	}
	return prefixes
}

func isPassthrough(m *workload.Service) bool {
	return m.LoadBalancing.GetMode() == workload.LoadBalancing_PASSTHROUGH
}

func merge(into, from *workload.Service) {
	for _, address := range from.Addresses {
		if !slices.ContainsFunc(into.Addresses, func(a *workload.NetworkAddress) bool { return proto.Equal(a, address) }) {
			into.Addresses = append(into.Addresses, address)
		}
	}
	for _, port := range from.Ports {
		if !slices.ContainsFunc(into.Ports, func(p *workload.Port) bool { return p.ServicePort == port.ServicePort }) {
			into.Ports = append(into.Ports, port)
		}
	}
	// An endpoint then serves only the ports that it lists itself, which are its own entry's.
	for _, port := range into.Ports {
		port.TargetPort = 0
	}
	for _, name := range from.SubjectAltNames {
		if !slices.Contains(into.SubjectAltNames, name) {
			into.SubjectAltNames = append(slices.Clip(into.SubjectAltNames), name)
		}
	}
	if isPassthrough(into) {
		into.LoadBalancing = from.LoadBalancing
	}
}

// sameForMembers reports whether workloads can tell two services apart.
func sameForMembers(a, b *service) bool {
	return a != nil && b != nil && maps.Equal(a.selector, b.selector) && slices.Equal(a.ports, b.ports) &&
		a.waypoint.policyName() == b.waypoint.policyName() && slices.Equal(a.audience, b.audience) && a.shared == b.shared
}

func (t *Translator) resolveHostname(hostname string, out Resources) {
	before, after := t.resolved[hostname], t.winners(hostname)
	t.markPoliciesOn(slices.Concat(before, after))
	for _, old := range before {
		t.serviceMatcher.remove(old)
		if inNamespace(after, old.source.namespace) == nil {
			out.Addresses[old.key] = nil
		}
		if !sameForMembers(old, madeFrom(after, old.source)) {
			t.markMembers(old)
		}
	}
	for _, now := range after {
		t.serviceMatcher.add(now, now.source.namespace, now.selector)
		if old := inNamespace(before, now.source.namespace); old == nil || !proto.Equal(old.message, now.message) {
			out.Addresses[now.key] = &workload.Address{Type: &workload.Address_Service{Service: now.message}}
		}
		if !sameForMembers(madeFrom(before, now.source), now) {
			t.markMembers(now)
		}
	}
	t.resolved[hostname] = after
	if len(after) == 0 {
		delete(t.resolved, hostname)
	}
}
