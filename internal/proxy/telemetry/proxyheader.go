package telemetry

import (
	"encoding/binary"
	"net/netip"
)

const (
	proxySignature = "\r\n\r\n\x00\r\nQUIT\n"
	proxyV2Command = 0x21
	proxyTCPv4     = 0x11
	proxyTCPv6     = 0x21
	// proxyIdentity is the TLV in which Istio's waypoints expect the peer's SPIFFE URI.
	proxyIdentity = 0xD0
	// maxIdentity is SPIFFE's limit.
	maxIdentity = 2048
)

// AppendProxyHeader appends the PROXY protocol v2 header that precedes the
// payload to a sandwiched waypoint. The header has one address family, so if
// the two differ, the IPv4 address is sent IPv4-mapped.
func AppendProxyHeader(b []byte, source, destination netip.AddrPort, identity string) []byte {
	from, to := source.Addr().As16(), destination.Addr().As16()
	family, skip := byte(proxyTCPv6), 0
	if source.Addr().Unmap().Is4() && destination.Addr().Unmap().Is4() {
		family, skip = proxyTCPv4, 12
	}
	b = append(append(b, proxySignature...), proxyV2Command, family, 0, 0)
	body := len(b)
	b = append(append(b, from[skip:]...), to[skip:]...)
	b = binary.BigEndian.AppendUint16(b, source.Port())
	b = binary.BigEndian.AppendUint16(b, destination.Port())
	if identity != "" && len(identity) <= maxIdentity {
		b = binary.BigEndian.AppendUint16(append(b, proxyIdentity), uint16(len(identity)))
		b = append(b, identity...)
	}
	binary.BigEndian.PutUint16(b[body-2:], uint16(len(b)-body))
	return b
}
