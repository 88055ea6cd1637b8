package redirect

import (
	"net/netip"
	"slices"

	"github.com/ambientd/ambientd/netns"
)

// Ports says who listens on the proxy's ports in a namespace.
type Ports struct {
	Proxy     []netns.Socket // those with ProxyMark
	Conflicts []netns.Socket // the application's, which keep a proxy from starting
}

func isProxy(s netns.Socket) bool { return s.Mark&MarkMask == ProxyMark }

// Listening lists the listeners on the proxy's ports in ns.
func Listening(ns *netns.NS) (Ports, error) {
	listeners, err := ns.Listeners()
	var p Ports
	for _, s := range listeners {
		var ours bool
		switch ip := s.Local.Addr(); s.Local.Port() {
		case OutboundPort, InboundPort, HBONEPort:
			ours = s.Protocol == netns.TCP
		case DNSPort:
			ours = ip.IsUnspecified() || ip == netip.IPv6Loopback() || ip == netip.AddrFrom4([4]byte{127, 0, 0, 1})
		}
		if ours && isProxy(s) {
			p.Proxy = append(p.Proxy, s)
		} else if ours {
			p.Conflicts = append(p.Conflicts, s)
		}
	}
	return p, err
}

// Ready reports whether a proxy listens on every TCP port that c sends traffic to.
func (p Ports) Ready(c Config) bool {
	has := func(port uint16) bool {
		return slices.ContainsFunc(p.Proxy, func(s netns.Socket) bool { return s.Protocol == netns.TCP && s.Local.Port() == port })
	}
	return has(OutboundPort) && has(HBONEPort) && (c.Ingress || has(InboundPort)) && (!c.DNS || has(DNSPort))
}
