package mesh_test

import (
	"errors"
	"fmt"
	"math"
	"slices"
	"strings"
	"testing"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/wrapperspb"

	"github.com/ambientd/ambientd/internal/mesh"
	"github.com/ambientd/ambientd/internal/mesh/xds/workload"
)

func describe(r mesh.Route) string {
	accounts := func(ids []string) string { return strings.ReplaceAll(fmt.Sprint(ids), identity(""), "") }
	text := ""
	if r.Resolve != "" {
		text = r.Resolve + ": "
		anyone := mesh.Outbound{Source: &mesh.Workload{Profile: &mesh.Profile{}, Placement: &mesh.Placement{}}}
		r, _ = mesh.NewStore().Snapshot().Resolved(anyone, r, ip("203.0.113.9"))
	}
	text += fmt.Sprint(r.Protocol, " ", r.NextHop)
	if r.Protocol != mesh.TCP {
		text += " " + r.Authority + " " + accounts(r.Identities)
	}
	if r.Protocol == mesh.DoubleHBONE {
		text += accounts(r.InnerIdentities)
	}
	if r.Waypoint {
		text += " waypoint"
	}
	if r.Service != nil {
		text += " for " + r.Service.Name
	}
	return text
}

func plaintext(w *wl) *wl {
	w.TunnelProtocol = workload.TunnelProtocol_NONE
	return w
}

func hinted(w *wl, zones ...string) *wl {
	hints := &workload.ZoneHints{Hints: []*workload.ZoneHints_Hint{{Service: "shop/db.example", Zones: zones}}}
	return with(w, &wl{Extensions: workload.Extend(nil, workload.ZoneHintsExtension, hints)})
}

func guardedBy(ingress, egress workload.PortRules, uncaptured ...uint32) *wl {
	extras := &workload.WorkloadExtras{Ingress: ingress, Egress: egress, UncapturedPorts: uncaptured}
	return &wl{Extensions: workload.Extend(nil, workload.WorkloadExtension, extras)}
}

