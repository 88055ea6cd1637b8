package mesh

import (
	"net/netip"
	"slices"
)

// Roster is the addresses of a service's serving endpoints on one network. It is shared, and never changes.
type Roster struct {
	// Served says that some endpoint serves, on whatever network.
	Served bool
	// IPv4 and IPv6 hold no address twice.
	IPv4, IPv6 []netip.Addr

	network        string
	allowUnhealthy bool
}

// Roster reads every endpoint only on the first call after one of them has changed.
func (s *Snapshot) Roster(svc *Service, network string) Roster {
	set := s.endpointSet(svc.Key)
	if set == nil {
		return Roster{}
	}
	// A proxy's pods are all on one network, so the last roster is the one that is asked for next.
	if r := set.roster.Load(); r != nil && r.network == network && r.allowUnhealthy == svc.AllowUnhealthy {
		return *r
	}
	r := &Roster{network: network, allowUnhealthy: svc.AllowUnhealthy}
	var all []netip.Addr
	for _, w := range set.members {
		if !svc.Serves(w) {
			continue
		}
		r.Served = true
		if w.Network == network {
			all = slices.AppendSeq(all, w.Addresses())
		}
	}
	slices.SortFunc(all, netip.Addr.Compare)
	all = slices.Compact(all)
	firstIPv6, _ := slices.BinarySearchFunc(all, netip.IPv6Unspecified(), netip.Addr.Compare)
	r.IPv4, r.IPv6 = all[:firstIPv6:firstIPv6], all[firstIPv6:]
	set.roster.Store(r)
	return *r
}
