package wellknown

// A SYN opens a tunnel on an application's port if it has both this class and one of these source ports. They grant
// nothing: the handshake and the policies still decide.
const (
	// TunnelClass is DSCP 19, of the pool for local use, as a TOS or a traffic class.
	TunnelClass     = 19 << 2
	FirstTunnelPort = 1<<16 - 2048
)

// OpensTunnel judges a SYN.
func OpensTunnel(sourcePort uint16, class uint8) bool {
	return sourcePort >= FirstTunnelPort && class&^3 == TunnelClass
}

// OfferClass is DSCP 27, of the same pool. It marks the SYN of a proxy's plain dial, which could be a tunnel instead.
const OfferClass = 27 << 2

// OffersTunnel judges a SYN.
func OffersTunnel(class uint8) bool { return class&^3 == OfferClass }
