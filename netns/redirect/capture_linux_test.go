package redirect

import (
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"slices"
	"testing"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/ambientd/ambientd/internal/testkit/expect"
	"github.com/ambientd/ambientd/internal/testkit/nstest"
	"github.com/ambientd/ambientd/netns"
)

var families = []addrs{v4, v6}

func prefixes(ips ...string) (list []netip.Prefix) {
	for _, text := range ips {
		ip := netip.MustParseAddr(text)
		list = append(list, netip.PrefixFrom(ip, ip.BitLen()-7))
	}
	return list
}

func (l *lab) outbound(ip string, port int) call { return call{ns: l.pod, to: at(ip, port)} }

func (l *lab) inbound(from, ip string, port int) call {
	return call{ns: l.node, from: at(from, 0), to: at(ip, port)}
}

func (l *lab) isCaptured(a addrs) {
	l.Helper()
	l.reaches(l.outbound(a.far, 80), "outbound to "+at(a.far, 80))
	l.reaches(l.inbound(a.node, a.pod, 80), "inbound to "+at(a.pod, 80))
}

func (l *lab) isBare(a addrs) {
	l.Helper()
	l.reaches(l.outbound(a.far, 80), "node")
	l.reaches(l.inbound(a.node, a.pod, 80), "app from "+a.node)
}

func TestTCPGoesToTheProxyUnlessExempt(t *testing.T) {
	eachBackend(t, func(l *lab) {
		l.startProxy()
		l.apply(fullConfig())
		if got := l.state().Backend; got != l.r.Backend() {
			l.Fatalf("the pod has backend %q", got)
		}
		for _, a := range families {
			l.echoes(l.reaches(l.outbound(a.far, 80), "outbound to "+at(a.far, 80)), 1<<20)
			l.echoes(l.reaches(l.inbound(a.node, a.pod, 80), "inbound to "+at(a.pod, 80)), 1<<20)
			l.reaches(l.outbound(a.far, 20000), "outbound to "+at(a.far, 20000))
			l.reaches(l.outbound(a.far, HBONEPort), "outbound to "+at(a.far, HBONEPort))
			l.reaches(l.inbound(a.node, a.pod, 9999), "inbound to "+at(a.pod, 9999))
			l.reaches(l.inbound(a.node, a.pod, OutboundPort), "inbound to "+at(a.pod, OutboundPort))

			l.reaches(l.inbound(a.node, a.pod, HBONEPort), "hbone to "+at(a.pod, HBONEPort))
			l.reaches(l.inbound(a.probe, a.pod, 80), "app from "+a.probe)
			l.reaches(l.outbound(a.probe, 80), "node")
			l.reaches(l.outbound(a.localhost, 80), "app from "+a.localhost)
			l.reaches(l.outbound(a.pod, 80), "app from "+a.pod)
			l.reaches(call{ns: l.pod, to: at(a.far, 80), control: asProxy}, "node")
		}
	})
}

func TestConnectionsAreRefusedWithoutAProxy(t *testing.T) {
	eachBackend(t, func(l *lab) {
		l.apply(fullConfig())
		for _, a := range families {
			for _, c := range []call{l.outbound(a.far, 80), l.outbound(a.far, 53), l.inbound(a.node, a.pod, 80)} {
				if _, err := c.open(patience); !errors.Is(err, unix.ECONNREFUSED) {
					l.Errorf("to %s: %v, want a refusal", c.to, err)
				}
			}
		}
	})
}

func TestApplicationCanListenOnAPortThatWasDialled(t *testing.T) {
	eachBackend(t, func(l *lab) {
		l.startProxy()
		l.apply(fullConfig())
		expect.NoError(l, l.r.SharePorts(l.pod))
		for _, a := range families {
			l.reaches(l.outbound(a.far, 8080), "outbound to "+at(a.far, 8080))
			ended := l.reaches(l.inbound(a.node, a.pod, 8080), "inbound to "+at(a.pod, 8080))
			_, _ = io.WriteString(ended, "bye\n")
			_, _ = io.ReadAll(ended)
			_ = ended.Close()
		}
		l.serve(l.pod, ":8080", nil, says("app"))
		l.reaches(l.outbound(v4.localhost, 8080), "app")
	})
}

