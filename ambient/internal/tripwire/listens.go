package tripwire

import (
	"encoding/binary"

	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"

	"github.com/ambientd/ambientd/internal/sys/sockdiag"
)

// Listeners is a question for [Wire.Listens], ready to be asked many times.
type Listeners struct {
	mark, mask uint32
	// requests is one lookup for each of protocols.
	requests  []byte
	protocols []uint8
}

// NewListeners asks whether, for each port, the socket that a TCP connection or a
// UDP datagram to 127.0.0.1 would reach has mark under mask.
func NewListeners(mark, mask uint32, tcp, udp []uint16) *Listeners {
	l := &Listeners{mark: mark, mask: mask}
	add := func(protocol uint8, ports []uint16) {
		for _, port := range ports {
			request, _ := sockdiag.Lookup(protocol, port).MarshalBinary() // It fails only for a wrong length.
			l.requests, l.protocols = append(l.requests, request...), append(l.protocols, protocol)
		}
	}
	add(unix.IPPROTO_TCP, tcp)
	add(unix.IPPROTO_UDP, udp)
	return l
}

// Listens answers the question for the wire's namespace. Any doubt gives false.
func (w *Wire) Listens(l *Listeners) bool {
	if _, err := unix.Write(w.diag, l.requests); err != nil {
		return false
	}
	// The kernel has answered by the time the write returns.
	for _, protocol := range l.protocols {
		if s, found := w.readSocket(protocol); !found || s.Mark&l.mask != l.mark {
			drain(w.diag) // The next call must not meet the other replies.
			return false
		}
	}
	return true
}

func (w *Wire) readSocket(protocol uint8) (s sockdiag.Socket, found bool) {
	var buffer [512]byte
	n, err := unix.Read(w.diag, buffer[:])
	if err != nil || n < unix.NLMSG_HDRLEN || binary.NativeEndian.Uint16(buffer[4:]) != unix.SOCK_DIAG_BY_FAMILY {
		return s, false
	}
	s, err = sockdiag.Parse(protocol, buffer[unix.NLMSG_HDRLEN:n])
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
