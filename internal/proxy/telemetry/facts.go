package telemetry

import (
	"net/netip"

	"github.com/ambientd/ambientd/internal/mesh"
)

// Facts describe a connection.
type Facts struct {
	Labels
	SourceAddr netip.AddrPort
	// DestinationAddr is the next hop, which has port 15008 under HBONE.
	DestinationAddr netip.AddrPort
	// Authority is the CONNECT request's target.
	Authority      string
	SourcePod      string
	DestinationPod string
}

// Labels are the facts that identify a metric series.
type Labels struct {
	Inbound     bool
	MutualTLS   bool
	Source      Peer
	Destination Peer
	Service     Service
}

// Peer is one end of a connection. What is not known is empty.
type Peer struct {
	Workload  string
	Namespace string
	App       string
	Version   string
	Principal string
	Cluster   string
	Region    string
	Zone      string
}

// Service is the service that a connection was addressed to.
type Service struct {
	Hostname  string
	Name      string
	Namespace string
}

func describe(w *mesh.Workload) (peer Peer, pod string) {
	if w == nil {
		return Peer{}, ""
	}
	return Peer{
		Workload: w.WorkloadName, Namespace: w.Namespace, App: w.CanonicalName, Version: w.CanonicalRevision,
		Principal: w.Identity, Cluster: w.Cluster, Region: w.Region, Zone: w.Zone,
	}, w.Name()
}

func describeService(s *mesh.Service) Service {
	if s == nil {
		return Service{}
	}
	return Service{Hostname: s.Hostname, Name: s.Name, Namespace: s.Namespace}
}

// OutboundFacts describes a connection from a local workload.
func OutboundFacts(source *mesh.Workload, from netip.AddrPort, route *mesh.Route) Facts {
	f := Facts{SourceAddr: from, DestinationAddr: route.NextHop, Authority: route.Authority}
	f.MutualTLS, f.Service = route.Protocol != mesh.TCP, describeService(route.Service)
	f.Source, f.SourcePod = describe(source)
	f.Destination, f.DestinationPod = describe(route.Workload)
	if !f.MutualTLS {
		f.Source.Principal = ""
	}
	return f
}

// ReachedThroughGateway names the real destination of double HBONE, from the
// inner tunnel's verified identity and the baggage of its response.
func (f *Facts) ReachedThroughGateway(identity, baggage string) {
	f.Destination = ParseBaggage(baggage)
	f.Destination.Principal, f.DestinationPod = identity, f.Destination.Workload
}

// Arrival is what is known about an inbound connection.
type Arrival struct {
	// From and To are the addresses of the accepted socket.
	From, To netip.AddrPort
	// Source is the workload at From, if that is known and on this network.
	Source      *mesh.Workload
	Destination *mesh.Workload
	Service     *mesh.Service
	// Identity, Authority and Baggage are empty for plaintext.
	Identity, Authority, Baggage string
}

// Facts describes the connection. Baggage is the peer's own claim, so it counts
// only if the source is not known, and never for the principal.
func (a *Arrival) Facts() Facts {
	f := Facts{SourceAddr: a.From, DestinationAddr: a.To, Authority: a.Authority}
	f.Inbound, f.MutualTLS, f.Service = true, a.Identity != "", describeService(a.Service)
	f.Destination, f.DestinationPod = describe(a.Destination)
	f.Source, f.SourcePod = describe(a.Source)
	if a.Source == nil {
		f.Source = ParseBaggage(a.Baggage)
		f.SourcePod = f.Source.App
	}
	f.Source.Principal = a.Identity
	return f
}

// Flag says how a connection failed. It is the response_flags label.
type Flag uint8

// The flags.
const (
	NoFlag Flag = iota
	// Denied is a refusal by policy.
	Denied
	// ConnectFailure is any failure that has no flag of its own.
	ConnectFailure
	TLSFailure
	H2HandshakeFailure
	// NetworkPolicy is a timeout of the dial to a peer's HBONE port.
	NetworkPolicy
	IdentityError
	CertRevoked
	flagCount
)

func (f Flag) String() string {
	return [flagCount]string{
		"-", "DENY", "CONNECT", "TLS_FAILURE", "H2_HANDSHAKE_FAILURE", "NETWORK_POLICY", "IDENTITY_ERROR", "CERT_REVOKED",
	}[f]
}
