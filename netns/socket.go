package netns

import (
	"fmt"
	"net/netip"

	"github.com/ambientd/ambientd/internal/sys/sockdiag"
)

// Protocol is an IP protocol number.
type Protocol uint8

// The protocols whose sockets can be listed.
const (
	TCP Protocol = 6
	UDP Protocol = 17
)

func (p Protocol) String() string {
	switch p {
	case TCP:
		return "tcp"
	case UDP:
		return "udp"
	}
	return fmt.Sprintf("protocol %d", uint8(p))
}

// Socket describes a socket in a namespace. IPv4 addresses are never in their IPv6-mapped form.
type Socket struct {
	Protocol      Protocol
	Local, Remote netip.AddrPort
	Mark          uint32 // SO_MARK; the kernel shows it only to a caller with CAP_NET_ADMIN
	UID           uint32
	Inode         uint32 // 0 until a connection is accepted
	// A connection's bytes that its owner has not read, and that its peer has not acknowledged. A SYN or FIN counts as one.
	Unread, Unacknowledged uint32

	id sockdiag.ID
}

func (s Socket) String() string {
	if s.Remote.Port() == 0 {
		return fmt.Sprintf("%s %s", s.Protocol, s.Local)
	}
	return fmt.Sprintf("%s %s with %s", s.Protocol, s.Local, s.Remote)
}
