package dns

import (
	"errors"
	"fmt"
	"net/netip"

	"golang.org/x/sys/unix"

	"github.com/ambientd/ambientd/internal/datapath/sock"
	"github.com/ambientd/ambientd/internal/sys/rawfd"
	"github.com/ambientd/ambientd/netns"
)

// ListenOptions say where a pod's DNS sockets are bound.
type ListenOptions struct {
	// Address is invalid for localhost: 127.0.0.1, and with IPv6 set, ::1 if the pod has it.
	Address   netip.Addr
	Port      uint16
	IPv6      bool
	Mark      int
	ReusePort bool
}

// Listen opens the sockets for a Pod. The caller owns them.
func Listen(ns *netns.NS, opts ListenOptions) (sockets []int, err error) {
	addresses := []netip.Addr{opts.Address}
	if !opts.Address.IsValid() {
		addresses[0] = netip.AddrFrom4([4]byte{127, 0, 0, 1})
		if opts.IPv6 {
			addresses = append(addresses, netip.IPv6Loopback())
		}
	}
	for i, ip := range addresses {
		address := netip.AddrPortFrom(ip, opts.Port)
		for _, kind := range []int{unix.SOCK_DGRAM, unix.SOCK_STREAM} {
			fd, err := listen(ns, kind, address, opts)
			if i > 0 && (errors.Is(err, unix.EAFNOSUPPORT) || errors.Is(err, unix.EADDRNOTAVAIL)) {
				break
			}
			if err != nil {
				rawfd.CloseAll(sockets)
				return nil, fmt.Errorf("listening for DNS on %s: %w", address, err)
			}
			sockets = append(sockets, fd)
		}
	}
	return sockets, nil
}

func listen(ns *netns.NS, kind int, address netip.AddrPort, opts ListenOptions) (int, error) {
	fd, err := markedSocket(ns, kind, address, opts.Mark)
	if err != nil {
		return -1, err
	}
	backlog := 0
	if kind == unix.SOCK_STREAM {
		backlog = maxTCPClients
	}
	if err := sock.Listen(fd, address, opts.ReusePort, backlog); err != nil {
		unix.Close(fd)
		return -1, err
	}
	return fd, nil
}

func markedSocket(ns *netns.NS, kind int, like netip.AddrPort, mark int) (int, error) {
	fd, err := ns.Socket(sock.Family(like.Addr()), kind|unix.SOCK_NONBLOCK, 0)
	if err != nil {
		return -1, err
	}
	if err := sock.SetMark(fd, mark); err != nil {
		unix.Close(fd)
		return -1, fmt.Errorf("marking a socket: %w", err)
	}
	return fd, nil
}
