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
