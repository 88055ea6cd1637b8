package mesh_test

import (
	"fmt"
	"maps"
	"math/rand/v2"
	"net/netip"
	"runtime"
	"slices"
	"strings"
	"sync"
	"testing"

	"google.golang.org/protobuf/proto"

	"github.com/ambientd/ambientd/internal/mesh"
	"github.com/ambientd/ambientd/internal/mesh/xds/security"
	"github.com/ambientd/ambientd/internal/mesh/xds/workload"
)

func numberedIP(n int) netip.Addr {
	return netip.AddrFrom4([4]byte{10, byte(n >> 16), byte(n >> 8), byte(n)})
}

func TestEverySnapshotKeepsWhatItHeld(t *testing.T) {
	const names = 600
	r := rand.New(rand.NewPCG(5, 6))
	store, model := mesh.NewStore(), map[string]string{}
	models := map[*mesh.Snapshot]map[string]string{}
	for step := range 30 {
		store.Update(func(tx *mesh.Tx) {
			for i := range oneOf(r, 1, 10, names) {
				n := r.IntN(names)
				w := in("db", pod(fmt.Sprint(n), numberedIP(n).String(), "fd00::1"))
				if r.IntN(30) < step {
					delete(model, w.Uid)
					tx.RemoveAddress(w.Uid)
				} else if model[w.Uid] = fmt.Sprint(step, ".", i); tx.PutWorkload(model[w.Uid], w) != nil {
					t.Fatal("refused", w)
				}
			}
		})
		models[store.Snapshot()] = maps.Clone(model)
	}
	for s, want := range models {
		if got := maps.Collect(s.AddressVersions()); !maps.Equal(got, want) {
			t.Fatalf("holds %d versions, want %d", len(got), len(want))
		}
		if got := len(s.Endpoints(&mesh.Service{Key: "shop/db.example"})); got != len(want) {
			t.Fatalf("%d endpoints, want %d", got, len(want))
		}
		for n := range names {
			uid := fmt.Sprint("Kubernetes//Pod/shop/", n)
			w := s.Workload(uid)
			if (w != nil) != s.HasAddress(uid, want[uid]) || s.WorkloadAt("", numberedIP(n)) != w || named(s, fmt.Sprint(n)) != w {
				t.Fatalf("the indexes disagree about %s", uid)
			}
		}
	}
}

func TestReadersCarryOnDuringAnUpdateAndSeeItWhole(t *testing.T) {
	store := mesh.NewStore()
	update(t, store, pod("client", "10.0.0.1"), service("db", "10.96.0.1"), in("db", pod("db0", "10.0.0.2")))
	route := func() error {
		s := store.Snapshot()
		_, err := s.Route(mesh.Options{}, mesh.Outbound{Source: named(s, "client"), Destination: addr("10.96.0.1:80")})
		return err
	}
	var readers sync.WaitGroup
	for i := range 200 {
		readers.Go(func() {
			if err := route(); err != nil {
				t.Error(err)
			}
		})
		store.Update(func(tx *mesh.Tx) {
			tx.RemoveAddress(pod(fmt.Sprint("db", i)).Uid)
			if err := route(); err != nil {
				t.Error("in mid-update:", err)
			}
			if err := put(tx, in("db", pod(fmt.Sprint("db", i+1), "10.0.0.2"))); err != nil {
				t.Error(err)
			}
		})
	}
	readers.Wait()
}

func TestSubscribersHearOfRealChangesOnly(t *testing.T) {
	store := mesh.NewStore()
	var changes []mesh.Change
	cancel := store.Subscribe(func(c mesh.Change) { changes = append(changes, c) })
	all := []proto.Message{pod("db"), service("db"), portPolicy("p", security.Action_DENY, 80)}
	update(t, store, all...)
	update(t, store, all...)
	store.Update(func(tx *mesh.Tx) { tx.RemoveAddress("unknown"); tx.RemovePolicy("unknown") })
	store.Update(func(tx *mesh.Tx) {
		tx.RemoveAddress(pod("db").Uid)
		tx.RemoveAddress("shop/db.example")
		tx.RemovePolicy("shop/p")
	})
	cancel()
	update(t, store, all...)

	if len(changes) != 2 {
		t.Fatalf("%d notifications, want 2", len(changes))
	}
	added, removed := changes[0], changes[1]
	if w := added.Workloads[0]; w.Old != nil || w.New != named(added.New, "db") || removed.Workloads[0] != (mesh.WorkloadChange{Old: w.New}) {
		t.Errorf("workloads: %v, then %v", added.Workloads, removed.Workloads)
	}
	if removed.Services[0] != (mesh.ServiceChange{Old: added.Services[0].New}) || !slices.Equal(removed.Policies, []mesh.PolicyChange{{Old: added.New.Policy("shop/p")}}) {
		t.Errorf("removal: %+v", removed)
	}
}

