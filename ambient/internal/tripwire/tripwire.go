// Package tripwire tells cheaply that nothing has changed in a network namespace.
//
// Reading a pod's rules, routes and sockets back from the kernel takes
// milliseconds, which is too much to spend on every pod every few seconds. But
// the kernel announces each change to rules, routes, links, addresses and tc
// filters, and finds a single listener without walking its tables.
package tripwire

import (
	"encoding/binary"
	"errors"
	"fmt"

	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"

	"github.com/ambientd/ambientd/netns"
)

// Wire is subscribed to the announcements of one namespace, and keeps the
// namespace alive until Close. It is not safe for concurrent use.
type Wire struct {
	sockets []unix.PollFd
}

// New returns a Wire that trips on the next change in ns.
func New(ns *netns.NS) (*Wire, error) {
	w := &Wire{}
	err := errors.Join(
		w.subscribe(ns, unix.NETLINK_NETFILTER, unix.NFNLGRP_NFTABLES),
		w.subscribe(ns, unix.NETLINK_ROUTE, unix.RTNLGRP_LINK, unix.RTNLGRP_TC,
			unix.RTNLGRP_IPV4_IFADDR, unix.RTNLGRP_IPV4_ROUTE, unix.RTNLGRP_IPV4_RULE, unix.RTNLGRP_IPV4_NETCONF,
			unix.RTNLGRP_IPV6_IFADDR, unix.RTNLGRP_IPV6_ROUTE, unix.RTNLGRP_IPV6_RULE))
	if err != nil {
		w.Close()
		return nil, fmt.Errorf("subscribe to changes in %s: %w", ns, err)
	}
	return w, nil
}

func (w *Wire) subscribe(ns *netns.NS, protocol int, groups ...uint32) error {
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
	return errors.Join(unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_RCVBUF, 0), unix.Bind(fd, &address))
}

// Tripped reports whether anything may have changed since New or Reset. An overflow counts.
func (w *Wire) Tripped() bool {
	ready, err := unix.Poll(w.sockets, 0)
	return ready != 0 || err != nil
}

// Reset forgets the changes so far. Call it before reading the namespace, not
// after, so that no change falls between the two.
func (w *Wire) Reset() {
	// A flood can outlast this many reads, and then the wire stays tripped.
	const maxReads = 64
	for _, socket := range w.sockets {
		for range maxReads {
			if _, err := unix.Read(int(socket.Fd), make([]byte, 1)); err == unix.EAGAIN {
				break
			}
		}
	}
}

// Close ends the subscription.
func (w *Wire) Close() {
	for _, socket := range w.sockets {
		unix.Close(int(socket.Fd))
	}
	w.sockets = nil
}

// Layout and numbers from linux/inet_diag.h.
const (
	requestLen, requestPort, requestAddr, requestCookie = 56, 8, 12, 48
	replyLen, markAttribute                             = 72, 15
)

// Listens reports whether, for each port, the listener that a TCP connection to
// 127.0.0.1 would reach in ns has mark under mask. Any doubt gives false.
func Listens(ns *netns.NS, mark, mask uint32, ports ...uint16) bool {
	fd, err := ns.Socket(unix.AF_NETLINK, unix.SOCK_RAW|unix.SOCK_NONBLOCK, unix.NETLINK_SOCK_DIAG)
	if err != nil {
		return false
	}
	defer unix.Close(fd)

	message := make([]byte, unix.NLMSG_HDRLEN+requestLen)
	binary.NativeEndian.PutUint32(message, uint32(len(message)))
	binary.NativeEndian.PutUint16(message[4:], unix.SOCK_DIAG_BY_FAMILY)
	binary.NativeEndian.PutUint16(message[6:], unix.NLM_F_REQUEST)
	request := message[unix.NLMSG_HDRLEN:]
	request[0], request[1] = unix.AF_INET, unix.IPPROTO_TCP
	copy(request[requestAddr:], []byte{127, 0, 0, 1})
	binary.NativeEndian.PutUint64(request[requestCookie:], ^uint64(0))

	reply := make([]byte, 512)
	for _, port := range ports {
		binary.BigEndian.PutUint16(request[requestPort:], port)
		// The kernel has answered by the time the write returns.
		if _, err := unix.Write(fd, message); err != nil {
			return false
		}
		n, err := unix.Read(fd, reply)
		if err != nil || markOf(reply[:n])&mask != mark {
			return false
		}
	}
	return true
}

// markOf returns the mark of the socket in a reply, or 0 if the reply is an error.
func markOf(reply []byte) (mark uint32) {
	if len(reply) < unix.NLMSG_HDRLEN+replyLen || binary.NativeEndian.Uint16(reply[4:]) != unix.SOCK_DIAG_BY_FAMILY {
		return 0
	}
	attributes, err := netlink.NewAttributeDecoder(reply[unix.NLMSG_HDRLEN+replyLen:])
	for err == nil && attributes.Next() {
		if attributes.Type() == markAttribute {
			mark = attributes.Uint32()
		}
	}
	return mark
}
