package redirect

// The eBPF backend: which program of internal/tc belongs on which interface. The functions here run inside the
// namespace.

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"github.com/ambientd/ambientd/netns"
	"github.com/ambientd/ambientd/netns/redirect/internal/nft"
	"github.com/ambientd/ambientd/netns/redirect/internal/tc"
)

// loopbackSettings let lo accept packets that were meant for the wire, and those rewritten to 127.0.0.1. The numbers
// are IPV4_DEVCONF_* from linux/ip.h.
var loopbackSettings = map[string]int{"accept_local": 23, "route_localnet": 26}

// readHooks lists lo's hook first: it must be ready before any other program sends to it.
func readHooks(rt *netlink.Handle) ([]tc.Hook, error) {
	links, err := rt.LinkList()
	if err != nil {
		return nil, fmt.Errorf("list interfaces: %w", err)
	}
	slices.SortFunc(links, func(a, b netlink.Link) int { return a.Attrs().Index - b.Attrs().Index })
	var hooks []tc.Hook
	for _, link := range links {
		for _, direction := range []tc.Direction{tc.Ingress, tc.Egress} {
			if link.Attrs().Index == loopbackIndex && direction == tc.Egress {
				continue
			}
			hook, err := tc.ReadHook(rt, link, direction)
			if err != nil {
				return nil, err
			}
			hooks = append(hooks, hook)
		}
	}
	return hooks, nil
}

// programFor returns what belongs on a hook, or nil.
func programFor(c Config, h tc.Hook) (*tc.Program, error) {
	link := h.Link.Attrs()
	p := &tc.Program{
		Entry: tc.FromPod, IPv6: c.IPv6, DNS: c.DNS,
		Ethernet:     link.EncapType == "ether" || link.Index == loopbackIndex,
		Excluded:     slices.Contains(c.ExcludeInterfaces, link.Name),
		ExcludePorts: c.ExcludeOutboundPorts,
		ExcludeCIDRs: append(c.probes(), c.ExcludeOutboundCIDRs...),
	}
	switch {
	case link.Index == loopbackIndex:
		p.Entry = tc.OnLoopback
		return p, nil
	case link.MasterIndex != 0 && (link.Slave == nil || link.Slave.SlaveType() != "vrf"):
		// A port's packets pass through its bridge or bond too.
		return nil, nil
	case !p.Ethernet && link.Flags&net.FlagUp == 0:
		// Every namespace has an idle device for each tunnel module.
		return nil, nil
	case !p.Ethernet && !slices.Contains([]string{"none", "ipip", "sit", "tunnel6", "ppp"}, link.EncapType):
		return nil, fmt.Errorf("eBPF cannot capture %s, whose link type is %s", link.Name, link.EncapType)
	case h.Direction == tc.Egress:
		// Even an excluded interface needs this, for the application's replies to the proxy.
		return p, nil
	}
	p.Entry, p.DNS, p.Virtual = tc.ToPod, false, slices.Contains(c.VirtualInterfaces, link.Name)
	if p.Excluded || c.Ingress && !p.Virtual {
		return nil, nil
	}
	if !p.Virtual {
		p.ExcludePorts = append([]uint16{HBONEPort}, c.ExcludeInboundPorts...)
		p.ExcludeCIDRs = append(c.probes(), c.ExcludeInboundCIDRs...)
	}
	return p, nil
}

// checksSourceByMark reports a setting under which the kernel would take a packet with ReturnMark for a martian.
func checksSourceByMark(hooks []tc.Hook) bool {
	return sysctl("ipv4/conf/all/src_valid_mark") == "1" || slices.ContainsFunc(hooks, func(h tc.Hook) bool {
		return h.Direction == tc.Egress && sysctl("ipv4/conf/"+h.Link.Attrs().Name+"/src_valid_mark") == "1"
	})
}

