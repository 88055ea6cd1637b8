package redirect

import (
	"net/netip"

	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"

	"github.com/ambientd/ambientd/netns/redirect/internal/nft"
)

var hostTableID = nft.TableID{Family: unix.NFPROTO_INET, Name: "ambientd_host"}

const (
	probeSet4, probeSet6 = "pods_v4", "pods_v6"
	portSet4, portSet6   = "ports_v4", "ports_v6"

	// The first NAT chain to translate a connection wins, and the kernel allows no lower priority than this.
	probePriority = -199
)

func probeSet(ip netip.Addr) string {
	if ip.Is6() {
		return probeSet6
	}
	return probeSet4
}

func portSet(ip netip.Addr) string {
	if ip.Is6() {
		return portSet6
	}
	return portSet4
}

func hostTable(c HostConfig, pods *podCgroup) nft.Table {
	table := nft.Table{ID: hostTableID, Sets: []nft.Set{{Name: probeSet4}, {Name: probeSet6, IPv6: true}}}
	if c.Ports != nil {
		table.Sets = append(table.Sets, nft.Set{Name: portSet4, Ports: true}, nft.Set{Name: portSet6, IPv6: true, Ports: true})
	}
	chain := nft.Chain{Name: "probes", Hook: nft.Hook{Type: "nat", Point: unix.NF_INET_POST_ROUTING, Priority: probePriority}}
	for _, probe := range []netip.Addr{c.ProbeIPv4, c.ProbeIPv6} {
		if probe.IsValid() {
			chain.Rules = append(chain.Rules, probeRules(c, probe, pods)...)
		}
	}
	table.Chains = []nft.Chain{chain}
	return table
}

// probeRules are the rules for the family of one probe address.
func probeRules(c HostConfig, probe netip.Addr, pods *podCgroup) []nft.Rule {
	// Only a packet from a local socket has a user, so this fails for forwarded ones.
	local := meta(expr.MetaKeySKUID, expr.CmpOpNeq, native32(^uint32(0))...)
	if c.KubeletUID != nil {
		local = meta(expr.MetaKeySKUID, expr.CmpOpEq, native32(*c.KubeletUID)...)
	}
	nat := &expr.NAT{Type: expr.NATTypeSourceNAT, Family: unix.NFPROTO_IPV4, RegAddrMin: 1}
	// The port is loaded behind the address.
	portRegister := uint32(unix.NFT_REG32_01)
	if probe.Is6() {
		nat.Family, portRegister = unix.NFPROTO_IPV6, unix.NFT_REG_2
	}
	tcp := protocol(unix.IPPROTO_TCP)
	toPod := append(address(destination, probe.Is6()), &expr.Lookup{SourceRegister: 1, SetName: probeSet(probe)})
	translate := nft.Rule{&expr.Immediate{Register: 1, Data: probe.AsSlice()}, nat}
	if c.Ports == nil {
		return []nft.Rule{rule(tcp, local, toPod, pods.holds(false), translate)}
	}

	toPort := func(listed bool) nft.Rule {
		return append(address(destination, probe.Is6()),
			&expr.Payload{DestRegister: portRegister, Base: expr.PayloadBaseTransportHeader, Offset: 2, Len: 2},
			&expr.Lookup{SourceRegister: 1, SetName: portSet(probe), Invert: !listed})
	}
	// Any process can bind the probe address, with IP_FREEBIND.
	posing := within(source, netip.PrefixFrom(probe, probe.BitLen()))
	drop := nft.Rule{&expr.Verdict{Kind: expr.VerdictDrop}}
	rules := []nft.Rule{rule(tcp, local, toPort(true), pods.holds(false), translate), rule(tcp, posing, toPod, toPort(false), drop)}
	if pods != nil {
		rules = append(rules, rule(tcp, posing, toPod, pods.holds(true), drop))
	}
	return rules
}
