package redirect

import (
	"slices"

	"github.com/ambientd/ambientd/internal/sys/wellknown"
	"github.com/ambientd/ambientd/netns"
)

// Carried is what passes through the proxy in a namespace, as its sockets show it.
type Carried []netns.Socket

// Carrying lists the proxy's connections in ns, including those that are opening or closing.
func Carrying(ns *netns.NS) (Carried, error) {
	sockets, err := ns.Sockets()
	return slices.DeleteFunc(sockets, func(s netns.Socket) bool { return !isProxy(s) }), err
}

// Open reports whether a connection depends on the proxy. An idle tunnel does not count.
func (c Carried) Open() bool {
	tunnelPort := func(port uint16) bool { return port == HBONEPort || port >= wellknown.FirstTunnelPort }
	// A plaintext connection with such a port has a second socket that has none.
	return c.Undelivered() || slices.ContainsFunc(c, func(s netns.Socket) bool { return !tunnelPort(s.Local.Port()) && !tunnelPort(s.Remote.Port()) })
}

// Undelivered reports whether the proxy has acknowledged bytes that the next hop has not. Bytes that the proxy is
// copying at that moment do not show, so only two such answers in a row make sure.
func (c Carried) Undelivered() bool {
	// A SYN or a FIN counts as one byte.
	return slices.ContainsFunc(c, func(s netns.Socket) bool { return s.Unread > 0 || s.Unacknowledged > 1 })
}

// resetCarried tells both ends of each connection through the proxy that it is over. Once the rules have gone, no
// reset can reach the application. A kernel that cannot reset leaves it to find out when it next sends.
func resetCarried(ns *netns.NS) {
	sockets, _ := Carrying(ns)
	for _, s := range sockets {
		_ = ns.Reset(s)
	}
}