func TestApplicationSeesTheClientsAddress(t *testing.T) {
	eachBackend(t, func(l *lab) {
		l.startProxy()
		for port, c := range map[int]Config{20002: fullConfig(), 20000: {IPv6: true, Ingress: true}, 20001: {IPv6: true, ExcludeInterfaces: []string{"eth0"}}} {
			l.apply(c)
			for _, a := range families {
				s := l.reaches(call{l.pod, at(a.node, port), at(a.pod, 80), asProxy}, "app from "+a.node)
				l.echoes(s, 1<<20)
				if _, err := (call{l.pod, at(a.node, port), at(a.pod, 9999), asProxy}).open(patience); !errors.Is(err, unix.ECONNREFUSED) {
					l.Errorf("dialling a closed port: %v", err)
				}
			}
		}
	})
}

func TestPortReusedInTimeWaitIsStillCaptured(t *testing.T) {
	eachBackend(t, func(l *lab) {
		// With this, no reset ends a TIME_WAIT.
		nstest.Sysctl(l, l.pod, "net/ipv4/tcp_rfc1337", "1")
		l.startProxy()
		l.apply(fullConfig())
		for _, a := range families {
			for want, c := range map[string]call{
				"inbound to " + at(a.pod, 80):  {l.node, at(a.node, 20000), at(a.pod, 80), reusable},
				"outbound to " + at(a.far, 80): {l.pod, at(a.pod, 20000), at(a.far, 80), reusable},
			} {
				for range 3 {
					var s *session
					expect.Eventually(l, "the client's port is free", func() bool {
						var err error
						if s, err = c.open(patience); !errors.Is(err, unix.EADDRNOTAVAIL) {
							expect.NoError(l, err)
						}
						return err == nil
					})
					if s.greeting != want {
						l.Errorf("reached %q, want %q", s.greeting, want)
					}
					_, _ = io.WriteString(s, "bye\n")
					_, _ = io.ReadAll(s)
					_ = s.Close()
				}
			}
		}
	})
}

func TestDestinationsDoNotCompeteForASourcePort(t *testing.T) {
	eachBackend(t, func(l *lab) {
		l.serve(l.pod, at("", OutboundPort), asProxy, func(c net.Conn) string { return c.RemoteAddr().String() })
		l.apply(fullConfig())
		from := at(v4.pod, 20000)
		for _, ip := range []string{v4.far, v4.node, "10.255.255.255"} {
			l.reaches(call{l.pod, from, at(ip, 80), reusable}, from)
		}
	})
}

func TestAClientCanUseOnePortForManyDestinations(t *testing.T) {
	eachBackend(t, func(l *lab) {
		nested := l.nest()
		l.startProxy()
		c := fullConfig()
		c.VirtualInterfaces = []string{"virt0"}
		l.apply(c)
		var open []*session
		for _, a := range families {
			for port := 80; port < 83; port++ {
				open = append(open,
					l.reaches(call{l.node, at(a.node, 20000), at(a.pod, port), reusable}, "inbound to "+at(a.pod, port)),
					l.reaches(call{nested, at(a.nested, 20000), at(a.far, port), reusable}, "outbound to "+at(a.far, port)),
					l.reaches(call{l.pod, at(a.pod, 20000), at(a.far, port), reusable}, "outbound to "+at(a.far, port)))
			}
		}
		for _, s := range open {
			l.echoes(s, 10_000)
		}
	})
}

