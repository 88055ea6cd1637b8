package mesh

import (
	"errors"
	"reflect"
	"slices"

	"google.golang.org/protobuf/proto"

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

// PutEncodedAddress is PutAddress for a message in its wire form, and far cheaper than decoding that first.
func (tx *Tx) PutEncodedAddress(version string, address []byte) error {
	if wire, ok := soleWorkload(address); ok {
		return tx.putEncodedWorkload(version, wire)
	}
	var m workload.Address
	if err := proto.Unmarshal(address, &m); err != nil {
		return err
	}
	return tx.PutAddress(version, &m)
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
	wire, err := encode(m)
	if err != nil {
		return err
	}
	return tx.putEncodedWorkload(version, wire)
}

func (tx *Tx) putEncodedWorkload(version string, wire []byte) error {
	split, m := &tx.store.split, &tx.store.own
	if err := split.fill(wire); err != nil {
		return err
	}
	if err := proto.Unmarshal(split[ownShare], m); err != nil {
		return err
	}
	w, err := decodeWorkload(version, m)
	if err != nil {
		return err
	}
	if w.Profile, err = tx.store.profiles.acquire(split[profileShare]); err != nil {
		return err
	}
	if w.Placement, err = tx.store.placements.acquire(split[placementShare]); err != nil {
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
	old := tx.next.Policy(p.Key)
	if old != nil {
		// istiod resends every policy after a reconnect. That must not look like
		// a change, or every open connection would be checked again.
		unindexed := *old
		unindexed.index = nil
		if reflect.DeepEqual(&unindexed, p) {
			return nil
		}
	}
	if p.Scope == security.Scope_WORKLOAD_SELECTOR {
		p.index = newRuleIndex(p.Rules)
	}
	tx.replacePolicy(old, p)
	return nil
}

// RemovePolicy removes the policy with that key.
func (tx *Tx) RemovePolicy(name string) {
	if old := tx.next.Policy(name); old != nil {
		tx.replacePolicy(old, nil)
	}
}

func (tx *Tx) replacePolicy(old, p *Policy) {
	s := tx.next
	if old != nil {
		s.policies = s.policies.set(tx.id, hashOf(s.seed, old.Key), old, false)
	}
	if p != nil {
		s.policies = s.policies.set(tx.id, hashOf(s.seed, p.Key), p, true)
	}
	tx.change.Policies = append(tx.change.Policies, PolicyChange{old, p})
}

// mergePolicies rebuilds each touched policySet once.
func (tx *Tx) mergePolicies() {
	global, byNamespace := map[string]*Policy{}, map[string]map[string]*Policy{}
	note := func(p, becomes *Policy) {
		switch {
		case p == nil:
		case p.Scope == security.Scope_GLOBAL:
			global[p.Key] = becomes
		case p.Scope == security.Scope_NAMESPACE:
			if byNamespace[p.Namespace] == nil {
				byNamespace[p.Namespace] = map[string]*Policy{}
			}
			byNamespace[p.Namespace][p.Key] = becomes
		}
	}
	for _, c := range tx.change.Policies {
		note(c.Old, nil)
		note(c.New, c.New)
	}
	s := tx.next
	if len(global) > 0 {
		s.globalPolicies = s.globalPolicies.with("", global)
	}
	for namespace, changes := range byNamespace {
		hash, old := hashOf(s.seed, namespace), s.policySet(namespace)
		if old != nil {
			s.namespacePolicies = s.namespacePolicies.set(tx.id, hash, old, false)
		}
		if next := old.with(namespace, changes); next != nil {
			s.namespacePolicies = s.namespacePolicies.set(tx.id, hash, next, true)
		}
	}
}
