package redirect

// The proxy reaches the application over lo, where the pod's own NAT would take the dial for a connection that the pod
// makes, and not for one that it receives. So in a pod with NAT rules, a dial in a client's name arrives as that client would have:
//
//  1. flag_outbound picks its packets out. It is in the main table, which an agent of an earlier release rewrites: that
//     agent's rules would capture the dial again.
//  2. enter_outbound hides them from conntrack, and so from NAT. It puts an interface into their mark.
//  3. A filter on lo moves them to that interface's ingress.
//  4. enter_inbound restores the mark. Conntrack and the pod's rules then see the connection for the first time.
//
// Replies find their way back by ReturnMark, as in any pod. The functions here run inside the namespace.

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"github.com/google/nftables/expr"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/ambientd/ambientd/internal/sys/wellknown"
	"github.com/ambientd/ambientd/netns/redirect/internal/nft"
	"github.com/ambientd/ambientd/netns/redirect/internal/tc"
)

var entryTableID = nft.TableID{Family: unix.NFPROTO_INET, Name: "ambientd_entry"}

const (
	// dialBits are those of a dial's own mark. The interface goes above them.
	dialBits                = MarkMask | wellknown.OwnZoneBit
	deviceShift, deviceBits = 13, 1<<16 - 1
	flagBit                 = 1 << 29
	// entryPriority is ahead of every rule that sets a zone, which would rule notrack out.
	entryPriority = zonePriority - 1
)

func entranceMark(device int) uint32 { return uint32(device&deviceBits)<<deviceShift | ProxyMark }

// entrance is an address of the pod, with its subnet.
type entrance struct {
	device int
	prefix netip.Prefix
}

var loopback = &netlink.Device{LinkAttrs: netlink.LinkAttrs{Index: loopbackIndex, Name: "lo"}}

// entrances returns none for a pod that has no NAT of its own, or whose lo has no room for a filter.
func (v *visit) entrances() (all []entrance, err error) {
	if nat, err := v.hasOwnNAT(); err != nil || !nat || !v.features.entry {
		return nil, err
	}
	qdiscs, err := v.rt.QdiscList(loopback)
	if err != nil || slices.ContainsFunc(qdiscs, func(q netlink.Qdisc) bool { return q.Type() == "ingress" }) {
		return nil, err
	}
	addrs, err := v.rt.AddrList(nil, netlink.FAMILY_ALL)
	for _, addr := range addrs {
		if addr.Scope == unix.RT_SCOPE_UNIVERSE && addr.LinkIndex != loopbackIndex {
			ip, _ := netip.AddrFromSlice(addr.IP)
			bits, _ := addr.Mask.Size()
			all = append(all, entrance{addr.LinkIndex, netip.PrefixFrom(ip.Unmap(), bits)})
		}
	}
	// As in routing, the narrowest subnet counts.
	slices.SortStableFunc(all, func(a, b entrance) int { return b.prefix.Bits() - a.prefix.Bits() })
	return all, err
}

func (v *visit) hasOwnNAT() (bool, error) {
	for _, chain := range v.chains {
		if chain.Hook.Type != "nat" || chain.Table == podTableID || strings.HasPrefix(chain.Table.Name, istioTablePrefix) {
			continue
		}
		rules, err := v.nft.Rules(chain.Table, chain.Name)
		if err != nil || slices.ContainsFunc(rules, func(r nft.RuleInfo) bool { return r.Target() != istioPodChain && r.Target() != istioOutputChain }) {
			return true, err
		}
	}
	if !hasLegacyTable("nat") {
		return false, nil
	}
	istio, err := hasLegacyIstio()
	return !istio, err
}

func flagChain() nft.Chain {
	flag := nft.Rule{loadMark, rewritten(native32(^uint32(flagBit)), native32(flagBit)), storeMark}
	return nft.Chain{Name: "flag_outbound", Hook: filter(output, entryPriority-1), Rules: []nft.Rule{
		rule(proxyMark(expr.CmpOpEq), device(expr.MetaKeyOIF, loopbackIndex), notLocal(source), flag),
	}}
}