func TestOlderConnectionsSurviveAndCanBeReset(t *testing.T) {
	eachBackend(t, func(l *lab) {
		c := fullConfig()
		c.ExcludeInboundPorts, c.ExcludeOutboundPorts = []uint16{81}, []uint16{81}
		var old, others []*session
		for _, a := range families {
			old = append(old, l.reaches(l.outbound(a.far, 80), "node"), l.reaches(l.inbound(a.node, a.pod, 80), "app from "+a.node))
			others = append(others,
				l.reaches(l.outbound(a.far, 81), "node"),
				l.reaches(l.inbound(a.node, a.pod, 81), "app from "+a.node),
				l.reaches(l.inbound(a.probe, a.pod, 80), "app from "+a.probe),
				l.reaches(l.outbound(a.pod, 80), "app from "+a.pod))
		}
		l.startProxy()
		l.apply(c)
		for _, a := range families {
			others = append(others,
				l.reaches(l.outbound(a.far, 80), "outbound to "+at(a.far, 80)),
				l.reaches(l.outbound(a.far, 53), "dns"),
				l.reaches(call{l.pod, at(a.node, 20001), at(a.pod, 80), asProxy}, "app from "+a.node),
				l.reaches(call{ns: l.pod, to: at(a.far, 80), control: asProxy}, "node"))
		}
		for _, s := range old {
			l.echoes(s, 1000)
		}

		found, err := Uncaptured(l.pod, c)
		if err != nil || len(found) != len(old) {
			l.Fatalf("Uncaptured = %v, %v; want %d", found, err, len(old))
		}
		for _, s := range slices.Concat(found, found) {
			if err := l.pod.Reset(s); errors.Is(err, unix.EOPNOTSUPP) {
				l.Skip("the kernel lacks CONFIG_INET_DIAG_DESTROY")
			} else {
				expect.NoError(l, err)
			}
		}
		for _, s := range old {
			if _, err := s.lines.ReadByte(); !errors.Is(err, unix.ECONNRESET) && !errors.Is(err, unix.ECONNABORTED) {
				l.Errorf("after the reset, the connection to %s gave %v", s.RemoteAddr(), err)
			}
		}
		for _, s := range others {
			l.echoes(s, 10)
		}
	})
}

func TestSettingsChangeWithoutBreakingConnections(t *testing.T) {
	eachBackend(t, func(l *lab) {
		l.startProxy()
		l.apply(fullConfig())
		kept := []*session{
			l.reaches(l.outbound(v4.far, 80), "outbound to "+at(v4.far, 80)),
			l.reaches(l.inbound(v4.node, v4.pod, 80), "inbound to "+at(v4.pod, 80)),
		}

		l.apply(Config{})
		l.isCaptured(v4)
		l.isBare(v6)
		l.reaches(l.outbound(v4.far, 53), "outbound to "+at(v4.far, 53))
		l.reaches(l.inbound(v4.probe, v4.pod, 80), "inbound to "+at(v4.pod, 80))

		l.apply(Config{IPv6: true, Ingress: true})
		for _, a := range families {
			l.reaches(l.outbound(a.far, 80), "outbound to "+at(a.far, 80))
			l.reaches(l.inbound(a.node, a.pod, 80), "app from "+a.node)
		}

		l.apply(Config{IPv6: true, DNS: true, ExcludeInboundPorts: []uint16{81}, ExcludeOutboundPorts: []uint16{53, 81}})
		for _, a := range families {
			l.isCaptured(a)
			l.reaches(l.outbound(a.far, 81), "node")
			l.reaches(l.outbound(a.far, 53), "node")
			l.reaches(l.inbound(a.node, a.pod, 81), "app from "+a.node)
		}

		l.apply(Config{IPv6: true, ExcludeInboundCIDRs: prefixes(v4.far, v6.far), ExcludeOutboundCIDRs: prefixes(v4.node, v6.node)})
		for _, a := range families {
			l.isCaptured(a)
			l.reaches(l.outbound(a.node, 80), "node")
			l.reaches(l.inbound(a.far, a.pod, 80), "app from "+a.far)
		}

		everything := []netip.Prefix{netip.MustParsePrefix("::/0")}
		l.apply(Config{IPv6: true, ExcludeInboundCIDRs: everything, ExcludeOutboundCIDRs: everything})
		l.isCaptured(v4)
		l.isBare(v6)

		l.apply(Config{IPv6: true, ExcludeInterfaces: []string{"eth0"}})
		l.isBare(v4)
		l.isBare(v6)
		for _, s := range kept {
			l.echoes(s, 10)
		}
	})
}

func TestLongestListsFit(t *testing.T) {
	eachBackend(t, func(l *lab) {
		c := fullConfig()
		for i := range MaxPorts {
			c.ExcludeInboundPorts = append(c.ExcludeInboundPorts, uint16(81+i))
		}
		for i := range MaxCIDRs {
			c.ExcludeInboundCIDRs = append(c.ExcludeInboundCIDRs, netip.MustParsePrefix(fmt.Sprintf("fd08:%x::/48", i)))
		}
		for i := range MaxInterfaces {
			c.VirtualInterfaces = append(c.VirtualInterfaces, fmt.Sprint("virtual", i))
			c.ExcludeInterfaces = append(c.ExcludeInterfaces, fmt.Sprint("excluded", i))
		}
		c.ExcludeOutboundPorts, c.ExcludeOutboundCIDRs = c.ExcludeInboundPorts, c.ExcludeInboundCIDRs
		l.startProxy()
		l.apply(c)
		if got := l.state().Backend; got != l.r.Backend() {
			l.Errorf("the pod has backend %q", got)
		}
		l.isCaptured(v6)
		l.reaches(l.outbound(v6.far, 81), "node")
	})
}

