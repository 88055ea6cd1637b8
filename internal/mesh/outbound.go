package mesh

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strconv"

	"github.com/ambientd/ambientd/internal/mesh/xds/workload"
	"github.com/ambientd/ambientd/internal/sys/wellknown"
)

// router decides one outbound connection.
type router struct {
	*Snapshot
	Outbound
	choices *odometer
	// nested says that Destination is already some route's next hop.
	nested bool
}

// hop is a workload and port, with the service that it was chosen from, if any.
type hop struct {
	workload *Workload
	port     uint16
	service  *Service
	// like is an address whose family is preferred.
	like netip.Addr
	// others says that the service has more endpoints.
	others bool
}

func (r *router) route(opts Options) (Route, error) {
	r.Destination, r.SourceIP = plainPort(r.Destination), plain(r.SourceIP)
	dst := r.Destination
	if dst.Addr().IsLoopback() && opts.proxyPort(dst.Port()) {
		return Route{}, fmt.Errorf("%s: %w", dst, ErrProxyPort)
	}
	if route, err := r.viaOuter(); !errors.Is(err, errNotOuter) {
		return route, err
	}
	return r.toAddress(opts)
}

func (r *router) toAddress(opts Options) (Route, error) {
	dst := r.Destination
	owner, w := r.lookup(r.Source.Network, dst.Addr(), contest{client: r.Source.Namespace, port: dst.Port()})
	svc, balanced := owner, owner != nil && owner.Mode != workload.LoadBalancing_PASSTHROUGH
	if owner != nil && owner.Entry {
		svc, balanced = r.forPort(owner), false
	}
	if svc != nil && svc.Entry {
		_, balanced = svc.declares(r.Source.Namespace, dst.Port())
	}
	switch {
	// Where a VIP is also its endpoint's address, the waypoint's own
	// connection to the endpoint must not come back to the waypoint.
	case svc != nil && len(svc.waypoints) > 0 && (w == nil || !slices.ContainsFunc(svc.waypoints, r.comesFrom)):
		return r.viaServiceWaypoint(svc)
	case w != nil && w.Waypoint != nil && !r.comesFrom(w.Waypoint):
		return r.viaWaypoint(w.Waypoint, svc)
	case balanced:
		return r.toEndpoint(poolKey{service: svc, client: r.Source.Placement, port: dst.Port()})
	case w != nil && r.tried(w), w == nil && len(r.Tried) > 0:
		return Route{}, fmt.Errorf("%s: %w", dst, ErrNoEndpoint)
	case w != nil:
		return r.direct(hop{workload: w, port: dst.Port(), like: dst.Addr()}, svc)
	case svc == nil && opts.RefuseUnknown && owner != nil:
		return Route{}, fmt.Errorf("%s:%d: %w", owner.Hostname, dst.Port(), ErrUnknownPort)
	case svc == nil && opts.RefuseUnknown:
		return Route{}, fmt.Errorf("%s: %w", dst, ErrUnknownDestination)
	case owner != nil && owner.Mode != workload.LoadBalancing_PASSTHROUGH && IsVirtual(dst.Addr()):
		return r.toName(owner, svc)
	case svc == nil:
		svc = r.named()
	}
	return Route{Protocol: TCP, NextHop: dst, TargetPort: dst.Port(), Service: svc}, nil
}

func (r *router) toEndpoint(key poolKey) (Route, error) {
	svc := key.service
	h, err := r.balance(key)
	if err != nil {
		return Route{}, err
	}
	if h.workload.Network != r.Source.Network {
		return r.viaNetworkGateway(h, svc)
	}
	route, err := r.direct(h, svc)
	if svc.Affinity > 0 {
		route.SessionPort = key.port
	}
	return route, err
}

