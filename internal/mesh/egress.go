package mesh

import (
	"net/netip"
	"slices"
	"strings"

	"github.com/ambientd/ambientd/internal/mesh/xds/workload"
)

// A Name is one for which DNS has given a client an address.
type Name struct {
	Host string
	// Trusted says that the cluster's server gave it. A server of the client's own choice can say anything.
	Trusted bool
}

// Egress is what the client's own proxy decides about a connection.
type Egress struct {
	// Outside is false for the cluster's pods, Services and nodes, which every client may dial.
	Outside bool
	// Entry is the ServiceEntry's service that declares the destination, if one does.
	Entry *Service
	// Name is the host by which the client knows the address, if that is known.
	Name string
	Verdict
}

// Undeclared reports whether egress that is restricted refuses the connection, or would.
func (e *Egress) Undeclared() bool { return e.Reason == NotDeclared || e.DryRun.Reason == NotDeclared }

// Egress judges an outbound connection. An entry adds what it declares, so one that allows it is enough.
func (s *Snapshot) Egress(c Outbound) Egress {
	r := router{Snapshot: s, Outbound: c}
	r.Destination = plainPort(c.Destination)
	ways, outside := r.waysByAddress()
	if !outside {
		return Egress{Verdict: unopposed}
	}
	byAddress := len(ways) > 0
	for _, name := range c.Names {
		if !name.Trusted && c.Source.EgressMode != workload.EgressMode_EGRESS_ALLOW {
			continue
		}
		// What goes straight to a host's address would go round its waypoint.
		if entry := r.entryNamed(name.Host); entry != nil && len(entry.waypoints) == 0 {
			ways = append(ways, way{entry, r.Destination.Port(), name.Host})
		} else if !byAddress {
			ways = append(ways, way{name: name.Host})
		}
	}
	if ways == nil {
		ways = []way{{}}
	}
	var best Egress
	for i, w := range ways {
		if e := (Egress{true, w.entry, w.name, r.judgeWay(w)}); i == 0 || e.rank() > best.rank() {
			best = e
		}
	}
	if best.Name == "" && len(c.Names) > 0 {
		best.Name = c.Names[0].Host
	}
	return best
}

// way is one reading of a destination: as an entry's port, or with no entry as something undeclared.
type way struct {
	entry *Service
	port  uint16
	name  string
}

func (e *Egress) rank() (rank int) {
	for _, better := range []bool{e.Allowed, e.Reason == PolicyMissing, e.DryRun.Allowed, e.Entry != nil} {
		if rank *= 2; better {
			rank++
		}
	}
	return rank
}

// waysByAddress returns the entries that declare the destination by its address, and whether it is outside the cluster.
func (r *router) waysByAddress() (ways []way, outside bool) {
	dst, namespace := r.Destination, r.Source.Namespace
	owner, w := r.lookup(r.Source.Network, dst.Addr(), contest{client: namespace, port: dst.Port()})
	switch {
	case dst.Addr().IsLoopback(), owner != nil && !owner.Entry:
		return nil, false
	case w != nil && (w.isPod() || w.HBONE), r.nodeAt(dst.Addr()) != nil:
		// An entry's range may cover the cluster's addresses. Only one that leads elsewhere has a say in them.
		if owner == nil || owner.Mode == workload.LoadBalancing_PASSTHROUGH {
			return nil, false
		}
	}
	if owner != nil {
		if entry := r.forPort(owner); entry != nil && entry.hasPort(namespace, dst.Port()) {
			return []way{{entry: entry, port: dst.Port()}}, true
		}
	}
	if svc, _ := r.serviceAt(dst); svc != nil || r.nodeAt(dst.Addr()) != nil || w != nil && (w.isPod() || w.HBONE) {
		return nil, false
	}
	// Several entries may list one address as an endpoint.
	listed := false
	for endpoint := range r.workloadsByIP.find(hashOf(r.seed, dst.Addr().As16())) {
		if endpoint.Network != r.Source.Network || !endpoint.HasAddress(dst.Addr()) {
			continue
		}
		listed = listed || endpoint.InEntry()
		for _, m := range endpoint.Services {
			entry := r.Service(m.Service)
			if entry == nil || !entry.Entry {
				continue
			}
			listed = true
			for _, p := range m.Ports {
				if p.Target == dst.Port() && m.Audience.Includes(namespace) && entry.hasPort(namespace, p.Service) && len(entry.waypoints) == 0 {
					ways = append(ways, way{entry: entry, port: p.Service})
				}
			}
		}
	}
	return ways, w == nil || listed
}

