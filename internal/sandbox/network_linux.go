package sandbox

// The network is a tree of routers, joined by veth pairs:
//
//	hub (control, DNS) --- eth0 of each node --- eth0 of each pod and proxy
//
// Each namespace sends what it does not know to its parent, and has a host route
// to each address below it. So a pod can have any address on any node. The hub
// has no parent, and thus the sandbox has no route out.

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"sync/atomic"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/ambientd/ambientd/netns"
)

const uplinkName = "eth0"

// host is a network namespace and its place in the tree.
type host struct {
	ns     *netns.NS
	ips    []netip.Addr
	parent *host
	// link is the parent's end of the veth pair.
	link     netlink.Link
	children atomic.Int64
}

// newHub makes the supervisor's own namespace the root of the tree.
func newHub(ips []netip.Addr) (*host, error) {
	ns, err := netns.Host()
	if err != nil {
		return nil, err
	}
	return &host{ns: ns, ips: ips}, ns.Do(func() error {
		lo, err := prepareNamespace(true)
		if err != nil {
			return err
		}
		return addAddrs(lo, ips)
	})
}

// attach makes a namespace with the given addresses below h.
func (h *host) attach(ips []netip.Addr, router bool) (*host, error) {
	ns, err := netns.New()
	if err != nil {
		return nil, err
	}
	child := &host{ns: ns, ips: ips, parent: h}
	if err := child.connect(router); err != nil {
		child.detach()
		return nil, fmt.Errorf("connecting %v: %w", ips, err)
	}
	return child, nil
}

func (h *host) connect(router bool) error {
	if err := h.ns.Do(func() error { _, err := prepareNamespace(router); return err }); err != nil {
		return err
	}
	veth := netlink.NewVeth(netlink.NewLinkAttrs())
	veth.Name = fmt.Sprintf("veth%d", h.parent.children.Add(1))
	veth.PeerName, veth.PeerNamespace = uplinkName, netlink.NsFd(h.ns.FD())
	if err := h.parent.ns.Do(func() error { return netlink.LinkAdd(veth) }); err != nil {
		return fmt.Errorf("making a veth pair: %w", err)
	}
	h.link = veth
	uplink, uplinkErr := h.linkByName(uplinkName)
	downlink, downlinkErr := h.parent.linkByName(veth.Name)
	if err := errors.Join(uplinkErr, downlinkErr); err != nil {
		return err
	}
	if err := errors.Join(h.parent.bringUp(downlink, uplink, h.ips), h.bringUp(uplink, downlink, h.parent.ips)); err != nil {
		return err
	}
	if err := h.ns.Do(func() error { return h.addDefaultRoutes(uplink.Attrs().Index) }); err != nil {
		return err
	}
	return h.eachRoute(netlink.RouteReplace)
}

func (h *host) addDefaultRoutes(index int) error {
	for _, ip := range h.ips {
		gateway, ok := sameFamily(h.parent.ips, ip)
		if !ok {
			return errors.New("this machine has no IPv6")
		}
		if err := errors.Join(
			netlink.RouteAdd(&netlink.Route{LinkIndex: index, Dst: hostNet(gateway), Scope: netlink.SCOPE_LINK}),
			netlink.RouteAdd(&netlink.Route{LinkIndex: index, Gw: gateway.AsSlice()}),
		); err != nil {
			return fmt.Errorf("routing through %s: %w", gateway, err)
		}
	}
	return nil
}

func (h *host) linkByName(name string) (link netlink.Link, err error) {
	err = h.ns.Do(func() error {
		link, err = netlink.LinkByName(name)
		return err
	})
	return link, err
}

// bringUp configures near, h's end of a veth pair, and records that farIPs are at
// the other end. IPv6 comes up on a link some time after the link does, and a neighbour
// solicitation that is lost meanwhile would delay the first connection by a second.
func (h *host) bringUp(near, far netlink.Link, farIPs []netip.Addr) error {
	return h.ns.Do(func() error {
		if err := errors.Join(addAddrs(near, h.ips), netlink.LinkSetUp(near)); err != nil {
			return err
		}
		for _, ip := range farIPs {
			neighbor := &netlink.Neigh{LinkIndex: near.Attrs().Index, State: netlink.NUD_PERMANENT, IP: ip.AsSlice(), HardwareAddr: far.Attrs().HardwareAddr}
			if err := netlink.NeighSet(neighbor); err != nil {
				return fmt.Errorf("adding the neighbour %s: %w", ip, err)
			}
		}
		return nil
	})
}

