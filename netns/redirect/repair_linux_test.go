package redirect

import (
	"errors"
	"flag"
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/ambientd/ambientd/internal/testkit/expect"
	"github.com/ambientd/ambientd/internal/testkit/nstest"
	"github.com/ambientd/ambientd/netns"
)

var update = flag.Bool("update", false, "rewrite the golden files")

func ruleset(t testing.TB, ns *netns.NS, flags ...string) string {
	return run(t, ns, "", "nft", append(flags, "list", "ruleset")...)
}

// matchesGolden loads the golden file with nft and lists both, since releases of nft print the same rule differently.
func matchesGolden(t *testing.T, ns *netns.NS, name string) {
	path := filepath.Join("testdata", name+".nft")
	if *update {
		expect.NoError(t, os.WriteFile(path, []byte(ruleset(t, ns, "--numeric-priority")), 0o644))
	}
	listed := func(text string) string {
		scratch := nstest.New(t)
		run(t, scratch, text, "nft", "-f", "-")
		return ruleset(t, scratch)
	}
	golden, err := os.ReadFile(path)
	expect.NoError(t, err)
	if diff := cmp.Diff(listed(string(golden)), listed(ruleset(t, ns, "--numeric-priority"))); diff != "" {
		t.Errorf("rules differ from %s (-want +got):\n%s", path, diff)
	}
}

func TestRulesMatchGoldenFiles(t *testing.T) {
	t.Parallel()
	r := newRedirector(t, NFTables)
	// The nft program cannot load a rule that queues on every kernel.
	r.features.queue = noQueue
	for name, c := range map[string]Config{
		"ipv4":    {},
		"default": {IPv6: true, DNS: true, ProbeIPv4: DefaultProbeIPv4, ProbeIPv6: DefaultProbeIPv6},
		"leaving": {IPv6: true, DNS: true, Leaving: true},
		"ingress": {IPv6: true, Ingress: true},
		"virtual": {IPv6: true, DNS: true, VirtualInterfaces: []string{"docker0", "k6t-eth0"}},
		"exclusions": {
			IPv6: true, ExcludeInterfaces: []string{"net1"},
			ExcludeInboundPorts: []uint16{9090, 22}, ExcludeOutboundPorts: []uint16{5432},
			ExcludeInboundCIDRs: prefixes("10.1.2.3"), ExcludeOutboundCIDRs: prefixes("192.0.2.1", "2001:db8::1"),
		},
	} {
		t.Run(name, func(t *testing.T) {
			ns := nstest.New(t)
			expect.NoError(t, r.Apply(ns, c))
			matchesGolden(t, ns, name)
		})
	}
}

// repairs checks that Verify names a damage, and that Apply undoes it.
func (l *lab) repairs(named string) {
	l.Helper()
	if err := l.r.Verify(l.pod, fullConfig()); !errors.Is(err, ErrDrift) || !strings.Contains(err.Error(), named) {
		l.Errorf("Verify = %v, want drift that names %q", err, named)
	}
	l.apply(fullConfig())
	l.isCaptured(v4)
	l.isCaptured(v6)
}

func TestDamagedRulesAreFoundAndRepaired(t *testing.T) {
	t.Parallel()
	l := newLab(t, NFTables)
	l.startProxy()
	l.apply(fullConfig())
	before := ruleset(t, l.pod, "--handle")
	l.apply(fullConfig())
	if after := ruleset(t, l.pod, "--handle"); after != before {
		t.Errorf("a second Apply rewrote the rules:\n%s", after)
	}
	for command, named := range map[string]string{
		"flush ruleset": "no capture rules",
		"flush chain inet ambientd guard_inbound":                                         "guard_inbound has 0 rules",
		"insert rule inet ambientd capture_outbound accept":                               "rule 1 of chain capture_outbound",
		"add rule inet ambientd excluded_inbound accept":                                  "excluded_inbound has 4 rules",
		"add table inet ambientd { flags dormant; }":                                      "dormant",
		"add chain inet ambientd extra":                                                   "extra",
		"chain inet ambientd guard_outbound { policy drop; }":                             "guard_outbound",
		"flush chain inet ambientd mark_inbound; delete chain inet ambientd mark_inbound": "mark_inbound is missing",
	} {
		run(t, l.pod, command, "nft", "-f", "-")
		l.repairs(named)
	}
}