func TestABadResourceLeavesTheGoodOneServing(t *testing.T) {
	w, s, p := pod("db", "10.0.0.2"), service("db", "10.96.0.1"), portPolicy("p", security.Action_DENY, 80)
	matching := func(m *security.Match) *policy {
		return with(p, &policy{Groups: []*security.Group{{Rules: []*security.Rules{{Matches: []*security.Match{m}}}}}})
	}
	store := mesh.NewStore()
	update(t, store, w, s, p)
	store.Subscribe(func(c mesh.Change) { t.Errorf("changed: %+v", c) })
	for want, bad := range map[string]proto.Message{
		"3 bytes":                  with(w, &wl{Addresses: [][]byte{{1, 2, 3}}}),
		"unknown WorkloadStatus 9": with(w, &wl{Status: 9}),
		"LEGACY_ISTIO_MTLS":        with(w, &wl{TunnelProtocol: workload.TunnelProtocol_LEGACY_ISTIO_MTLS}),
		"namespace/hostname":       with(w, &wl{Services: map[string]*workload.PortList{"db": {}}}),
		"has no destination":       with(w, &wl{NetworkGateway: &workload.GatewayAddress{}}),
		"the limit is":             with(w, &wl{Hostname: strings.Repeat("x", 1<<16)}),
		"no UID":                   &wl{},
		"port 65536":               with(s, &svc{Ports: ports(65536, 1)}),
		"has no scope":             with(s, &svc{LoadBalancing: &workload.LoadBalancing{RoutingPreference: []workload.LoadBalancing_Scope{0}}}),
		"unknown Action 7":         with(p, &policy{Action: 7}),
		"prefix length 33":         matching(&security.Match{SourceIps: []*security.Address{{Address: []byte{10, 0, 0, 0}, Length: 33}}}),
		"no known type":            matching(&security.Match{Principals: []*security.StringMatch{{}}}),
	} {
		store.Update(func(tx *mesh.Tx) {
			if err := put(tx, bad); err == nil || !strings.Contains(err.Error(), want) {
				t.Errorf("error %v, want one with %q", err, want)
			}
		})
	}
}

func FuzzAnyAddressResourceIsSafeToRouteOn(f *testing.F) {
	for _, seed := range []*workload.Address{
		{Type: &workload.Address_Workload{Workload: in("db", with(pod("db", "10.96.0.1"), &wl{Waypoint: gatewayNamed("db")}))}},
		{Type: &workload.Address_Service{Service: with(service("db", "10.96.0.0/16", "::ffff:10.0.0.0/104"), &svc{Waypoint: gatewayAt("10.96.0.1")})}},
	} {
		wire, _ := proto.Marshal(seed)
		f.Add(wire)
	}
	f.Fuzz(func(t *testing.T, wire []byte) {
		var m workload.Address
		if proto.Unmarshal(wire, &m) != nil {
			return
		}
		store := mesh.NewStore()
		client := named(update(t, store, in("db", pod("client", "10.0.0.1")), service("db", "10.96.0.1")), "client")
		store.Update(func(tx *mesh.Tx) { _ = tx.PutAddress("", &m) })
		for _, c := range store.Snapshot().Candidates(mesh.Options{}, mesh.Outbound{Source: client, Destination: addr("10.96.0.1:80")}) {
			if c.Err == nil && !c.NextHop.IsValid() && c.Resolve == "" {
				t.Errorf("a route leads nowhere: %+v", c.Route)
			}
		}
		store.Update(func(tx *mesh.Tx) {
			for name := range store.Snapshot().AddressVersions() {
				tx.RemoveAddress(name)
			}
		})
		if left := maps.Collect(store.Snapshot().AddressVersions()); len(left) > 0 {
			t.Errorf("cannot remove %q", left)
		}
	})
}