// eachRoute calls change, inside each ancestor, with that ancestor's routes to h.
func (h *host) eachRoute(change func(*netlink.Route) error) error {
	for hop := h; hop.parent != nil; hop = hop.parent {
		for _, ip := range h.ips {
			route := &netlink.Route{LinkIndex: hop.link.Attrs().Index, Dst: hostNet(ip), Scope: netlink.SCOPE_LINK}
			if hop != h {
				via, _ := sameFamily(hop.ips, ip)
				route.Gw, route.Scope = via.AsSlice(), netlink.SCOPE_UNIVERSE
			}
			if err := hop.parent.ns.Do(func() error { return change(route) }); err != nil {
				return fmt.Errorf("routing to %s: %w", ip, err)
			}
		}
	}
	return nil
}

// detach cuts the namespace off, even if a process or a socket keeps it alive.
func (h *host) detach() {
	if h.link != nil {
		_ = h.eachRoute(netlink.RouteDel)
		_ = h.parent.ns.Do(func() error { return netlink.LinkDel(h.link) })
	}
	h.ns.Close()
}

// prepareNamespace sets up the current namespace and returns its loopback.
func prepareNamespace(router bool) (netlink.Link, error) {
	// A new namespace inherits the machine's IPv4 settings.
	settings := map[string]string{
		"ipv4/conf/all/rp_filter":      "0",
		"ipv4/conf/default/rp_filter":  "0",
		"ipv6/conf/default/accept_dad": "0",
	}
	if router {
		settings["ipv4/ip_forward"] = "1"
		settings["ipv6/conf/all/forwarding"] = "1"
		// Every connection to nowhere is told so, not only the first few.
		settings["ipv4/icmp_ratemask"] = "0"
		settings["ipv6/icmp/ratelimit"] = "0"
	}
	for name, value := range settings {
		if err := os.WriteFile("/proc/sys/net/"+name, []byte(value), 0); err != nil && !errors.Is(err, os.ErrNotExist) {
			return nil, err
		}
	}
	lo, err := netlink.LinkByName("lo")
	if err != nil {
		return nil, err
	}
	return lo, netlink.LinkSetUp(lo)
}

func addAddrs(link netlink.Link, ips []netip.Addr) error {
	for _, ip := range ips {
		if err := netlink.AddrAdd(link, &netlink.Addr{IPNet: hostNet(ip), Flags: unix.IFA_F_NODAD | unix.IFA_F_NOPREFIXROUTE}); err != nil {
			return fmt.Errorf("adding the address %s: %w", ip, err)
		}
	}
	return nil
}

func hostNet(ip netip.Addr) *net.IPNet { return netlink.NewIPNet(ip.AsSlice()) }

func hasIPv6() bool {
	disabled, err := os.ReadFile("/proc/sys/net/ipv6/conf/default/disable_ipv6")
	return err == nil && string(disabled) == "0\n"
}

func (h *host) socket(req socketRequest) (int, error) {
	return h.ns.Socket(req.Domain, req.Type|unix.SOCK_NONBLOCK, 0)
}

// tap returns a packet socket that receives every IP packet on the uplink.
func (h *host) tap() (fd int, err error) {
	uplink, err := h.linkByName(uplinkName)
	if err != nil {
		return -1, fmt.Errorf("finding %s: %w", uplinkName, err)
	}
	if fd, err = h.socket(socketRequest{Domain: unix.AF_PACKET, Type: unix.SOCK_DGRAM}); err != nil {
		return -1, err
	}
	all := binary.NativeEndian.Uint16(binary.BigEndian.AppendUint16(nil, unix.ETH_P_ALL))
	if err := errors.Join(
		unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_RCVBUF, 8<<20),
		unix.Bind(fd, &unix.SockaddrLinklayer{Protocol: all, Ifindex: uplink.Attrs().Index}),
	); err != nil {
		unix.Close(fd)
		return -1, err
	}
	return fd, nil
}
