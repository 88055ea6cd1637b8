package mesh

import (
	"errors"
	"reflect"
	"slices"
	"strings"

	"github.com/ambientd/ambientd/internal/mesh/xds/security"
	"github.com/ambientd/ambientd/internal/mesh/xds/workload"
)

// Tx is one update of a Store. A method that returns an error has changed
// nothing, so the record that it would have replaced keeps serving. Messages
// are not retained.
type Tx struct {
	id     uint64
	store  *Store
	next   *Snapshot
	change Change
}

// PutAddress adds or replaces a workload or a service.
func (tx *Tx) PutAddress(version string, m *workload.Address) error {
	switch {
	case m.GetWorkload() != nil:
		return tx.PutWorkload(version, m.GetWorkload())
	case m.GetService() != nil:
		return tx.PutService(version, m.GetService())
	}
	return errors.New("the resource is neither a workload nor a service")
}

// RemoveAddress removes the workload with that UID, or else the service with that key.
func (tx *Tx) RemoveAddress(name string) {
	if w := tx.next.Workload(name); w != nil {
		tx.replaceWorkload(w, nil)
	} else if s := tx.next.Service(name); s != nil {
		tx.replaceService(s, nil)
	}
}

// PutWorkload adds or replaces a workload.
func (tx *Tx) PutWorkload(version string, m *workload.Workload) error {
	w, err := decodeWorkload(version, m)
	if err != nil {
		return err
	}
	if w.Profile, err = tx.store.profiles.acquire(profileFields(m)); err != nil {
		return err
	}
	if w.Placement, err = tx.store.placements.acquire(placementFields(m)); err != nil {
		tx.store.profiles.release(w.Profile.digest)
		return err
	}
	if old := tx.next.Workload(m.Uid); old != nil && *old == *w {
		tx.release(w)
	} else {
		tx.replaceWorkload(old, w)
	}
	return nil
}

func (tx *Tx) release(w *Workload) {
	tx.store.profiles.release(w.Profile.digest)
	tx.store.placements.release(w.Placement.digest)
}

func (tx *Tx) replaceWorkload(old, w *Workload) {
	if old != nil {
		tx.indexWorkload(old, false)
		tx.release(old)
	}
	if w != nil {
		tx.indexWorkload(w, true)
	}
	tx.change.Workloads = append(tx.change.Workloads, WorkloadChange{old, w})
}

func (tx *Tx) indexWorkload(w *Workload, present bool) {
	s := tx.next
	s.workloadsByUID = s.workloadsByUID.set(tx.id, hashOf(s.seed, w.UID()), w, present)
	s.workloadsByName = s.workloadsByName.set(tx.id, hashOf(s.seed, namespaced{w.Namespace, w.Name()}), w, present)
	if w.Hostname() != "" {
		s.workloadsByHost = s.workloadsByHost.set(tx.id, hashOf(s.seed, namespaced{w.Namespace, w.Hostname()}), w, present)
	}
	for ip := range w.Addresses() {
		if w.IsNode {
			s.nodesByIP = s.nodesByIP.set(tx.id, hashOf(s.seed, ip.As16()), w, present)
		} else if !w.HostNetwork {
			s.workloadsByIP = s.workloadsByIP.set(tx.id, hashOf(s.seed, ip.As16()), w, present)
		}
	}
	for _, outer := range w.HostPorts {
		s.workloadsByHostPort = s.workloadsByHostPort.set(tx.id, hashOf(s.seed, outer.Address), w, present)
	}
}

// mergeEndpoints rebuilds each touched service's endpoint list once, so that a
// full resend of a large service costs linear time.
func (tx *Tx) mergeEndpoints() {
	s := tx.next
	added := map[string][]*Workload{}
	gone := map[*Workload]bool{}
	for _, c := range tx.change.Workloads {
		if c.Old != nil {
			gone[c.Old] = true
			for _, m := range c.Old.Services {
				if _, touched := added[m.Service]; !touched {
					added[m.Service] = nil
				}
			}
		}
		if c.New != nil {
			for _, m := range c.New.Services {
				added[m.Service] = append(added[m.Service], c.New)
			}
		}
	}
	for key, members := range added {
		hash := hashOf(s.seed, key)
		if old := s.endpointSet(key); old != nil {
			s.endpoints = s.endpoints.set(tx.id, hash, old, false)
			members = slices.Concat(old.members, members)
		}
		members = slices.DeleteFunc(members, func(w *Workload) bool { return gone[w] })
		if len(members) > 0 {
			s.endpoints = s.endpoints.set(tx.id, hash, &endpointSet{service: key, members: members}, true)
		}
	}
}