func TestOutboundRoutes(t *testing.T) {
	type m = []proto.Message
	db, db1, db2 := service("db", "10.96.0.1"), in("db", pod("db1", "10.0.0.2")), in("db", pod("db2", "10.0.0.3"))
	wp, wp1 := service("wp", "10.96.0.9"), in("wp", pod("wp1", "10.0.0.9"))
	passthrough := &svc{LoadBalancing: &workload.LoadBalancing{Mode: workload.LoadBalancing_PASSTHROUGH}}
	remote := &wl{Network: "east", NetworkGateway: gatewayAt("192.0.2.1")}
	kube := with(db, &svc{Hostname: "db.shop.svc.cluster.local"})
	inKube := with(pod("db1", "10.0.0.2"), &wl{Services: map[string]*workload.PortList{"shop/db.shop.svc.cluster.local": {}}})
	external := func(address string) *svc {
		extras := &workload.ServiceExtras{Outer: []*workload.ServiceExtras_Outer{{Address: ip(address).AsSlice(), Port: 80, ServicePort: 80}}}
		return with(kube, &svc{Extensions: workload.Extend(nil, workload.ServiceExtension, extras)})
	}
	const byPort = workload.PortRules_BY_PORT
	const toDB1, toDB2 = "HBONE 10.0.0.2:15008 10.0.0.2:8080 [db1] for db", "HBONE 10.0.0.3:15008 10.0.0.3:8080 [db2] for db"

	for name, c := range map[string]struct {
		mesh   m
		client *wl
		opts   mesh.Options
		to     string
		tried  []string
		want   []string
		err    error
	}{
		"unknown address":         {to: "192.0.2.7:80", want: []string{"TCP 192.0.2.7:80"}},
		"unknown address refused": {opts: mesh.Options{RefuseUnknown: true}, to: "192.0.2.7:80", err: mesh.ErrUnknownDestination},
		"the proxy's own port":    {to: "127.0.0.1:15001", err: mesh.ErrProxyPort},
		"the SOCKS5 port when on": {opts: mesh.Options{SOCKS5: true}, to: "[::1]:15080", err: mesh.ErrProxyPort},
		"pod by mapped address":   {mesh: m{db1}, to: "[::ffff:10.0.0.2]:5", want: []string{"HBONE 10.0.0.2:15008 10.0.0.2:5 [db1]"}},
		"unready pod by address": {
			mesh: m{with(db1, &wl{Status: workload.WorkloadStatus_UNHEALTHY})}, to: "10.0.0.2:5", want: []string{"HBONE 10.0.0.2:15008 10.0.0.2:5 [db1]"},
		},
		"pod outside the mesh": {mesh: m{plaintext(pod("x", "10.0.0.2"))}, to: "10.0.0.2:5", want: []string{"TCP 10.0.0.2:5"}},
		"host network pod is not found by address": {
			mesh: m{with(db1, &wl{NetworkMode: workload.NetworkMode_HOST_NETWORK})}, to: "10.0.0.2:5", want: []string{"TCP 10.0.0.2:5"},
		},
		"a pod beats an entry on its address": {
			mesh: m{db1, with(pod("vm", "10.0.0.2"), &wl{Uid: "A/WorkloadEntry/vm"})}, to: "10.0.0.2:5", want: []string{"HBONE 10.0.0.2:15008 10.0.0.2:5 [db1]"},
		},
		"a new pod beats a terminating one": {
			mesh: m{db1, with(pod("a", "10.0.0.2"), &wl{Status: workload.WorkloadStatus_UNHEALTHY})}, to: "10.0.0.2:5", want: []string{"HBONE 10.0.0.2:15008 10.0.0.2:5 [db1]"},
		},
		"service":                  {mesh: m{db1, db, db2}, to: "10.96.0.1:80", want: []string{toDB1, toDB2}},
		"service without the port": {mesh: m{kube, inKube}, to: "10.96.0.1:81", err: mesh.ErrUnknownPort},
		"entry without the port":   {mesh: m{db, db1}, to: "10.96.0.1:81", want: []string{"TCP 10.96.0.1:81"}},
		"entry without the port, at an allocated address": {
			mesh: m{service("db", "240.240.0.1")}, to: "240.240.0.1:81", want: []string{"db.example: TCP 203.0.113.9:81"},
		},
		"entry without the port, where the unknown is refused": {
			mesh: m{db, db1}, opts: mesh.Options{RefuseUnknown: true}, to: "10.96.0.1:81", err: mesh.ErrUnknownPort,
		},
		"the server's policy names ports": {mesh: m{db, with(db1, guardedBy(byPort, 0))}, to: "10.96.0.1:80", want: []string{"HBONE 10.0.0.2:8080 10.0.0.2:8080 [db1] for db"}},
		"the client's policy names ports": {mesh: m{db1}, client: guardedBy(0, byPort), to: "10.0.0.2:5", want: []string{"HBONE 10.0.0.2:5 10.0.0.2:5 [db1]"}},
		"the client's policy cannot open the server's other ports": {
			mesh: m{with(db1, guardedBy(byPort, 0))}, client: guardedBy(0, workload.PortRules_HBONE_PORT), to: "10.0.0.2:5", want: []string{"HBONE 10.0.0.2:5 10.0.0.2:5 [db1]"},
		},
		"an endpoint that is a Service's address": {
			mesh: m{service("alias", "192.0.2.1"), in("alias", plaintext(with(pod("e", "10.96.0.1"), &wl{Uid: "entry"})), 80, 80), kube, inKube}, to: "192.0.2.1:80", want: []string{toDB1},
		},
		"an external IP":                        {mesh: m{external("192.0.2.1"), inKube}, to: "192.0.2.1:80", want: []string{toDB1}},
		"an external IP takes over no pod":      {mesh: m{external("10.0.0.3"), inKube, db2}, to: "10.0.0.3:80", want: []string{"HBONE 10.0.0.3:15008 10.0.0.3:80 [db2]"}},
		"an external IP's waypoint is missing":  {mesh: m{with(external("192.0.2.1"), &svc{Waypoint: gatewayNamed("wp")}), inKube}, to: "192.0.2.1:80", err: mesh.ErrUnknownGateway},
		"a slice's endpoint has only its ports": {mesh: m{db, with(db1, &wl{Uid: "c/discovery.k8s.io/EndpointSlice/shop/db/1"})}, to: "10.96.0.1:80", err: mesh.ErrNoEndpoint},
		"the port is not captured":              {mesh: m{db, with(db1, guardedBy(byPort, 0, 8080))}, to: "10.96.0.1:80", want: []string{toDB1}},
		"service without endpoints":             {mesh: m{db}, to: "10.96.0.1:80", err: mesh.ErrNoEndpoint},
		"service's names are accepted": {
			mesh: m{with(db, &svc{SubjectAltNames: []string{identity("old")}}), db1}, to: "10.96.0.1:80",
			want: []string{"HBONE 10.0.0.2:15008 10.0.0.2:8080 [db1 old] for db"},
		},
		"endpoint's waypoint is not used for a service": {
			mesh: m{db, with(db1, &wl{Waypoint: gatewayNamed("wp")}), wp, wp1}, to: "10.96.0.1:80", want: []string{toDB1},
		},
		"family of the VIP": {
			mesh: m{service("db", "fd00::1"), in("db", pod("db1", "10.0.0.2", "fd01::2"))}, to: "[fd00::1]:80",
			want: []string{"HBONE [fd01::2]:15008 [fd01::2]:8080 [db1] for db"},
		},
		"endpoint without the service's family": {
			mesh: m{with(db, &svc{IpFamilies: workload.IPFamilies_IPV4_ONLY}), db1, in("db", pod("six", "fd01::2"))}, to: "10.96.0.1:80", want: []string{toDB1},
		},
		"hostname endpoint": {
			mesh: m{db, in("db", with(pod("vm"), &wl{Hostname: "vm.test"}))}, to: "10.96.0.1:80",
			want: []string{"vm.test: HBONE 203.0.113.9:15008 203.0.113.9:8080 [vm] for db"},
		},
		"passthrough":                     {mesh: m{with(db, passthrough), db1}, opts: mesh.Options{RefuseUnknown: true}, to: "10.96.0.1:7", want: []string{"TCP 10.96.0.1:7 for db"}},
		"a range of one address is a VIP": {mesh: m{service("db", "10.0.0.2/32"), db1}, to: "10.0.0.2:80", want: []string{toDB1}},
		"longest range": {
			mesh: m{with(service("wide", "0.0.0.0/0"), passthrough), with(service("narrow", "192.0.2.0/24"), passthrough)},
			to:   "192.0.2.7:80", want: []string{"TCP 192.0.2.7:80 for narrow"},
		},
		"own namespace's range beats a longer one": {
			mesh: m{with(service("wide", "0.0.0.0/0"), passthrough), with(service("narrow", "192.0.2.0/24"), &svc{Namespace: "other"})},
			to:   "192.0.2.7:80", want: []string{"TCP 192.0.2.7:80 for wide"},
		},
		"a range does not take a pod's traffic out of mutual TLS": {
			mesh: m{with(service("wide", "0.0.0.0/0"), passthrough), db1}, to: "10.0.0.2:5", want: []string{"HBONE 10.0.0.2:15008 10.0.0.2:5 [db1]"},
		},
		"another namespace's private service": {
			mesh: m{with(db, &svc{Namespace: "other", Visibility: workload.Service_NAMESPACE})}, to: "10.96.0.1:80", want: []string{"TCP 10.96.0.1:80"},
		},
		"canonical service wins a VIP": {
			mesh: m{with(db, &svc{Namespace: "a"}), with(with(service("z", "10.96.0.1"), passthrough), &svc{Namespace: "b", Canonical: true})},
			to:   "10.96.0.1:80", want: []string{"TCP 10.96.0.1:80 for z"},
		},
		"service waypoint": {
			mesh: m{with(db, &svc{Waypoint: gatewayAt("10.96.0.9")}), wp, wp1}, to: "10.96.0.1:81",
			want: []string{"HBONE 10.0.0.9:15008 10.96.0.1:81 [wp1] waypoint for db"},
		},
		"missing waypoint is not bypassed": {mesh: m{with(db, &svc{Waypoint: gatewayNamed("wp")}), db1}, to: "10.96.0.1:80", err: mesh.ErrUnknownGateway},
		"waypoint of a VIP that is also an endpoint's address": {
			mesh: m{with(service("db", "10.0.0.2"), &svc{Waypoint: gatewayNamed("wp")}), db1, wp, wp1}, to: "10.0.0.2:80",
			want: []string{"HBONE 10.0.0.9:15008 10.0.0.2:80 [wp1] waypoint for db"},
		},
		"weights of zero fall back to the waypoint": {
			mesh: m{with(db, &svc{Waypoint: gatewayNamed("wp"), WeightedWaypoints: []*workload.WeightedWaypoint{{Destination: gatewayNamed("x")}}}), wp, wp1},
			to:   "10.96.0.1:80", want: []string{"HBONE 10.0.0.9:15008 10.96.0.1:80 [wp1] waypoint for db"},
		},
		"sandwiched waypoint without the HBONE port": {
			mesh: m{
				with(db, &svc{Waypoint: gatewayNamed("wp")}), &svc{Namespace: "shop", Hostname: "wp.example"},
				with(wp1, &wl{ApplicationTunnel: &workload.ApplicationTunnel{Port: 15088}}),
			},
			to: "10.96.0.1:80", want: []string{"HBONE 10.0.0.9:15008 10.96.0.1:80 [wp1] waypoint for db"},
		},
		"workload waypoint": {
			mesh: m{with(db1, &wl{Waypoint: gatewayAt("10.0.0.9")}), wp1}, to: "10.0.0.2:5",
			want: []string{"HBONE 10.0.0.9:15008 10.0.0.2:5 [wp1] waypoint"},
		},
		"the waypoint itself goes direct": {
			mesh: m{with(db1, &wl{Waypoint: gatewayNamed("wp")}), wp}, client: in("wp", &wl{}), to: "10.0.0.2:5",
			want: []string{"HBONE 10.0.0.2:15008 10.0.0.2:5 [db1]"},
		},
		"the waypoint's account alone does not": {
			mesh: m{with(db1, &wl{Waypoint: gatewayAt("10.0.0.9")}), wp1}, client: &wl{ServiceAccount: "wp1"}, to: "10.0.0.2:5",
			want: []string{"HBONE 10.0.0.9:15008 10.0.0.2:5 [wp1] waypoint"},
		},
		"other network": {
			mesh: m{with(db, &svc{SubjectAltNames: []string{identity("far")}}), in("db", with(pod("db1"), remote)), pod("gw", "192.0.2.1")},
			to:   "10.96.0.1:80", want: []string{"DOUBLEHBONE 192.0.2.1:15008 db.example:80 [gw][far] for db"},
		},
		"other network without a gateway": {mesh: m{db, with(db1, &wl{Network: "east"})}, to: "10.96.0.1:80", err: mesh.ErrNoNetworkGateway},
		"waypoint on another network": {
			mesh: m{with(db, &svc{Waypoint: gatewayNamed("wp")}), with(wp, &svc{SubjectAltNames: []string{identity("wp")}}), with(wp1, remote), pod("gw", "192.0.2.1")},
			to:   "10.96.0.1:80", want: []string{"DOUBLEHBONE 192.0.2.1:15008 db.example:80 [gw][wp] waypoint for db"},
		},
		"zone hints": {
			mesh: m{db, hinted(db1, "a"), hinted(db2, "b")}, client: &wl{Locality: &workload.Locality{Zone: "b"}}, to: "10.96.0.1:80", want: []string{toDB2},
		},
		"incomplete zone hints": {
			mesh: m{db, db1, hinted(db2, "b")}, client: &wl{Locality: &workload.Locality{Zone: "b"}}, to: "10.96.0.1:80", want: []string{toDB1, toDB2},
		},
		"retry takes another endpoint": {mesh: m{db, db1, db2}, to: "10.96.0.1:80", tried: []string{"db1"}, want: []string{toDB2}},
		"retry runs out":               {mesh: m{db, db1, db2}, to: "10.96.0.1:80", tried: []string{"db1", "db2"}, err: mesh.ErrNoEndpoint},
		"a pod is not retried":         {mesh: m{db1}, to: "10.0.0.2:5", tried: []string{"db1"}, err: mesh.ErrNoEndpoint},
		"retry avoids a failed gateway": {
			mesh: m{db, db1, with(db2, remote), pod("gw", "192.0.2.1")}, to: "10.96.0.1:80", tried: []string{"gw"}, want: []string{toDB1},
		},
	} {
		t.Run(name, func(t *testing.T) {
			s := snapshot(t, append(c.mesh, with(pod("client", "10.0.0.1"), c.client))...)
			out := mesh.Outbound{Source: named(s, "client"), SourceIP: ip("10.0.0.1"), Destination: addr(c.to)}
			for _, name := range c.tried {
				out.Tried = append(out.Tried, named(s, name))
			}
			var got []string
			for _, candidate := range s.Candidates(c.opts, out) {
				if !errors.Is(candidate.Err, c.err) {
					t.Fatalf("error %v, want %v", candidate.Err, c.err)
				}
				if candidate.Err == nil {
					got = append(got, describe(candidate.Route))
				}
			}
			if slices.Sort(got); !slices.Equal(got, c.want) {
				t.Errorf("candidates\n got %q\nwant %q", got, c.want)
			}
			if route, err := s.Route(c.opts, out); !errors.Is(err, c.err) || err == nil && !slices.Contains(c.want, describe(route)) {
				t.Errorf("Route = %s, %v", describe(route), err)
			}
		})
	}
}

