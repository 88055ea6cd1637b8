package redirect

// The nftables backend. The first packet of a connection meets, in order:
//
//  1. zone_*: the proxy's DNS queries, and its dials in a client's name, get a conntrack zone. So they cannot clash
//     with the application's queries, or with that client's own connections.
//  2. mark_*: replies on a connection that the proxy opened in a client's name get ReturnMark, and stay in the pod.
//  3. hold_*: a SYN waits until the proxy has reached its server (hold_linux.go).
//  4. capture_*: a SYN is redirected unless it is exempt. Other packets are not, so older connections live on.
//  5. guard_*: the same decision again, but dropping. NAT sees only the first packet of a conntrack entry, so a SYN
//     that follows a stray ACK would otherwise pass uncaptured.

import (
	"net/netip"
	"slices"
	"time"

	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"

	"github.com/ambientd/ambientd/internal/sys/wellknown"
	"github.com/ambientd/ambientd/netns/redirect/internal/nft"
	"github.com/ambientd/ambientd/netns/redirect/internal/tc"
)

var (
	podTableID   = nft.TableID{Family: unix.NFPROTO_INET, Name: "ambientd"}
	guardTableID = nft.TableID{Family: unix.NFPROTO_INET, Name: "ambientd_guard"}
	zoneTableID  = nft.TableID{Family: unix.NFPROTO_INET, Name: "ambientd_zone"}
)

const (
	prerouting, output = unix.NF_INET_PRE_ROUTING, unix.NF_INET_LOCAL_OUT

	zonePriority    = -300
	markPriority    = -149 // after the pod's own marking
	capturePriority = -101 // ahead of the pod's own NAT
	guardPriority   = -90

	proxyZone = 1

	excludedInbound  = "excluded_inbound"
	excludedOutbound = "excluded_outbound"
)

// halfClosed keeps a captured connection's NAT for as long as an established one's. A paused reader is probed only
// every two minutes, and conntrack forgets a half-closed connection after one.
var halfClosed = nft.Timeouts{Name: "half_closed", ByState: map[uint16]time.Duration{
	expr.CtStateTCPFINWAIT: 120 * time.Hour, expr.CtStateTCPCLOSEWAIT: 120 * time.Hour, expr.CtStateTCPLASTACK: 5 * time.Minute,
}}

func filter(point uint32, priority int32) nft.Hook {
	return nft.Hook{Type: "filter", Point: point, Priority: priority}
}

// podTable is the nftables backend for a normal Config, together with zoneTable.
func podTable(c Config, f features) nft.Table {
	t := nft.Table{ID: podTableID}
	if c.DNS {
		t.Chains = append(t.Chains, nft.Chain{Name: "zone_outbound", Hook: filter(output, zonePriority), Rules: []nft.Rule{
			rule(protocol(unix.IPPROTO_UDP), port(destination, nameServerPort), proxyMark(expr.CmpOpEq), setOriginalZone(proxyZone)),
		}})
	}
	t.Chains = append(t.Chains,
		nft.Chain{Name: "mark_inbound", Hook: filter(prerouting, markPriority), Rules: []nft.Rule{
			rule(proxyMark(expr.CmpOpEq), rememberReturn(), accept()),
			rule(meta(expr.MetaKeyIIF, expr.CmpOpNeq, native32(loopbackIndex)...), markIfReturning()),
		}},
		markOutbound(f, rule(proxyMark(expr.CmpOpNeq), markIfReturning())))
	t.Chains = slices.Concat(t.Chains, holdChains(c, f), captureChains(c, f))

	captured, remember := rule(redirected(), accept()), []nft.Rule(nil)
	if f.timeouts {
		t.Timeouts = []nft.Timeouts{halfClosed}
		captured = rule(redirected(), nft.Rule{halfClosed.Assign()}, accept())
		remember = append(remember, rule(proxyMark(expr.CmpOpEq), nft.Rule{halfClosed.Assign()}))
	}
	if f.routing {
		// The pod's own NAT has sent a dial on to a nested container, so it will not pass mark_inbound.
		remember = append(remember, rule(proxyMark(expr.CmpOpEq), redirected(), notLocal(source), rememberReturn()))
	}
	t.Chains = append(t.Chains, guardChains(c, f, []nft.Rule{captured}, append(remember, captured))...)
	return t
}

