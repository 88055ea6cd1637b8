package mesh_test

import (
	"net/netip"
	"testing"

	"google.golang.org/protobuf/proto"

	"github.com/ambientd/ambientd/internal/mesh"
	"github.com/ambientd/ambientd/internal/mesh/xds/security"
	"github.com/ambientd/ambientd/internal/mesh/xds/workload"
)

type (
	wl  = workload.Workload
	svc = workload.Service
)

var (
	ip   = netip.MustParseAddr
	addr = netip.MustParseAddrPort
)

// pod is a healthy workload in the mesh, in namespace shop, with an account of its own name.
func pod(name string, ips ...string) *wl {
	w := &wl{
		Uid: "Kubernetes//Pod/shop/" + name, Name: name, Namespace: "shop", ServiceAccount: name,
		TunnelProtocol: workload.TunnelProtocol_HBONE,
	}
	for _, text := range ips {
		w.Addresses = append(w.Addresses, ip(text).AsSlice())
	}
	return w
}

func identity(account string) string { return "spiffe://cluster.local/ns/shop/sa/" + account }

// service is shop/NAME.example. It maps port 80 to 8080 and keeps 15008.
func service(name string, vips ...string) *svc {
	s := &svc{Name: name, Namespace: "shop", Hostname: name + ".example", Ports: ports(80, 8080, 15008, 15008)}
	for _, text := range vips {
		if prefix, err := netip.ParsePrefix(text); err == nil {
			s.Addresses = append(s.Addresses, &workload.NetworkAddress{Address: prefix.Addr().AsSlice(), Length: new(uint32(prefix.Bits()))})
		} else {
			s.Addresses = append(s.Addresses, &workload.NetworkAddress{Address: ip(text).AsSlice()})
		}
	}
	return s
}

func ports(pairs ...uint32) (list []*workload.Port) {
	for i := 0; i < len(pairs); i += 2 {
		list = append(list, &workload.Port{ServicePort: pairs[i], TargetPort: pairs[i+1]})
	}
	return list
}

// in makes w an endpoint of shop/NAME.example.
func in(name string, w *wl, portPairs ...uint32) *wl {
	if w.Services == nil {
		w.Services = map[string]*workload.PortList{}
	}
	w.Services["shop/"+name+".example"] = &workload.PortList{Ports: ports(portPairs...)}
	return w
}

// with returns a copy of base with the fields of extra added.
func with[M proto.Message](base, extra M) M {
	merged := proto.CloneOf(base)
	proto.Merge(merged, extra)
	return merged
}

func gatewayAt(text string) *workload.GatewayAddress {
	return &workload.GatewayAddress{
		Destination:   &workload.GatewayAddress_Address{Address: &workload.NetworkAddress{Address: ip(text).AsSlice()}},
		HboneMtlsPort: 15008,
	}
}

func gatewayNamed(name string) *workload.GatewayAddress {
	return &workload.GatewayAddress{
		Destination:   &workload.GatewayAddress_Hostname{Hostname: &workload.NamespacedHostname{Namespace: "shop", Hostname: name + ".example"}},
		HboneMtlsPort: 15008,
	}
}

func put(tx *mesh.Tx, m proto.Message) error {
	switch m := m.(type) {
	case *wl:
		return tx.PutAddress("v1", &workload.Address{Type: &workload.Address_Workload{Workload: m}})
	case *svc:
		return tx.PutAddress("v1", &workload.Address{Type: &workload.Address_Service{Service: m}})
	}
	return tx.PutPolicy("", m.(*security.Authorization))
}

func update(t testing.TB, store *mesh.Store, messages ...proto.Message) *mesh.Snapshot {
	t.Helper()
	store.Update(func(tx *mesh.Tx) {
		for _, m := range messages {
			if err := put(tx, m); err != nil {
				t.Fatalf("%v: %v", m, err)
			}
		}
	})
	return store.Snapshot()
}

func snapshot(t testing.TB, messages ...proto.Message) *mesh.Snapshot {
	t.Helper()
	return update(t, mesh.NewStore(), messages...)
}

func named(s *mesh.Snapshot, name string) *mesh.Workload {
	return s.LocalWorkload("", "shop", name, "")
}
