package proxy

import (
	"errors"
	"net/netip"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/ambientd/ambientd/internal/datapath/sock"
	"github.com/ambientd/ambientd/internal/datapath/tunnel"
	"github.com/ambientd/ambientd/internal/proxy/env"
	"github.com/ambientd/ambientd/internal/sys/sockdiag"
	"github.com/ambientd/ambientd/internal/sys/wellknown"
)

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

func configure(fd int, s *env.Sockets) error {
	err := errors.Join(sock.SetOption(fd, unix.SOL_TCP, unix.TCP_NODELAY, 1), tunnel.ResetOnClose(fd), sock.SetMark(fd, s.Mark))
	if s.Keepalive {
		err = errors.Join(err,
			sock.SetOption(fd, unix.SOL_TCP, unix.TCP_KEEPIDLE, int(s.KeepaliveTime.Seconds())),
			sock.SetOption(fd, unix.SOL_TCP, unix.TCP_KEEPINTVL, int(s.KeepaliveInterval.Seconds())),
			sock.SetOption(fd, unix.SOL_TCP, unix.TCP_KEEPCNT, s.KeepaliveRetries),
			sock.SetOption(fd, unix.SOL_SOCKET, unix.SO_KEEPALIVE, 1))
	}
	if s.UserTimeout > 0 {
		err = errors.Join(err, sock.SetOption(fd, unix.SOL_TCP, unix.TCP_USER_TIMEOUT, int(s.UserTimeout.Milliseconds())))
	}
	return err
}

// limitSegments has a socket that faces an application announce Ethernet's
// segment size. The kernel sizes a send buffer in segments, and with loopback's
// 64 KiB the application's would be megabytes as soon as it sends.
func limitSegments(fd int) error { return sock.SetOption(fd, unix.SOL_TCP, unix.TCP_MAXSEG, 1460) }

// findSocket looks up a TCP connection in the pod. One that is bound to an interface is found only through that.
func (pod *pod) findSocket(local, remote netip.AddrPort, through int) (sockdiag.Found, error) {
	d := &pod.diagnostics
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.fd == noSocket {
		fd, err := pod.ns.Socket(unix.AF_NETLINK, unix.SOCK_RAW|unix.SOCK_NONBLOCK, unix.NETLINK_SOCK_DIAG)
		if err != nil {
			return sockdiag.Found{}, err
		}
		d.fd = fd
	}
	return sockdiag.Find(d.fd, local, remote, through)
}

// diagnostics is a pod's sock_diag socket, which is opened on first use.
type diagnostics struct {
	mu sync.Mutex
	fd int
}

func (d *diagnostics) close() {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.fd != noSocket {
		unix.Close(d.fd)
	}
	d.fd = noSocket
}

// unalias returns the destination that an inbound client addressed.
func (pod *pod) unalias(to netip.AddrPort) netip.AddrPort {
	if !wellknown.IsAlias(to.Addr()) {
		return to
	}
	own, _ := pod.ns.Addrs()
	for _, ip := range own {
		if wellknown.Alias(ip) == to.Addr() {
			return netip.AddrPortFrom(ip, to.Port())
		}
	}
	return to
}

// outlastPartitions has the kernel retransmit on a tunnel every few seconds, and
// not ever more rarely. Otherwise our own unanswered ping could keep the tunnel
// waiting for two minutes after the network is back. It needs Linux 6.15.
func outlastPartitions(fd int, dead time.Duration) {
	const rtoMaxMS, longestWait = 44, 3000
	if sock.SetOption(fd, unix.SOL_TCP, rtoMaxMS, longestWait) == nil {
		// The kernel counts retransmissions, so it would now give up within a minute.
		_ = sock.SetOption(fd, unix.SOL_TCP, unix.TCP_USER_TIMEOUT, int(min(dead+time.Minute, 24*time.Hour).Milliseconds()))
	}
}
