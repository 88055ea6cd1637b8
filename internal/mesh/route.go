package mesh

import (
	"errors"
	"net/netip"

	"github.com/ambientd/ambientd/internal/sys/wellknown"
)

// The reasons for which Route, Accept and AcceptPlaintext refuse a connection.
var (
	ErrProxyPort          = errors.New("the port belongs to the proxy")
	ErrUnknownDestination = errors.New("the destination is not in the mesh, and unknown destinations are refused")
	ErrUnknownService     = errors.New("unknown service")
	ErrUnknownPort        = errors.New("unknown service port")
	ErrUnknownGateway     = errors.New("no such service or workload")
	ErrNoEndpoint         = errors.New("no healthy upstream")
	ErrNoAddress          = errors.New("no usable address")
	ErrNoNetworkGateway   = errors.New("the endpoint's network has no gateway")
	ErrBadAuthority       = errors.New("the authority is not host:port")
	ErrWrongPort          = errors.New("a tunnel to an application's port reaches no other")
	ErrWrongDestination   = errors.New("the address is neither this pod's nor one that it is a waypoint for")
)

// Options are a proxy's settings that affect decisions.
type Options struct {
	// RefuseUnknown refuses a destination that is no service and no workload.
	RefuseUnknown bool
	// SOCKS5 says that the proxy also listens on SOCKS5Port.
	SOCKS5 bool
	// AppTunnelFromPodIP sends PROXY protocol connections to the pod's
	// address instead of loopback.
	AppTunnelFromPodIP bool
}

func (o Options) proxyPort(port uint16) bool {
	return port == wellknown.OutboundPort || port == wellknown.InboundPort || port == wellknown.HBONEPort || o.SOCKS5 && port == wellknown.SOCKS5Port
}

// Protocol is how bytes reach the next hop.
type Protocol uint8

// The protocols.
const (
	TCP Protocol = iota
	HBONE
	// DoubleHBONE is a tunnel to the destination inside a tunnel to its network's gateway.
	DoubleHBONE
)

// String returns the protocol's name in a config dump.
func (p Protocol) String() string { return [...]string{"TCP", "HBONE", "DOUBLEHBONE"}[p] }

// Outbound is a connection that a local workload makes.
type Outbound struct {
	Source *Workload
	// SourceIP is the address that it comes from.
	SourceIP    netip.Addr
	Destination netip.AddrPort
	// Tried holds the Chosen of each route that has already failed.
	Tried []*Workload
	// Names are those for which DNS has given the client the destination's address, the latest first.
	Names []Name
	// Sessions may be nil.
	Sessions Sessions
}

// Sessions is what a proxy remembers of a client's affinities.
type Sessions interface {
	// Endpoint returns the UID of the endpoint that has its session with a port of a service, or "".
	Endpoint(svc *Service, port uint16) string
}

// Route is where an outbound connection goes. Its slices are shared.
type Route struct {
	Protocol Protocol
	// NextHop is the address to dial.
	NextHop netip.AddrPort
	// Resolve, if set, is the next hop's hostname. NextHop and Authority are
	// then incomplete until Snapshot.Resolved is called.
	Resolve string
	// Authority is the target of the CONNECT request, or of both of them.
	Authority string
	// Identities are those of which the next hop must have one.
	Identities []string
	// InnerIdentities are the same for the inner tunnel of DoubleHBONE.
	InnerIdentities []string

	// Workload is the next hop: an endpoint, a waypoint or a network gateway.
	// It is nil if the mesh does not know the destination.
	Workload *Workload
	// Chosen is Workload, or the endpoint that merely has Workload's address.
	Chosen *Workload
	// Remote is the endpoint or waypoint behind the gateway of DoubleHBONE.
	Remote *Workload
	// Service is the service that was addressed, if any.
	Service *Service
	// Waypoint says that the connection goes through a waypoint.
	Waypoint bool
	// TargetPort is the application's port, if Workload is the final destination.
	TargetPort uint16
	// SessionPort is the service's port, if the client is to stay with Chosen.
	SessionPort uint16
	// Retry says that another next hop may exist if this one fails.
	Retry bool
}

// Resolved completes a connection's route with its next hop's address. Whatever has led there, an enrolled pod gets a tunnel.
func (s *Snapshot) Resolved(c Outbound, route Route, ip netip.Addr) (Route, error) {
	r := router{Snapshot: s, Outbound: c}
	return r.resolved(route, ip)
}

func (r *router) resolved(route Route, ip netip.Addr) (Route, error) {
	route = r.at(r.Source, route, ip)
	if route.Protocol != TCP || r.nested || route.Workload != nil && route.Workload.isPod() {
		return route, nil
	}
	further, err := r.beyond(route.NextHop)
	if errors.Is(err, errNotOuter) || err == nil && (further.Protocol == TCP || further.Resolve != "") {
		return route, nil
	}
	further.Chosen, further.Retry, further.SessionPort = route.Chosen, route.Retry, 0
	return further, err
}

func (s *Snapshot) at(source *Workload, r Route, ip netip.Addr) Route {
	ip, port := plain(ip), r.NextHop.Port()
	if r.Protocol != DoubleHBONE && !r.Waypoint {
		if r.Workload == nil || !r.Workload.isPod() {
			r.takeOwner(s.workloadSeenAt(source.Network, ip, source.Namespace))
		}
		if r.Protocol == HBONE {
			r.Authority, port = netip.AddrPortFrom(ip, r.TargetPort).String(), wellknown.HBONEPort
		}
		if r.Protocol == HBONE && NeedsAppPort(source, r.Workload) && MayUseAppPort(source, r.Workload, r.TargetPort) {
			port = r.TargetPort
		}
	}
	r.Resolve, r.NextHop = "", netip.AddrPortFrom(ip, port)
	return r
}

// takeOwner makes the workload that has the next hop's address the next hop, if it is enrolled.
func (r *Route) takeOwner(owner *Workload) {
	if owner == nil || !owner.HBONE || owner == r.Workload {
		return
	}
	if r.Protocol == TCP {
		r.Protocol, r.Identities = HBONE, owner.identities[:]
	}
	r.Workload = owner
}

// OnAppPort reports whether the route's tunnel goes to the application's own port.
func (r *Route) OnAppPort() bool {
	return r.Protocol == HBONE && !r.Waypoint && r.NextHop.Port() != wellknown.HBONEPort
}

// Route decides where a connection goes, choosing by weight where there is a choice.
func (s *Snapshot) Route(opts Options, c Outbound) (Route, error) {
	r := router{Snapshot: s, Outbound: c}
	return r.route(opts)
}

// Candidate is one outcome that Route can have.
type Candidate struct {
	Route
	Err error
	// Share is the outcome's probability.
	Share float64
}

// Candidates lists every outcome that Route can have. There is at least one.
func (s *Snapshot) Candidates(opts Options, c Outbound) []Candidate {
	var all []Candidate
	r := router{Snapshot: s, Outbound: c, choices: &odometer{share: 1}}
	for more := true; more; more = r.choices.advance() {
		route, err := r.route(opts)
		all = append(all, Candidate{route, err, r.choices.share})
	}
	return all
}
