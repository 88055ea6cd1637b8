package mesh

import (
	"iter"
	"net/netip"
	"slices"
	"strings"

	"github.com/ambientd/ambientd/internal/mesh/xds/workload"
)

// Workload is one pod, virtual machine or external endpoint.
//
// A proxy holds one for every pod of the mesh, so it is small: what replicas
// have in common is in a shared Profile, what a node's pods have in common is
// in a shared Placement, and the rest is packed into one string.
type Workload struct {
	*Profile
	*Placement

	// packed is the UID, the version, the hostname, each address behind a
	// length byte, and then the name unless the UID ends with it.
	packed                                        string
	uidEnd, versionEnd, hostnameEnd, addressesEnd uint16
	nameStart, nameEnd                            uint16

	Healthy bool
	// HBONE is set if the workload must be reached through a tunnel.
	HBONE bool
}

// Profile is what the replicas of a workload share.
type Profile struct {
	Namespace      string
	ServiceAccount string
	TrustDomain    string
	// Identity is the SPIFFE URI.
	Identity string

	WorkloadName      string
	CanonicalName     string
	CanonicalRevision string
	Type              workload.WorkloadType

	Capacity     uint32
	HostNetwork  bool
	NativeTunnel bool
	Waypoint     *Gateway
	AppTunnel    *AppTunnel

	// Services is sorted by key.
	Services []Membership
	// Policies holds the keys of the policies that select the workload.
	Policies []string

	// StillServing says that it is unhealthy only because it is terminating.
	StillServing bool
	// IsNode says that it stands for a node's address.
	IsNode    bool
	HostPorts []Outer
	// Audience is who takes the workload's addresses to mean it.
	Audience Audience
	Guard    Guard
	// EgressMode is that of its namespace.
	EgressMode workload.EgressMode
	// Joinable says that its bytes need not pass its interface.
	Joinable bool

	identities [1]string // Identity, to be sliced without allocating
	digest     digest
}

// Placement is where a workload runs.
type Placement struct {
	Network        string
	Cluster        string
	Node           string
	Region         string
	Zone           string
	Subzone        string
	NetworkGateway *Gateway

	digest digest
}

// Membership makes a workload an endpoint of a service.
type Membership struct {
	// Service is the service's key. The service need not have arrived.
	Service string
	Ports   Ports
	// ForZones lists the zones whose clients should prefer this endpoint.
	ForZones []string
	Audience Audience
}

// AppTunnel is the last hop to a waypoint whose HBONE the node proxy ends.
type AppTunnel struct {
	// Proxy asks for a PROXY protocol header before the payload.
	Proxy bool
	// Port replaces the target port unless it is 0.
	Port uint16
}

// UID is the workload's resource name.
func (w *Workload) UID() string { return w.packed[:w.uidEnd] }

// Name is the name of the pod or entry.
func (w *Workload) Name() string { return w.packed[w.nameStart:w.nameEnd] }

// Hostname is resolved by DNS when the workload has no address.
func (w *Workload) Hostname() string { return w.packed[w.versionEnd:w.hostnameEnd] }

// String returns namespace/name.
func (w *Workload) String() string { return w.Namespace + "/" + w.Name() }

// InEntry reports whether it is only an endpoint or host that a ServiceEntry lists.
func (w *Workload) InEntry() bool { return strings.Contains(w.UID(), "/ServiceEntry/") }

func (w *Workload) version() string { return w.packed[w.uidEnd:w.versionEnd] }

// Addresses yields the workload's IPs.
func (w *Workload) Addresses() iter.Seq[netip.Addr] {
	return func(yield func(netip.Addr) bool) {
		for rest := w.packed[w.hostnameEnd:w.addressesEnd]; rest != ""; rest = rest[1+rest[0]:] {
			if !yield(unpackAddress(rest)) {
				return
			}
		}
	}
}

func unpackAddress(packed string) netip.Addr {
	var raw [16]byte
	ip, _ := netip.AddrFromSlice(raw[:copy(raw[:], packed[1:1+packed[0]])])
	return ip
}

// HasAddress reports whether ip is one of the workload's.
func (w *Workload) HasAddress(ip netip.Addr) bool {
	for own := range w.Addresses() {
		if own == ip {
			return true
		}
	}
	return false
}

// Membership returns the workload's part in the service with that key, or nil.
func (p *Profile) Membership(service string) *Membership {
	i, ok := slices.BinarySearchFunc(p.Services, service, func(m Membership, key string) int {
		return strings.Compare(m.Service, key)
	})
	if !ok {
		return nil
	}
	return &p.Services[i]
}

// outranks settles which of two workloads a shared address or name means. A
// healthy one wins a tie because a new pod can take a terminating pod's IP.
func (w *Workload) outranks(other *Workload) bool {
	if other == nil {
		return true
	}
	if w.isPod() != other.isPod() {
		return w.isPod()
	}
	if w.HBONE != other.HBONE {
		return w.HBONE
	}
	if w.Healthy != other.Healthy {
		return w.Healthy
	}
	return w.UID() < other.UID()
}

// addressFor picks the IP to dial for a connection that was addressed to
// original. The result is invalid if the workload has none that is allowed.
func (w *Workload) addressFor(original netip.Addr, families Families) netip.Addr {
	var best netip.Addr
	for ip := range w.Addresses() {
		if ip == original {
			return ip
		}
		if families.Allows(ip) && (!best.IsValid() || best.Is4() != original.Is4() && ip.Is4() == original.Is4()) {
			best = ip
		}
	}
	return best
}