func attachPrograms(loader *tc.Loader, hooks []tc.Hook, c Config) error {
	if err := setLoopbackSettings(1); err != nil {
		return err
	}
	// One interface that cannot be captured must not leave the others uncaptured.
	var errs error
	for _, hook := range hooks {
		p, err := programFor(c, hook)
		if err == nil {
			err = hook.Set(loader, p)
		}
		errs = errors.Join(errs, err)
	}
	return errs
}

// covered returns the indexes of the interfaces that have programs once c is applied.
func covered(hooks []tc.Hook, c Config) (indexes []int) {
	for _, hook := range hooks {
		if p, _ := programFor(c, hook); p != nil && p.Entry != tc.ToPod {
			indexes = append(indexes, hook.Link.Attrs().Index)
		}
	}
	return indexes
}

func (v *visit) applyEBPF(loader *tc.Loader, c Config) error {
	if err := attachPrograms(loader, v.hooks, c); err != nil || v.nft == nil {
		return err
	}
	return v.applyTable(guardTable(c, covered(v.hooks, c)))
}

func (v *visit) verifyEBPF(c Config) error {
	for _, hook := range v.hooks {
		p, err := programFor(c, hook)
		if err != nil {
			return drift("%v", err)
		}
		if !hook.Runs(p) {
			return drift("the program on %s is missing, different or not first", hook)
		}
	}
	for name := range loopbackSettings {
		if sysctl("ipv4/conf/lo/"+name) != "1" {
			return drift("%s is off on lo", name)
		}
	}
	if v.nft == nil {
		return nil
	}
	indexes := covered(v.hooks, c)
	return v.verifyTable(fmt.Sprint(c, indexes), func() nft.Table { return guardTable(c, indexes) })
}

func detachPrograms(rt *netlink.Handle) error {
	hooks, err := readHooks(rt)
	if err != nil || !slices.ContainsFunc(hooks, tc.Hook.Attached) {
		return err
	}
	for _, hook := range slices.Backward(hooks) {
		if err := hook.Set(nil, nil); err != nil {
			return err
		}
	}
	return setLoopbackSettings(0)
}

// setLoopbackSettings uses netlink, since a container's /proc/sys is read-only.
func setLoopbackSettings(value uint32) error {
	link := nl.NewIfInfomsg(unix.AF_UNSPEC)
	link.Index = loopbackIndex
	families := nl.NewRtAttr(unix.IFLA_AF_SPEC, nil)
	settings := families.AddRtAttr(unix.AF_INET, nil).AddRtAttr(unix.IFLA_INET_CONF, nil)
	for _, number := range loopbackSettings {
		settings.AddRtAttr(number, native32(value))
	}
	request := nl.NewNetlinkRequest(unix.RTM_SETLINK, unix.NLM_F_ACK)
	request.AddData(link)
	request.AddData(families)
	if _, err := request.Execute(unix.NETLINK_ROUTE, 0); err != nil {
		return fmt.Errorf("set accept_local and route_localnet on lo: %w", err)
	}
	return nil
}

// OriginalDNS returns the name server that a client addressed, for a query that the eBPF backend sent to DNSPort. id is
// the query's DNS id, and is ignored for TCP. With the nftables backend, ask conntrack instead.
func OriginalDNS(ns *netns.NS, protocol netns.Protocol, client netip.AddrPort, id uint16) (netip.AddrPort, error) {
	if protocol == netns.TCP {
		id = 0
	}
	var server netip.Addr
	err := ns.Do(func() error {
		lo, err := tc.ReadHook(&netlink.Handle{}, &netlink.Device{LinkAttrs: netlink.LinkAttrs{Index: loopbackIndex, Name: "lo"}}, tc.Ingress)
		if err == nil {
			server, err = lo.NameServer(uint8(protocol), netip.AddrPortFrom(client.Addr().Unmap(), client.Port()), id)
		}
		return err
	})
	if err != nil {
		return netip.AddrPort{}, fmt.Errorf("find the name server that %s addressed: %w", client, err)
	}
	return netip.AddrPortFrom(server, nameServerPort), nil
}
