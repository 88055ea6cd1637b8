// Package tripwire tells cheaply that nothing has changed in a network namespace.
//
// Reading a pod's rules, routes and sockets back from the kernel takes
// milliseconds, which is too much to spend on every pod every few seconds. But
// the kernel announces each change to rules, routes, links, addresses and tc
// filters, finds a single listener without walking its tables, and reads a
// sysctl from an open file in a microsecond.
package tripwire

import (
	"errors"
	"fmt"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/ambientd/ambientd/netns"
)

// Wire is subscribed to the announcements of one namespace, and keeps the
// namespace alive until Close. It is not safe for concurrent use.
type Wire struct {
	sockets []unix.PollFd
	sysctls []sysctl
	// diag is a sock_diag socket, or -1. It stays open, since making one costs more than the lookups do.
	diag int
}

// sysctl is a one-digit setting, and its value at the last Reset.
type sysctl struct {
	fd    int
	value byte
}

func (s sysctl) read() byte {
	var digit [1]byte
	_, _ = unix.Pread(s.fd, digit[:], 0)
	return digit[0]
}

// New returns a Wire that trips on the next change in ns, and then rings bell. sysctls are
// paths under /proc/sys/net of one-digit settings, for [Wire.SysctlChanged].
func New(ns *netns.NS, bell *Bell, sysctls ...string) (*Wire, error) {
	w := &Wire{diag: -1}
	err := errors.Join(
		w.subscribe(ns, bell, unix.NETLINK_NETFILTER, unix.NFNLGRP_NFTABLES),
		w.subscribe(ns, bell, unix.NETLINK_ROUTE, unix.RTNLGRP_LINK, unix.RTNLGRP_TC,
			unix.RTNLGRP_IPV4_IFADDR, unix.RTNLGRP_IPV4_ROUTE, unix.RTNLGRP_IPV4_RULE, unix.RTNLGRP_IPV4_NETCONF,
			unix.RTNLGRP_IPV6_IFADDR, unix.RTNLGRP_IPV6_ROUTE, unix.RTNLGRP_IPV6_RULE),
		ns.Do(func() error { return w.open(sysctls) }))
	if err != nil {
		w.Close()
		return nil, fmt.Errorf("subscribe to changes in %s: %w", ns, err)
	}
	return w, nil
}

func (w *Wire) subscribe(ns *netns.NS, bell *Bell, protocol int, groups ...uint32) error {
	fd, err := ns.Socket(unix.AF_NETLINK, unix.SOCK_RAW|unix.SOCK_NONBLOCK, protocol)
	if err != nil {
		return err
	}
	w.sockets = append(w.sockets, unix.PollFd{Fd: int32(fd), Events: unix.POLLIN})
	address := unix.SockaddrNetlink{Family: unix.AF_NETLINK}
	for _, group := range groups {
		address.Groups |= 1 << (group - 1)
	}
	// One announcement says as much as a thousand, so the buffer is the smallest there is.
	return errors.Join(unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_RCVBUF, 0), unix.Bind(fd, &address), bell.attach(fd))
}

// open runs inside the namespace, to which the files then stay tied.
func (w *Wire) open(sysctls []string) error {
	// On a kernel without sock_diag, Listens gives false.
	if fd, err := unix.Socket(unix.AF_NETLINK, unix.SOCK_RAW|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, unix.NETLINK_SOCK_DIAG); err == nil {
		w.diag = fd
	}
	for _, name := range sysctls {
		fd, err := unix.Open("/proc/sys/net/"+name, unix.O_RDONLY|unix.O_CLOEXEC, 0)
		if err != nil {
			return fmt.Errorf("open sysctl %s: %w", name, err)
		}
		w.sysctls = append(w.sysctls, sysctl{fd, sysctl{fd: fd}.read()})
	}
	return nil
}

// SysctlChanged reports whether a sysctl differs from what it was at New or
// Reset. The kernel does not announce that, so it does not trip the wire.
func (w *Wire) SysctlChanged() bool {
	return slices.ContainsFunc(w.sysctls, func(s sysctl) bool { return s.read() != s.value })
}

// Tripped reports whether anything may have changed since New or Reset. An overflow counts.
func (w *Wire) Tripped() bool {
	ready, err := unix.Poll(w.sockets, 0)
	return ready != 0 || err != nil
}

// Reset forgets the changes so far. Call it before reading the namespace, not
// after, so that no change falls between the two.
func (w *Wire) Reset() {
	for _, socket := range w.sockets {
		drain(int(socket.Fd))
	}
	for i, s := range w.sysctls {
		w.sysctls[i].value = s.read()
	}
}

func drain(socket int) {
	// A flood can outlast this many reads, and then the wire stays tripped.
	const maxReads = 64
	for range maxReads {
		if _, err := unix.Read(socket, make([]byte, 1)); err == unix.EAGAIN {
			return
		}
	}
}

// Close ends the subscription.
func (w *Wire) Close() {
	for _, socket := range w.sockets {
		unix.Close(int(socket.Fd))
	}
	for _, s := range w.sysctls {
		unix.Close(s.fd)
	}
	if w.diag >= 0 {
		unix.Close(w.diag)
	}
	w.sockets, w.sysctls, w.diag = nil, nil, -1
}
