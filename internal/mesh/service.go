package mesh

import (
	"net/netip"
	"strings"
	"time"

	"github.com/ambientd/ambientd/internal/mesh/xds/workload"
)

// Service is a hostname and virtual IPs for the workloads that list it.
type Service struct {
	// Key is namespace/hostname.
	Key       string
	Name      string
	Namespace string
	Hostname  string

	// VIPs are single addresses, and CIDRs are ranges. A headless service has neither.
	VIPs, CIDRs []VIP
	Ports       Ports
	Families    Families
	// SubjectAltNames are accepted as a server's identity besides the endpoint's own.
	SubjectAltNames []string

	Waypoint *Gateway
	// WeightedWaypoints overrides Waypoint unless every weight is 0.
	WeightedWaypoints []WeightedWaypoint

	Mode        workload.LoadBalancing_Mode
	Preferences []workload.LoadBalancing_Scope
	// AllowUnhealthy keeps endpoints that are not ready.
	AllowUnhealthy bool

	// Canonical wins when several namespaces declare one hostname or address.
	Canonical bool
	// Private hides the service from clients in other namespaces.
	Private bool

	// Entry says that it is no Kubernetes Service. It has Parts if several entries share it, or only some namespaces see it.
	Entry bool
	Parts []Part
	// Affinity is how long a client stays with its endpoint after a connection.
	Affinity time.Duration
	Outer    []Outer

	waypoints       []*Gateway // those in force
	waypointWeights weights
	version         string
}

// VIP is a service's address or range on one network.
type VIP struct {
	Network string
	Prefix  netip.Prefix
}

// Port maps a service's port to an endpoint's.
type Port struct{ Service, Target uint16 }

// Ports is a port mapping.
type Ports []Port

// Target returns the target port for a service port.
func (ports Ports) Target(service uint16) (target uint16, ok bool) {
	for _, p := range ports {
		if p.Service == service {
			return p.Target, true
		}
	}
	return 0, false
}

// Families restricts a service's endpoint addresses and DNS answers.
type Families workload.IPFamilies

// Allows reports whether ip's family may be used.
func (f Families) Allows(ip netip.Addr) bool {
	switch workload.IPFamilies(f) {
	case workload.IPFamilies_IPV4_ONLY:
		return ip.Is4()
	case workload.IPFamilies_IPV6_ONLY:
		return ip.Is6()
	}
	return true
}

// Gateway names a waypoint or a network gateway, which is a service or a
// workload. It has either Network and Address, or Namespace and Hostname.
type Gateway struct {
	Network   string
	Address   netip.Addr
	Namespace string
	Hostname  string
	Port      uint16
}

// String returns network/ip or namespace/hostname.
func (g *Gateway) String() string {
	if g.Address.IsValid() {
		return g.Network + "/" + g.Address.String()
	}
	return g.Namespace + "/" + g.Hostname
}

// WeightedWaypoint takes a share of a service's connections.
type WeightedWaypoint struct {
	Gateway *Gateway
	Weight  uint32
}

// Serves reports whether an endpoint's health lets it take connections.
func (s *Service) Serves(w *Workload) bool { return w.Healthy || s.AllowUnhealthy }

// TargetPort returns w's port for a port of the service, or 0.
func (s *Service) TargetPort(w *Workload, port uint16) uint16 {
	if m := w.Membership(s.Key); m != nil {
		if target, _ := m.Ports.Target(port); target != 0 {
			return target
		}
	}
	if strings.Contains(w.UID(), "/EndpointSlice/") { // It has no ports but its slice's.
		return 0
	}
	target, _ := s.Ports.Target(port)
	return target
}

// contest keeps the best of the services that share a hostname or an address.
type contest struct {
	client    string // the client's namespace; empty sees every service
	preferred string // a namespace that ranks just after canonical services
	port      uint16 // if set, a service that declares it comes first
	best      *Service
	score     int
}

func (c *contest) enter(s *Service, prefixBits int) {
	if !s.visibleTo(c.client) {
		return
	}
	score := prefixBits << 3
	if declared, _ := s.declares(c.client, c.port); declared {
		score |= 1 << 12
	}
	if s.Namespace == c.client {
		score |= 1 << 11
	}
	if !s.Entry {
		score |= 4
	}
	if s.Canonical {
		score |= 2
	}
	if s.Namespace == c.preferred {
		score |= 1
	}
	if c.best == nil || score > c.score || score == c.score && s.Key < c.best.Key {
		c.best, c.score = s, score
	}
}
