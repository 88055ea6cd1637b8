// Package wellknown holds the ports and addresses that every part agrees on, Istio's parts too.
package wellknown

import "net/netip"

// The proxy's ports inside a captured network namespace.
const (
	OutboundPort = 15001
	InboundPort  = 15006
	HBONEPort    = 15008
	DNSPort      = 15053
	SOCKS5Port   = 15080
)

// The default source addresses of the kubelet's probes.
var (
	ProbeIPv4 = netip.MustParseAddr("169.254.7.127")
	ProbeIPv6 = netip.MustParseAddr("fd16:9254:7127:1337:ffff:ffff:ffff:ffff")
)
