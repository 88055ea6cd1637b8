package wellknown

import "net/netip"

// What our capture rules and our proxy agree on beyond Istio's contract. Either works without the other's half.

// The netfilter queues in which a SYN waits for the proxy.
const (
	OutboundQueue = OutboundPort
	InboundQueue  = InboundPort
	// ForwardQueue has the SYNs that the pod would pass on to another host.
	ForwardQueue = 15007
)

// The marks with which the proxy sends a SYN through the rules again, to have it answered.
const (
	RefuseMark = 0x5390001 + iota
	HostUnreachableMark
	NetworkUnreachableMark
	ProhibitedMark
)

// Bits that are added to a mark.
const (
	// ForwardBit, on a SYN from ForwardQueue, leaves its connection to the pod's own forwarding.
	ForwardBit = 1 << 30
	// OwnZoneBit, on a dial in a client's name, gives it a conntrack zone apart from that client's own connections.
	OwnZoneBit = 1 << 12
	// CarryBit, on a dial, says that the bits from CarryShift up are the application's mark, by which it is routed.
	CarryBit   = 1 << 31
	CarryShift = 12
)

// IsAlias reports whether ip stands for one of the pod's addresses. Without NAT, a plaintext connection whose
// addresses and ports are those of one of the proxy's dials can only be told apart by getting such a destination.
func IsAlias(ip netip.Addr) bool { return Alias(ip) == ip }

// Alias moves an address into 0.0.0.0/8 or 100::/32, where no host is. capture.c does the same.
func Alias(ip netip.Addr) netip.Addr {
	if ip.Is4() {
		b := ip.As4()
		b[0] = 0
		return netip.AddrFrom4(b)
	}
	b := ip.As16()
	copy(b[:], []byte{1, 0, 0, 0})
	return netip.AddrFrom16(b)
}
