package mesh_test

import (
	"fmt"
	"maps"
	"math"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"google.golang.org/protobuf/types/known/wrapperspb"

	"github.com/ambientd/ambientd/internal/mesh"
	"github.com/ambientd/ambientd/internal/mesh/xds/workload"
)

// modelShares returns each endpoint's share of the connections to port 80. It
// narrows a list scope by scope, where the balancer computes ranks.
func modelShares(s *svc, client *wl, all map[string]*wl, tried []string) map[string]float64 {
	port := func(w *wl) uint32 {
		for _, p := range w.Services["shop/db.example"].Ports {
			return p.TargetPort
		}
		return s.Ports[0].TargetPort
	}
	left := slices.DeleteFunc(slices.Collect(maps.Values(all)), func(w *wl) bool {
		return w.Services["shop/db.example"] == nil || port(w) == 0 || w.Capacity.Value == 0 || slices.Contains(tried, w.Name) ||
			len(w.Addresses) == 0 && w.Network == client.Network ||
			w.Status == workload.WorkloadStatus_UNHEALTHY && s.LoadBalancing.HealthPolicy == workload.LoadBalancing_ONLY_HEALTHY
	})
	value := func(w *wl, scope workload.LoadBalancing_Scope) string {
		return []string{"", w.Locality.Region, w.Locality.Zone, w.Locality.Subzone, w.Node, w.ClusterId, w.Network}[scope]
	}
	for i, scope := range s.LoadBalancing.RoutingPreference {
		near := slices.DeleteFunc(slices.Clone(left), func(w *wl) bool { return value(w, scope) != value(client, scope) })
		if s.LoadBalancing.Mode == workload.LoadBalancing_UNSPECIFIED_MODE {
			break
		} else if len(near) > 0 || s.LoadBalancing.Mode == workload.LoadBalancing_STRICT {
			left = near
		} else if i > 0 || scope != workload.LoadBalancing_NETWORK {
			break
		}
	}
	total, shares := 0.0, map[string]float64{}
	for _, w := range left {
		total += float64(w.Capacity.Value)
	}
	for _, w := range left {
		name := fmt.Sprint(w.Name, ":", port(w))
		if w.Network != client.Network {
			name = w.Name + " through the gateway"
		}
		shares[name] = float64(w.Capacity.Value) / total
	}
	return shares
}

func TestBalancingAgreesWithANaiveModelAsTheMeshChanges(t *testing.T) {
	r := rand.New(rand.NewPCG(3, 4))
	placed := func(w *wl) *wl {
		w.Locality = &workload.Locality{Region: oneOf(r, "", "r"), Zone: oneOf(r, "a", "b"), Subzone: oneOf(r, "", "s")}
		w.Node, w.ClusterId = oneOf(r, "n1", "n2"), oneOf(r, "c1", "c2")
		return w
	}
	store, all := mesh.NewStore(), map[string]*wl{}
	var db *svc
	var client *wl
	update(t, store, pod("gw", "192.0.2.1"))
	for step := range 1000 {
		if step%7 == 0 {
			db = service("db", "10.96.0.1")
			db.Ports = ports(80, oneOf[uint32](r, 0, 8080))
			db.LoadBalancing = &workload.LoadBalancing{Mode: workload.LoadBalancing_Mode(r.IntN(3)), HealthPolicy: workload.LoadBalancing_HealthPolicy(r.IntN(2))}
			for _, scope := range r.Perm(6)[:r.IntN(4)] {
				db.LoadBalancing.RoutingPreference = append(db.LoadBalancing.RoutingPreference, workload.LoadBalancing_Scope(scope+1))
			}
		}
		if step%3 == 0 {
			client = placed(pod("client", "10.0.0.1"))
		}
		store.Update(func(tx *mesh.Tx) {
			for range r.IntN(4) {
				n := r.IntN(10)
				w := placed(pod(fmt.Sprint("p", n), fmt.Sprint("10.0.1.", n)))
				if r.IntN(5) == 0 {
					delete(all, w.Name)
					tx.RemoveAddress(w.Uid)
					continue
				}
				w.Status, w.Capacity = oneOf[workload.WorkloadStatus](r, 0, 0, 1), wrapperspb.UInt32(oneOf[uint32](r, 0, 1, 1, 5, math.MaxUint32))
				w.Addresses = oneOf(r, w.Addresses, w.Addresses, w.Addresses, nil)
				if r.IntN(3) == 0 {
					w.Network, w.NetworkGateway = "east", gatewayAt("192.0.2.1")
				}
				all[w.Name] = in(oneOf(r, "db", "db", "db", "other"), w, oneOf(r, nil, []uint32{80, 9090})...)
				if err := put(tx, w); err != nil {
					t.Fatal(err)
				}
			}
		})
		s := update(t, store, db, client)

		out := mesh.Outbound{Source: named(s, "client"), Destination: addr("10.96.0.1:80")}
		tried := rarely(r, func() string { return fmt.Sprint("p", r.IntN(10)) })
		for _, name := range tried {
			out.Tried = append(out.Tried, named(s, name))
		}
		got := map[string]float64{}
		for _, c := range s.Candidates(mesh.Options{}, out) {
			if c.Protocol == mesh.DoubleHBONE {
				got[c.Remote.Name()+" through the gateway"] += c.Share
			} else if c.Err == nil {
				got[c.Workload.Name()+c.Authority[strings.Index(c.Authority, ":"):]] += c.Share
			}
		}
		if want := modelShares(db, client, all, tried); !maps.EqualFunc(got, want, func(a, b float64) bool { return math.Abs(a-b) < 1e-12 }) {
			t.Fatalf("step %d: %v\n got %v\nwant %v", step, db, got, want)
		}
	}
}
