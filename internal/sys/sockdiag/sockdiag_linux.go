package sockdiag

import (
	"encoding/binary"
	"fmt"
	"net/netip"

	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"
)

// Layout and numbers from linux/inet_diag.h.
const (
	localPort, remotePort, localAddr, remoteAddr, device, cookie  = 0, 2, 4, 20, 36, 40      // in inet_diag_sockid
	state, sockID, unread, unacknowledged, uid, inode, attributes = 1, 4, 56, 60, 64, 68, 72 // in inet_diag_msg
	markAttribute                                                 = 15
)

func (id ID) request(kind netlink.HeaderType, flags netlink.HeaderFlags, states uint32) netlink.Message {
	data := append(binary.NativeEndian.AppendUint32([]byte{id.family, id.protocol, 0, 0}, states), id.sockID[:]...)
	return netlink.Message{Header: netlink.Header{Length: uint32(unix.NLMSG_HDRLEN + len(data)), Type: kind, Flags: netlink.Request | flags}, Data: data}
}

// List asks for the sockets in some states, which is a bit for each.
func List(family, protocol uint8, states uint32) netlink.Message {
	return ID{family: family, protocol: protocol}.request(unix.SOCK_DIAG_BY_FAMILY, netlink.Dump, states)
}

// Lookup asks for the one socket that serves a port of 127.0.0.1, which the kernel finds without walking its tables.
func Lookup(protocol uint8, port uint16) netlink.Message {
	// For UDP alone, the kernel takes the two ends the other way round.
	portAt, addrAt := localPort, localAddr
	if protocol == unix.IPPROTO_UDP {
		portAt, addrAt = remotePort, remoteAddr
	}
	id := ID{family: unix.AF_INET, protocol: protocol}
	binary.BigEndian.PutUint16(id.sockID[portAt:], port)
	copy(id.sockID[addrAt:], []byte{127, 0, 0, 1})
	binary.NativeEndian.PutUint64(id.sockID[cookie:], ^uint64(0))
	return id.request(unix.SOCK_DIAG_BY_FAMILY, 0, 0)
}

// Destroy asks to abort a socket.
func Destroy(id ID) netlink.Message { return id.request(unix.SOCK_DESTROY, netlink.Acknowledge, 0) }

// Socket is the kernel's description of one.
type Socket struct {
	ID                     ID
	Local, Remote          netip.AddrPort
	Mark, UID, Inode       uint32
	Unread, Unacknowledged uint32
}

// Parse reads the data of a reply to a request about protocol.
func Parse(protocol uint8, data []byte) (Socket, error) {
	if len(data) < attributes {
		return Socket{}, fmt.Errorf("the kernel described a socket in %d bytes", len(data))
	}
	id := ID{family: data[0], protocol: protocol, sockID: [48]byte(data[sockID:])}
	s := Socket{
		ID: id, Local: id.end(localAddr, localPort), Remote: id.end(remoteAddr, remotePort),
		UID: binary.NativeEndian.Uint32(data[uid:]), Inode: binary.NativeEndian.Uint32(data[inode:]),
		Unread: binary.NativeEndian.Uint32(data[unread:]), Unacknowledged: binary.NativeEndian.Uint32(data[unacknowledged:]),
	}
	s.Mark = markOf(data)
	return s, nil
}

func markOf(data []byte) uint32 {
	for a := data[attributes:]; len(a) >= unix.NLA_HDRLEN+4; {
		if binary.NativeEndian.Uint16(a[2:]) == markAttribute {
			return binary.NativeEndian.Uint32(a[unix.NLA_HDRLEN:])
		}
		size := max(int(binary.NativeEndian.Uint16(a)), unix.NLA_HDRLEN)
		a = a[min((size+3)&^3, len(a)):]
	}
	return 0
}

func (id ID) end(addrAt, portAt int) netip.AddrPort {
	ip := netip.AddrFrom16([16]byte(id.sockID[addrAt:])).Unmap()
	if id.family == unix.AF_INET {
		ip = netip.AddrFrom4([4]byte(id.sockID[addrAt:]))
	}
	return netip.AddrPortFrom(ip, binary.BigEndian.Uint16(id.sockID[portAt:]))
}
