package redirect

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"strings"
	"testing"

	"github.com/vishvananda/netlink"

	"github.com/ambientd/ambientd/internal/testkit/expect"
	"github.com/ambientd/ambientd/internal/testkit/nstest"
)

var podIPs = []netip.Addr{netip.MustParseAddr(v4.pod), netip.MustParseAddr(v6.pod)}

// newHost uses Istio's probe addresses, which no interface has.
func (l *lab) newHost(c HostConfig) *Host {
	c.ProbeIPv4, c.ProbeIPv6 = DefaultProbeIPv4, DefaultProbeIPv6
	h, err := NewHost(l.node, c)
	expect.NoError(l, err)
	l.Cleanup(func() { expect.NoError(l, h.Close()) })
	return h
}

func (l *lab) enroll() {
	l.startProxy()
	l.apply(Config{IPv6: true, ProbeIPv4: DefaultProbeIPv4, ProbeIPv6: DefaultProbeIPv6})
}

func (l *lab) probesPass() {
	l.Helper()
	l.reaches(l.inbound(v4.node, v4.pod, 80), "app from "+DefaultProbeIPv4.String())
	l.reaches(l.inbound(v6.node, v6.pod, 80), "app from "+DefaultProbeIPv6.String())
}

func (l *lab) syncs(h *Host, pods map[string][]netip.Addr, wantRepair bool) {
	l.Helper()
	if repaired, err := h.Sync(pods); err != nil || repaired != wantRepair {
		l.Errorf("Sync = %v, %v; want %v", repaired, err, wantRepair)
	}
}

func TestOnlyTheNodesOwnConnectionsSkipTheProxy(t *testing.T) {
	eachBackend(t, func(l *lab) {
		l.enroll()
		h := l.newHost(HostConfig{})
		expect.NoError(l, h.Add("uid", podIPs))
		l.probesPass()

		outside := newNS(l)
		nstest.Sysctl(l, l.node, "net/ipv4/ip_forward", "1")
		nstest.Veth(l,
			nstest.End{NS: l.node, Name: "eth1", Addrs: []string{"10.3.0.1/24"}},
			nstest.End{NS: outside, Addrs: []string{"10.3.0.2/24"}, Via: []string{"10.3.0.1"}})
		l.reaches(call{ns: outside, to: at(v4.pod, 80)}, "inbound to "+at(v4.pod, 80))

		l.syncs(l.newHost(HostConfig{KubeletUID: new(uint32(0))}), map[string][]netip.Addr{"uid": podIPs}, true)
		l.probesPass()
		expect.NoError(l, h.Remove())
		l.isCaptured(v4)
	})
}

func TestTheNodeSkipsTheProxyOnlyOnAPodsListedPorts(t *testing.T) {
	eachBackend(t, func(l *lab) {
		l.enroll()
		// These are the rules of an agent that knew no ports.
		expect.NoError(l, l.newHost(HostConfig{}).Add("listed", podIPs))
		ports := map[string][]uint16{"listed": {80, 8081}, "other": {8081}}
		h := l.newHost(HostConfig{Ports: func(uid string) []uint16 { return ports[uid] }})
		l.syncs(h, map[string][]netip.Addr{"listed": podIPs}, true)
		l.syncs(h, map[string][]netip.Addr{"listed": podIPs}, false)
		l.probesPass()

		expect.NoError(l, h.Add("other", podIPs))
		l.isCaptured(v4)
		l.isCaptured(v6)

		expect.NoError(l, errors.Join(h.Delete("other"), h.Add("listed", podIPs)))
		l.probesPass()
		l.syncs(h, map[string][]netip.Addr{"listed": podIPs}, false)
	})
}

func TestLateDeleteSparesAnAddressesNextOwner(t *testing.T) {
	t.Parallel()
	l := newLab(t, NFTables)
	l.enroll()
	h := l.newHost(HostConfig{})
	expect.NoError(t, errors.Join(h.Add("z-old", podIPs), h.Add("new", podIPs)))
	l.syncs(h, map[string][]netip.Addr{"z-old": podIPs, "new": podIPs}, false)
	expect.NoError(t, l.newHost(HostConfig{}).Delete("z-old"))
	l.probesPass()
	matchesGolden(t, l.node, "host")

	if h.Add(strings.Repeat("x", 200), podIPs) == nil || h.Add("new", []netip.Addr{{}}) == nil {
		t.Error("Add accepted a bad UID or address")
	}
	l.probesPass()
	expect.NoError(t, h.Add("new", podIPs[:1]))
	l.isCaptured(v6)
	expect.NoError(t, h.Delete("new"))
	l.isCaptured(v4)
}

func TestNewPodIsAddedEvenIfTheTableWasDeleted(t *testing.T) {
	t.Parallel()
	l := newLab(t, NFTables)
	l.enroll()
	h := l.newHost(HostConfig{})
	l.syncs(h, nil, true)
	expect.NoError(t, h.Add("uid", podIPs))
	l.probesPass()
	l.syncs(h, map[string][]netip.Addr{"uid": podIPs}, false)

	expect.NoError(t, h.Delete("uid"))
	run(t, l.node, "flush ruleset", "nft", "-f", "-")
	expect.NoError(t, h.Add("uid", podIPs))
	l.probesPass()
}