// zoneTable is a table of its own because a connection breaks if its zone changes. An agent of an earlier release, or
// istio-cni, leaves it in place.
func zoneTable() nft.Table {
	return nft.Table{ID: zoneTableID, Chains: []nft.Chain{{Name: "zone_outbound", Hook: filter(output, zonePriority), Rules: []nft.Rule{
		rule(meta(expr.MetaKeyMARK, expr.CmpOpEq, native32(ProxyMark|wellknown.OwnZoneBit)...), setOriginalZone(proxyZone)),
	}}}}
}

// markOutbound routes a dial of the proxy's by the application's mark, if it carries one.
func markOutbound(f features, rules ...nft.Rule) nft.Chain {
	if f.socketMark {
		rules = append(rules, unpackCarriedMark())
	}
	return nft.Chain{Name: "mark_outbound", Hook: nft.Hook{Type: "route", Point: output, Priority: markPriority}, Rules: rules}
}

func captureChains(c Config, f features) []nft.Chain {
	first := []nft.Rule{rule(notSYN(), accept())}
	if !c.IPv6 {
		first = append(first, rule(family(true), accept()))
	}
	redirect := c.unlessLeaving(redirectTo)
	outbound := outboundRules(c, f, redirect)
	if !c.Leaving {
		outbound = slices.Insert(outbound, len(outbound)-1, rule(protocol(unix.IPPROTO_TCP), spreadOverLoopback(OutboundPort)))
	}
	hook := func(point uint32) nft.Hook { return nft.Hook{Type: "nat", Point: point, Priority: capturePriority} }
	return []nft.Chain{
		{Name: "capture_inbound", Hook: hook(prerouting), Rules: slices.Concat(first, inboundRules(c, f, redirect, rule(hasMarkBit(wellknown.ForwardBit), accept())))},
		{Name: "capture_outbound", Hook: hook(output), Rules: slices.Concat(first, outbound)},
	}
}

// guardTable goes with the eBPF backend, and does not turn conntrack on. It drops the SYNs of an interface that has
// appeared since, until that has programs too. It also ends a TIME_WAIT that stands in the way of a new connection,
// which no tc program can.
func guardTable(c Config, f features, covered []int) nft.Table {
	f.routing = false // the programs have taken a forwarded SYN before any rule sees it
	reopen := nft.Chain{Name: "reopen", Hook: filter(prerouting, markPriority)}
	for _, number := range []uint16{OutboundPort, InboundPort} {
		reopening := meta(expr.MetaKeyPRIORITY, expr.CmpOpEq, native32(tc.Reopening(number))...)
		reopen.Rules = append(reopen.Rules, rule(reopening, protocol(unix.IPPROTO_TCP), tproxyTo(number)))
	}
	var arriving, leaving []nft.Rule
	for _, index := range covered {
		arriving = append(arriving, rule(device(expr.MetaKeyIIF, index), accept()))
		leaving = append(leaving, rule(device(expr.MetaKeyOIF, index), accept()))
	}
	return nft.Table{ID: guardTableID, Chains: slices.Concat(guardChains(c, f, arriving, leaving), holdChains(c, f), []nft.Chain{reopen, markOutbound(f)})}
}

// guardChains drop each SYN that is neither exempt nor accepted by the rules given for its direction.
func guardChains(c Config, f features, inbound, outbound []nft.Rule) []nft.Chain {
	refuse := c.unlessLeaving(func(uint16) nft.Rule { return drop() })
	forwarded := rule(hasMarkBit(wellknown.ForwardBit), clearMarkBit(wellknown.ForwardBit), accept())
	return []nft.Chain{
		{Name: "guard_inbound", Hook: filter(prerouting, guardPriority), Rules: slices.Concat(c.onlySYNs(), inbound, inboundRules(c, f, refuse, forwarded))},
		{Name: "guard_outbound", Hook: filter(output, guardPriority), Rules: slices.Concat(c.onlySYNs(), outbound, outboundRules(c, f, refuse))},
		exclusions(excludedInbound, source, append(c.probes(), c.ExcludeInboundCIDRs...), append([]uint16{HBONEPort}, c.ExcludeInboundPorts...)),
		exclusions(excludedOutbound, destination, append(c.probes(), c.ExcludeOutboundCIDRs...), c.ExcludeOutboundPorts),
	}
}

