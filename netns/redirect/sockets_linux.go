package redirect

import (
	"fmt"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/ambientd/ambientd/netns"
)

// Ports says who listens on the proxy's ports in a namespace.
type Ports struct {
	Proxy     []netns.Socket // those with ProxyMark
	Conflicts []netns.Socket // the application's, which keep a proxy from starting
}

func isProxy(s netns.Socket) bool { return s.Mark&MarkMask == ProxyMark }

// Listening lists the listeners on the proxy's ports in ns.
func Listening(ns *netns.NS) (Ports, error) {
	listeners, err := ns.Listeners()
	var p Ports
	for _, s := range listeners {
		var ours bool
		switch ip := s.Local.Addr(); s.Local.Port() {
		case OutboundPort, InboundPort, HBONEPort:
			ours = s.Protocol == netns.TCP
		case DNSPort:
			ours = ip.IsUnspecified() || ip == netip.IPv6Loopback() || ip == netip.AddrFrom4([4]byte{127, 0, 0, 1})
		}
		if ours && isProxy(s) {
			p.Proxy = append(p.Proxy, s)
		} else if ours {
			p.Conflicts = append(p.Conflicts, s)
		}
	}
	return p, err
}

// Ready reports whether a proxy listens on every TCP port that c sends traffic to.
func (p Ports) Ready(c Config) bool {
	has := func(port uint16) bool {
		return slices.ContainsFunc(p.Proxy, func(s netns.Socket) bool { return s.Protocol == netns.TCP && s.Local.Port() == port })
	}
	return has(OutboundPort) && has(HBONEPort) && (c.Ingress || has(InboundPort)) && (!c.DNS || has(DNSPort))
}

// flow is a connection as one of its sockets sees it.
type flow struct{ local, remote netip.AddrPort }

func flowOf(s netns.Socket) flow { return flow{s.Local, s.Remote} }

// Uncaptured returns the application's connections that c would capture, but that do not pass through the proxy
// because they are older than the rules. They are plaintext, and no proxy sees them. [netns.NS.Reset] ends one.
func Uncaptured(ns *netns.NS, c Config) ([]netns.Socket, error) {
	all, err := ns.Connections()
	if err != nil {
		return nil, err
	}
	suspects := unpaired(all, all)
	if len(suspects) == 0 {
		return nil, nil
	}
	if suspects, err = without(ns, suspects, c.exempts); err != nil || len(suspects) == 0 {
		return nil, err
	}
	if suspects, err = withoutTranslated(ns, suspects); err != nil {
		return nil, err
	}
	// The first list may have shown only one end of a connection that was opening, and
	// the proxy's end of one can be closing for as long as the application does not read.
	if all, err = ns.Sockets(); err != nil {
		return nil, err
	}
	open := make(map[flow]bool, len(all))
	for _, s := range all {
		open[flowOf(s)] = true
	}
	return slices.DeleteFunc(unpaired(suspects, all), func(s netns.Socket) bool { return !open[flowOf(s)] }), nil
}

// unpaired returns the application's sockets among list whose other end is not among all.
func unpaired(list, all []netns.Socket) []netns.Socket {
	paired := make(map[flow]bool, len(all))
	clients := make(map[netip.AddrPort]bool)
	for _, s := range all {
		paired[flow{s.Remote, s.Local}] = true
		if isProxy(s) && s.Local.Addr().IsLoopback() && s.Local.Port() == DNSPort {
			clients[s.Remote] = true
		}
	}
	return slices.DeleteFunc(slices.Clone(list), func(s netns.Socket) bool {
		return isProxy(s) || paired[flowOf(s)] || clients[s.Local] && s.Remote.Port() == nameServerPort
	})
}

// Inbound returns those of Uncaptured's sockets whose connections would have come to the proxy as inbound ones.
// It knows them by the listener on their port.
func Inbound(ns *netns.NS, c Config, sockets []netns.Socket) ([]netns.Socket, error) {
	return without(ns, slices.Clone(sockets), func(_ flow, inbound bool, device string) bool {
		return !inbound || slices.Contains(c.VirtualInterfaces, device)
	})
}

