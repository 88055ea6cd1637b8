package mesh

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"math"
	"net/netip"
	"slices"
	"strings"

	"google.golang.org/protobuf/reflect/protoreflect"

	"github.com/ambientd/ambientd/internal/mesh/xds/workload"
)

// decoder turns messages into records and keeps the first fault that it meets.
type decoder struct{ err error }

func (d *decoder) failf(format string, args ...any) {
	if d.err == nil {
		d.err = fmt.Errorf(format, args...)
	}
}

func (d *decoder) enums(values ...protoreflect.Enum) {
	for _, v := range values {
		if v.Descriptor().Values().ByNumber(v.Number()) == nil {
			d.failf("unknown %s %d", v.Descriptor().Name(), v.Number())
		}
	}
}

func (d *decoder) address(raw []byte) netip.Addr {
	ip, ok := netip.AddrFromSlice(raw)
	if !ok {
		d.failf("an address has %d bytes, not 4 or 16", len(raw))
	}
	return ip.Unmap()
}

func (d *decoder) prefix(raw []byte, length uint32) netip.Prefix {
	ip := d.address(raw)
	bits := int64(length) - int64(8*len(raw)-ip.BitLen())
	if bits < 0 {
		// The range is wider than the IPv4-mapped block, so it stays IPv6.
		ip, bits = netip.AddrFrom16(ip.As16()), int64(length)
	}
	if bits > int64(ip.BitLen()) {
		d.failf("prefix length %d is too long for %s", length, ip)
		return netip.Prefix{}
	}
	return netip.PrefixFrom(ip, int(bits)).Masked()
}

func (d *decoder) port(port uint32) uint16 {
	if port > math.MaxUint16 {
		d.failf("port %d is out of range", port)
	}
	return uint16(port)
}

func (d *decoder) ports(ports []*workload.Port) Ports {
	return convert(ports, func(p *workload.Port) Port {
		return Port{Service: d.port(p.GetServicePort()), Target: d.port(p.GetTargetPort())}
	})
}

func convert[From, To any](from []From, f func(From) To) []To {
	if len(from) == 0 {
		return nil
	}
	to := make([]To, len(from))
	for i, v := range from {
		to[i] = f(v)
	}
	return to
}

func (d *decoder) gateway(m *workload.GatewayAddress) *Gateway {
	if m == nil {
		return nil
	}
	g := &Gateway{Port: d.port(m.HboneMtlsPort)}
	switch {
	case m.GetAddress() != nil:
		g.Network, g.Address = m.GetAddress().Network, d.address(m.GetAddress().Address)
	case m.GetHostname().GetHostname() != "":
		g.Namespace, g.Hostname = m.GetHostname().Namespace, m.GetHostname().Hostname
	default:
		d.failf("a waypoint or gateway has no destination")
	}
	return g
}

// decodeWorkload fills in all but the shared parts.
func decodeWorkload(version string, m *workload.Workload) (*Workload, error) {
	if m.Uid == "" {
		return nil, errors.New("the workload has no UID")
	}
	var d decoder
	d.enums(m.TunnelProtocol, m.Status)
	if m.TunnelProtocol == workload.TunnelProtocol_LEGACY_ISTIO_MTLS {
		d.failf("tunnel protocol %s is not supported", m.TunnelProtocol)
	}
	w := &Workload{
		Healthy: m.Status == workload.WorkloadStatus_HEALTHY,
		HBONE:   m.TunnelProtocol == workload.TunnelProtocol_HBONE,
	}
	packed := make([]byte, 0, 256)
	put := func(s string) uint16 {
		packed = append(packed, s...)
		return uint16(len(packed))
	}
	w.uidEnd, w.versionEnd, w.hostnameEnd = put(m.Uid), put(version), put(m.Hostname)
	for _, raw := range m.Addresses {
		ip := d.address(raw).AsSlice()
		packed = append(append(packed, byte(len(ip))), ip...)
	}
	w.addressesEnd = uint16(len(packed))
	if strings.HasSuffix(m.Uid, m.Name) {
		w.nameStart, w.nameEnd = w.uidEnd-uint16(len(m.Name)), w.uidEnd
	} else {
		w.nameStart, w.nameEnd = w.addressesEnd, put(m.Name)
	}
	if len(packed) > math.MaxUint16 {
		d.failf("the names and addresses take %d bytes, and the limit is %d", len(packed), math.MaxUint16)
	}
	w.packed = string(packed)
	return w, d.err
}

