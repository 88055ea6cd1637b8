package mesh_test

import (
	"fmt"
	"testing"

	"google.golang.org/protobuf/proto"

	"github.com/ambientd/ambientd/internal/mesh"
	"github.com/ambientd/ambientd/internal/mesh/xds/workload"
	"github.com/ambientd/ambientd/internal/sys/wellknown"
)

func TestInboundTargets(t *testing.T) {
	type m = []proto.Message
	db := service("db", "fd00::1", "10.96.0.1")
	sandwich := &wl{ApplicationTunnel: &workload.ApplicationTunnel{Protocol: workload.ApplicationTunnel_PROXY, Port: 15088}}
	for name, c := range map[string]struct {
		mesh            m
		local           *wl
		opts            mesh.Options
		authority, host string
		want            string
	}{
		"own address":        {authority: "10.0.0.2:80", want: "10.0.0.2:80"},
		"another address":    {authority: "10.0.0.3:80", want: "400"},
		"no port":            {authority: "10.0.0.2", want: "400"},
		"port zero":          {authority: "10.0.0.2:0", want: "400"},
		"no host":            {authority: ":80", want: "400"},
		"the proxy's port":   {authority: "10.0.0.2:15008", want: "503"},
		"unknown hostname":   {authority: "db.example:80", want: "503"},
		"unknown port":       {mesh: m{db}, authority: "db.example:81", want: "503"},
		"service's port":     {mesh: m{db}, authority: "db.example:80", want: "10.0.0.2:8080 for db"},
		"workload's port":    {mesh: m{db}, local: in("db", &wl{}, 80, 9090), authority: "db.example:80", want: "10.0.0.2:9090 for db"},
		"service is guessed": {mesh: m{db}, local: in("db", &wl{}), authority: "10.0.0.2:8080", want: "10.0.0.2:8080 for db"},
		"forwarded host names the service": {
			mesh: m{db, service("other")}, local: in("other", in("db", &wl{})), authority: "10.0.0.2:8080", host: "other.example", want: "10.0.0.2:8080 for other",
		},
		"forwarded host of a foreign service": {mesh: m{db}, authority: "10.0.0.2:8080", host: "db.example", want: "10.0.0.2:8080"},
		"waypoint of a service": {
			mesh: m{with(db, &svc{Waypoint: gatewayNamed("wp")}), service("wp")}, local: in("wp", &wl{}), authority: "10.96.0.1:80", want: "10.0.0.2:80",
		},
		"weighted waypoint of a service": {
			mesh:      m{with(db, &svc{WeightedWaypoints: []*workload.WeightedWaypoint{{Destination: gatewayAt("10.0.0.2"), Weight: 1}}})},
			authority: "10.96.0.1:80", want: "10.0.0.2:80",
		},
		"waypoint of a workload":  {mesh: m{with(pod("x", "10.0.0.3"), &wl{Waypoint: gatewayAt("10.0.0.2")})}, authority: "10.0.0.3:80", want: "10.0.0.2:80"},
		"not that waypoint":       {mesh: m{with(db, &svc{Waypoint: gatewayNamed("wp")}), service("wp")}, authority: "10.96.0.1:80", want: "400"},
		"sandwich":                {local: sandwich, authority: "10.96.0.7:80", want: "10.0.0.2:15088 via 127.0.0.1:15088 PROXY 10.96.0.7:80"},
		"sandwich off loopback":   {local: sandwich, opts: mesh.Options{AppTunnelFromPodIP: true}, authority: "10.96.0.7:80", want: "10.0.0.2:15088 PROXY 10.96.0.7:80"},
		"sandwich by hostname":    {mesh: m{db}, local: sandwich, authority: "db.example:80", want: "10.0.0.2:15088 via 127.0.0.1:15088 PROXY 10.96.0.1:80 for db"},
		"sandwich without a VIP":  {mesh: m{service("db")}, local: sandwich, authority: "db.example:80", want: "503"},
		"sandwich without PROXY":  {local: &wl{ApplicationTunnel: &workload.ApplicationTunnel{}}, authority: "10.96.0.7:80", want: "10.0.0.2:80"},
		"sandwich into the proxy": {local: &wl{ApplicationTunnel: &workload.ApplicationTunnel{Port: 15001}}, authority: "10.96.0.7:80", want: "503"},
	} {
		t.Run(name, func(t *testing.T) {
			s := snapshot(t, append(c.mesh, with(pod("local", "10.0.0.2"), c.local))...)
			target, err := s.Accept(c.opts, mesh.Inbound{
				Workload: named(s, "local"), Local: addr("[::ffff:10.0.0.2]:15008"), Authority: c.authority, ForwardedHost: c.host,
			})
			got := target.Address.String()
			if target.Dial != target.Address {
				got += " via " + target.Dial.String()
			}
			if target.Proxy {
				got += " PROXY " + target.ProxyDestination.String()
			}
			if target.Service != nil {
				got += " for " + target.Service.Name
			}
			if err != nil {
				got = fmt.Sprint(mesh.Status(err))
			}
			if got != c.want {
				t.Errorf("got %s (%v), want %s", got, err, c.want)
			}
		})
	}
}

func TestPlaintextCannotReachTheProxysPorts(t *testing.T) {
	s := snapshot(t, pod("local", "10.0.0.2"))
	for dst, allowed := range map[string]bool{"10.0.0.2:80": true, "10.0.0.2:15001": false, "10.0.0.2:15006": false, "10.0.0.2:15008": false} {
		if _, err := s.AcceptPlaintext(mesh.Options{}, named(s, "local"), addr(dst)); (err == nil) != allowed {
			t.Errorf("%s: %v", dst, err)
		}
	}
}

func FuzzAuthorityNeverLeavesThePod(f *testing.F) {
	for _, seed := range []string{"10.0.0.2:80", "[::ffff:10.0.0.2]:80", "[fe80::1%eth0]:1", "db.example:80", "a:b:c", "u@db.example:80", ""} {
		f.Add(seed)
	}
	s := snapshot(f, pod("local", "10.0.0.2"), service("db", "10.96.0.1"))
	f.Fuzz(func(t *testing.T, authority string) {
		target, err := s.Accept(mesh.Options{}, mesh.Inbound{Workload: named(s, "local"), Local: addr("10.0.0.2:15008"), Authority: authority})
		if port := target.Dial.Port(); err == nil && (target.Dial.Addr() != ip("10.0.0.2") || port == 0 || port == wellknown.HBONEPort) {
			t.Errorf("%q reaches %s", authority, target.Dial)
		}
	})
}