// without deletes the sockets that unwanted picks. device leads to a socket's peer.
func without(ns *netns.NS, sockets []netns.Socket, unwanted func(f flow, inbound bool, device string) bool) ([]netns.Socket, error) {
	listeners, err := ns.Listeners()
	if err != nil {
		return nil, err
	}
	served := make(map[uint16]bool)
	for _, l := range listeners {
		served[l.Local.Port()] = served[l.Local.Port()] || l.Protocol == netns.TCP
	}
	err = ns.Do(func() error {
		devices := make(map[netip.Addr]string)
		sockets = slices.DeleteFunc(sockets, func(s netns.Socket) bool {
			device, ok := devices[s.Remote.Addr()]
			if !ok {
				device = deviceTo(s.Remote.Addr())
				devices[s.Remote.Addr()] = device
			}
			return unwanted(flowOf(s), served[s.Local.Port()], device)
		})
		return nil
	})
	return sockets, err
}

// deviceTo names the interface that leads to ip, or gives "" if none does.
func deviceTo(ip netip.Addr) string {
	routes, err := netlink.RouteGet(ip.AsSlice())
	if err != nil || len(routes) == 0 {
		return ""
	}
	link, err := netlink.LinkByIndex(routes[0].LinkIndex)
	if err != nil {
		return ""
	}
	return link.Attrs().Name
}

// exempts reports whether c would leave a new connection like f alone.
func (c Config) exempts(f flow, inbound bool, device string) bool {
	among := func(cidrs []netip.Prefix, ip netip.Addr) bool {
		return slices.ContainsFunc(cidrs, func(p netip.Prefix) bool { return p.Contains(ip) })
	}
	remote := f.remote.Addr()
	switch {
	case remote.Is6() && !c.IPv6, device == "lo", slices.Contains(c.ExcludeInterfaces, device), among(c.probes(), remote):
		return true
	case !inbound:
		return among(c.ExcludeOutboundCIDRs, remote) || slices.Contains(c.ExcludeOutboundPorts, f.remote.Port())
	case slices.Contains(c.VirtualInterfaces, device):
		return among(c.ExcludeOutboundCIDRs, f.local.Addr()) || slices.Contains(c.ExcludeOutboundPorts, f.local.Port())
	}
	return c.Ingress || among(c.ExcludeInboundCIDRs, remote) || slices.Contains(c.ExcludeInboundPorts, f.local.Port())
}

// withoutTranslated drops the sockets that conntrack joins to the proxy. Their addresses alone do not show it.
func withoutTranslated(ns *netns.NS, sockets []netns.Socket) ([]netns.Socket, error) {
	captured := make(map[flow]bool)
	err := ns.Do(func() error {
		for _, family := range []netlink.InetFamily{unix.AF_INET, unix.AF_INET6} {
			entries, err := netlink.ConntrackTableList(netlink.ConntrackTable, family)
			if err != nil && !absent(err) {
				return fmt.Errorf("list the conntrack entries of %s: %w", ns, err)
			}
			for _, e := range entries {
				if e.Forward.Protocol != unix.IPPROTO_TCP {
					continue
				}
				sent, answered := tupleFlow(e.Forward), tupleFlow(e.Reverse)
				if port := answered.local.Port(); answered.local != sent.remote && (port == OutboundPort || port == DNSPort) {
					captured[sent] = true
				} else if e.Mark&MarkMask == ReturnMark {
					captured[answered] = true
				}
			}
		}
		return nil
	})
	return slices.DeleteFunc(sockets, func(s netns.Socket) bool { return captured[flowOf(s)] }), err
}

func tupleFlow(t netlink.IPTuple) flow {
	src, _ := netip.AddrFromSlice(t.SrcIP)
	dst, _ := netip.AddrFromSlice(t.DstIP)
	return flow{netip.AddrPortFrom(src.Unmap(), t.SrcPort), netip.AddrPortFrom(dst.Unmap(), t.DstPort)}
}
