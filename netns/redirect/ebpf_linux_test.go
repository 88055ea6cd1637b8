package redirect

import (
	"errors"
	"net"
	"net/netip"
	"os"
	"strings"
	"testing"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/asm"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/ambientd/ambientd/internal/testkit/expect"
	"github.com/ambientd/ambientd/internal/testkit/nstest"
	"github.com/ambientd/ambientd/netns"
)

func newEBPFLab(t *testing.T) *lab {
	t.Parallel()
	l := newLab(t, EBPF)
	l.startProxy()
	return l
}

func (l *lab) has(backend Backend) {
	l.Helper()
	if got := l.state().Backend; got != backend {
		l.Errorf("the pod has backend %q, want %q", got, backend)
	}
}

func (l *lab) link(name string) (link netlink.Link) {
	nstest.Do(l, l.pod, func() (err error) {
		link, err = netlink.LinkByName(name)
		return err
	})
	return link
}

func TestEBPFMakesNoConntrackEntryAndOutlivesItsLoader(t *testing.T) {
	l := newEBPFLab(t)
	l.apply(fullConfig())
	expect.NoError(t, l.r.Close())
	for _, a := range families {
		l.isCaptured(a)
		l.reaches(l.outbound(a.far, 53), "dns")
	}
	nstest.Do(t, l.pod, func() error {
		if count := sysctl("netfilter/nf_conntrack_count"); count != "0" && count != "" {
			t.Errorf("the pod has %s conntrack entries", count)
		}
		return nil
	})

	// A successor has other maps, and must still carry the connections that are open.
	open := []*session{l.reaches(l.outbound(v4.far, 80), "outbound to "+at(v4.far, 80)), l.reaches(l.outbound(v6.far, 53), "dns")}
	l.r = newRedirector(t, EBPF)
	expect.NoError(t, l.r.Verify(l.pod, fullConfig()))
	l.apply(Config{IPv6: true, DNS: true})
	for _, s := range open {
		l.echoes(s, 1000)
	}
}

func TestPodKeepsItsBackend(t *testing.T) {
	nstest.NeedRealRoot(t)
	eachBackend(t, func(l *lab) {
		first := l.r.Backend()
		l.startProxy()
		l.apply(Config{})
		l.r = newRedirector(l, map[Backend]Backend{NFTables: EBPF, EBPF: NFTables}[first])
		l.apply(fullConfig())
		l.has(first)
		l.isCaptured(v6)
		expect.NoError(l, l.r.Remove(l.pod))
		l.apply(fullConfig())
		l.has(l.r.Backend())
		l.isCaptured(v6)
	})
}

// addForeignFilters puts a program that ends the chain on both hooks of eth0, at our priority.
func (l *lab) addForeignFilters(verdict int32) {
	program, err := ebpf.NewProgram(&ebpf.ProgramSpec{Type: ebpf.SchedCLS, Instructions: asm.Instructions{asm.Mov.Imm(asm.R0, verdict), asm.Return()}})
	expect.NoError(l, err)
	defer program.Close()
	index := l.link("eth0").Attrs().Index
	nstest.Do(l, l.pod, func() error {
		err := netlink.QdiscReplace(&netlink.Clsact{QdiscAttrs: netlink.QdiscAttrs{LinkIndex: index, Handle: netlink.MakeHandle(0xffff, 0), Parent: netlink.HANDLE_CLSACT}})
		for _, parent := range []uint32{netlink.HANDLE_MIN_INGRESS, netlink.HANDLE_MIN_EGRESS} {
			err = errors.Join(err, netlink.FilterAdd(&netlink.BpfFilter{
				FilterAttrs: netlink.FilterAttrs{LinkIndex: index, Parent: parent, Priority: 1, Protocol: unix.ETH_P_ALL},
				Fd:          program.FD(), Name: "foreign", DirectAction: true,
			}))
		}
		return err
	})
}

func TestEBPFLivesBesideOtherPrograms(t *testing.T) {
	l := newEBPFLab(t)
	l.addForeignFilters(int32(netlink.TC_ACT_OK))
	l.apply(fullConfig())
	l.has(EBPF)
	l.isCaptured(v4)
	l.addForeignFilters(int32(netlink.TC_ACT_OK))
	l.repairs("not first")

	// The other program still decides about what we let pass, and stays when we go.
	l.addForeignFilters(int32(netlink.TC_ACT_SHOT))
	l.apply(fullConfig())
	l.reachesNobody(l.outbound(v4.probe, 80))
	expect.NoError(t, l.r.Remove(l.pod))
	eth0 := l.link("eth0")
	nstest.Do(t, l.pod, func() error {
		filters, err := netlink.FilterList(eth0, netlink.HANDLE_MIN_EGRESS)
		if len(filters) != 3 {
			t.Errorf("after Remove: %v, want the three foreign filters", filters)
		}
		return err
	})
}