func (r *router) direct(h hop, addressed *Service) (Route, error) {
	route := Route{Protocol: TCP, Service: addressed, TargetPort: h.port}
	if h.workload.HBONE {
		route.Protocol, h.port = HBONE, wellknown.HBONEPort
	}
	return r.complete(h, route)
}

// complete makes h the route's next hop.
func (r *router) complete(h hop, route Route) (Route, error) {
	w := h.workload
	route.Workload, route.Chosen, route.NextHop = w, w, netip.AddrPortFrom(netip.Addr{}, h.port)
	route.Retry = route.Retry || h.others
	var families Families
	var extra []string
	if h.service != nil {
		families, extra = h.service.Families, h.service.SubjectAltNames
	}
	switch {
	case route.Protocol == TCP:
	case len(extra) == 0:
		route.Identities = w.identities[:]
	case slices.Contains(extra, w.Identity):
		route.Identities = extra
	default:
		route.Identities = slices.Concat(w.identities[:], extra)
	}
	if ip := w.addressFor(h.like, families); ip.IsValid() {
		return r.resolved(route, ip)
	}
	route.Resolve = w.Hostname()
	if route.Resolve == "" {
		return Route{}, fmt.Errorf("workload %s: %w", w, ErrNoAddress)
	}
	return route, nil
}

func (r *router) viaServiceWaypoint(svc *Service) (Route, error) {
	first := r.choices.choose(svc.waypointWeights)
	route, err := r.viaWaypoint(svc.waypoints[first], svc)
	// A first attempt keeps to the weights. A retry takes whatever is left.
	for i := 1; err != nil && len(r.Tried) > 0 && i < len(svc.waypoints); i++ {
		route, err = r.viaWaypoint(svc.waypoints[(first+i)%len(svc.waypoints)], svc)
	}
	route.Retry = route.Retry || err == nil && len(svc.waypoints) > 1
	return route, err
}

func (r *router) viaWaypoint(waypoint *Gateway, addressed *Service) (Route, error) {
	h, err := r.resolve(waypoint, true)
	if err != nil {
		return Route{}, fmt.Errorf("waypoint %s: %w", waypoint, err)
	}
	if addressed != nil && h.workload.Network != r.Source.Network {
		route, err := r.viaNetworkGateway(h, addressed)
		route.Waypoint = err == nil
		return route, err
	}
	return r.complete(h, Route{Protocol: HBONE, Authority: r.Destination.String(), Service: addressed, Waypoint: true})
}

func (r *router) viaNetworkGateway(remote hop, addressed *Service) (Route, error) {
	gateway := remote.workload.NetworkGateway
	if gateway == nil {
		return Route{}, fmt.Errorf("workload %s: %w", remote.workload, ErrNoNetworkGateway)
	}
	h, err := r.resolve(gateway, false)
	if err != nil {
		return Route{}, fmt.Errorf("network gateway %s: %w", gateway, err)
	}
	route := Route{
		Protocol:  DoubleHBONE,
		Authority: addressed.Hostname + ":" + strconv.Itoa(int(r.Destination.Port())),
		Service:   addressed,
		Remote:    remote.workload,
		Retry:     remote.others,
	}
	if remote.service != nil {
		// The gateway picks the real endpoint, so only the service can say who it may be.
		route.InnerIdentities = remote.service.SubjectAltNames
	}
	return r.complete(h, route)
}

// lookupGateway returns the service, or else the workload, that g names.
func (s *Snapshot) lookupGateway(g *Gateway, clientNamespace string) (*Service, *Workload) {
	if g.Address.IsValid() {
		svc, w := s.Lookup(g.Network, g.Address, clientNamespace)
		if svc != nil && svc.Mode != workload.LoadBalancing_PASSTHROUGH {
			return svc, nil
		}
		return nil, w
	}
	if svc := s.serviceIn(g.Namespace, g.Hostname); svc != nil {
		return svc, nil
	}
	return nil, s.workloadWithHostname(g.Namespace, g.Hostname)
}

