package sock

import (
	"cmp"
	"encoding/binary"
	"net/netip"
	"os"
	"unsafe"

	"golang.org/x/sys/unix"
)

// sockaddr has room for an address of either family.
type sockaddr unix.RawSockaddrInet6

func toSockaddr(address netip.AddrPort) (sa sockaddr, size uintptr) {
	binary.BigEndian.PutUint16((*[2]byte)(unsafe.Pointer(&sa.Port))[:], address.Port())
	if address.Addr().Is4() {
		v4 := (*unix.RawSockaddrInet4)(unsafe.Pointer(&sa))
		v4.Family, v4.Addr = unix.AF_INET, address.Addr().As4()
		return sa, unix.SizeofSockaddrInet4
	}
	sa.Family, sa.Addr = unix.AF_INET6, address.Addr().As16()
	return sa, unix.SizeofSockaddrInet6
}

// addrPort turns an IPv4-mapped address into plain IPv4.
func (sa *sockaddr) addrPort() netip.AddrPort {
	port := binary.BigEndian.Uint16((*[2]byte)(unsafe.Pointer(&sa.Port))[:])
	if sa.Family == unix.AF_INET {
		return netip.AddrPortFrom(netip.AddrFrom4((*unix.RawSockaddrInet4)(unsafe.Pointer(sa)).Addr), port)
	}
	return netip.AddrPortFrom(netip.AddrFrom16(sa.Addr).Unmap(), port)
}

// Family returns the domain of a socket for ip.
func Family(ip netip.Addr) int {
	if ip.Is4() {
		return unix.AF_INET
	}
	return unix.AF_INET6
}

// Error names the call that gave errno. It is nil for 0.
func Error(name string, errno unix.Errno) error {
	if errno == 0 {
		return nil
	}
	return os.NewSyscallError(name, errno)
}

// Accept returns a non-blocking socket and its peer.
func Accept(listener int) (int, netip.AddrPort, unix.Errno) {
	var sa sockaddr
	size := uint32(unsafe.Sizeof(sa))
	fd, _, errno := unix.RawSyscall6(unix.SYS_ACCEPT4, uintptr(listener), uintptr(unsafe.Pointer(&sa)), uintptr(unsafe.Pointer(&size)),
		unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0, 0)
	return int(fd), sa.addrPort(), errno
}

// Bind gives fd its local address.
func Bind(fd int, address netip.AddrPort) error {
	sa, size := toSockaddr(address)
	_, _, errno := unix.RawSyscall(unix.SYS_BIND, uintptr(fd), uintptr(unsafe.Pointer(&sa)), size)
	return Error("bind", errno)
}

// Connected reports how a connect has fared. A connection that was made and has
// been reset since counts as made: its data and its error are left to be read.
func Connected(fd int) (pending bool, errno unix.Errno) {
	var info unix.TCPInfo
	size := uint32(unsafe.Sizeof(info))
	_, _, errno = unix.RawSyscall6(unix.SYS_GETSOCKOPT, uintptr(fd), unix.SOL_TCP, unix.TCP_INFO, uintptr(unsafe.Pointer(&info)), uintptr(unsafe.Pointer(&size)), 0)
	// The SYN counts as a byte.
	if errno != 0 || info.Bytes_acked > 0 {
		return false, errno
	}
	if info.State != unix.BPF_TCP_CLOSE {
		return info.State == unix.BPF_TCP_SYN_SENT || info.State == unix.BPF_TCP_SYN_RECV, 0
	}
	code, _ := unix.GetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_ERROR)
	return false, cmp.Or(unix.Errno(code), unix.ECONNABORTED)
}

// Connect starts to connect.
func Connect(fd int, address netip.AddrPort) unix.Errno {
	sa, size := toSockaddr(address)
	_, _, errno := unix.RawSyscall(unix.SYS_CONNECT, uintptr(fd), uintptr(unsafe.Pointer(&sa)), size)
	return errno
}

// LocalAddress returns what fd is bound to.
func LocalAddress(fd int) netip.AddrPort {
	var sa sockaddr
	size := uint32(unsafe.Sizeof(sa))
	// It cannot fail on an open socket.
	_, _, _ = unix.RawSyscall(unix.SYS_GETSOCKNAME, uintptr(fd), uintptr(unsafe.Pointer(&sa)), uintptr(unsafe.Pointer(&size)))
	return sa.addrPort()
}

// OriginalDestination returns the address that a captured client dialled.
// Capture without NAT leaves it as the socket's own.
func OriginalDestination(fd int, client netip.Addr) netip.AddrPort {
	level := unix.SOL_IPV6
	if client.Is4() {
		level = unix.SOL_IP
	}
	var sa sockaddr
	size := uint32(unsafe.Sizeof(sa))
	if _, _, errno := unix.RawSyscall6(unix.SYS_GETSOCKOPT, uintptr(fd), uintptr(level), unix.SO_ORIGINAL_DST,
		uintptr(unsafe.Pointer(&sa)), uintptr(unsafe.Pointer(&size)), 0); errno != 0 {
		return LocalAddress(fd)
	}
	return sa.addrPort()
}

// SetOption sets an integer option.
func SetOption(fd, level, name, value int) error {
	v := int32(value)
	_, _, errno := unix.RawSyscall6(unix.SYS_SETSOCKOPT, uintptr(fd), uintptr(level), uintptr(name), uintptr(unsafe.Pointer(&v)), 4, 0)
	return Error("setsockopt", errno)
}

// SetMark gives fd's packets the mark that exempts them from capture. 0 sets
// none, and so needs no privilege.
func SetMark(fd, mark int) error {
	if mark == 0 {
		return nil
	}
	return SetOption(fd, unix.SOL_SOCKET, unix.SO_MARK, mark)
}

// SetTransparent lets fd use addresses that are not local.
func SetTransparent(fd, domain int) error {
	if domain == unix.AF_INET {
		return SetOption(fd, unix.SOL_IP, unix.IP_TRANSPARENT, 1)
	}
	return SetOption(fd, unix.SOL_IPV6, unix.IPV6_TRANSPARENT, 1)
}

// ClearTransparent undoes SetTransparent, in either family.
func ClearTransparent(fd int) error { return SetOption(fd, unix.SOL_IP, unix.IP_TRANSPARENT, 0) }

// Listen binds fd to an address, which shared lets another process bind too. A
// stream socket, which has a backlog, then listens.
func Listen(fd int, address netip.AddrPort, shared bool, backlog int) (err error) {
	if backlog > 0 {
		err = SetOption(fd, unix.SOL_SOCKET, unix.SO_REUSEADDR, 1)
	}
	if err == nil && shared {
		err = SetOption(fd, unix.SOL_SOCKET, unix.SO_REUSEPORT, 1)
	}
	if err == nil {
		err = Bind(fd, address)
	}
	if err == nil && backlog > 0 {
		err = os.NewSyscallError("listen", unix.Listen(fd, backlog))
	}
	return err
}
