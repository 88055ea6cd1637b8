package sockdiag

import (
	"encoding/binary"
	"net/netip"

	"golang.org/x/sys/unix"
)

// Found is what Find tells of a socket.
type Found struct {
	State  uint8 // one of unix.BPF_TCP_*, or 0 if there is no socket
	Device int   // the interface that it is bound to, or 0
	Mark   uint32
	Unread uint32
}

// Find looks up the TCP connection with these ends, through fd, a sock_diag socket that nobody else is using. One that
// is bound to an interface is found only through that. The kernel answers within the call, so an event loop can ask.
func Find(fd int, local, remote netip.AddrPort, through int) (Found, error) {
	const header, requestID = unix.NLMSG_HDRLEN, unix.NLMSG_HDRLEN + 8
	var request [requestID + len(ID{}.sockID)]byte
	binary.NativeEndian.PutUint32(request[:], uint32(len(request)))
	binary.NativeEndian.PutUint16(request[4:], unix.SOCK_DIAG_BY_FAMILY)
	binary.NativeEndian.PutUint16(request[6:], unix.NLM_F_REQUEST)
	request[header], request[header+1] = unix.AF_INET6, unix.IPPROTO_TCP
	if local.Addr().Is4() {
		request[header] = unix.AF_INET
	}
	id := request[requestID:]
	binary.BigEndian.PutUint16(id[localPort:], local.Port())
	binary.BigEndian.PutUint16(id[remotePort:], remote.Port())
	copy(id[localAddr:], local.Addr().AsSlice())
	copy(id[remoteAddr:], remote.Addr().AsSlice())
	binary.NativeEndian.PutUint32(id[device:], uint32(through))
	binary.NativeEndian.PutUint64(id[cookie:], ^uint64(0))
	if _, err := unix.Write(fd, request[:]); err != nil {
		return Found{}, err
	}

	var reply [256]byte
	n, err := unix.Read(fd, reply[:])
	if err != nil {
		return Found{}, err
	}
	data := reply[header:max(n, header+attributes)]
	if binary.NativeEndian.Uint16(reply[4:]) == unix.NLMSG_ERROR {
		if errno := unix.Errno(-int32(binary.NativeEndian.Uint32(data))); errno != unix.ENOENT {
			return Found{}, errno
		}
		return Found{}, nil
	}
	if data[state] == unix.BPF_TCP_LISTEN {
		return Found{}, nil
	}
	word := binary.NativeEndian.Uint32
	return Found{State: data[state], Device: int(word(data[sockID+device:])), Mark: markOf(data), Unread: word(data[unread:])}, nil
}