// fill adds pods as istiod describes them: 10 to a deployment and 50 to a node.
// The first 2,700 are also endpoints of shop/big.example.
func fill(t testing.TB, store *mesh.Store, pods int) {
	store.Update(func(tx *mesh.Tx) {
		for n := range pods {
			app, namespace := fmt.Sprint("application-", n/10), fmt.Sprint("namespace-", n/500)
			name := fmt.Sprintf("%s-7d9f8c6b5d-%05d", app, n)
			node := n % (pods / 50)
			w := &wl{
				Uid: "Kubernetes//Pod/" + namespace + "/" + name, Name: name, Namespace: namespace, ServiceAccount: app,
				Addresses: [][]byte{numberedIP(n).AsSlice()}, TunnelProtocol: workload.TunnelProtocol_HBONE,
				WorkloadName: app, CanonicalName: app, CanonicalRevision: "latest", ClusterId: "Kubernetes",
				Node: fmt.Sprint("worker-pool-node-", node), Locality: &workload.Locality{Region: "region-1", Zone: fmt.Sprint("zone-", node%3)},
				Services: map[string]*workload.PortList{namespace + "/" + app + "." + namespace + ".svc.cluster.local": {Ports: ports(80, 8080)}},
			}
			if n < 2700 {
				in("big", w)
			}
			if err := tx.PutWorkload(fmt.Sprintf("%020d", n), w); err != nil {
				t.Fatal(err)
			}
		}
	})
}

func liveHeap() int {
	runtime.GC()
	runtime.GC()
	var stats runtime.MemStats
	runtime.ReadMemStats(&stats)
	return int(stats.HeapAlloc)
}

func TestWorkloadsTakeLittleMemoryAndGiveItBack(t *testing.T) {
	const pods = 5000
	store, before := mesh.NewStore(), liveHeap()
	fill(t, store, pods)
	if each := (liveHeap() - before) / pods; each > 400 {
		t.Errorf("a workload takes %d bytes", each)
	}
	store.Update(func(tx *mesh.Tx) {
		for w := range store.Snapshot().Workloads() {
			tx.RemoveAddress(w.UID())
		}
	})
	if each := (liveHeap() - before) / pods; each > 60 {
		t.Errorf("a removed workload leaves %d bytes", each)
	}
	runtime.KeepAlive(store)
}

// decisions returns what the two proxies decide for one connection to a large service.
func decisions(t testing.TB, pods int) func() {
	store := mesh.NewStore()
	fill(t, store, pods)
	failover := &workload.LoadBalancing{Mode: workload.LoadBalancing_FAILOVER, RoutingPreference: []workload.LoadBalancing_Scope{6, 1, 2}}
	s := update(t, store, with(service("big", "10.96.0.1"), &svc{LoadBalancing: failover}),
		with(portPolicy("p", security.Action_ALLOW, 1, 2, 8080), &policy{Namespace: "namespace-0"}))
	out := mesh.Outbound{Source: s.WorkloadAt("", numberedIP(1)), Destination: addr("10.96.0.1:80")}
	return func() {
		route, err := s.Route(mesh.Options{}, out)
		if err != nil {
			t.Fatal(err)
		}
		target, err := s.Accept(mesh.Options{}, mesh.Inbound{Workload: route.Workload, Local: route.NextHop, Authority: route.Authority})
		if v := s.Authorize(route.Workload, mesh.Connection{Identity: out.Source.Identity, Destination: target.Address}); err != nil || !v.Allowed {
			t.Fatal(err, v)
		}
	}
}

func TestAConnectionsDecisionsAllocateOnlyTheAuthority(t *testing.T) {
	if allocations := testing.AllocsPerRun(100, decisions(t, 3000)); allocations > 1 {
		t.Errorf("%v allocations", allocations)
	}
}

func BenchmarkDecisions(b *testing.B) {
	decide := decisions(b, 100_000)
	b.ReportAllocs()
	for b.Loop() {
		decide()
	}
}

func BenchmarkFill(b *testing.B) {
	const pods = 100_000
	before := liveHeap()
	var store *mesh.Store
	for b.Loop() {
		store = mesh.NewStore()
		fill(b, store, pods)
	}
	b.ReportMetric(float64(liveHeap()-before)/pods, "B/workload")
	runtime.KeepAlive(store)
}
