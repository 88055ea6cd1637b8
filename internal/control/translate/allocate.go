package translate

import (
	"encoding/binary"
	"hash/fnv"
	"net/netip"
	"slices"
	"strings"

	networking "istio.io/api/networking/v1alpha3"
	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/ambientd/ambientd/internal/kube/crd"
	"github.com/ambientd/ambientd/internal/kube/resource"
	"github.com/ambientd/ambientd/internal/mesh"
)

func wantsAllocation(entry *crd.ServiceEntry, host string) bool {
	spec := entry.Spec
	return len(spec.GetAddresses()) == 0 && spec.GetResolution() != networking.ServiceEntry_NONE &&
		!strings.EqualFold(entry.Labels["networking.istio.io/enable-autoallocate-ip"], "false") &&
		(!strings.HasPrefix(host, "*") || spec.GetResolution() == networking.ServiceEntry_DYNAMIC_DNS)
}

// Allocation is the status.addresses that an entry should have.
type Allocation struct {
	Entry     *crd.ServiceEntry
	Addresses []crd.HostAddress
}

// Allocate gives addresses to the hosts of ServiceEntries that name none, and
// returns the entries whose status must change. A host keeps what it has, also
// from istiod, unless an older entry has the same address or any entry names it.
// entries must be all there are, so that no address is given twice.
func Allocate(options Options, entries []*crd.ServiceEntry) (changes []Allocation) {
	taken := sets.New[netip.Addr]()
	var own []*crd.ServiceEntry
	for _, entry := range entries {
		reserved := slices.Clone(entry.Spec.GetAddresses())
		// An invalid entry keeps its addresses, for when it is mended.
		if options.Owns(entry) && checkServiceEntry(entry) == nil {
			own = append(own, entry)
		} else {
			for _, held := range entry.Status.Addresses {
				reserved = append(reserved, held.Value)
			}
		}
		for _, text := range reserved {
			if prefix, err := parsePrefix(text); err == nil {
				taken.Insert(prefix.Addr())
			}
		}
	}
	slices.SortFunc(own, resource.ByAge)

	// Everyone keeps theirs before anyone gets a new one.
	kept := make([][]crd.HostAddress, len(own))
	for i, entry := range own {
		for _, held := range entry.Status.Addresses {
			addr, err := netip.ParseAddr(held.Value)
			if err == nil && !taken.Has(addr) && slices.Contains(entry.Spec.GetHosts(), held.Host) && wantsAllocation(entry, held.Host) {
				taken.Insert(addr)
				kept[i] = append(kept[i], held)
			}
		}
	}
	for i, entry := range own {
		addresses := kept[i]
		for _, host := range entry.Spec.GetHosts() {
			for _, within := range mesh.AllocationRanges {
				has := func(held crd.HostAddress) bool {
					return held.Host == host && strings.Contains(held.Value, ":") == within.Addr().Is6()
				}
				if !wantsAllocation(entry, host) || slices.ContainsFunc(addresses, has) {
					continue
				}
				if addr, ok := freeAddress(within, entry.Namespace+"/"+host, taken); ok {
					taken.Insert(addr)
					addresses = append(addresses, crd.HostAddress{Host: host, Value: addr.String()})
				}
			}
		}
		if !slices.Equal(addresses, entry.Status.Addresses) {
			changes = append(changes, Allocation{entry, addresses})
		}
	}
	return changes
}

// freeAddress takes one of the first 65,536 of a range. It starts its search at a hash of the name. So an entry that is made
// again gets its old address, and one that clients may still have cached is
// rarely given to another host.
func freeAddress(within netip.Prefix, name string, taken sets.Set[netip.Addr]) (netip.Addr, bool) {
	h := fnv.New32a()
	h.Write([]byte(name))
	raw := within.Addr().AsSlice()
	for step := range uint32(1 << 16) {
		n := uint16(h.Sum32() + step)
		binary.BigEndian.PutUint16(raw[len(raw)-2:], n)
		// Some programs refuse what looks like a network or broadcast address.
		if addr, _ := netip.AddrFromSlice(raw); byte(n) != 0 && byte(n) != 255 && !taken.Has(addr) {
			return addr, true
		}
	}
	return netip.Addr{}, false
}