// entryTable picks the interface on whose subnet the client is, or else the one with the address that it dialled.
func entryTable(entrances []entrance) nft.Table {
	leaving := []nft.Rule{rule(proxyMark(expr.CmpOpEq), device(expr.MetaKeyOIF, loopbackIndex), hasMarkBit(flagBit), clearMarkBit(flagBit), jump("choose"))}
	var bySubnet, byAddress []nft.Rule
	for _, e := range entrances {
		enter := nft.Rule{loadMark, rewritten(native32(wellknown.OwnZoneBit), native32(entranceMark(e.device))), storeMark, &expr.Notrack{}}
		own := netip.PrefixFrom(e.prefix.Addr(), e.prefix.Addr().BitLen())
		bySubnet = append(bySubnet, rule(within(source, e.prefix.Masked()), enter, accept()))
		byAddress = append(byAddress, rule(within(destination, own), enter, accept()))
	}
	return nft.Table{ID: entryTableID, Chains: []nft.Chain{
		{Name: "enter_outbound", Hook: filter(output, entryPriority), Rules: leaving},
		{Name: "enter_inbound", Hook: filter(prerouting, entryPriority), Rules: []nft.Rule{
			rule(proxyMark(expr.CmpOpNeq), accept()),
			rule(device(expr.MetaKeyIIF, loopbackIndex), accept()),
			{loadMark, masked(native32(dialBits)), storeMark},
			rule(hasMarkBit(wellknown.OwnZoneBit), setOriginalZone(proxyZone)),
		}},
		{Name: "choose", Rules: append(bySubnet, byAddress...)},
	}}
}

func entranceDevices(entrances []entrance) (devices []int) {
	for _, e := range entrances {
		devices = append(devices, e.device)
	}
	slices.Sort(devices)
	return slices.Compact(devices)
}

func (v *visit) setEntrances(devices []int) error {
	hook, err := tc.ReadHook(v.rt, loopback, tc.Egress)
	if err != nil {
		return err
	}
	return hook.SetEntrances(devices, entranceMark, wellknown.OwnZoneBit)
}

// applyNAT gives the namespace the nftables backend. A filter is there for as long as any rule leads to it.
func (v *visit) applyNAT(c Config) error {
	if err := v.stopEarlyDemux(); err != nil {
		return err
	}
	entrances, err := v.entrances()
	switch {
	case err != nil:
		return fmt.Errorf("look for NAT rules: %w", err)
	case len(entrances) > 0:
		if err := v.setEntrances(entranceDevices(entrances)); err != nil {
			return err
		}
		return v.applyTables(append(v.natTables(c, true), entryTable(entrances))...)
	case v.has(entryTableID):
		return errors.Join(v.applyTables(v.natTables(c, false)...), v.setEntrances(nil))
	}
	return v.applyTables(v.natTables(c, false)...)
}

// verifyNAT judges the main table as it was written, so that damage there is not taken for a change of the pod's.
func (v *visit) verifyNAT(c Config) error {
	entering := v.has(entryTableID)
	return v.verifyTables(fmt.Sprint(c), func() []nft.Table { return v.natTables(c, entering) })
}

func (v *visit) verifyEntrances() error {
	entrances, err := v.entrances()
	if err != nil || len(entrances) == 0 && !v.has(entryTableID) {
		return err
	}
	hook, err := tc.ReadHook(v.rt, loopback, tc.Egress)
	if err != nil {
		return err
	}
	difference, err := v.nft.Compare(entryTable(entrances), v.chains)
	if err == nil && (len(entrances) == 0 || difference.Missing || difference.Reason != "" || !slices.Equal(hook.Entrances(), entranceDevices(entrances))) {
		return fmt.Errorf("%w: the proxy's dials do not arrive as its NAT rules need them to", ErrOutgrown)
	}
	return err
}