func TestConnectionsFollowWaypointWeightsAndCapacity(t *testing.T) {
	s := snapshot(t, pod("client", "10.0.0.1"), service("a"), service("b"),
		with(service("db", "10.96.0.1"), &svc{WeightedWaypoints: []*workload.WeightedWaypoint{
			{Destination: gatewayNamed("a"), Weight: 80}, {Destination: gatewayNamed("b"), Weight: 20},
		}}),
		in("a", pod("a1", "10.0.1.1")), in("a", with(pod("a2", "10.0.1.2"), &wl{Capacity: wrapperspb.UInt32(3)})), in("b", pod("b1", "10.0.2.1")))
	out := mesh.Outbound{Source: named(s, "client"), Destination: addr("10.96.0.1:80")}

	// The tolerance is more than eight standard deviations.
	const connections, tolerance = 20_000, 0.03
	seen := map[string]float64{}
	for range connections {
		route, err := s.Route(mesh.Options{}, out)
		if err != nil || !route.Retry {
			t.Fatalf("Route = %+v, %v", route, err)
		}
		seen[route.Workload.Name()] += 1.0 / connections
	}
	want := map[string]float64{"a1": 0.2, "a2": 0.6, "b1": 0.2}
	for _, c := range s.Candidates(mesh.Options{}, out) {
		name := c.Workload.Name()
		if math.Abs(c.Share-want[name]) > 1e-9 || math.Abs(seen[name]-want[name]) > tolerance {
			t.Errorf("%s: share %.3f, seen %.3f, want %.3f", name, c.Share, seen[name], want[name])
		}
	}

	out.Tried = []*mesh.Workload{named(s, "a1"), named(s, "a2")}
	for _, c := range s.Candidates(mesh.Options{}, out) {
		if c.Err != nil || c.Workload.Name() != "b1" {
			t.Errorf("after the first waypoint failed: %s, %v", describe(c.Route), c.Err)
		}
	}
}

func TestATunnelOnAnApplicationsPortReachesNoOther(t *testing.T) {
	s := snapshot(t, pod("db", "10.0.0.2"))
	for authority, want := range map[string]error{"10.0.0.2:81": nil, "10.0.0.2:80": mesh.ErrWrongPort} {
		_, err := s.Accept(mesh.Options{}, mesh.Inbound{Workload: s.WorkloadAt("", ip("10.0.0.2")), Local: addr("10.0.0.2:81"), Authority: authority})
		if !errors.Is(err, want) {
			t.Errorf("%s: got %v, want %v", authority, err, want)
		}
	}
}
