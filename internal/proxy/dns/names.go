package dns

import (
	"net/netip"
	"strings"
	"sync"

	"github.com/miekg/dns"

	"github.com/ambientd/ambientd/internal/mesh"
)

// client is who asks. It is known before the pod's workload record has arrived.
type client struct{ namespace, network string }

// find looks up a lower-case name that has no final dot: as it is, and then as *.parent, *.grandparent and so
// on. It completes nothing, since only the client's resolver knows whether the name is absolute.
func (o *Options) find(s *mesh.Snapshot, c client, name string) *mesh.Service {
	for hostname, rest, more := name, name, true; more; hostname = "*." + rest {
		if svc := s.ServiceNamed(hostname, c.namespace, o.PreferredNamespace, nil); svc != nil {
			return svc
		}
		// A wider wildcard would catch every name that the client's search list makes.
		if rest == o.ClusterDomain {
			break
		}
		_, rest, more = strings.Cut(rest, ".")
	}
	return nil
}

// defersTo reports whether the pod's own server is asked first about an entry's host. The cluster's names are
// that server's. And a host that an entry merely declares keeps its real addresses, at which UDP reaches it too.
func (o *Options) defersTo(s *mesh.Snapshot, c client, entry *mesh.Service) bool {
	return strings.HasSuffix(entry.Hostname, "."+o.ClusterDomain) || !o.RefuseUnknown && s.OnlyNames(entry.Hostname, c.namespace)
}

const maxHosts = 16384

// hosts remembers which entry's host each pod has been given an address for.
type hosts struct {
	mu        sync.RWMutex
	byAddress map[podAddress]string
}

type podAddress struct {
	pod string
	ip  netip.Addr
}

// HostAt returns the entry's host for which a pod's server has answered with ip, or "".
func (s *Server) HostAt(podUID string, ip netip.Addr) string {
	s.hosts.mu.RLock()
	defer s.hosts.mu.RUnlock()
	return s.hosts.byAddress[podAddress{podUID, ip}]
}

func (h *hosts) learn(podUID, hostname string, records []dns.RR) {
	h.mu.Lock()
	defer h.mu.Unlock()
	for _, record := range records {
		var ip netip.Addr
		switch r := record.(type) {
		case *dns.A:
			ip, _ = netip.AddrFromSlice(r.A.To4())
		case *dns.AAAA:
			ip, _ = netip.AddrFromSlice(r.AAAA)
		default:
			continue
		}
		for victim := range h.byAddress {
			if len(h.byAddress) < maxHosts {
				break
			}
			delete(h.byAddress, victim)
		}
		h.byAddress[podAddress{podUID, ip}] = hostname
	}
}
