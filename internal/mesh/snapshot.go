package mesh

import (
	"hash/maphash"
	"iter"
	"net/netip"
	"slices"
	"strings"
)

// Snapshot is the mesh at one moment. It never changes. Lookups return nil
// for what it does not hold, and iteration is in no particular order.
type Snapshot struct {
	seed maphash.Seed

	workloadsByUID  *index[*Workload]
	workloadsByName *index[*Workload]
	workloadsByHost *index[*Workload]
	workloadsByIP   *index[*Workload]

	workloadsByHostPort *index[*Workload]
	nodesByIP           *index[*Workload]
	servicesByOuter     *index[*Service]

	servicesByHost *index[*Service]
	servicesByVIP  *index[*Service]
	servicesByCIDR *index[*Service]
	entriesByPort  *index[*Service]
	cidrsOfLength  [129]int32
	endpoints      *index[*endpointSet]

	policies          *index[*Policy]
	namespacePolicies *index[*policySet]
	globalPolicies    *policySet
}

type namespaced struct{ namespace, name string }

// Workloads yields every workload.
func (s *Snapshot) Workloads() iter.Seq[*Workload] { return s.workloadsByUID.all }

// Services yields every service.
func (s *Snapshot) Services() iter.Seq[*Service] { return s.servicesByHost.all }

// Policies yields every policy.
func (s *Snapshot) Policies() iter.Seq[*Policy] { return s.policies.all }

// Workload finds a workload by UID.
func (s *Snapshot) Workload(uid string) *Workload {
	for w := range s.workloadsByUID.find(hashOf(s.seed, uid)) {
		if w.UID() == uid {
			return w
		}
	}
	return nil
}

// LocalWorkload finds the workload that a set of listeners serves. An empty
// node or account matches any.
func (s *Snapshot) LocalWorkload(node, namespace, name, account string) (best *Workload) {
	for w := range s.workloadsByName.find(hashOf(s.seed, namespaced{namespace, name})) {
		if w.Namespace == namespace && w.Name() == name && (node == "" || w.Node == node) &&
			(account == "" || w.ServiceAccount == account) && w.outranks(best) {
			best = w
		}
	}
	return best
}

// WorkloadAt finds the workload that an address identifies.
func (s *Snapshot) WorkloadAt(network string, ip netip.Addr) *Workload {
	return s.workloadSeenAt(network, ip, "")
}

func (s *Snapshot) workloadSeenAt(network string, ip netip.Addr, namespace string) (best *Workload) {
	ip = plain(ip)
	for w := range s.workloadsByIP.find(hashOf(s.seed, ip.As16())) {
		if w.Network == network && w.HasAddress(ip) && w.Audience.Includes(namespace) && w.outranks(best) {
			best = w
		}
	}
	return best
}

func (s *Snapshot) workloadWithHostname(namespace, hostname string) (best *Workload) {
	for w := range s.workloadsByHost.find(hashOf(s.seed, namespaced{namespace, hostname})) {
		if w.Namespace == namespace && w.Hostname() == hostname && w.outranks(best) {
			best = w
		}
	}
	return best
}

// Service finds a service by its namespace/hostname.
func (s *Snapshot) Service(key string) *Service {
	namespace, hostname, _ := strings.Cut(key, "/")
	return s.serviceIn(namespace, hostname)
}

func (s *Snapshot) serviceIn(namespace, hostname string) *Service {
	for svc := range s.servicesByHost.find(hashOf(s.seed, hostname)) {
		if svc.Namespace == namespace && svc.Hostname == hostname {
			return svc
		}
	}
	return nil
}

// ServiceNamed finds the service that a hostname means to a client in a
// namespace: its own namespace's, else a canonical one, else the preferred
// namespace's. If usable is not nil, the services that it refuses are skipped.
func (s *Snapshot) ServiceNamed(hostname, namespace, preferred string, usable func(*Service) bool) *Service {
	c := contest{client: namespace, preferred: preferred}
	for svc := range s.servicesByHost.find(hashOf(s.seed, hostname)) {
		if svc.Hostname == hostname && (usable == nil || usable(svc)) {
			c.enter(svc, 0)
		}
	}
	return c.best
}

