package dns

import (
	"strings"

	"github.com/ambientd/ambientd/internal/mesh"
)

// client is who asks. It is known before the pod's workload record has arrived.
type client struct{ namespace, network string }

// find looks up a lower-case name that has no final dot: as it is, and then as *.parent, *.grandparent and so
// on. It completes nothing, since only the client's resolver knows whether the name is absolute.
func (o *Options) find(s *mesh.Snapshot, c client, name string) *mesh.Service {
	for hostname, rest, more := name, name, true; more; hostname = "*." + rest {
		if svc := s.Answering(hostname, c.namespace, o.PreferredNamespace); svc != nil {
			return svc
		}
		// A wider wildcard would catch every name that the client's search list makes.
		if rest == o.ClusterDomain {
			break
		}
		_, rest, more = strings.Cut(rest, ".")
		// So would one of these, were it to stand for more than a label.
		if o.searches(c, rest) && strings.Count(name, ".") > strings.Count(rest, ".")+1 {
			break
		}
	}
	return nil
}

// searches reports whether a domain is in the search list that the kubelet gives the client.
func (o *Options) searches(c client, domain string) bool {
	front, inCluster := strings.CutSuffix(domain, o.ClusterDomain)
	return inCluster && (front == "" || front == "svc." || front == c.namespace+".svc.")
}

// defersTo reports whether the pod's own server is asked first about an entry's host. The cluster's names are
// that server's. And a host that an entry merely declares keeps its real addresses, at which UDP reaches it too.
func (o *Options) defersTo(s *mesh.Snapshot, c client, entry *mesh.Service) bool {
	return strings.HasSuffix(entry.Hostname, "."+o.ClusterDomain) || !o.RefuseUnknown && s.OnlyNames(entry.Hostname, c.namespace)
}
