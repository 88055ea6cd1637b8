package redirect

// The eBPF backend: which program of internal/tc belongs on which interface. The functions here run inside the
// namespace.

import (
	"errors"
	"fmt"
	"net"
	"slices"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/ambientd/ambientd/netns/redirect/internal/nft"
	"github.com/ambientd/ambientd/netns/redirect/internal/tc"
)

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
		Ethernet: link.EncapType == "ether" || link.Index == loopbackIndex,
		Excluded: slices.Contains(c.ExcludeInterfaces, link.Name),
		Leaving:  c.Leaving, Together: fmt.Sprint(c),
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
	case h.Link.Type() == "bridge" && !p.Excluded && !slices.Contains(c.VirtualInterfaces, link.Name):
		return nil, fmt.Errorf("eBPF cannot tell what the bridge %s forwards from what is for the pod", link.Name)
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

// outgrown returns an ErrOutgrown if the namespace has come to need NAT.
func (v *visit) outgrown(c Config) error {
	// Under this setting the kernel would take a packet with ReturnMark for a martian.
	byMark := func(name string) bool { return sysctl("ipv4/conf/"+name+"/src_valid_mark") == "1" }
	ownNAT := func(chain nft.ChainInfo) bool { return chain.Hook.Type == "nat" }
	if slices.ContainsFunc(v.chains, ownNAT) || hasLegacyTable("nat") {
		return fmt.Errorf("%w: it has NAT rules of its own, which must come after capture", ErrOutgrown)
	}
	if byMark("all") || slices.ContainsFunc(v.hooks, func(h tc.Hook) bool { return h.Direction == tc.Egress && byMark(h.Link.Attrs().Name) }) {
		return fmt.Errorf("%w: src_valid_mark is on", ErrOutgrown)
	}
	for _, hook := range v.hooks {
		if _, err := programFor(c, hook); err != nil {
			return fmt.Errorf("%w: %w", ErrOutgrown, err)
		}
	}
	return nil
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
	if err := v.outgrown(c); err != nil {
		return err
	}
	first := !hasPrograms(v.hooks)
	if err := openLoopback(v.rt, first); err != nil {
		return err
	}
	for i, hook := range v.hooks {
		p, _ := programFor(c, hook)
		err := hook.Set(loader, p)
		if err != nil && first && i == 0 { // Whoever detaches the programs restores lo, but there are none.
			return errors.Join(err, restoreLoopback(v.rt))
		} else if err != nil && !errors.Is(err, unix.ENODEV) {
			return err
		}
	}
	return v.applyTables(guardTable(c, v.features, covered(v.hooks, c)))
}

// moveToNFTables lets NAT take the new connections of a namespace that eBPF has captured. The programs that turn
// packets around stay for the open ones, and treat every interface as excluded.
func (v *visit) moveToNFTables(loader *tc.Loader, c Config) error {
	// Until NAT is in place, SYNs are dropped.
	err := v.applyTables(nft.Table{ID: guardTableID, Chains: guardChains(c, v.features, nil, nil)})
	if err == nil {
		v.chains, err = v.nft.Chains(unix.NFPROTO_UNSPEC)
	}
	if err == nil {
		v.hooks, err = readHooks(v.rt)
	}
	if err != nil {
		return err
	}
	for _, hook := range v.hooks {
		p, _ := programFor(c, hook)
		if p != nil && p.Entry != tc.ToPod && hook.Attached() {
			p.Excluded = true
			if err := hook.Set(loader, p); err == nil {
				continue
			}
		}
		if err := hook.Set(nil, nil); err != nil && !errors.Is(err, unix.ENODEV) {
			return err
		}
	}
	return v.applyNAT(c)
}

func (v *visit) verifyEBPF(c Config) error {
	if err := v.outgrown(c); err != nil {
		return err
	}
	for _, hook := range v.hooks {
		if p, _ := programFor(c, hook); !hook.Runs(p) {
			return drift("the program on %s is missing, different or not first", hook)
		}
	}
	for name := range loopbackSettings {
		switch sysctl("ipv4/conf/lo/" + name) {
		case "":
			return fmt.Errorf("cannot read %s on lo", name)
		case "0":
			return drift("%s is off on lo", name)
		}
	}
	indexes := covered(v.hooks, c)
	return v.verifyTables(fmt.Sprint(c, indexes), func() []nft.Table { return []nft.Table{guardTable(c, v.features, indexes)} })
}

func hasPrograms(hooks []tc.Hook) bool { return slices.ContainsFunc(hooks, tc.Hook.Attached) }

func detachPrograms(rt *netlink.Handle) error {
	hooks, err := readHooks(rt)
	if err != nil || !hasPrograms(hooks) {
		return err
	}
	for _, hook := range slices.Backward(hooks) {
		if err := hook.Clear(); err != nil {
			return err
		}
	}
	return restoreLoopback(rt)
}
