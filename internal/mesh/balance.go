package mesh

import (
	"net/netip"
	"slices"
	"sync/atomic"

	"github.com/ambientd/ambientd/internal/mesh/xds/workload"
)

// maxCachedPools bounds the pools kept for one service. A node's pods share a
// Placement, so a service needs about one pool for each port in use.
const maxCachedPools = 32

// endpointSet is the workloads that list one service. It is replaced when any
// of them changes, which also drops its pools and its roster.
type endpointSet struct {
	service string
	members []*Workload
	pools   atomic.Pointer[[]*pool]
	roster  atomic.Pointer[Roster]
}

// poolKey is all that the choice of candidates depends on, besides the members.
type poolKey struct {
	service  *Service
	client   *Placement
	port     uint16
	waypoint bool
	// anyNode lifts internalTrafficPolicy. onlyNode, if set, is the endpoints' node.
	anyNode  bool
	onlyNode string
	// namespace is the client's, if the service has Parts.
	namespace string
}

// pool is the candidates for one kind of connection. Building it reads every
// endpoint, so it is cached, and a connection then pays for a binary search.
type pool struct {
	poolKey
	members []*Workload
	weights weights
}

func (set *endpointSet) cachedPool(key poolKey) *pool {
	var cached []*pool
	if p := set.pools.Load(); p != nil {
		cached = *p
	}
	for _, p := range cached {
		if p.poolKey == key {
			return p
		}
	}
	// Two readers may race here. The loser's pool is just built again later.
	p := newPool(key, set.members)
	next := append([]*pool{p}, cached[:min(len(cached), maxCachedPools-1)]...)
	set.pools.Store(&next)
	return p
}

// newPool takes terminating endpoints only if no other is ready, as kube-proxy does.
func newPool(key poolKey, endpoints []*Workload) *pool {
	p := &pool{poolKey: key, members: key.nearest(endpoints, key.service.Serves)}
	if len(p.members) == 0 {
		p.members = key.nearest(endpoints, func(w *Workload) bool { return w.StillServing })
	}
	if key.service.Mode == workload.LoadBalancing_UNSPECIFIED_MODE {
		p.followZoneHints()
	}
	p.weights = make(weights, 0, len(p.members))
	for _, w := range p.members {
		p.weights = p.weights.add(w.Capacity)
	}
	return p
}

func (k poolKey) nearest(endpoints []*Workload, serves func(*Workload) bool) (members []*Workload) {
	best := 0
	for _, w := range endpoints {
		if !serves(w) || !k.usable(w) {
			continue
		}
		switch rank := k.rank(w); {
		case rank > best:
			best, members = rank, append(members[:0], w)
		case rank == best:
			members = append(members, w)
		}
	}
	return members
}

func (k poolKey) usable(w *Workload) bool {
	if w.Capacity == 0 || k.onlyNode != "" && w.Node != k.onlyNode || k.targetPort(w) == 0 || !w.Membership(k.service.Key).Audience.Includes(k.namespace) {
		return false
	}
	return w.Network != k.client.Network && w.NetworkGateway != nil ||
		w.Hostname() != "" || w.addressFor(netip.Addr{}, k.service.Families).IsValid()
}

// targetPort returns the port to dial on w, or 0 if it has none.
func (k poolKey) targetPort(w *Workload) uint16 {
	port := k.service.TargetPort(w, k.port)
	if port == 0 && k.waypoint && w.AppTunnel != nil && w.AppTunnel.Port != 0 {
		// A sandwiched waypoint's service need not list the HBONE port,
		// because the node proxy answers there.
		return k.port
	}
	return port
}

// rank is higher for a closer endpoint, and negative for one that is ruled out.
func (k poolKey) rank(w *Workload) int {
	scopes := k.service.Preferences
	switch k.service.Mode {
	case workload.LoadBalancing_STRICT:
		if !k.anyNode && sharedScopes(k.client, w.Placement, scopes) < len(scopes) {
			return -1
		}
	case workload.LoadBalancing_FAILOVER:
		if len(scopes) == 0 || scopes[0] != workload.LoadBalancing_NETWORK {
			return sharedScopes(k.client, w.Placement, scopes)
		}
		// Remote endpoints come last, but are still ranked among themselves.
		rank := sharedScopes(k.client, w.Placement, scopes[1:])
		if w.Network == k.client.Network {
			rank += len(scopes)
		}
		return rank
	}
	return 0
}

// sharedScopes counts the leading scopes on which two placements are equal.
func sharedScopes(a, b *Placement, scopes []workload.LoadBalancing_Scope) int {
	for i, scope := range scopes {
		if a.in(scope) != b.in(scope) {
			return i
		}
	}
	return len(scopes)
}

func (p *Placement) in(scope workload.LoadBalancing_Scope) string {
	switch scope {
	case workload.LoadBalancing_REGION:
		return p.Region
	case workload.LoadBalancing_ZONE:
		return p.Zone
	case workload.LoadBalancing_SUBZONE:
		return p.Subzone
	case workload.LoadBalancing_NODE:
		return p.Node
	case workload.LoadBalancing_CLUSTER:
		return p.Cluster
	}
	return p.Network
}

// followZoneHints has kube-proxy's safeguards: hints count only if every
// candidate has some, and at least one is for the client's zone.
func (p *pool) followZoneHints() {
	var hinted []*Workload
	for _, w := range p.members {
		zones := w.Membership(p.service.Key).ForZones
		if len(zones) == 0 {
			return
		}
		if slices.Contains(zones, p.client.Zone) {
			hinted = append(hinted, w)
		}
	}
	if len(hinted) > 0 {
		p.members = hinted
	}
}
