package dns

import (
	"maps"
	"net/netip"
	"slices"
	"strings"
	"sync"

	"github.com/miekg/dns"

	"github.com/ambientd/ambientd/internal/mesh"
)

const (
	// keptAddresses is how many other addresses a pod can look up or dial before one is forgotten.
	keptAddresses = 2048
	// keptNames is how many hosts can share one address.
	keptNames = 16
)

// Lookups remembers the names outside the cluster for which one pod has been given each address. An answer counts
// beyond its TTL, since applications keep using it. The zero value is ready for use.
type Lookups struct {
	mu sync.Mutex
	// When recent is full it replaces older. The slices never change.
	recent, older map[netip.Addr][]mesh.Name
}

// At returns the names of an address, the latest first. The slice is shared.
func (l *Lookups) At(ip netip.Addr) []mesh.Name {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.use(ip)
}

func (l *Lookups) use(ip netip.Addr) []mesh.Name {
	names := l.recent[ip]
	if names == nil {
		if names = l.older[ip]; names != nil {
			l.put(ip, names)
		}
	}
	return names
}

func (l *Lookups) put(ip netip.Addr, names []mesh.Name) {
	if l.recent == nil || len(l.recent) >= keptAddresses && l.recent[ip] == nil {
		l.older, l.recent = l.recent, map[netip.Addr][]mesh.Name{}
	}
	l.recent[ip] = names
}

// Add makes name the latest of an address.
func (l *Lookups) Add(ip netip.Addr, name mesh.Name) {
	l.mu.Lock()
	defer l.mu.Unlock()
	names := []mesh.Name{name}
	for _, old := range l.use(ip) {
		if old.Host == name.Host {
			names[0].Trusted = name.Trusted || old.Trusted
		} else if len(names) < keptNames {
			names = append(names, old)
		}
	}
	l.put(ip, names)
}

// All returns every address with its names.
func (l *Lookups) All() map[netip.Addr][]mesh.Name {
	l.mu.Lock()
	defer l.mu.Unlock()
	all := map[netip.Addr][]mesh.Name{}
	maps.Copy(all, l.older)
	maps.Copy(all, l.recent)
	return all
}

// learn notes the addresses in a server's reply. For a name of the cluster that is an alias, they belong to its target.
func (a *Attachment) learn(q forwardedQuery, server netip.AddrPort, records []dns.RR) {
	opts := &a.server.opts
	plain := func(name string) string { return strings.ToLower(strings.TrimSuffix(name, ".")) }
	inCluster := func(host string) bool { return strings.HasSuffix(host, "."+opts.ClusterDomain) }
	name := mesh.Name{Host: plain(q.msg.Question[0].Name), Trusted: slices.Contains(opts.Fallback, server)}
	for _, record := range records {
		var ip netip.Addr
		switch r := record.(type) {
		case *dns.CNAME:
			if inCluster(name.Host) {
				name.Host = plain(r.Target)
			}
		case *dns.A:
			ip, _ = netip.AddrFromSlice(r.A.To4())
		case *dns.AAAA:
			ip, _ = netip.AddrFromSlice(r.AAAA)
		}
		// An escape could hide a dot inside a label.
		if ip.IsValid() && !inCluster(name.Host) && !strings.Contains(name.Host, `\`) {
			a.pod.Lookups.Add(ip.Unmap(), name)
		}
	}
}