// onlySYNs accept all but the SYNs of the captured families.
func (c Config) onlySYNs() []nft.Rule {
	rules := []nft.Rule{rule(notSYN(), accept()), rule(meta(expr.MetaKeyL4PROTO, expr.CmpOpNeq, unix.IPPROTO_TCP), accept())}
	if !c.IPv6 {
		rules = append(rules, rule(family(true), accept()))
	}
	return rules
}

// sender gives the end of a rule for a packet that belongs to one of the proxy's ports.
type sender func(port uint16) nft.Rule

// unlessLeaving keeps the chains of a namespace that is leaving, and takes their effect away. Removing a hook would
// drop the SYNs that are held, and removing the last for NAT would cut the open connections.
func (c Config) unlessLeaving(send sender) sender {
	if c.Leaving {
		return func(uint16) nft.Rule { return accept() }
	}
	return send
}

// inboundRules apply forwarded to TCP from outside that is not addressed to the pod.
func inboundRules(c Config, f features, sendTo sender, forwarded nft.Rule) []nft.Rule {
	tcp := protocol(unix.IPPROTO_TCP)
	// A packet loses its mark on its way into a namespace, so only the proxy's own can arrive with one (entry_linux.go).
	rules := []nft.Rule{rule(device(expr.MetaKeyIIF, loopbackIndex), accept()), rule(proxyMark(expr.CmpOpEq), accept())}
	for _, name := range c.ExcludeInterfaces {
		rules = append(rules, rule(named(expr.MetaKeyIIFNAME, name), accept()))
	}
	for _, name := range c.VirtualInterfaces {
		from := named(expr.MetaKeyIIFNAME, name)
		rules = append(rules, rule(from, jump(excludedOutbound)), rule(from, tcp, sendTo(OutboundPort)))
	}
	if c.Ingress {
		return rules
	}
	rules = append(rules, jump(excludedInbound))
	if f.routing {
		// What a nested network sends is not for the pod, and the pod's own firewall and NAT must see it.
		rules = append(rules, rule(fromBridge(), notLocal(destination), accept()), rule(tcp, notLocal(destination), forwarded))
	}
	return append(rules, rule(tcp, sendTo(InboundPort)))
}

func outboundRules(c Config, f features, sendTo sender) []nft.Rule {
	tcp, dns := protocol(unix.IPPROTO_TCP), port(destination, nameServerPort)
	rules := []nft.Rule{rule(proxyMark(expr.CmpOpEq), accept())}
	if f.socketMark {
		rules = append(rules, rule(proxySocket(), accept()))
	}
	for _, name := range c.ExcludeInterfaces {
		rules = append(rules, rule(named(expr.MetaKeyOIFNAME, name), accept()))
	}
	rules = append(rules, jump(excludedOutbound))
	if c.DNS {
		rules = append(rules,
			rule(within(destination, netip.MustParsePrefix("127.0.0.1/32")), accept()),
			rule(within(destination, netip.MustParsePrefix("::1/128")), accept()),
			rule(tcp, dns, sendTo(DNSPort)))
	}
	rules = append(rules, rule(device(expr.MetaKeyOIF, loopbackIndex), accept()))
	if c.DNS {
		rules = append(rules, rule(protocol(unix.IPPROTO_UDP), dns, sendTo(DNSPort)))
	}
	return append(rules, rule(tcp, sendTo(OutboundPort)))
}

func exclusions(name string, remote side, cidrs []netip.Prefix, ports []uint16) nft.Chain {
	chain := nft.Chain{Name: name}
	for _, cidr := range cidrs {
		chain.Rules = append(chain.Rules, rule(within(remote, cidr), accept()))
	}
	for _, number := range ports {
		chain.Rules = append(chain.Rules, rule(port(destination, number), accept()))
	}
	return chain
}
