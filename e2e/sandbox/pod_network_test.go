package sandbox_test

import (
	"errors"
	"fmt"
	"net"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"

	"github.com/ambientd/ambientd/e2e/sandbox/harness"
	"github.com/ambientd/ambientd/internal/testkit/expect"
)

// The tests here give shop/db a network of its own before it joins. What they see must be the same before, in and after the mesh.

// withNeighbour starts with nothing enrolled, and a cable from net1 in shop/db to net1 in the pod legacy/box.
func withNeighbour(t *testing.T, backend string) *harness.Mesh {
	harness.Needs(t, "nft", "ip", "tc")
	m := harness.Up(t, harness.Options{
		Manifests: strings.Replace(insideAndOut, harness.Namespace("shop", true), harness.Namespace("shop", false), 1),
		Files:     map[string]string{"box.yaml": harness.Pod("legacy/box", "node-2")}, Backend: backend,
	})
	pid := m.Shell("legacy/box", "setsid sleep 600 >/dev/null 2>&1 & echo $!")
	m.Shell("shop/db", "echo 1 >/proc/sys/net/ipv6/conf/default/disable_ipv6; ip link add net1 up type veth peer name net1 netns %s", pid)
	m.Shell("legacy/box", "ip link set net1 up")
	for _, pod := range []string{"shop/db", "shop/web", "legacy/db", "legacy/box"} {
		m.Serve(pod, echoPort, func(conn *net.TCPConn) { fmt.Fprint(conn, pod, " sees ", conn.RemoteAddr().(*net.TCPAddr).IP) })
	}
	return m
}

// call returns who answers on an address, and whom it sees.
func call(t *testing.T, dialer *net.Dialer, address string) string {
	conn, err := dialer.DialContext(t.Context(), "tcp", address)
	if err != nil {
		return harness.Outcome(err)
	}
	defer conn.Close()
	_ = conn.SetDeadline(time.Now().Add(harness.Patience))
	answer := make([]byte, 100)
	n, err := conn.Read(answer)
	if err != nil {
		return harness.Outcome(err)
	}
	return string(answer[:n])
}

const networkState = `for family in -4 -6; do ip $family rule; ip $family route show table all; done; nft -s list ruleset; tc qdisc show
grep . /proc/sys/net/ipv4/conf/*/route_localnet /proc/sys/net/ipv4/conf/*/accept_local /proc/sys/net/ipv4/conf/*/rp_filter`

func checkUnchangedByTheLabel(t *testing.T, m *harness.Mesh, want []string, look func() []string) {
	before := m.Shell("shop/db", networkState)
	for i, when := range []string{"before the mesh", "in the mesh", "after it"} {
		if i > 0 {
			setLabel(m, i == 1)
		}
		if diff := cmp.Diff(want, look()); diff != "" {
			t.Errorf("%s (-want +got):\n%s", when, diff)
		}
	}
	m.Eventually("the pod's network to be as it was", func() error {
		if diff := cmp.Diff(before, m.Shell("shop/db", networkState)); diff != "" {
			return fmt.Errorf("(-before +now):\n%s", diff)
		}
		return nil
	})
}

func TestAPodsRoutesRulesAndBindingsWorkAsBefore(t *testing.T) {
	harness.OnEachBackend(t, func(t *testing.T, backend string) {
		m := withNeighbour(t, backend)
		// Table 100 is what the sbr plugin fills. 198.51.100.1 can be reached only through it.
		m.Shell("shop/db", `ip address add 192.168.50.1/24 dev net1; ip route add default via 192.168.50.2 table 100
			ip rule add from 192.168.50.1 lookup 100; ip rule add fwmark 7 lookup 100; ip route add default via 192.168.50.2 metric 5000
			echo 1 >/proc/sys/net/ipv4/conf/lo/route_localnet`)
		m.Shell("legacy/box", "ip address add 192.168.50.2/24 dev net1; ip address add 198.51.100.1/32 dev lo")
		beyond, own := fmt.Sprint("198.51.100.1:", echoPort), m.IP("shop/db", 4).String()
		fromAddress := harness.Socket{}.Dialer(m.Sandbox, "shop/db")
		fromAddress.LocalAddr = &net.TCPAddr{IP: net.IPv4(192, 168, 50, 1)}
		bySecond := "legacy/box sees 192.168.50.1"
		want := []string{bySecond, bySecond, bySecond, "shop/db sees 192.168.50.2", "shop/web sees " + own, "legacy/db sees " + m.IP("shop/db", 6).String()}
		checkUnchangedByTheLabel(t, m, want, func() []string {
			onEth0 := harness.Socket{Device: "eth0"}.Dialer(m.Sandbox, "shop/db")
			return []string{
				call(t, fromAddress, beyond),
				call(t, harness.Socket{Mark: 7}.Dialer(m.Sandbox, "shop/db"), beyond),
				call(t, harness.Socket{Device: "net1"}.Dialer(m.Sandbox, "shop/db"), beyond),
				call(t, harness.Socket{}.Dialer(m.Sandbox, "legacy/box"), fmt.Sprint("192.168.50.1:", echoPort)),
				call(t, onEth0, m.Addr("shop/web", echoPort)),
				call(t, onEth0, m.Addr6("legacy/db", echoPort)),
			}
		})
	})
}

