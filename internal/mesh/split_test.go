package mesh_test

import (
	"slices"
	"testing"

	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/proto"

	"github.com/ambientd/ambientd/internal/mesh"
	"github.com/ambientd/ambientd/internal/mesh/xds/workload"
	"github.com/ambientd/ambientd/internal/testkit/expect"
)

// encoded returns an address whose workload is the parts, one after another.
func encoded(parts ...*wl) []byte {
	var wire []byte
	for _, part := range parts {
		wire = append(wire, expect.Must(proto.Marshal(part))...)
	}
	return protowire.AppendBytes([]byte{1<<3 | byte(protowire.BytesType)}, wire)
}

func TestTheOrderOfAnEncodingChangesNothing(t *testing.T) {
	store, a, b := mesh.NewStore(), in("a", &wl{Node: "n"}), in("b", &wl{Network: "east"})
	store.Update(func(tx *mesh.Tx) { expect.NoError(t, tx.PutEncodedAddress("v1", encoded(pod("db"), a, b))) })
	store.Subscribe(func(c mesh.Change) { t.Errorf("changed: %+v", c) })
	store.Update(func(tx *mesh.Tx) { expect.NoError(t, tx.PutEncodedAddress("v1", encoded(b, a, pod("db")))) })
	update(t, store, with(pod("db"), with(a, b)))
}

func FuzzAnEncodedAddressMeansWhatItsMessageDoes(f *testing.F) {
	whole := encoded(in("db", with(pod("db", "10.0.0.1"), &wl{Waypoint: gatewayNamed("db"), Node: "n", Locality: &workload.Locality{Zone: "z"}})))
	f.Add(whole)
	f.Add(whole[:len(whole)-1])
	f.Add(slices.Concat(whole, encoded(&wl{Hostname: "db.example"})))
	f.Add(encoded(pod("db"), &wl{Namespace: "bank"}))
	f.Add(expect.Must(proto.Marshal(&workload.Address{Type: &workload.Address_Service{Service: service("db", "10.96.0.1")}})))
	f.Fuzz(func(t *testing.T, wire []byte) {
		var got, want error
		store := mesh.NewStore()
		store.Update(func(tx *mesh.Tx) { got = tx.PutEncodedAddress("v1", wire) })
		store.Subscribe(func(c mesh.Change) { t.Errorf("the message changes %+v", c) })
		var m workload.Address
		if want = proto.Unmarshal(wire, &m); want == nil {
			store.Update(func(tx *mesh.Tx) { want = tx.PutAddress("v1", &m) })
		}
		if (got == nil) != (want == nil) {
			t.Errorf("the encoding gives %v, and the message %v", got, want)
		}
	})
}
