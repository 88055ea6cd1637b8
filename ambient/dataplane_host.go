package ambient

import (
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/ambientd/ambientd/internal/sys/pace"
	"github.com/ambientd/ambientd/netns/redirect"
)

// hostSync is what syncHost remembers.
type hostSync struct {
	fault atomic.Pointer[error]
	// istioGone says that istio-cni's host rules have been removed. Until then, the next attempt is due at istioDue.
	istioGone     bool
	istioAttempts int
	istioDue      time.Time
}

// syncHost writes the host's rules for kubelet probes, and reports whether they differed.
// Once they are in place it removes istio-cni's. Calls must not overlap.
func (d *MeshDataplane) syncHost() (differed bool, err error) {
	s := &d.hostSync
	differed, err = d.probes.sync()
	if err != nil {
		err = fmt.Errorf("write the host's rules for kubelet probes: %w", err)
		if d.hostFault() == nil {
			d.args.Logger.Error("kubelet probes may fail", "error", err)
		}
		s.fault.Store(&err)
		return false, err
	}
	s.fault.Store(nil)

	if !s.istioGone && time.Now().After(s.istioDue) {
		err := d.probes.rules.RemoveIstio()
		if err != nil {
			d.args.Logger.Warn("istio-cni's host rules stay in place until a later attempt", "error", err)
		}
		s.istioGone = err == nil
		s.istioDue = time.Now().Add(pace.Backoff{First: d.args.RepairInterval, Max: maxRepairWait}.Nth(s.istioAttempts))
		s.istioAttempts++
	}
	return differed, nil
}

// hostFault returns the error of the last syncHost.
func (d *MeshDataplane) hostFault() error {
	if fault := d.hostSync.fault.Load(); fault != nil {
		return *fault
	}
	return nil
}

func (d *MeshDataplane) removeHostRules() error { return d.probes.rules.Remove() }

// probeSet is the set of pod addresses that kubelet probes reach without the
// proxy. An address belongs to the pod that added it last, so the late removal
// of one pod cannot evict the next owner of its address.
type probeSet struct {
	rules *redirect.Host

	mu     sync.Mutex
	owners map[netip.Addr]string
	// ports has each pod's probe ports, by UID. rules reads it from the calls that are made under mu.
	ports map[string][]uint16
}

// seed records a pod's addresses for the first sync, which then has no cause
// to drop an address that the previous agent left in the kernel.
func (s *probeSet) seed(uid string, ips []netip.Addr, ports []uint16) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.ports[uid] = ports
	for _, ip := range ips {
		s.owners[ip] = uid
	}
}

func (s *probeSet) add(uid string, ips []netip.Addr, ports []uint16) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.ports[uid] = ports
	maps.DeleteFunc(s.owners, func(ip netip.Addr, owner string) bool { return owner == uid && !slices.Contains(ips, ip) })
	if !slices.ContainsFunc(ips, func(ip netip.Addr) bool { return s.owners[ip] != uid }) {
		return nil
	}
	if err := s.rules.Add(uid, ips); err != nil {
		return fmt.Errorf("let kubelet probes through: %w", err)
	}
	for _, ip := range ips {
		s.owners[ip] = uid
	}
	return nil
}

func (s *probeSet) remove(uid string) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	delete(s.ports, uid)
	before := len(s.owners)
	maps.DeleteFunc(s.owners, func(_ netip.Addr, owner string) bool { return owner == uid })
	if len(s.owners) == before {
		return nil
	}
	return s.rules.Delete(uid)
}

// sync makes the host's rules match the set, and reports whether they differed.
func (s *probeSet) sync() (bool, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	pods := map[string][]netip.Addr{}
	for ip, uid := range s.owners {
		pods[uid] = append(pods[uid], ip)
	}
	return s.rules.Sync(pods)
}