func decodeProfile(m *workload.Workload, sum digest) (*Profile, error) {
	var d decoder
	d.enums(m.WorkloadType, m.NetworkMode, m.ApplicationTunnel.GetProtocol())
	p := &Profile{
		Namespace:         m.Namespace,
		ServiceAccount:    cmp.Or(m.ServiceAccount, "default"),
		TrustDomain:       cmp.Or(m.TrustDomain, "cluster.local"),
		WorkloadName:      m.WorkloadName,
		CanonicalName:     m.CanonicalName,
		CanonicalRevision: m.CanonicalRevision,
		Type:              m.WorkloadType,
		Capacity:          1,
		HostNetwork:       m.NetworkMode == workload.NetworkMode_HOST_NETWORK,
		NativeTunnel:      m.NativeTunnel,
		Waypoint:          d.gateway(m.Waypoint),
		Policies:          slices.Clone(m.AuthorizationPolicies),
		digest:            sum,
	}
	p.Identity = identityScheme + p.TrustDomain + "/ns/" + p.Namespace + "/sa/" + p.ServiceAccount
	p.identities[0] = p.Identity
	if m.Capacity != nil {
		p.Capacity = m.Capacity.Value
	}
	if t := m.ApplicationTunnel; t != nil {
		p.AppTunnel = &AppTunnel{Proxy: t.Protocol == workload.ApplicationTunnel_PROXY, Port: d.port(t.Port)}
	}
	p.Services = convert(slices.Sorted(maps.Keys(m.Services)), func(key string) Membership {
		if !strings.Contains(key, "/") {
			d.failf("service key %q is not namespace/hostname", key)
		}
		return Membership{Service: key, Ports: d.ports(m.Services[key].GetPorts())}
	})
	d.profileExtras(p, m.Extensions)
	return p, d.err
}

func decodePlacement(m *workload.Workload, sum digest) (*Placement, error) {
	var d decoder
	p := &Placement{
		Network:        m.Network,
		Cluster:        cmp.Or(m.ClusterId, "Kubernetes"),
		Node:           m.Node,
		Region:         m.Locality.GetRegion(),
		Zone:           m.Locality.GetZone(),
		Subzone:        m.Locality.GetSubzone(),
		NetworkGateway: d.gateway(m.NetworkGateway),
		digest:         sum,
	}
	return p, d.err
}

func decodeService(version string, m *workload.Service) (*Service, error) {
	if m.Hostname == "" || strings.Contains(m.Namespace, "/") {
		return nil, fmt.Errorf("%q and %q are not a service's namespace and hostname", m.Namespace, m.Hostname)
	}
	var d decoder
	balancing := m.LoadBalancing
	d.enums(m.IpFamilies, m.Visibility, balancing.GetMode(), balancing.GetHealthPolicy())
	key := m.Namespace + "/" + m.Hostname
	s := &Service{
		Key:             key,
		Name:            m.Name,
		Namespace:       key[:len(m.Namespace)],
		Hostname:        key[len(m.Namespace)+1:],
		Ports:           d.ports(m.Ports),
		Families:        Families(m.IpFamilies),
		SubjectAltNames: slices.Clone(m.SubjectAltNames),
		Waypoint:        d.gateway(m.Waypoint),
		Mode:            balancing.GetMode(),
		Preferences:     slices.Clone(balancing.GetRoutingPreference()),
		AllowUnhealthy:  balancing.GetHealthPolicy() == workload.LoadBalancing_ALLOW_ALL,
		Canonical:       m.Canonical,
		Private:         m.Visibility == workload.Service_NAMESPACE,
		version:         version,
	}
	for _, scope := range s.Preferences {
		d.enums(scope)
		if scope == workload.LoadBalancing_UNSPECIFIED_SCOPE {
			d.failf("a routing preference has no scope")
		}
	}
	for _, a := range m.Addresses {
		if a != nil && a.Length != nil && *a.Length != uint32(8*len(a.Address)) {
			s.CIDRs = append(s.CIDRs, VIP{a.Network, d.prefix(a.Address, *a.Length)})
		} else {
			s.VIPs = append(s.VIPs, hostVIP(a.GetNetwork(), d.address(a.GetAddress())))
		}
	}
	for _, w := range m.WeightedWaypoints {
		if w.GetDestination() == nil {
			d.failf("a weighted waypoint has no destination")
			break
		}
		gateway := d.gateway(w.Destination)
		s.WeightedWaypoints = append(s.WeightedWaypoints, WeightedWaypoint{gateway, w.Weight})
		if w.Weight > 0 {
			s.waypoints, s.waypointWeights = append(s.waypoints, gateway), s.waypointWeights.add(w.Weight)
		}
	}
	d.serviceExtras(s, m.Extensions)
	if s.waypoints == nil && s.Waypoint != nil {
		s.waypoints, s.waypointWeights = []*Gateway{s.Waypoint}, weights{1}
	}
	return s, d.err
}

func hostVIP(network string, ip netip.Addr) VIP {
	return VIP{network, netip.PrefixFrom(ip, ip.BitLen())}
}
