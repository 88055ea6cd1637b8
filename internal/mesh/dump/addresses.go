package dump

import (
	"net/netip"
	"slices"
	"strings"

	"github.com/ambientd/ambientd/internal/mesh"
	"github.com/ambientd/ambientd/internal/mesh/xds/workload"
)

// Workload is a pod or an entry.
type Workload struct {
	UID               string       `json:"uid"`
	Name              string       `json:"name"`
	Namespace         string       `json:"namespace"`
	IPs               []netip.Addr `json:"workloadIps"`
	Protocol          string       `json:"protocol"`
	ServiceAccount    string       `json:"serviceAccount"`
	TrustDomain       string       `json:"trustDomain"`
	WorkloadName      string       `json:"workloadName,omitempty"`
	WorkloadType      string       `json:"workloadType"`
	CanonicalName     string       `json:"canonicalName,omitempty"`
	CanonicalRevision string       `json:"canonicalRevision,omitempty"`
	Cluster           string       `json:"clusterId"`
	Node              string       `json:"node,omitempty"`
	Network           string       `json:"network,omitempty"`
	NetworkMode       string       `json:"networkMode"`
	Status            string       `json:"status"`
	Hostname          string       `json:"hostname,omitempty"`
	Capacity          uint32       `json:"capacity"`
	Locality          locality     `json:"locality,omitzero"`
	Waypoint          *gateway     `json:"waypoint,omitempty"`
	NetworkGateway    *gateway     `json:"networkGateway,omitempty"`
	NativeTunnel      bool         `json:"nativeTunnel,omitempty"`
	AppTunnel         *appTunnel   `json:"applicationTunnel,omitempty"`
	Policies          []string     `json:"authorizationPolicies,omitempty"`
	Services          []string     `json:"services"`
}

type locality struct {
	Region  string `json:"region"`
	Zone    string `json:"zone"`
	Subzone string `json:"subzone"`
}

type gateway struct {
	Destination string `json:"destination"`
	Port        uint16 `json:"hboneMtlsPort"`
}

type appTunnel struct {
	Protocol string `json:"protocol"`
	Port     uint16 `json:"port,omitempty"`
}

func workloadOf(w *mesh.Workload) Workload {
	d := Workload{
		UID: w.UID(), Name: w.Name(), Namespace: w.Namespace,
		IPs:            list(slices.Collect(w.Addresses())),
		Protocol:       either(w.HBONE, "HBONE", "TCP"),
		ServiceAccount: w.ServiceAccount, TrustDomain: w.TrustDomain,
		WorkloadName: w.WorkloadName, WorkloadType: strings.ToLower(w.Type.String()),
		CanonicalName: w.CanonicalName, CanonicalRevision: w.CanonicalRevision,
		Cluster: w.Cluster, Node: w.Node, Network: w.Network,
		NetworkMode: either(w.HostNetwork, "HostNetwork", "Standard"),
		Status:      health(w), Hostname: w.Hostname(), Capacity: w.Capacity,
		Locality: locality{w.Region, w.Zone, w.Subzone},
		Waypoint: gatewayOf(w.Waypoint), NetworkGateway: gatewayOf(w.NetworkGateway),
		NativeTunnel: w.NativeTunnel, Policies: w.Policies,
		Services: mapList(w.Services, func(m mesh.Membership) string { return m.Service }),
	}
	if t := w.AppTunnel; t != nil {
		d.AppTunnel = &appTunnel{either(t.Proxy, "PROXY", "NONE"), t.Port}
	}
	return d
}

func health(w *mesh.Workload) string { return either(w.Healthy, "Healthy", "Unhealthy") }

func gatewayOf(g *mesh.Gateway) *gateway {
	if g == nil {
		return nil
	}
	return &gateway{g.String(), g.Port}
}

// Service is a Service, or one host of a ServiceEntry.
type Service struct {
	Name              string              `json:"name"`
	Namespace         string              `json:"namespace"`
	Hostname          string              `json:"hostname"`
	VIPs              []string            `json:"vips"`
	CIDRs             []cidr              `json:"cidrVips,omitempty"`
	Ports             map[uint16]uint16   `json:"ports"`
	Endpoints         map[string]endpoint `json:"endpoints"`
	SubjectAltNames   []string            `json:"subjectAltNames"`
	Waypoint          *gateway            `json:"waypoint,omitempty"`
	WeightedWaypoints []weightedWaypoint  `json:"weightedWaypoints,omitempty"`
	LoadBalancer      *balancer           `json:"loadBalancer,omitempty"`
	Families          string              `json:"ipFamilies,omitempty"`
	Canonical         bool                `json:"canonical"`
	Visibility        string              `json:"visibility"`
}

type cidr struct {
	Network string       `json:"network"`
	CIDR    netip.Prefix `json:"cidr"`
}

type endpoint struct {
	UID    string            `json:"workloadUid"`
	Ports  map[uint16]uint16 `json:"port"`
	Status string            `json:"status"`
}

type weightedWaypoint struct {
	Destination *gateway `json:"destination"`
	Weight      uint32   `json:"weight"`
}

type balancer struct {
	Mode         string   `json:"mode"`
	Preferences  []string `json:"routingPreferences"`
	HealthPolicy string   `json:"healthPolicy"`
}

func serviceOf(s *mesh.Service, endpoints []*mesh.Workload) Service {
	d := Service{
		Name: s.Name, Namespace: s.Namespace, Hostname: s.Hostname,
		VIPs:            mapList(s.VIPs, func(v mesh.VIP) string { return v.Network + "/" + v.Prefix.Addr().String() }),
		CIDRs:           mapList(s.CIDRs, func(v mesh.VIP) cidr { return cidr{v.Network, v.Prefix} }),
		Ports:           portsOf(s.Ports),
		Endpoints:       map[string]endpoint{},
		SubjectAltNames: list(s.SubjectAltNames),
		Waypoint:        gatewayOf(s.Waypoint),
		WeightedWaypoints: mapList(s.WeightedWaypoints, func(w mesh.WeightedWaypoint) weightedWaypoint {
			return weightedWaypoint{gatewayOf(w.Gateway), w.Weight}
		}),
		Families:   [...]string{"", "IPv4", "IPv6", "Dual"}[s.Families],
		Canonical:  s.Canonical,
		Visibility: either(s.Private, "Namespace", "Public"),
	}
	for _, w := range endpoints {
		// Like ztunnel's, the list holds only the endpoints that take traffic.
		if s.Serves(w) {
			d.Endpoints[w.UID()] = endpoint{w.UID(), portsOf(w.Membership(s.Key).Ports), health(w)}
		}
	}
	if standard := s.Mode == workload.LoadBalancing_UNSPECIFIED_MODE; !standard || s.AllowUnhealthy {
		d.LoadBalancer = &balancer{
			Mode:         either(standard, "Standard", camel(s.Mode.String())),
			Preferences:  mapList(s.Preferences, func(scope workload.LoadBalancing_Scope) string { return camel(scope.String()) }),
			HealthPolicy: either(s.AllowUnhealthy, "AllowAll", "OnlyHealthy"),
		}
	}
	return d
}

func portsOf(ports mesh.Ports) map[uint16]uint16 {
	m := make(map[uint16]uint16, len(ports))
	for _, p := range slices.Backward(ports) {
		m[p.Service] = p.Target
	}
	return m
}
