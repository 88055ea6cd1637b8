package netns

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"

	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"
)

// Sizes and attribute numbers from linux/inet_diag.h.
const (
	diagIDLen   = 48
	diagMsgLen  = 72
	diagMark    = 15
	sockDestroy = 21
)

// Listeners returns the listening TCP sockets and the unconnected UDP sockets. A kernel without udp_diag reports no
// UDP sockets.
func (ns *NS) Listeners() ([]Socket, error) {
	return ns.sockets(map[Protocol]uint32{TCP: 1 << unix.BPF_TCP_LISTEN, UDP: 1 << unix.BPF_TCP_CLOSE})
}

// Connections returns the established TCP sockets. The list is not a snapshot: it may miss one that opens meanwhile.
func (ns *NS) Connections() ([]Socket, error) {
	return ns.sockets(map[Protocol]uint32{TCP: 1 << unix.BPF_TCP_ESTABLISHED})
}

// Reset aborts a connection that Connections returned: its owner gets ECONNABORTED and its peer a reset. One that has
// closed since is no error. The kernel needs CONFIG_INET_DIAG_DESTROY.
func (ns *NS) Reset(s Socket) error {
	conn, err := ns.dialDiag()
	if err != nil {
		return err
	}
	defer conn.Close()
	_, err = conn.Execute(netlink.Message{
		Header: netlink.Header{Type: sockDestroy, Flags: netlink.Request | netlink.Acknowledge},
		Data:   diagRequest(s.family, s.Protocol, 0, s.id),
	})
	if err != nil && !errors.Is(err, unix.ENOENT) && !errors.Is(err, unix.ESTALE) {
		return fmt.Errorf("reset %s in %s: %w", s, ns, err)
	}
	return nil
}

func (ns *NS) dialDiag() (conn *netlink.Conn, err error) {
	err = ns.Do(func() error {
		conn, err = netlink.Dial(unix.NETLINK_SOCK_DIAG, nil)
		return err
	})
	return conn, err
}

func (ns *NS) sockets(states map[Protocol]uint32) ([]Socket, error) {
	conn, err := ns.dialDiag()
	if err != nil {
		return nil, fmt.Errorf("list sockets: %w", err)
	}
	defer conn.Close()
	var sockets []Socket
	for _, protocol := range []Protocol{TCP, UDP} {
		if states[protocol] == 0 {
			continue
		}
		for _, family := range []uint8{unix.AF_INET, unix.AF_INET6} {
			replies, err := conn.Execute(netlink.Message{
				Header: netlink.Header{Type: unix.SOCK_DIAG_BY_FAMILY, Flags: netlink.Request | netlink.Dump},
				Data:   diagRequest(family, protocol, states[protocol], [diagIDLen]byte{}),
			})
			if errors.Is(err, unix.ENOENT) && (protocol == UDP || family == unix.AF_INET6) {
				continue
			}
			if err != nil {
				return nil, fmt.Errorf("list %s sockets in %s: %w", protocol, ns, err)
			}
			for _, reply := range replies {
				s, err := parseSocket(protocol, reply.Data)
				if err != nil {
					return nil, fmt.Errorf("list %s sockets in %s: %w", protocol, ns, err)
				}
				sockets = append(sockets, s)
			}
		}
	}
	return sockets, nil
}

func diagRequest(family uint8, protocol Protocol, states uint32, id [diagIDLen]byte) []byte {
	return append(binary.NativeEndian.AppendUint32([]byte{family, uint8(protocol), 0, 0}, states), id[:]...)
}

func parseSocket(protocol Protocol, msg []byte) (Socket, error) {
	if len(msg) < diagMsgLen {
		return Socket{}, fmt.Errorf("the kernel described a socket in %d bytes", len(msg))
	}
	s := Socket{
		Protocol: protocol,
		UID:      binary.NativeEndian.Uint32(msg[64:]),
		Inode:    binary.NativeEndian.Uint32(msg[68:]),
		family:   msg[0],
		id:       [diagIDLen]byte(msg[4:]),
	}
	endpoint := func(addr, port []byte) netip.AddrPort {
		ip := netip.AddrFrom16([16]byte(addr)).Unmap()
		if s.family == unix.AF_INET {
			ip = netip.AddrFrom4([4]byte(addr))
		}
		return netip.AddrPortFrom(ip, binary.BigEndian.Uint16(port))
	}
	s.Local, s.Remote = endpoint(s.id[4:], s.id[0:]), endpoint(s.id[20:], s.id[2:])
	attrs, err := netlink.NewAttributeDecoder(msg[diagMsgLen:])
	if err != nil {
		return Socket{}, err
	}
	for attrs.Next() {
		if attrs.Type() == diagMark {
			s.Mark = attrs.Uint32()
		}
	}
	return s, attrs.Err()
}
