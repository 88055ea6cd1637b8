package proxy

import (
	"encoding/binary"
	"errors"
	"net/netip"
	"os"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/ambientd/ambientd/internal/proxyenv"
	"github.com/ambientd/ambientd/internal/tunnel"
)

// The calls here are made on event loops for each connection. They never
// block, so they skip the scheduler, and they allocate nothing.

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

func family(ip netip.Addr) int {
	if ip.Is4() {
		return unix.AF_INET
	}
	return unix.AF_INET6
}

func syscallError(name string, errno unix.Errno) error {
	if errno == 0 {
		return nil
	}
	return os.NewSyscallError(name, errno)
}

func closeAll(fds []int) {
	for _, fd := range fds {
		unix.Close(fd)
	}
}

func accept(listener int) (int, netip.AddrPort, unix.Errno) {
	var sa sockaddr
	size := uint32(unsafe.Sizeof(sa))
	fd, _, errno := unix.RawSyscall6(unix.SYS_ACCEPT4, uintptr(listener), uintptr(unsafe.Pointer(&sa)), uintptr(unsafe.Pointer(&size)),
		unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0, 0)
	return int(fd), sa.addrPort(), errno
}

func bind(fd int, address netip.AddrPort) error {
	sa, size := toSockaddr(address)
	_, _, errno := unix.RawSyscall(unix.SYS_BIND, uintptr(fd), uintptr(unsafe.Pointer(&sa)), size)
	return syscallError("bind", errno)
}

func connect(fd int, address netip.AddrPort) unix.Errno {
	sa, size := toSockaddr(address)
	_, _, errno := unix.RawSyscall(unix.SYS_CONNECT, uintptr(fd), uintptr(unsafe.Pointer(&sa)), size)
	return errno
}

func localAddress(fd int) netip.AddrPort {
	var sa sockaddr
	size := uint32(unsafe.Sizeof(sa))
	// It cannot fail on an open socket.
	_, _, _ = unix.RawSyscall(unix.SYS_GETSOCKNAME, uintptr(fd), uintptr(unsafe.Pointer(&sa)), uintptr(unsafe.Pointer(&size)))
	return sa.addrPort()
}

// originalDestination returns the address that a captured client dialled.
// Capture without NAT leaves it as the socket's own.
func originalDestination(fd int, client netip.Addr) netip.AddrPort {
	level := unix.SOL_IPV6
	if client.Is4() {
		level = unix.SOL_IP
	}
	var sa sockaddr
	size := uint32(unsafe.Sizeof(sa))
	if _, _, errno := unix.RawSyscall6(unix.SYS_GETSOCKOPT, uintptr(fd), uintptr(level), unix.SO_ORIGINAL_DST,
		uintptr(unsafe.Pointer(&sa)), uintptr(unsafe.Pointer(&size)), 0); errno != 0 {
		return localAddress(fd)
	}
	return sa.addrPort()
}

func setOption(fd, level, name, value int) error {
	v := int32(value)
	_, _, errno := unix.RawSyscall6(unix.SYS_SETSOCKOPT, uintptr(fd), uintptr(level), uintptr(name), uintptr(unsafe.Pointer(&v)), 4, 0)
	return syscallError("setsockopt", errno)
}

func setTransparent(fd, domain int) error {
	if domain == unix.AF_INET {
		return setOption(fd, unix.SOL_IP, unix.IP_TRANSPARENT, 1)
	}
	return setOption(fd, unix.SOL_IPV6, unix.IPV6_TRANSPARENT, 1)
}

// tcpSocket makes a socket inside the pod. Those that a listener accepts
// inherit every option set here.
func (pod *pod) tcpSocket(domain int) (int, error) {
	fd, err := pod.ns.Socket(domain, unix.SOCK_STREAM|unix.SOCK_NONBLOCK, 0)
	if err != nil {
		return noSocket, err
	}
	if err := configure(fd, &pod.proxy.config.Sockets); err != nil {
		unix.Close(fd)
		return noSocket, err
	}
	return fd, nil
}

func configure(fd int, s *proxyenv.Sockets) error {
	err := errors.Join(setOption(fd, unix.SOL_TCP, unix.TCP_NODELAY, 1), tunnel.ResetOnClose(fd))
	if s.Mark != 0 {
		err = errors.Join(err, setOption(fd, unix.SOL_SOCKET, unix.SO_MARK, s.Mark))
	}
	if s.Keepalive {
		err = errors.Join(err,
			setOption(fd, unix.SOL_TCP, unix.TCP_KEEPIDLE, int(s.KeepaliveTime.Seconds())),
			setOption(fd, unix.SOL_TCP, unix.TCP_KEEPINTVL, int(s.KeepaliveInterval.Seconds())),
			setOption(fd, unix.SOL_TCP, unix.TCP_KEEPCNT, s.KeepaliveRetries),
			setOption(fd, unix.SOL_SOCKET, unix.SO_KEEPALIVE, 1))
	}
	if s.UserTimeout > 0 {
		err = errors.Join(err, setOption(fd, unix.SOL_TCP, unix.TCP_USER_TIMEOUT, int(s.UserTimeout.Milliseconds())))
	}
	return err
}