// Lookup says what an address means to a client in a namespace. An
// address can be both a VIP and a workload's. A service's CIDR counts only for
// an address that is neither. An empty namespace sees every service.
func (s *Snapshot) Lookup(network string, ip netip.Addr, namespace string) (*Service, *Workload) {
	return s.lookup(network, ip, contest{client: namespace})
}

func (s *Snapshot) lookup(network string, ip netip.Addr, c contest) (*Service, *Workload) {
	ip = plain(ip)
	vip := hostVIP(network, ip)
	for svc := range s.servicesByVIP.find(s.hashVIP(vip)) {
		if slices.Contains(svc.VIPs, vip) && !svc.hides(vip, c.client) {
			c.enter(svc, 0)
		}
	}
	w := s.workloadSeenAt(network, ip, c.client)
	if c.best != nil || w != nil || s.servicesByCIDR == nil {
		return c.best, w
	}
	for bits, count := range s.cidrsOfLength[:ip.BitLen()+1] {
		if count == 0 {
			continue
		}
		cidr := VIP{network, netip.PrefixFrom(ip, bits).Masked()}
		for svc := range s.servicesByCIDR.find(s.hashVIP(cidr)) {
			if slices.Contains(svc.CIDRs, cidr) && !svc.hides(cidr, c.client) {
				c.enter(svc, bits)
			}
		}
	}
	return c.best, nil
}

func (s *Snapshot) hashVIP(vip VIP) uint32 {
	return hashOf(s.seed, vip.Prefix.Addr().As16()) + uint32(vip.Prefix.Bits())
}

// plain removes what a socket address can carry and a record cannot.
func plain(ip netip.Addr) netip.Addr { return ip.Unmap().WithZone("") }

func plainPort(a netip.AddrPort) netip.AddrPort { return netip.AddrPortFrom(plain(a.Addr()), a.Port()) }

// Endpoints returns the workloads that list a service, whatever their health.
// The slice is shared.
func (s *Snapshot) Endpoints(svc *Service) []*Workload {
	if set := s.endpointSet(svc.Key); set != nil {
		return set.members
	}
	return nil
}

func (s *Snapshot) endpointSet(service string) *endpointSet {
	for set := range s.endpoints.find(hashOf(s.seed, service)) {
		if set.service == service {
			return set
		}
	}
	return nil
}

// Policy finds a policy by its namespace/name.
func (s *Snapshot) Policy(key string) *Policy {
	for p := range s.policies.find(hashOf(s.seed, key)) {
		if p.Key == key {
			return p
		}
	}
	return nil
}

func (s *Snapshot) policySet(namespace string) *policySet {
	for set := range s.namespacePolicies.find(hashOf(s.seed, namespace)) {
		if set.namespace == namespace {
			return set
		}
	}
	return nil
}

// HasAddress reports whether a workload or service is held at that version.
// An empty version says nothing about content, so it never matches.
func (s *Snapshot) HasAddress(name, version string) bool {
	if version == "" {
		return false
	}
	if w := s.Workload(name); w != nil {
		return w.version() == version
	}
	svc := s.Service(name)
	return svc != nil && svc.version == version
}

// AddressVersions yields the name and version of every workload and service.
func (s *Snapshot) AddressVersions() iter.Seq2[string, string] {
	return func(yield func(name, version string) bool) {
		if s.workloadsByUID.walk(func(w *Workload) bool { return yield(w.UID(), w.version()) }) {
			s.servicesByHost.walk(func(svc *Service) bool { return yield(svc.Key, svc.version) })
		}
	}
}

// PolicyVersions yields the name and version of every policy.
func (s *Snapshot) PolicyVersions() iter.Seq2[string, string] {
	return func(yield func(name, version string) bool) {
		s.policies.walk(func(p *Policy) bool { return yield(p.Key, p.version) })
	}
}
