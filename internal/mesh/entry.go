package mesh

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"github.com/ambientd/ambientd/internal/mesh/xds/workload"
)

// A ServiceEntry adds the ports that it declares, for the namespaces that see
// it. Any other connection goes where it would have gone without the entry.

// AllocationRanges are where control, like istiod, finds addresses for entries that have none.
var AllocationRanges = []netip.Prefix{netip.MustParsePrefix("240.240.0.0/16"), netip.MustParsePrefix("2001:2::/48")}

// IsVirtual reports whether an address can only stand for a name.
func IsVirtual(ip netip.Addr) bool {
	return slices.ContainsFunc(AllocationRanges, func(p netip.Prefix) bool { return p.Contains(ip) })
}

func (s *Service) visibleTo(namespace string) bool {
	if s.Private && namespace != "" && namespace != s.Namespace {
		return false
	}
	return s.Parts == nil || slices.ContainsFunc(s.Parts, func(p Part) bool { return p.Audience.Includes(namespace) })
}

// hides reports whether an address comes only from entries that a namespace does not see.
func (s *Service) hides(vip VIP, namespace string) (hidden bool) {
	for _, p := range s.Parts {
		if slices.ContainsFunc(p.Addresses, func(own netip.Prefix) bool { return own.Masked() == vip.Prefix }) {
			if p.Audience.Includes(namespace) {
				return false
			}
			hidden = true
		}
	}
	return hidden
}

// SeenBy returns those of the service's VIPs or CIDRs that a namespace sees. The result may be shared.
func (s *Service) SeenBy(namespace string, addresses []VIP) []VIP {
	if len(s.Parts) < 2 {
		return addresses
	}
	return slices.DeleteFunc(slices.Clone(addresses), func(vip VIP) bool { return s.hides(vip, namespace) })
}

// declares reports whether a namespace sees a port of the service, and whether its connections are balanced.
func (s *Service) declares(namespace string, port uint16) (declared, balanced bool) {
	if s.Parts == nil {
		_, declared = s.Ports.Target(port)
		return declared, declared && s.Mode != workload.LoadBalancing_PASSTHROUGH
	}
	for _, p := range s.Parts {
		if p.Audience.Includes(namespace) && slices.Contains(p.Ports, port) {
			declared, balanced = true, balanced || !p.Passthrough
		}
	}
	return declared, balanced
}

// forPort returns the service that takes a connection to one of an entry's addresses, or nil if none does.
func (r *router) forPort(entry *Service) *Service {
	namespace, ip, port := r.Source.Namespace, r.Destination.Addr(), r.Destination.Port()
	var taker *Service
	switch declared, _ := entry.declares(namespace, port); {
	case len(entry.waypoints) > 0:
		return entry
	case !declared:
		taker = r.sharerWithPort()
	case IsVirtual(ip) && r.Answering(entry.Hostname, namespace, "") == entry:
		taker = r.withPort(entry.Hostname) // An entry that has given way in DNS keeps its rank here.
	default:
		return entry
	}
	switch {
	case taker == nil && entry.Mode == workload.LoadBalancing_PASSTHROUGH:
		return entry
	case taker != nil && len(taker.waypoints) > 0:
		r.Destination = netip.AddrPortFrom(taker.vipLike(ip), port)
	}
	return taker
}

// withPort returns the service that has the destination's port for a host, whose name the destination's address stands for.
func (r *router) withPort(hostname string) *Service {
	namespace, ip := r.Source.Namespace, r.Destination.Addr()
	return r.ServiceNamed(hostname, namespace, "", func(s *Service) bool {
		// A waypoint knows a service by its address.
		return s.hasPort(namespace, r.Destination.Port()) && (s.Entry || IsVirtual(ip)) && (len(s.waypoints) == 0 || s.vipLike(ip).IsValid())
	})
}

// sharerWithPort returns another namespace's entry that adds the port to any of the hosts at the destination's address.
func (r *router) sharerWithPort() (best *Service) {
	namespace, vip := r.Source.Namespace, hostVIP(r.Source.Network, r.Destination.Addr())
	for entry := range r.servicesByVIP.find(r.hashVIP(vip)) {
		if !slices.Contains(entry.SeenBy(namespace, entry.VIPs), vip) || !entry.visibleTo(namespace) {
			continue
		}
		if vip.isReal() && r.Answering(entry.Hostname, namespace, "") != entry { // DNS does not give it.
			continue
		}
		if other := r.withPort(entry.Hostname); other != nil && (best == nil || other.Key < best.Key) {
			best = other
		}
	}
	return best
}

// Answering returns the service whose addresses DNS gives a namespace for a hostname. An entry that has none gives way
// to one with an allocated address, whose ports could not be reached otherwise. Its own still lead to the host from there.
func (s *Snapshot) Answering(hostname, namespace, preferred string) *Service {
	first := s.ServiceNamed(hostname, namespace, preferred, nil)
	if first == nil || !first.Entry || len(first.waypoints) > 0 || len(first.SeenBy(namespace, first.VIPs)) > 0 {
		return first
	}
	return cmp.Or(s.ServiceNamed(hostname, namespace, preferred, func(other *Service) bool {
		vips := other.SeenBy(namespace, other.VIPs)
		return other.Entry && len(other.waypoints) == 0 && len(vips) > 0 && !slices.ContainsFunc(vips, VIP.isReal)
	}), first)
}

// toName reaches the host whose name the mesh has answered with a virtual address.
func (r *router) toName(entry, declaredBy *Service) (Route, error) {
	port := r.Destination.Port()
	if strings.HasPrefix(entry.Hostname, "*") || len(r.Tried) > 0 {
		return Route{}, fmt.Errorf("%s:%d: %w", entry.Hostname, port, ErrUnknownPort)
	}
	return Route{Protocol: TCP, Resolve: entry.Hostname, NextHop: netip.AddrPortFrom(netip.Addr{}, port), TargetPort: port, Service: declaredBy}, nil
}

// named returns the entry for whose host the client has been given the destination's address, if it declares the port.
func (r *router) named() *Service {
	for _, name := range r.Names {
		if entry := r.entryNamed(name.Host); entry != nil {
			return entry
		}
	}
	return nil
}

// OnlyNames reports whether the entries for a host send a namespace's connections just where DNS would.
func (s *Snapshot) OnlyNames(hostname, namespace string) bool {
	for svc := range s.servicesByHost.find(hashOf(s.seed, hostname)) {
		// An entry with no address has no say in where they go.
		if svc.Hostname == hostname && svc.visibleTo(namespace) && len(svc.SeenBy(namespace, svc.VIPs)) > 0 && !s.onlyNames(svc, namespace) {
			return false
		}
	}
	return true
}

func (s *Snapshot) onlyNames(entry *Service, namespace string) (only bool) {
	for _, w := range s.Endpoints(entry) {
		m := w.Membership(entry.Key)
		if !m.Audience.Includes(namespace) {
			continue
		}
		if w.HBONE || w.Hostname() != entry.Hostname || slices.ContainsFunc(m.Ports, func(p Port) bool { return p.Target != p.Service }) {
			return false
		}
		only = true
	}
	return only && len(entry.waypoints) == 0 && !slices.ContainsFunc(entry.SeenBy(namespace, entry.VIPs), VIP.isReal)
}
