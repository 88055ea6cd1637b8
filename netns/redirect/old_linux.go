package redirect

import (
	"fmt"
	"net/netip"
	"os"
	"slices"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/ambientd/ambientd/netns"
)

// flow is a connection as one of its sockets sees it.
type flow struct{ local, remote netip.AddrPort }

func flowOf(s netns.Socket) flow { return flow{s.Local, s.Remote} }

// Uncaptured returns the application's connections that c would capture, but that do not pass through the proxy
// because they are older than the rules. They are plaintext, and no proxy sees them. [netns.NS.Reset] ends one.
func Uncaptured(ns *netns.NS, c Config) (sockets []netns.Socket, err error) {
	old, err := OldConnections(ns, c)
	for _, connection := range old {
		sockets = append(sockets, connection.Socket)
	}
	return sockets, err
}

// Direction says how a connection would have come to the proxy.
type Direction int

// The directions. A Nested connection comes to the pod itself over a virtual interface.
const (
	Outbound Direction = iota
	Inbound
	Nested
)

// OldConnection is one of [Uncaptured]'s.
type OldConnection struct {
	netns.Socket
	Direction Direction
}

// Ends returns the connection's addresses by their roles.
func (c OldConnection) Ends() (client, server netip.AddrPort) {
	if c.Direction == Outbound {
		return c.Local, c.Remote
	}
	return c.Remote, c.Local
}

// OldConnections is [Uncaptured], with each connection's direction.
func OldConnections(ns *netns.NS, c Config) (old []OldConnection, err error) {
	all, err := ns.OpenConnections()
	if err != nil {
		return nil, err
	}
	suspects := unpaired(all, all)
	if len(suspects) == 0 {
		return nil, nil
	}
	directions, err := c.directions(ns, suspects)
	if err != nil || len(directions) == 0 {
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
	for _, s := range unpaired(suspects, all) {
		if direction, captured := directions[flowOf(s)]; captured && open[flowOf(s)] {
			old = append(old, OldConnection{s, direction})
		}
	}
	return old, nil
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

// directions leaves out the connections that c would not capture. The kernel does not record which end dialled. So a
// connection is inbound if its port has a listener, or if only its remote port is one that a client would be given.
func (c Config) directions(ns *netns.NS, sockets []netns.Socket) (map[flow]Direction, error) {
	listeners, err := ns.Listeners()
	if err != nil {
		return nil, err
	}
	served := make(map[uint16]bool)
	for _, l := range listeners {
		served[l.Local.Port()] = served[l.Local.Port()] || l.Protocol == netns.TCP
	}
	directions := make(map[flow]Direction)
	return directions, ns.Do(func() error {
		var first, last uint16
		ports, err := os.ReadFile("/proc/sys/net/ipv4/ip_local_port_range")
		if err == nil {
			_, err = fmt.Sscan(string(ports), &first, &last)
		}
		if err != nil {
			return fmt.Errorf("read the ephemeral ports of %s: %w", ns, err)
		}
		devices := make(map[netip.Addr]string)
		for _, s := range sockets {
			device, ok := devices[s.Remote.Addr()]
			if !ok {
				device = deviceTo(s.Remote.Addr())
				devices[s.Remote.Addr()] = device
			}
			own := s.Local.Port()
			switch inbound := served[own] || (own < first || own > last) && s.Remote.Port() >= first; {
			case c.exempts(flowOf(s), inbound, device):
			case !inbound:
				directions[flowOf(s)] = Outbound
			case slices.Contains(c.VirtualInterfaces, device):
				directions[flowOf(s)] = Nested
			default:
				directions[flowOf(s)] = Inbound
			}
		}
		return nil
	})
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
