package redirect

// Pods that change their own network after they were captured.

import (
	"errors"
	"testing"

	"github.com/google/nftables/expr"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/ambientd/ambientd/internal/testkit/expect"
	"github.com/ambientd/ambientd/internal/testkit/nstest"
	"github.com/ambientd/ambientd/netns"
	"github.com/ambientd/ambientd/netns/redirect/internal/nft"
)

// catchesUp checks that Verify sees no damage in what the pod did, and that Apply leaves it with nftables.
func (l *lab) catchesUp(c Config, outgrown bool) {
	l.Helper()
	if err := l.r.Verify(l.pod, c); (err != nil) != outgrown || err != nil && !errors.Is(err, ErrOutgrown) {
		l.Errorf("Verify = %v", err)
	}
	l.apply(c)
	l.has(NFTables)
}

// attach gives the pod an interface with 10.n.0.2, to a new namespace with a server on 10.n.0.1.
func (l *lab) attach(name, n string) *netns.NS {
	other := newNS(l)
	nstest.Veth(l,
		nstest.End{NS: l.pod, Name: name, Addrs: []string{"10." + n + ".0.2/24"}},
		nstest.End{NS: other, Addrs: []string{"10." + n + ".0.1/24"}})
	l.serve(other, ":80", nil, says("other"))
	return other
}

func (l *lab) isCapturedTowards(other *netns.NS, n string) (open []*session) {
	l.Helper()
	pod, peer := "10."+n+".0.2", "10."+n+".0.1"
	return append(open,
		l.reaches(call{ns: other, to: at(pod, 80)}, "inbound to "+at(pod, 80)),
		l.reaches(l.outbound(peer, 80), "outbound to "+at(peer, 80)),
		l.reaches(l.outbound(peer, 53), "dns"),
		l.reaches(call{l.pod, at(peer, 0), at(pod, 80), asProxy}, "app from "+peer))
}

func TestPodsOwnNATComesAfterCapture(t *testing.T) {
	eachBackend(t, func(l *lab) {
		l.startProxy()
		c := fullConfig()
		c.ExcludeOutboundPorts = []uint16{82}
		l.apply(c)
		open := l.reaches(l.outbound(v4.far, 80), "outbound to "+at(v4.far, 80))
		run(l, l.pod, `table inet own {
			chain out { type nat hook output priority -100; tcp dport { 82, 83 } redirect to :81; udp dport 53 redirect to :54; }
			chain in { type nat hook prerouting priority -100; tcp dport 83 redirect to :81; }
		}`, "nft", "-f", "-")
		l.catchesUp(c, true)
		l.echoes(open, 1000)
		for _, a := range families {
			l.isCaptured(a)
			l.reaches(l.outbound(a.far, 83), "outbound to "+at(a.far, 83))
			l.reaches(l.inbound(a.node, a.pod, 83), "inbound to "+at(a.pod, 83))
			l.reaches(l.outbound(a.far, 82), "app from "+a.pod)
			l.reaches(l.outbound(a.far, 53), "dns")
			l.reaches(call{l.pod, at(a.node, 20001), at(a.pod, 80), asProxy}, "app from "+a.node)
			l.answerUDP(l.pod, at(a.localhost, DNSPort), asDNSProxy, is("dns"))
			l.asks(l.listenUDP(l.pod, at(a.pod, 0), nil), at(a.far, 53), "dns")
		}
	})
}

func TestTheProxysDialsArriveForAPodsOwnNAT(t *testing.T) {
	eachBackend(t, func(l *lab) {
		l.startProxy()
		l.serve(l.pod, ":82", nil, says("redirected"))
		own := nft.Table{ID: nft.TableID{Family: unix.NFPROTO_INET, Name: "own"}, Chains: []nft.Chain{{
			Name: "in", Hook: nft.Hook{Type: "nat", Point: prerouting, Priority: -100},
			Rules: []nft.Rule{rule(named(expr.MetaKeyIIFNAME, "eth0"), protocol(unix.IPPROTO_TCP), port(destination, 80), redirectTo(82))},
		}}}
		conn := expect.Must(nft.Dial(l.pod))
		defer conn.Close()
		var b nft.Batch
		b.Create(own)
		expect.NoError(l, conn.Commit(&b))
		l.apply(fullConfig())
		for _, a := range families {
			l.reaches(call{l.pod, at(a.node, 20001), at(a.pod, 80), asProxy}, "redirected")
			l.reaches(call{l.pod, at(a.node, 20002), at(a.pod, 81), asProxy}, "app from "+a.node)
		}
		expect.NoError(l, l.r.Remove(l.pod))
		nstest.Do(l, l.pod, func() error {
			filters, err := netlink.FilterList(loopback, netlink.HANDLE_MIN_EGRESS)
			if len(filters) > 0 {
				l.Errorf("lo still has the filters %v", filters)
			}
			return err
		})
	})
}

