package tripwire

import (
	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"

	"github.com/ambientd/ambientd/internal/sys/sockdiag"
	"github.com/ambientd/ambientd/netns"
)

// Listens reports whether, for each port, the socket that a TCP connection or a UDP
// datagram to 127.0.0.1 would reach in ns has mark under mask. Any doubt gives false.
func Listens(ns *netns.NS, mark, mask uint32, tcp, udp []uint16) bool {
	fd, err := ns.Socket(unix.AF_NETLINK, unix.SOCK_RAW|unix.SOCK_NONBLOCK, unix.NETLINK_SOCK_DIAG)
	if err != nil {
		return false
	}
	defer unix.Close(fd)
	allMarked := func(protocol uint8, ports []uint16) bool {
		for _, port := range ports {
			if s, found := lookUp(fd, protocol, port); !found || s.Mark&mask != mark {
				return false
			}
		}
		return true
	}
	return allMarked(unix.IPPROTO_TCP, tcp) && allMarked(unix.IPPROTO_UDP, udp)
}

func lookUp(fd int, protocol uint8, port uint16) (s sockdiag.Socket, found bool) {
	request, _ := sockdiag.Lookup(protocol, port).MarshalBinary() // It fails only for a wrong length.
	if _, err := unix.Write(fd, request); err != nil {
		return s, false
	}
	// The kernel has answered by the time the write returns.
	buffer := make([]byte, 512)
	n, err := unix.Read(fd, buffer)
	var reply netlink.Message
	if err != nil || reply.UnmarshalBinary(buffer[:n]) != nil || reply.Header.Type != unix.SOCK_DIAG_BY_FAMILY {
		return s, false
	}
	s, err = sockdiag.Parse(protocol, reply.Data)
	return s, err == nil
}

// SeesUDP reports whether the kernel can show UDP sockets, which takes CONFIG_INET_UDP_DIAG.
func SeesUDP() bool {
	conn, err := netlink.Dial(unix.NETLINK_SOCK_DIAG, nil)
	if err != nil {
		return false
	}
	defer conn.Close()
	// A list of the sockets that are in no state is empty, and fails only for a lack of support.
	_, err = conn.Execute(sockdiag.List(unix.AF_INET, unix.IPPROTO_UDP, 0))
	return err == nil
}
