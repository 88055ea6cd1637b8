package redirect

import (
	"encoding/binary"
	"net"
	"net/netip"
	"slices"

	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"

	"github.com/ambientd/ambientd/netns/redirect/internal/nft"
)

// The words that nftables rules are made of. Each gives the expressions that the nft program would, so that it can
// list and restore them.

const (
	tcpSYN, tcpACK = 0x02, 0x10
	statusDNAT     = 1 << 5
	loopbackIndex  = 1
	metaKeyIIFKIND = 26
)

// side picks a packet's source or destination.
type side uint32

const source, destination side = 0, 1

func rule(parts ...nft.Rule) nft.Rule { return slices.Concat(parts...) }

func native32(v uint32) []byte { return binary.NativeEndian.AppendUint32(nil, v) }
func port16(v uint16) []byte   { return binary.BigEndian.AppendUint16(nil, v) }

func compare(op expr.CmpOp, value []byte) expr.Any {
	return &expr.Cmp{Op: op, Register: 1, Data: value}
}

func masked(mask []byte) expr.Any { return rewritten(mask, make([]byte, len(mask))) }

func rewritten(mask, xor []byte) expr.Any {
	return &expr.Bitwise{SourceRegister: 1, DestRegister: 1, Len: uint32(len(mask)), Mask: mask, Xor: xor}
}

func meta(key expr.MetaKey, op expr.CmpOp, value ...byte) nft.Rule {
	return nft.Rule{&expr.Meta{Key: key, Register: 1}, compare(op, value)}
}

func protocol(number byte) nft.Rule { return meta(expr.MetaKeyL4PROTO, expr.CmpOpEq, number) }

func family(ipv6 bool) nft.Rule {
	if ipv6 {
		return meta(expr.MetaKeyNFPROTO, expr.CmpOpEq, unix.NFPROTO_IPV6)
	}
	return meta(expr.MetaKeyNFPROTO, expr.CmpOpEq, unix.NFPROTO_IPV4)
}

func device(key expr.MetaKey, index int) nft.Rule {
	return meta(key, expr.CmpOpEq, native32(uint32(index))...)
}

func named(key expr.MetaKey, name string) nft.Rule {
	padded := make([]byte, unix.IFNAMSIZ)
	copy(padded, name)
	return meta(key, expr.CmpOpEq, padded...)
}

func transport(offset, length uint32) expr.Any {
	return &expr.Payload{DestRegister: 1, Base: expr.PayloadBaseTransportHeader, Offset: offset, Len: length}
}

func port(s side, number uint16) nft.Rule {
	return nft.Rule{transport(2*uint32(s), 2), compare(expr.CmpOpEq, port16(number))}
}

func address(s side, ipv6 bool) nft.Rule {
	offset, length := uint32(12), uint32(4)
	if ipv6 {
		offset, length = 8, 16
	}
	return append(family(ipv6),
		&expr.Payload{DestRegister: 1, Base: expr.PayloadBaseNetworkHeader, Offset: offset + length*uint32(s), Len: length})
}

func within(s side, p netip.Prefix) nft.Rule {
	r := address(s, p.Addr().Is6())
	if !p.IsSingleIP() {
		r = append(r, masked(net.CIDRMask(p.Bits(), p.Addr().BitLen())))
	}
	return append(r, compare(expr.CmpOpEq, p.Addr().AsSlice()))
}

// notSYN matches TCP that does not open a connection.
func notSYN() nft.Rule {
	return append(protocol(unix.IPPROTO_TCP), transport(13, 1), masked([]byte{tcpSYN | tcpACK}), compare(expr.CmpOpNeq, []byte{tcpSYN}))
}

func redirected() nft.Rule {
	return nft.Rule{&expr.Ct{Key: expr.CtKeySTATUS, Register: 1}, masked(native32(statusDNAT)), compare(expr.CmpOpNeq, native32(0))}
}

func accept() nft.Rule { return nft.Rule{&expr.Verdict{Kind: expr.VerdictAccept}} }
func drop() nft.Rule   { return nft.Rule{&expr.Verdict{Kind: expr.VerdictDrop}} }
func jump(chain string) nft.Rule {
	return nft.Rule{&expr.Verdict{Kind: expr.VerdictJump, Chain: chain}}
}

func redirectTo(number uint16) nft.Rule {
	return nft.Rule{&expr.Immediate{Register: 1, Data: port16(number)}, &expr.Redir{RegisterProtoMin: 1}}
}

// spreadOverLoopback is redirectTo for IPv4, but with an address in 127.64.0.0/10 for each destination. With 127.0.0.1
// for all, their connections would compete for source ports, and a SYN would meet the TIME_WAIT of an unrelated one.
func spreadOverLoopback(number uint16) nft.Rule {
	return append(address(destination, false), rewritten([]byte{0, 63, 255, 255}, []byte{127, 64, 0, 0}),
		&expr.Immediate{Register: 2, Data: port16(number)},
		&expr.NAT{Type: expr.NATTypeDestNAT, Family: unix.NFPROTO_IPV4, RegAddrMin: 1, RegProtoMin: 2})
}

// tproxyTo gives a SYN to the transparent listener on a port, and ends a TIME_WAIT with the same addresses.
func tproxyTo(number uint16) nft.Rule {
	return nft.Rule{&expr.Immediate{Register: 1, Data: port16(number)}, &expr.TProxy{RegPort: 1}}
}

// setOriginalZone leaves replies in the default zone, so that no rule has to recognise them.
func setOriginalZone(zone uint16) nft.Rule {
	return nft.Rule{
		&expr.Immediate{Register: 1, Data: binary.NativeEndian.AppendUint16(nil, zone)},
		nft.OriginalZone{Ct: &expr.Ct{Register: 1}},
	}
}

// notLocal matches an address that is not one of the namespace's own.
func notLocal(s side) nft.Rule {
	return nft.Rule{
		&expr.Fib{Register: 1, ResultADDRTYPE: true, FlagSADDR: s == source, FlagDADDR: s == destination},
		compare(expr.CmpOpNeq, native32(unix.RTN_LOCAL)),
	}
}

func fromBridge() nft.Rule { return named(metaKeyIIFKIND, "bridge") }