// PutService adds or replaces a service.
func (tx *Tx) PutService(version string, m *workload.Service) error {
	s, err := decodeService(version, m)
	if err != nil {
		return err
	}
	if old := tx.next.Service(s.Key); !reflect.DeepEqual(old, s) {
		tx.replaceService(old, s)
	}
	return nil
}

func (tx *Tx) replaceService(old, s *Service) {
	if old != nil {
		tx.indexService(old, false)
	}
	if s != nil {
		tx.indexService(s, true)
	}
	tx.change.Services = append(tx.change.Services, ServiceChange{old, s})
}

func (tx *Tx) indexService(svc *Service, present bool) {
	s := tx.next
	s.servicesByHost = s.servicesByHost.set(tx.id, hashOf(s.seed, svc.Hostname), svc, present)
	for _, vip := range svc.VIPs {
		s.servicesByVIP = s.servicesByVIP.set(tx.id, s.hashVIP(vip), svc, present)
	}
	for _, outer := range svc.Outer {
		s.servicesByOuter = s.servicesByOuter.set(tx.id, hashOf(s.seed, outer.Address), svc, present)
	}
	if svc.Entry {
		for _, port := range svc.Ports {
			s.entriesByPort = s.entriesByPort.set(tx.id, hashOf(s.seed, port.Service), svc, present)
		}
	}
	for _, cidr := range svc.CIDRs {
		s.servicesByCIDR = s.servicesByCIDR.set(tx.id, s.hashVIP(cidr), svc, present)
		if present {
			s.cidrsOfLength[cidr.Prefix.Bits()]++
		} else {
			s.cidrsOfLength[cidr.Prefix.Bits()]--
		}
	}
}

// PutPolicy adds or replaces a policy.
func (tx *Tx) PutPolicy(version string, m *security.Authorization) error {
	p, err := decodePolicy(version, m)
	if err != nil {
		return err
	}
	// istiod resends every policy after a reconnect. That must not look like
	// a change, or every open connection would be checked again.
	if old := tx.next.Policy(p.Key); !reflect.DeepEqual(old, p) {
		if old != nil {
			tx.indexPolicy(old, false)
		}
		tx.indexPolicy(p, true)
		tx.change.Policies = append(tx.change.Policies, p.Key)
	}
	return nil
}

// RemovePolicy removes the policy with that key.
func (tx *Tx) RemovePolicy(name string) {
	if old := tx.next.Policy(name); old != nil {
		tx.indexPolicy(old, false)
		tx.change.Policies = append(tx.change.Policies, name)
	}
}

func (tx *Tx) indexPolicy(p *Policy, present bool) {
	s := tx.next
	s.policies = s.policies.set(tx.id, hashOf(s.seed, p.Key), p, present)
	switch p.Scope {
	case security.Scope_GLOBAL:
		s.globalPolicies = withPolicy(s.globalPolicies, p, present)
	case security.Scope_NAMESPACE:
		hash, next := hashOf(s.seed, p.Namespace), &policySet{namespace: p.Namespace}
		if old := s.policySet(p.Namespace); old != nil {
			s.namespacePolicies = s.namespacePolicies.set(tx.id, hash, old, false)
			next.policies = old.policies
		}
		next.policies = withPolicy(next.policies, p, present)
		if len(next.policies) > 0 {
			s.namespacePolicies = s.namespacePolicies.set(tx.id, hash, next, true)
		}
	}
}

// withPolicy returns a copy of a sorted list, with or without p.
func withPolicy(list []*Policy, p *Policy, present bool) []*Policy {
	i, _ := slices.BinarySearchFunc(list, p, func(a, b *Policy) int { return strings.Compare(a.Key, b.Key) })
	if present {
		return slices.Concat(list[:i], []*Policy{p}, list[i:])
	}
	return slices.Concat(list[:i], list[i+1:])
}
