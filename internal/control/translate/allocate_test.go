package translate

import (
	"fmt"
	"net/netip"
	"slices"
	"testing"

	networking "istio.io/api/networking/v1alpha3"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/ambientd/ambientd/internal/kube/crd"
	"github.com/ambientd/ambientd/internal/mesh"
)

func dnsEntry(name string, age int64, hosts ...string) *crd.ServiceEntry {
	return &crd.ServiceEntry{
		ObjectMeta: metav1.ObjectMeta{Namespace: "a", Name: name, CreationTimestamp: metav1.Unix(1e9-age, 0)},
		Spec:       &networking.ServiceEntry{Hosts: hosts, Resolution: networking.ServiceEntry_DNS},
	}
}

// settle writes the allocations, and checks that a second round has none.
func settle(t *testing.T, entries ...*crd.ServiceEntry) {
	t.Helper()
	for _, a := range Allocate(Options{}, entries) {
		a.Entry.Status.Addresses = a.Addresses
	}
	if again := Allocate(Options{}, entries); len(again) > 0 {
		t.Fatalf("a second round changes %s again", again[0].Entry.Name)
	}
}

func TestEachHostGetsItsOwnAddressInBothFamilies(t *testing.T) {
	var entries []*crd.ServiceEntry
	for i := range 1000 {
		entries = append(entries, dnsEntry(fmt.Sprint("e", i), 0, fmt.Sprint("h", i, ".example.com"), "shared.example.com", "*.example.com"))
	}
	settle(t, entries...)
	seen := map[string]bool{}
	for _, entry := range entries {
		if len(entry.Status.Addresses) != 4 {
			t.Fatalf("%s has %v", entry.Name, entry.Status.Addresses)
		}
		for i, held := range entry.Status.Addresses {
			if seen[held.Value] || !mesh.AllocationRanges[i%2].Contains(netip.MustParseAddr(held.Value)) {
				t.Fatalf("%s is given twice or out of range", held.Value)
			}
			seen[held.Value] = true
		}
	}
}

func TestAddressesStayUnlessContested(t *testing.T) {
	held := []crd.HostAddress{{Host: "h.example.com", Value: "240.240.0.1"}, {Host: "h.example.com", Value: "2001:2::1"}}
	older, newer := dnsEntry("z", 2, "h.example.com"), dnsEntry("b", 1, "h.example.com")
	older.Status.Addresses, newer.Status.Addresses = held, held
	settle(t, newer, older)
	if !slices.Equal(older.Status.Addresses, held) || len(newer.Status.Addresses) != 2 || slices.Contains(held, newer.Status.Addresses[0]) {
		t.Errorf("the older entry has %v and the newer %v", older.Status.Addresses, newer.Status.Addresses)
	}

	explicit := dnsEntry("explicit", 0, "e.example.com")
	explicit.Spec.Addresses = []string{held[0].Value}
	settle(t, older, explicit)
	if got := older.Status.Addresses; len(got) != 2 || slices.Contains(got, held[0]) || !slices.Contains(got, held[1]) || explicit.Status.Addresses != nil {
		t.Errorf("after another entry named %s, the holder has %v", held[0].Value, got)
	}

	older.Spec.Resolution = networking.ServiceEntry_NONE
	if settle(t, older); len(older.Status.Addresses) > 0 {
		t.Errorf("a passthrough entry keeps %v", older.Status.Addresses)
	}
}
