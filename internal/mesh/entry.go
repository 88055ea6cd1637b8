package mesh

import (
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
	namespace, port := r.Source.Namespace, r.Destination.Port()
	if declared, _ := entry.declares(namespace, port); declared || len(entry.waypoints) > 0 || entry.Mode == workload.LoadBalancing_PASSTHROUGH {
		return entry
	}
	if !IsVirtual(r.Destination.Addr()) {
		return nil
	}
	// The address stands for the name, to which another namespace's entry may add the port.
	other := r.ServiceNamed(entry.Hostname, namespace, "", func(s *Service) bool {
		declared, _ := s.declares(namespace, port)
		return declared
	})
	if other != nil && len(other.waypoints) > 0 {
		r.Destination = netip.AddrPortFrom(other.vipLike(r.Destination.Addr()), port)
	}
	return other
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
		if svc.Hostname != hostname || !svc.visibleTo(namespace) {
			continue
		}
		endpoints := s.Endpoints(svc)
		elsewhere := func(w *Workload) bool {
			m := w.Membership(svc.Key)
			return m.Audience.Includes(namespace) && (w.HBONE || w.Hostname() != hostname || slices.ContainsFunc(m.Ports, func(p Port) bool { return p.Target != p.Service }))
		}
		hasOwnAddress := slices.ContainsFunc(svc.VIPs, VIP.isReal)
		if len(endpoints) == 0 || len(svc.waypoints) > 0 || hasOwnAddress || slices.ContainsFunc(endpoints, elsewhere) {
			return false
		}
	}
	return true
}