func TestHostRulesAreRepairedAndRunFirst(t *testing.T) {
	t.Parallel()
	l := newLab(t, NFTables)
	l.enroll()
	pods := map[string][]netip.Addr{"uid": podIPs}
	for i := range 500 {
		pods[fmt.Sprint("other", i)] = []netip.Addr{netip.AddrFrom4([4]byte{10, 4, byte(i >> 8), byte(i)})}
	}
	h := l.newHost(HostConfig{})
	l.syncs(h, pods, true)
	for _, damage := range []string{
		"flush ruleset",
		"flush chain inet ambientd_host probes",
		"flush set inet ambientd_host pods_v6",
		"add element inet ambientd_host pods_v4 { 10.8.8.8 }",
		"flush chain inet ambientd_host probes; delete set inet ambientd_host pods_v4",
		"add table inet ambientd_host { flags dormant; }",
	} {
		run(t, l.node, damage, "nft", "-f", "-")
		l.syncs(h, pods, true)
		l.syncs(l.newHost(HostConfig{}), pods, false)
		l.probesPass()
	}
	run(t, l.node, "table inet cni { chain c { type nat hook postrouting priority -150; masquerade; }; }", "nft", "-f", "-")
	run(t, l.node, "", "iptables-nft", "-t", "nat", "-I", "POSTROUTING", "-j", "MASQUERADE")
	l.probesPass()
	if saved := run(t, l.node, "", "iptables-nft-save"); strings.Contains(saved, "incompatible") {
		t.Errorf("iptables cannot list its rules:\n%s", saved)
	}
}

func TestIstiosHostRulesAreRemoved(t *testing.T) {
	nstest.NeedRealRoot(t)
	t.Parallel()
	for _, flavour := range []string{"nft", "legacy"} {
		l := newLab(t, NFTables)
		l.enroll()
		run(t, l.node, "create istio-inpod-probes-v4 hash:ip comment\nadd istio-inpod-probes-v4 "+v4.pod+"\n", "ipset", "restore")
		run(t, l.node, "table inet istio-ambient-nat { chain postrouting { type nat hook postrouting priority 100; }; }", "nft", "-f", "-")
		run(t, l.node, `*nat
:ISTIO_POSTRT - [0:0]
-A POSTROUTING -j ISTIO_POSTRT
-A POSTROUTING -p udp -j MASQUERADE
-A ISTIO_POSTRT -p tcp -m owner --socket-exists -m set --match-set istio-inpod-probes-v4 dst -j SNAT --to-source 169.254.7.127
COMMIT
`, "iptables-"+flavour+"-restore")
		h := l.newHost(HostConfig{})
		expect.NoError(t, errors.Join(h.Add("uid", podIPs), h.RemoveIstio(), h.RemoveIstio()))
		l.probesPass()
		left := run(t, l.node, "", "iptables-"+flavour+"-save") + run(t, l.node, "", "ipset", "list") + ruleset(t, l.node)
		if strings.Contains(strings.ToLower(left), "istio") != (flavour == "legacy") || !strings.Contains(left, "MASQUERADE") {
			t.Errorf("%s leaves:\n%s", flavour, left)
		}
		expect.NoError(t, h.Delete("uid"))
		l.isCaptured(v4)
	}
}

func TestProbesTakeTheVethOfABranchENIPod(t *testing.T) {
	t.Parallel()
	l := newLab(t, NFTables)
	l.enroll()
	// As on AWS: the main table leads to the VPC, and whatever comes from the veth is sent there too.
	const table = 101
	nstest.Veth(t, nstest.End{NS: l.node, Name: "vpc", Addrs: []string{"10.3.0.1/24"}}, nstest.End{NS: newNS(t), Addrs: []string{"10.3.0.2/24"}})
	nstest.Sysctl(t, l.node, "net/ipv4/tcp_early_demux", "0")
	count := func() (n int) {
		nstest.Do(t, l.node, func() error {
			rules, err := policyRules()
			n = len(rules)
			return err
		})
		return n
	}
	var before int
	nstest.Do(t, l.node, func() error {
		veth, err := netlink.LinkByName("eth0")
		if err != nil {
			return err
		}
		pod, vpc := netlink.NewIPNet(net.ParseIP(v4.pod)), net.ParseIP("10.3.0.2")
		err = errors.Join(
			netlink.RouteAdd(&netlink.Route{Dst: pod, Gw: vpc}),
			netlink.RouteAdd(&netlink.Route{Gw: vpc, Table: table}),
			netlink.RouteAdd(&netlink.Route{Dst: pod, LinkIndex: veth.Attrs().Index, Table: table}),
			netlink.RuleAdd(branchRule{family: netlink.FAMILY_V4, priority: 20, table: 255}.rule(0)),
			netlink.RuleDel(branchRule{family: netlink.FAMILY_V4, priority: 0, table: 255}.rule(0)),
			netlink.RuleAdd(branchRule{family: netlink.FAMILY_V4, priority: 10, table: table, from: "eth0"}.rule(0)))
		before = count()
		// This one is istio-cni's.
		return errors.Join(err, netlink.RuleAdd(branchRule{family: netlink.FAMILY_V4, priority: 512, table: table, to: podIPs[0]}.rule(0)))
	})

	h := l.newHost(HostConfig{BranchENI: true})
	expect.NoError(t, errors.Join(h.Add("uid", podIPs), h.RemoveIstio()))
	if n := count(); n != before+2 {
		t.Errorf("%d rules were added, want 2", n-before)
	}
	l.probesPass()
	successor := l.newHost(HostConfig{BranchENI: true})
	l.syncs(successor, map[string][]netip.Addr{"uid": podIPs}, false)
	l.syncs(successor, nil, true)
	if n := count(); n != before {
		t.Errorf("%d rules are left", n-before)
	}
}