// The pod has what dockerd makes, with legacy/box as the container.
func TestAContainerInAPodConnectsOutAndIsReached(t *testing.T) {
	harness.OnEachBackend(t, func(t *testing.T, backend string) {
		m := withNeighbour(t, backend)
		own := m.IP("shop/db", 4)
		m.Shell("shop/db", `ip link add docker0 up type bridge; ip address add 172.17.0.1/16 dev docker0; ip link set net1 master docker0
			echo 1 >/proc/sys/net/ipv4/ip_forward`)
		m.Shell("legacy/box", "ip link set eth0 down; ip address add 172.17.0.2/16 dev net1; ip route add default via 172.17.0.1")
		m.Nft("shop/db", `table ip docker {
			chain post { type nat hook postrouting priority 100; ip saddr 172.17.0.0/16 oifname != docker0 masquerade; }
			chain publish { ip daddr %s tcp dport 8080 dnat to 172.17.0.2:%d; }
			chain pre { type nat hook prerouting priority -100; jump publish; }
			chain out { type nat hook output priority -100; jump publish; }
			chain firewall { type filter hook forward priority 0; iifname docker0 tcp dport 25 reject with tcp reset; }
		}`, own, echoPort)
		m.Echo("legacy/db", 25)
		from := func(pod string) *net.Dialer { return harness.Socket{}.Dialer(m.Sandbox, pod) }
		want := []string{
			fmt.Sprint("legacy/db sees ", own), fmt.Sprint("shop/web sees ", own), "ECONNREFUSED", "shop/db sees 172.17.0.2", "legacy/box sees 172.17.0.1",
			fmt.Sprint("legacy/box sees ", m.IP("shop/web", 4)), fmt.Sprint("legacy/box sees ", m.IP("legacy/web", 4)),
		}
		checkUnchangedByTheLabel(t, m, want, func() []string {
			return []string{
				call(t, from("legacy/box"), m.Addr("legacy/db", echoPort)),
				call(t, from("legacy/box"), m.Addr("shop/web", echoPort)),
				call(t, from("legacy/box"), m.Addr("legacy/db", 25)),
				call(t, from("legacy/box"), fmt.Sprint("172.17.0.1:", echoPort)),
				call(t, from("shop/db"), fmt.Sprint("172.17.0.2:", echoPort)),
				call(t, from("shop/web"), m.Addr("shop/db", 8080)),
				call(t, from("legacy/web"), m.Addr("shop/db", 8080)),
			}
		})
	})
}

func TestAPodsOwnNATSeesConnectionsArriveAndLeaveAsBefore(t *testing.T) {
	harness.OnEachBackend(t, func(t *testing.T, backend string) {
		m := withNeighbour(t, backend)
		m.Nft("shop/db", `table inet own {
			chain arriving { type nat hook prerouting priority -100; iifname eth0 tcp dport 80 redirect to :%d; }
			chain leaving { type nat hook output priority -100; ip daddr 198.51.100.9 dnat ip to %s; tcp dport 81 redirect to :%[1]d; }
			chain firewall { type filter hook input priority 0; iif lo accept; tcp dport 25 reject with tcp reset; }
		}`, echoPort, m.IP("legacy/db", 4))
		m.Echo("shop/db", 25)
		from := func(pod string) *net.Dialer { return harness.Socket{}.Dialer(m.Sandbox, pod) }
		want := []string{fmt.Sprint("legacy/db sees ", m.IP("shop/db", 4))}
		for _, client := range []string{"shop/web", "legacy/web"} {
			want = append(want, fmt.Sprint("shop/db sees ", m.IP(client, 4)), fmt.Sprint("shop/db sees ", m.IP(client, 6)), "ECONNREFUSED", "ECONNREFUSED")
		}
		checkUnchangedByTheLabel(t, m, want, func() []string {
			got := []string{call(t, from("shop/db"), fmt.Sprint("198.51.100.9:", echoPort))}
			for _, client := range []string{"shop/web", "legacy/web"} {
				for _, address := range []string{m.Addr("shop/db", 80), m.Addr6("shop/db", 80), m.Addr("shop/db", 81), m.Addr("shop/db", 25)} {
					got = append(got, call(t, from(client), address))
				}
			}
			return got
		})
	})
}

func TestConnectionsOutlastNATRulesThatComeAndGo(t *testing.T) {
	harness.Needs(t, "nft")
	harness.OnEachBackend(t, func(t *testing.T, backend string) {
		m := harness.Up(t, harness.Options{Manifests: insideAndOut, Backend: backend})
		m.Echo("shop/db", echoPort)
		pairs := connectEach(t, m, meshRoutes)
		m.Nft("shop/db", "table ip own { chain c { type nat hook prerouting priority -100; tcp dport 80 redirect to :%d; }; }", echoPort)
		m.Eventually("the redirected port", func() error { return m.Ping("shop/web", m.Addr("shop/db", 80)) })
		for _, client := range []string{"shop/web", "legacy/web"} {
			expect.NoError(t, harness.Exchange(m.Dial(client, m.Addr("shop/db", 80)), 0, 10<<20))
		}
		pairs = append(pairs, connectEach(t, m, meshRoutes)...)
		talkOnEach(t, "with the rules", pairs)
		m.Nft("shop/db", "delete table ip own")
		m.Eventually("the filters' removal", func() error {
			if filters := m.Shell("shop/db", "tc filter show dev lo egress"); filters != "" {
				return errors.New(filters)
			}
			return nil
		})
		talkOnEach(t, "after them", pairs)
	})
}