// nest puts a network behind the pod, as a nested container or virtual machine has.
func (l *lab) nest() *netns.NS {
	nested := newNS(l)
	nstest.Sysctl(l, l.pod, "net/ipv4/ip_forward", "1")
	nstest.Sysctl(l, l.pod, "net/ipv6/conf/all/forwarding", "1")
	nstest.Veth(l,
		nstest.End{NS: l.pod, Name: "virt0", Addrs: []string{"10.1.0.1/24", "fd01::1/64"}},
		nstest.End{NS: nested, Addrs: []string{v4.nested + "/24", v6.nested + "/64"}, Via: []string{"10.1.0.1", "fd01::1"}})
	nstest.Do(l, l.node, func() (err error) {
		for _, a := range families {
			err = errors.Join(err, netlink.RouteAdd(&netlink.Route{Dst: netlink.NewIPNet(net.ParseIP(a.nested)), Gw: net.ParseIP(a.pod)}))
		}
		return err
	})
	return nested
}

func TestInterfaceThatAppearsLaterIsNeverUncaptured(t *testing.T) {
	eachBackend(t, func(l *lab) {
		l.apply(fullConfig())
		second := l.attach("net1", "2")
		in, out := call{ns: second, to: "10.2.0.2:80"}, l.outbound("10.2.0.1", 80)
		l.reachesNobody(in)
		l.reachesNobody(out)
		l.startProxy()
		l.apply(fullConfig())
		l.reaches(in, "inbound to 10.2.0.2:80")
		l.reaches(out, "outbound to 10.2.0.1:80")
	})
}

func TestVirtualInterfaceCarriesOutboundTraffic(t *testing.T) {
	eachBackend(t, func(l *lab) {
		nested := l.nest()
		l.startProxy()
		c := fullConfig()
		c.VirtualInterfaces, c.ExcludeOutboundPorts = []string{"virt0"}, []uint16{81}
		l.apply(c)
		for _, a := range families {
			l.reaches(l.inbound(a.node, a.nested, 80), "inbound to "+at(a.nested, 80))
		}
		for _, c.Ingress = range []bool{false, true} {
			l.apply(c)
			for _, a := range families {
				l.reaches(call{ns: nested, to: at(a.far, 80)}, "outbound to "+at(a.far, 80))
				l.reaches(call{ns: nested, to: at(a.far, HBONEPort)}, "outbound to "+at(a.far, HBONEPort))
				l.reaches(call{ns: nested, to: at(a.far, 81)}, "node")
			}
		}
	})
}

func TestPodWithoutIPv6IsCaptured(t *testing.T) {
	eachBackend(t, func(l *lab) {
		nstest.Sysctl(l, l.pod, "net/ipv6/conf/all/disable_ipv6", "1")
		l.startProxy()
		l.apply(fullConfig())
		l.isCaptured(v4)
		if l.state().IPv6 {
			l.Error("Inspect reports IPv6")
		}
		expect.NoError(l, l.r.Remove(l.pod))
		l.isBare(v4)
	})
}

func TestListeningTellsTheProxyFromTheApplication(t *testing.T) {
	l := newLab(t, NFTables)
	squatter := l.serve(l.pod, at("", InboundPort), nil, says("app"))
	l.serve(l.pod, at(v4.pod, DNSPort), nil, says("app"))
	l.listenUDP(l.pod, at("", OutboundPort), nil)
	ports, err := Listening(l.pod)
	if err != nil || len(ports.Conflicts) != 1 || ports.Conflicts[0].Local.Port() != InboundPort || ports.Ready(Config{}) {
		t.Errorf("before the proxy: %+v, %v", ports, err)
	}
	_ = squatter.Close()
	l.startProxy()
	if ports, err = Listening(l.pod); err != nil || len(ports.Conflicts) != 0 || !ports.Ready(fullConfig()) {
		t.Errorf("with the proxy: %+v, %v", ports, err)
	}
}