func TestDamagedRoutesAndOtherSettingsAreFoundAndRepaired(t *testing.T) {
	eachBackend(t, func(l *lab) {
		l.startProxy()
		l.repairs("no capture rules")
		for _, family := range []int{unix.AF_INET, unix.AF_INET6} {
			nstest.Do(l, l.pod, func() error { return netlink.RuleDel(returnRule(family, ownTable, lastPriority)) })
			l.repairs(familyName(family) + " policy rule")
			nstest.Do(l, l.pod, func() error { return netlink.RouteDel(localRoute(family, ownTable, loopbackIndex)) })
			l.repairs(familyName(family) + " route")
		}
		other := fullConfig()
		other.ProbeIPv4 = netip.MustParseAddr(v4.node)
		l.apply(other)
		l.repairs("differ")
	})
}

func TestRemoveLeavesNothing(t *testing.T) {
	eachBackend(t, func(l *lab) {
		expect.NoError(l, l.r.Remove(l.pod))
		l.startProxy()
		l.apply(fullConfig())
		expect.NoError(l, newRedirector(l, NFTables).Remove(l.pod))
		if err := l.r.Verify(l.pod, fullConfig()); !errors.Is(err, ErrNotCaptured) {
			l.Errorf("Verify = %v", err)
		}
		for _, a := range families {
			l.isBare(a)
		}
		nstest.Do(l, l.pod, func() error {
			for _, family := range []int{unix.AF_INET, unix.AF_INET6} {
				if r, err := readRouting(&netlink.Handle{}, family); len(r.ours)+len(r.routes)+r.istios > 0 || err != nil {
					l.Errorf("%s: %+v, %v", familyName(family), r, err)
				}
			}
			return nil
		})
	})
}

func TestBadConfigLeavesTheLastGoodOne(t *testing.T) {
	t.Parallel()
	r, ns := newRedirector(t, Auto), nstest.New(t)
	expect.NoError(t, r.Apply(ns, fullConfig()))
	for named, c := range map[string]Config{
		`"eth0 accept"`:      {VirtualInterfaces: []string{"eth0 accept"}},
		`"a\nb"`:             {ExcludeInterfaces: []string{"a\nb"}},
		`"sixteen-letters-"`: {ExcludeInterfaces: []string{"sixteen-letters-"}},
		`"eth*"`:             {ExcludeInterfaces: []string{"eth*"}},
		"0 is not a port":    {ExcludeOutboundPorts: []uint16{0}},
		"the limit is 64":    {ExcludeInboundPorts: make([]uint16, MaxPorts+1)},
		"IPv4 or IPv6 CIDR":  {ExcludeInboundCIDRs: []netip.Prefix{{}}},
		"not an IPv4 host":   {ProbeIPv4: DefaultProbeIPv6},
		"not an IPv6 host":   {ProbeIPv6: DefaultProbeIPv4},
	} {
		if err := r.Apply(ns, c); err == nil || !strings.Contains(err.Error(), named) {
			t.Errorf("Apply = %v, want an error that names %s", err, named)
		}
	}
	expect.NoError(t, r.Verify(ns, fullConfig()))
	if _, err := New("iptables"); err == nil {
		t.Error("New accepted an unknown backend")
	}
}

func TestAutoPicksAWorkingBackendAndNeedsNoProgram(t *testing.T) {
	t.Setenv("PATH", "")
	r := newRedirector(t, Auto)
	want := NFTables
	if nstest.RealRoot() && !nstest.KernelBefore(6, 6) {
		want = EBPF
	} else if _, err := New(EBPF); !errors.Is(err, ErrNotSupported) {
		t.Errorf("New(EBPF) = %v", err)
	}
	if r.Backend() != want {
		t.Errorf("auto chose %s, want %s", r.Backend(), want)
	}
	nesting := nstest.New(t)
	expect.NoError(t, r.Apply(nesting, Config{VirtualInterfaces: []string{"docker0"}}))
	if s, err := r.Inspect(nesting); err != nil || s.Backend != NFTables {
		t.Errorf("with virtual interfaces: %+v, %v", s, err)
	}
	// A virtual machine captures the namespace that the process itself is in.
	own := nstest.Host(t)
	expect.NoError(t, r.Apply(own, Config{IPv6: true, DNS: true}))
	expect.NoError(t, r.Verify(own, Config{IPv6: true, DNS: true}))
	expect.NoError(t, r.Remove(own))
}
