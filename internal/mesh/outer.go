package mesh

import (
	"errors"
	"net/netip"
	"slices"
)

// A client that dials a node port, an external IP, a load balancer or a host
// port is sent to a pod by NAT on some node, in plaintext. If that pod is
// enrolled, the proxy goes there itself instead, by tunnel.

// errNotOuter leaves a connection to the usual route.
var errNotOuter = errors.New("the address leads to no enrolled pod by NAT")

func (r *router) viaOuter() (Route, error) {
	dst := r.Destination
	svc, pod, outer := r.Inside(r.SourceIP, dst)
	if pod != nil && pod.Network == r.Source.Network {
		return r.instead(netip.AddrPortFrom(pod.addressFor(dst.Addr(), 0), outer.Port)).toAddress(Options{})
	}
	if svc == nil || r.isClusterAddress(dst.Addr()) {
		return Route{}, errNotOuter
	}
	// Under kube-proxy neither traffic policy limits a pod that comes this way, unless it has gone to another node.
	key := poolKey{service: svc, client: r.Source.Placement, port: outer.Port, anyNode: true}
	if node := r.nodeAt(dst.Addr()); outer.Local && node != nil && node.Node != r.Source.Node {
		key.onlyNode = node.Node
	}
	inside := r.instead(netip.AddrPortFrom(svc.vipLike(dst.Addr()), outer.Port))
	if len(svc.waypoints) > 0 {
		return inside.viaServiceWaypoint(svc)
	}
	if p := r.pool(key); len(r.Tried) == 0 && (p == nil || !slices.ContainsFunc(p.members, r.isEnrolled)) {
		return Route{}, errNotOuter
	}
	return inside.toEndpoint(key)
}

// isClusterAddress keeps an external IP, which anyone may write, from taking over a pod or a Service.
func (r *router) isClusterAddress(ip netip.Addr) bool {
	svc, w := r.Lookup(r.Source.Network, ip, "")
	return svc != nil && !svc.Entry || w != nil && w.isPod()
}

// beyond follows a plain next hop that kube-proxy would lead on to a pod.
func (r *router) beyond(hop netip.AddrPort) (Route, error) {
	further := r.instead(hop)
	further.Tried, further.nested = nil, true
	route, err := further.viaOuter()
	if !errors.Is(err, errNotOuter) {
		return route, err
	}
	if svc, _ := r.Lookup(r.Source.Network, hop.Addr(), r.Source.Namespace); svc == nil || svc.Entry {
		return Route{}, errNotOuter
	}
	return further.toAddress(Options{})
}

func (r *router) instead(destination netip.AddrPort) *router {
	other := *r
	other.Destination = destination
	return &other
}

// serviceAt returns the service with that outer address.
func (r *router) serviceAt(address netip.AddrPort) (best *Service, outer Outer) {
	admits := func(sources netip.Prefix) bool { return sources.Contains(r.SourceIP) }
	for svc := range r.servicesByOuter.find(hashOf(r.seed, address)) {
		i := slices.IndexFunc(svc.Outer, func(o Outer) bool {
			return o.Address == address && (o.SourceRanges == nil || slices.ContainsFunc(o.SourceRanges, admits))
		})
		if i >= 0 && svc.vipLike(r.Destination.Addr()).IsValid() && (best == nil || svc.Key < best.Key) {
			best, outer = svc, svc.Outer[i]
		}
	}
	return best, outer
}

// Inside returns where NAT on a node takes a client's connection: to a service's port, or to an enrolled pod's.
// Both are nil for any other destination.
func (s *Snapshot) Inside(client netip.Addr, dst netip.AddrPort) (svc *Service, pod *Workload, outer Outer) {
	for w := range s.workloadsByHostPort.find(hashOf(s.seed, dst)) {
		if i := slices.IndexFunc(w.HostPorts, func(o Outer) bool { return o.Address == dst }); i >= 0 && w.HBONE {
			return nil, w, w.HostPorts[i]
		}
	}
	r := router{Snapshot: s, Outbound: Outbound{SourceIP: client, Destination: dst}}
	if svc, outer = r.serviceAt(dst); svc == nil && s.nodeAt(dst.Addr()) != nil {
		svc, outer = r.serviceAt(netip.AddrPortFrom(netip.Addr{}, dst.Port()))
	}
	return svc, nil, outer
}

func (s *Snapshot) nodeAt(ip netip.Addr) *Workload {
	for w := range s.nodesByIP.find(hashOf(s.seed, ip.As16())) {
		if w.HasAddress(ip) {
			return w
		}
	}
	return nil
}

// vipLike returns a VIP of ip's family, if there is one.
func (s *Service) vipLike(ip netip.Addr) netip.Addr {
	for _, vip := range s.VIPs {
		if vip.Prefix.Addr().Is4() == ip.Is4() {
			return vip.Prefix.Addr()
		}
	}
	return netip.Addr{}
}

// isEnrolled also knows an endpoint that is merely the address of an enrolled pod.
func (s *Snapshot) isEnrolled(w *Workload) bool {
	for ip := range w.Addresses() {
		if owner := s.WorkloadAt(w.Network, ip); owner != nil && owner.HBONE {
			return true
		}
	}
	return w.HBONE
}
