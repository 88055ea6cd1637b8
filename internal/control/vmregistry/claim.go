package vmregistry

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"

	"github.com/ambientd/ambientd/internal/kube/crd"
	"github.com/ambientd/ambientd/internal/kube/resource"
)

// A VM names its own address, and control may see it only through NAT. So an
// address belongs to the account that was first to have an entry for it.

func addressOf(e *crd.WorkloadEntry) netip.Addr {
	ip, _ := netip.ParseAddr(e.Spec.GetAddress())
	return ip.Unmap()
}

func accountOf(e *crd.WorkloadEntry) string {
	return e.Namespace + "/" + cmp.Or(e.Spec.GetServiceAccount(), "default")
}

// clash reports whether two entries give one address to different accounts.
// No network means the cluster's, which may be the one that the other names.
func clash(a, b *crd.WorkloadEntry) bool {
	one, other := a.Spec.GetNetwork(), b.Spec.GetNetwork()
	return addressOf(a).IsValid() && addressOf(a) == addressOf(b) &&
		(one == other || one == "" || other == "") && accountOf(a) != accountOf(b)
}

// checkAddress returns an error if another account's entry has the address that wanted is to have.
func (r *Registry) checkAddress(wanted *crd.WorkloadEntry) error {
	entries := r.written.List()
	// Between two registered entries that both exist, Sweep decides.
	if _, exists := r.entries.Get(wanted.Namespace, wanted.Name); !exists {
		entries = append(entries, r.entries.List()...)
	}
	if i := slices.IndexFunc(entries, func(e *crd.WorkloadEntry) bool { return clash(wanted, e) }); i >= 0 {
		return fmt.Errorf("address %s belongs to WorkloadEntry %s/%s, of another account; delete that if its machine is gone",
			addressOf(wanted), entries[i].Namespace, entries[i].Name)
	}
	return nil
}

// outranked returns the registered entries that clash with a user's entry or with an older one.
// Two replicas can admit rivals at the same moment, and a user can write an entry at any time.
func outranked(written, registered []*crd.WorkloadEntry) map[*crd.WorkloadEntry]bool {
	held, losers := map[netip.Addr][]*crd.WorkloadEntry{}, map[*crd.WorkloadEntry]bool{}
	for _, e := range written {
		held[addressOf(e)] = append(held[addressOf(e)], e)
	}
	for _, e := range slices.SortedFunc(slices.Values(registered), resource.ByAge) {
		ip := addressOf(e)
		if slices.ContainsFunc(held[ip], func(holder *crd.WorkloadEntry) bool { return clash(e, holder) }) {
			losers[e] = true
		} else {
			held[ip] = append(held[ip], e)
		}
	}
	return losers
}