func TestLaterInterfaceThatTakesNoProgramIsCaptured(t *testing.T) {
	eachBackend(t, func(l *lab) {
		l.startProxy()
		l.apply(fullConfig())
		open := l.isCapturedTowards(l.node, "0")

		awkward := l.attach("net1", "2")
		qdisc := &netlink.Ingress{QdiscAttrs: netlink.QdiscAttrs{LinkIndex: l.link("net1").Attrs().Index, Parent: netlink.HANDLE_INGRESS}}
		nstest.Do(l, l.pod, func() error { return netlink.QdiscAdd(qdisc) })
		plain := l.attach("net2", "3")
		l.apply(fullConfig())
		l.has(NFTables)
		open = append(open, l.isCapturedTowards(awkward, "2")...)
		open = append(open, l.isCapturedTowards(plain, "3")...)
		open = append(open, l.isCapturedTowards(l.attach("net3", "4"), "4")...)
		l.isCaptured(v6)

		nstest.Do(l, l.pod, func() error { return netlink.QdiscDel(qdisc) })
		l.apply(Config{DNS: true, ExcludeOutboundPorts: []uint16{81}})
		l.reaches(l.outbound(v4.far, 81), "node")
		for _, s := range open {
			l.echoes(s, 1000)
		}
		expect.NoError(l, l.r.Remove(l.pod))
		l.reaches(l.outbound("10.2.0.1", 80), "other")
	})
}

func TestPodThatChecksSourcesByMarkLaterIsCaptured(t *testing.T) {
	eachBackend(t, func(l *lab) {
		l.startProxy()
		l.apply(fullConfig())
		open := l.isCapturedTowards(l.node, "0")
		l.attach("net1", "2")
		l.apply(fullConfig())
		nstest.Sysctl(l, l.pod, "net/ipv4/conf/net1/src_valid_mark", "1")
		l.catchesUp(fullConfig(), l.r.Backend() == EBPF)
		for _, s := range open {
			l.echoes(s, 1000)
		}
		nstest.Sysctl(l, l.pod, "net/ipv4/conf/all/src_valid_mark", "1")
		l.isCaptured(v4)
		l.isCaptured(v6)
	})
}

func TestPodWhoseFilterHasTakenOurPlaceIsCaptured(t *testing.T) {
	l := newEBPFLab(t)
	l.apply(fullConfig())
	attrs := netlink.FilterAttrs{LinkIndex: l.link("eth0").Attrs().Index, Parent: netlink.HANDLE_MIN_EGRESS, Priority: 1, Protocol: unix.ETH_P_ALL}
	nstest.Do(t, l.pod, func() error {
		return errors.Join(
			netlink.FilterDel(&netlink.GenericFilter{FilterAttrs: attrs, FilterType: "bpf"}),
			netlink.FilterAdd(&netlink.U32{FilterAttrs: attrs, ClassId: netlink.MakeHandle(1, 1)}))
	})
	run(t, l.pod, "flush ruleset", "nft", "-f", "-")
	l.repairs("egress of eth0")
	l.has(NFTables)
}

func TestExcludedMacvlanOnACapturedInterfaceIsExcluded(t *testing.T) {
	eachBackend(t, func(l *lab) {
		nstest.Sysctl(l, l.pod, "net/ipv4/conf/all/arp_ignore", "1")
		add := func(name, address string) func() error {
			return func() error {
				link, err := netlink.LinkByName(name)
				if err != nil {
					return err
				}
				addr, _ := netlink.ParseAddr(address)
				return errors.Join(netlink.AddrAdd(link, addr), netlink.LinkSetUp(link))
			}
		}
		macvlan := &netlink.Macvlan{LinkAttrs: netlink.LinkAttrs{Name: "net1", ParentIndex: l.link("eth0").Attrs().Index}}
		nstest.Do(l, l.pod, func() error { return netlink.LinkAdd(macvlan) })
		nstest.Do(l, l.pod, add("net1", "10.2.0.2/24"))
		nstest.Do(l, l.node, add("eth0", "10.2.0.1/24"))
		l.startProxy()
		l.apply(fullConfig())
		l.isCapturedTowards(l.node, "2")

		c := fullConfig()
		c.ExcludeInterfaces = []string{"net1"}
		l.apply(c)
		l.has(l.r.Backend())
		l.reaches(l.outbound("10.2.0.1", 80), "node")
		l.reaches(call{ns: l.node, to: "10.2.0.2:80"}, "app from 10.2.0.1")
		l.isCaptured(v4)
	})
}
