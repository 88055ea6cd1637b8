package dns

import (
	"strings"

	"github.com/ambientd/ambientd/internal/mesh"
)

// client is who asks. It is known before the pod's workload record has arrived.
type client struct{ namespace, network string }

// find looks up a lower-case name that has no final dot. The alias, if there is
// one, is the name without the search domain that it ended in.
func (o *Options) find(s *mesh.Snapshot, c client, name string) (svc *mesh.Service, alias string) {
	local := c.namespace + ".svc." + o.ClusterDomain
	if svc := o.findExpanded(s, c, name, local); svc != nil {
		return svc, ""
	}
	search := o.Search
	if search == nil {
		search = []string{local, "svc." + o.ClusterDomain, o.ClusterDomain}
	}
	for _, domain := range search {
		stem, ok := strings.CutSuffix(name, "."+domain)
		if !ok {
			continue
		}
		if svc := o.findExpanded(s, c, stem, local); svc != nil {
			if strings.HasPrefix(svc.Hostname, "*.") {
				return svc, ""
			}
			return svc, stem
		}
	}
	return nil, ""
}

// findExpanded tries the name, and then the full names that Kubernetes lets it abbreviate.
func (o *Options) findExpanded(s *mesh.Snapshot, c client, name, local string) *mesh.Service {
	if svc := o.findWildcard(s, c, name); svc != nil {
		return svc
	}
	services := "svc." + o.ClusterDomain
	var domains []string
	switch labels, svc := strings.Count(name, ".")+1, strings.HasSuffix(name, ".svc"); {
	case labels == 1:
		domains = []string{local}
	case labels == 2:
		domains = []string{services, local}
	case labels == 3 && svc:
		domains = []string{o.ClusterDomain, services}
	case labels == 3:
		domains = []string{services}
	case labels == 4 && svc:
		domains = []string{o.ClusterDomain}
	}
	for _, domain := range domains {
		if svc := o.findWildcard(s, c, name+"."+domain); svc != nil {
			return svc
		}
	}
	return nil
}

// findWildcard tries the name, then *.parent, *.grandparent and so on.
func (o *Options) findWildcard(s *mesh.Snapshot, c client, name string) *mesh.Service {
	// Without a VIP, only a Kubernetes headless service has addresses to give.
	answerable := func(svc *mesh.Service) bool {
		return len(svc.VIPs) > 0 || strings.HasSuffix(svc.Hostname, ".svc."+o.ClusterDomain)
	}
	for hostname, rest, more := name, name, true; more; hostname = "*." + rest {
		if svc := s.ServiceNamed(hostname, c.namespace, o.PreferredNamespace, answerable); svc != nil {
			return svc
		}
		_, rest, more = strings.Cut(rest, ".")
	}
	return nil
}