func TestDamagedProgramsAreFoundAndRepaired(t *testing.T) {
	l := newEBPFLab(t)
	l.apply(fullConfig())
	for _, name := range []string{"lo", "eth0"} {
		attrs := netlink.QdiscAttrs{LinkIndex: l.link(name).Attrs().Index, Handle: netlink.MakeHandle(0xffff, 0), Parent: netlink.HANDLE_CLSACT}
		nstest.Do(t, l.pod, func() error { return netlink.QdiscDel(&netlink.Clsact{QdiscAttrs: attrs}) })
		l.repairs("ingress of " + name)
	}
	nstest.Sysctl(t, l.pod, "net/ipv4/conf/lo/accept_local", "0")
	l.repairs("accept_local")
	l.nest()
	l.repairs("virt0")
	run(t, l.pod, "flush ruleset", "nft", "-f", "-")
	l.repairs("ambientd_guard is missing")
}

func TestEBPFGivesWayWhereItCannotWork(t *testing.T) {
	t.Parallel()
	for name, prepare := range map[string]func(*lab){
		"ingress qdisc": func(l *lab) {
			attrs := netlink.QdiscAttrs{LinkIndex: l.link("eth0").Attrs().Index, Parent: netlink.HANDLE_INGRESS}
			nstest.Do(l, l.pod, func() error { return netlink.QdiscAdd(&netlink.Ingress{QdiscAttrs: attrs}) })
		},
		"own NAT": func(l *lab) {
			run(l, l.pod, "table ip own { chain out { type nat hook output priority -100; }; }", "nft", "-f", "-")
		},
		"src_valid_mark": func(l *lab) { nstest.Sysctl(l, l.pod, "net/ipv4/conf/all/src_valid_mark", "1") },
	} {
		t.Run(name, func(t *testing.T) {
			l := newEBPFLab(t)
			prepare(l)
			l.apply(fullConfig())
			l.has(NFTables)
			l.isCaptured(v4)
			if rules := ruleset(l, l.pod); strings.Contains(rules, guardTableID.Name) {
				t.Errorf("the guard is left:\n%s", rules)
			}
		})
	}
}

func TestInterfaceWithoutEthernetIsCaptured(t *testing.T) {
	eachBackend(t, func(l *lab) {
		if f, err := os.OpenFile("/dev/net/tun", os.O_RDWR, 0); err != nil {
			l.Skipf("needs real root, or access to /dev/net/tun: %v", err)
		} else {
			_ = f.Close()
		}
		nstest.Do(l, l.pod, func() error {
			tun := &netlink.Tuntap{LinkAttrs: netlink.LinkAttrs{Name: "tun0"}, Mode: netlink.TUNTAP_MODE_TUN, Queues: 1, NonPersist: true}
			if err := netlink.LinkAdd(tun); err != nil {
				return err
			}
			l.Cleanup(func() { _ = tun.Fds[0].Close() })
			addr, _ := netlink.ParseAddr("10.5.0.2/24")
			return errors.Join(netlink.AddrAdd(tun, addr), netlink.LinkSetUp(tun))
		})
		l.startProxy()
		l.apply(fullConfig())
		l.has(l.r.Backend())
		l.echoes(l.reaches(l.outbound("10.5.0.1", 80), "outbound to 10.5.0.1:80"), 100_000)
	})
}

func TestProxyLearnsWhichNameServerWasAsked(t *testing.T) {
	l := newEBPFLab(t)
	l.apply(fullConfig())
	server := func(protocol netns.Protocol, client netip.AddrPort) string {
		addr, err := OriginalDNS(l.pod, protocol, client, queryID)
		if err != nil {
			return err.Error()
		}
		return addr.String()
	}
	for _, a := range families {
		l.answerUDP(l.pod, at(a.localhost, DNSPort), asDNSProxy, func(client netip.AddrPort) string { return server(netns.UDP, client) })
		app := l.listenUDP(l.pod, at(a.pod, 0), nil)
		l.asks(app, at(a.far, 53), at(a.far, 53))
		l.asks(app, at(a.node, 53), at(a.node, 53))
		s := l.reaches(l.outbound(a.far, 53), "dns")
		if got := server(netns.TCP, s.LocalAddr().(*net.TCPAddr).AddrPort()); got != at(a.far, 53) {
			t.Errorf("over TCP: %s", got)
		}
	}
}

func TestSYNCookiesReachTheProxy(t *testing.T) {
	eachBackend(t, func(l *lab) {
		if _, err := os.Stat("/proc/sys/net/ipv4/tcp_syncookies"); err != nil {
			l.Skip("the kernel has no SYN cookies")
		}
		nstest.Sysctl(l, l.pod, "net/ipv4/tcp_syncookies", "2")
		l.startProxy()
		l.apply(fullConfig())
		for _, a := range families {
			l.isCaptured(a)
			l.reaches(call{l.pod, at(a.node, 20001), at(a.pod, 80), asProxy}, "app from "+a.node)
		}
	})
}
