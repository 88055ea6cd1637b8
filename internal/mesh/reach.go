package mesh

import (
	"slices"

	"github.com/ambientd/ambientd/internal/mesh/xds/security"
)

// Reach says whose verdicts a run of changes may have altered, apart from the workloads that changed themselves.
// It keeps what came and went again, since a connection may have been let in meanwhile. The zero value reaches nobody.
type Reach struct {
	everyone bool
	// namespaces and policies are sets of names and of keys.
	namespaces, policies map[string]bool
	// entries are those that changed, or whose endpoints or policies did.
	entries map[*Service]bool
}

// Add widens the reach by one change.
func (r *Reach) Add(c Change) {
	if r.policies == nil {
		r.namespaces, r.policies, r.entries = map[string]bool{}, map[string]bool{}, map[*Service]bool{}
	}
	for _, p := range c.Policies {
		r.addPolicy(p.Old)
		r.addPolicy(p.New)
	}
	if len(c.Policies) > 0 {
		listsOne := func(p Part) bool { return r.hasAny(p.Policies) }
		for svc := range c.New.entriesByPort.all {
			if slices.ContainsFunc(svc.Parts, listsOne) {
				r.addEntry(svc)
			}
		}
	}
	for _, s := range c.Services {
		r.addEntry(s.Old)
		r.addEntry(s.New)
	}
	for _, w := range c.Workloads {
		r.addEndpoint(c.New, w.Old)
		r.addEndpoint(c.New, w.New)
	}
}

func (r *Reach) addPolicy(p *Policy) {
	if p == nil {
		return
	}
	r.policies[p.Key] = true
	switch p.Scope {
	case security.Scope_GLOBAL:
		r.everyone = true
	case security.Scope_NAMESPACE:
		r.namespaces[p.Namespace] = true
	}
}

func (r *Reach) addEntry(svc *Service) {
	if svc != nil && svc.Entry {
		r.entries[svc] = true
	}
}

// addEndpoint passes over pods, which are never outside the cluster.
func (r *Reach) addEndpoint(s *Snapshot, w *Workload) {
	if w == nil || w.isPod() {
		return
	}
	for _, m := range w.Services {
		r.addEntry(s.Service(m.Service))
	}
}

func (r *Reach) hasAny(policies []string) bool {
	return slices.ContainsFunc(policies, func(key string) bool { return r.policies[key] })
}

// Inbound reports whether Authorize may now say something else of a connection to w.
func (r *Reach) Inbound(w *Workload) bool {
	return r.everyone || r.namespaces[w.Namespace] || r.hasAny(w.Policies)
}

// Egress reports whether Snapshot.Egress may now say something else of a connection by which w has left the cluster.
func (r *Reach) Egress(w *Workload) bool {
	for entry := range r.entries {
		if entry.visibleTo(w.Namespace) {
			return true
		}
	}
	return false
}