// hasPort reports whether a namespace sees a port of the service.
func (s *Service) hasPort(namespace string, port uint16) bool {
	declared, _ := s.declares(namespace, port)
	return declared && s.visibleTo(namespace)
}

// entryNamed returns the narrowest entry that declares the destination's port for a name: its own, or *.parent and so on.
func (r *router) entryNamed(name string) *Service {
	usable := func(s *Service) bool { return s.Entry && s.hasPort(r.Source.Namespace, r.Destination.Port()) }
	for hostname, rest, more := name, name, true; more; hostname = "*." + rest {
		if entry := r.ServiceNamed(hostname, r.Source.Namespace, "", usable); entry != nil {
			return entry
		}
		_, rest, more = strings.Cut(rest, ".")
	}
	return nil
}

func (r *router) judgeWay(w way) Verdict {
	if w.entry == nil {
		return undeclared(r.Source.EgressMode)
	}
	c := Connection{Source: r.SourceIP, Identity: r.Source.Identity, Destination: netip.AddrPortFrom(r.Destination.Addr(), w.port)}
	best := Egress{Verdict: unopposed}
	first := true
	for _, part := range w.entry.Parts {
		if !part.Audience.Includes(r.Source.Namespace) || !slices.Contains(part.Ports, w.port) {
			continue
		}
		j := newJudgement(c)
		for _, key := range part.Policies {
			j.add(key, r.Policy(key))
		}
		if e := (Egress{Verdict: j.Verdict}); first || e.rank() > best.rank() {
			best, first = e, false
		}
	}
	return best.Verdict
}

func undeclared(mode workload.EgressMode) Verdict {
	v, refusal := unopposed, Decision{Reason: NotDeclared, Rule: -1}
	switch mode {
	case workload.EgressMode_EGRESS_ALLOW:
	case workload.EgressMode_EGRESS_AUDIT:
		v.HasDryRun, v.DryRun = true, refusal
	default:
		v.Decision, v.DryRun = refusal, refusal
	}
	return v
}

// HostsOn returns the hosts of the entries that declare a port for a namespace, but for those behind a waypoint.
func (s *Snapshot) HostsOn(namespace string, port uint16) (hosts []string) {
	for entry := range s.entriesByPort.find(hashOf(s.seed, port)) {
		byAddress := len(entry.SeenBy(namespace, entry.CIDRs)) > 0 || slices.ContainsFunc(entry.SeenBy(namespace, entry.VIPs), VIP.isReal)
		if entry.hasPort(namespace, port) && len(entry.waypoints) == 0 && !byAddress {
			hosts = append(hosts, entry.Hostname)
		}
	}
	slices.Sort(hosts)
	return slices.Compact(hosts)
}

func (v VIP) isReal() bool { return !IsVirtual(v.Prefix.Addr()) }

// MayBePod reports whether an address that the mesh does not know could be that of a new pod or Service.
func MayBePod(client, ip netip.Addr) bool {
	bits := 16
	if ip.Is6() {
		bits = 48
	}
	return ip.IsPrivate() || sharedRange.Contains(ip) || netip.PrefixFrom(client, bits).Contains(ip)
}

// sharedRange is that of RFC 6598, which many clusters use for their pods.
var sharedRange = netip.MustParsePrefix("100.64.0.0/10")