// isInstance reports whether w, using ip, is an instance of the gateway.
func (s *Snapshot) isInstance(g *Gateway, w *Workload, ip netip.Addr) bool {
	svc, instance := s.lookupGateway(g, "")
	if svc != nil {
		return w.Membership(svc.Key) != nil && w.HasAddress(ip)
	}
	return instance != nil && instance.Identity == w.Identity && instance.HasAddress(ip)
}

func (r *router) comesFrom(waypoint *Gateway) bool {
	return r.isInstance(waypoint, r.Source, r.SourceIP)
}

func (r *router) resolve(g *Gateway, waypoint bool) (h hop, err error) {
	switch svc, w := r.lookupGateway(g, r.Source.Namespace); {
	case svc != nil:
		h, err = r.balance(poolKey{service: svc, client: r.Source.Placement, port: g.Port, waypoint: waypoint})
	case w == nil:
		err = ErrUnknownGateway
	case r.tried(w):
		err = ErrNoEndpoint
	default:
		h = hop{workload: w, port: g.Port, like: r.Destination.Addr()}
	}
	if g.Address.IsValid() {
		h.like = g.Address
	}
	return h, err
}

func (r *router) balance(key poolKey) (hop, error) {
	svc, port := key.service, key.port
	if _, ok := svc.Ports.Target(port); !ok && !key.waypoint {
		return hop{}, fmt.Errorf("%s:%d: %w", svc.Hostname, port, ErrUnknownPort)
	}
	p := r.pool(key)
	if p == nil || len(p.members) == 0 {
		return hop{}, fmt.Errorf("%s:%d: %w", svc.Hostname, port, ErrNoEndpoint)
	}
	var w *Workload
	if svc.Affinity > 0 && r.Sessions != nil {
		w = r.Workload(r.Sessions.Endpoint(svc, port))
	}
	// An entry with a UDP port has its endpoints' addresses beside its allocated one, and each still means that endpoint.
	if dialled := r.Destination.Addr(); svc.Entry && !IsVirtual(dialled) && slices.ContainsFunc(svc.VIPs, func(vip VIP) bool { return IsVirtual(vip.Prefix.Addr()) }) {
		if i := slices.IndexFunc(p.members, func(m *Workload) bool { return m.HasAddress(dialled) }); i >= 0 {
			w = p.members[i]
		}
	}
	if w == nil || !slices.Contains(p.members, w) {
		w = p.members[r.choices.choose(p.weights)]
	}
	return hop{workload: w, port: key.targetPort(w), service: svc, like: r.Destination.Addr(), others: len(r.Endpoints(svc)) > 1}, nil
}

// pool returns nil for a service with no endpoints.
func (r *router) pool(key poolKey) *pool {
	if key.service.Parts != nil {
		key.namespace = r.Source.Namespace
	}
	switch set := r.endpointSet(key.service.Key); {
	case set == nil:
		return nil
	case len(r.Tried) == 0:
		return set.cachedPool(key)
	default:
		return newPool(key, slices.DeleteFunc(slices.Clone(set.members), r.exhausted))
	}
}

// tried compares UIDs, because an earlier attempt may have used another snapshot.
func (r *router) tried(w *Workload) bool {
	return slices.ContainsFunc(r.Tried, func(t *Workload) bool { return t != nil && t.UID() == w.UID() })
}

// exhausted reports whether every next hop towards an endpoint has been tried.
func (r *router) exhausted(w *Workload) bool {
	if r.tried(w) {
		return true
	}
	if w.Network == r.Source.Network || w.NetworkGateway == nil {
		return false
	}
	svc, gateway := r.lookupGateway(w.NetworkGateway, r.Source.Namespace)
	if svc == nil {
		return gateway == nil || r.tried(gateway)
	}
	return !slices.ContainsFunc(r.Endpoints(svc), func(g *Workload) bool { return svc.Serves(g) && !r.tried(g) })
}
