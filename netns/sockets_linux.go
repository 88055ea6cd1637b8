package netns

import (
	"errors"
	"fmt"
	"slices"

	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"

	"github.com/ambientd/ambientd/internal/sys/sockdiag"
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

// OpenConnections is Connections, and also those that are closed in one direction and that a process still has.
func (ns *NS) OpenConnections() ([]Socket, error) {
	open, err := ns.Connections()
	if err != nil {
		return nil, err
	}
	// Sockets only move from the first list to the second, so none is missed. One may be in both.
	halves, err := ns.sockets(map[Protocol]uint32{TCP: 1<<unix.BPF_TCP_FIN_WAIT1 | 1<<unix.BPF_TCP_FIN_WAIT2 | 1<<unix.BPF_TCP_CLOSE_WAIT})
	listed := make(map[sockdiag.ID]bool, len(open))
	for _, s := range open {
		listed[s.id] = true
	}
	return append(open, slices.DeleteFunc(halves, func(s Socket) bool { return s.Inode == 0 || listed[s.id] })...), err
}

// Sockets returns the TCP sockets that are connecting, connected or closing, but not those in TIME_WAIT.
func (ns *NS) Sockets() ([]Socket, error) {
	const idle = 1<<unix.BPF_TCP_LISTEN | 1<<unix.BPF_TCP_CLOSE | 1<<unix.BPF_TCP_TIME_WAIT
	return ns.sockets(map[Protocol]uint32{TCP: (1<<unix.BPF_TCP_NEW_SYN_RECV - 1) &^ idle})
}

// Reset aborts a connection that one of these lists has: its owner gets ECONNABORTED and its peer a reset. One that has
// closed since is no error. The kernel needs CONFIG_INET_DIAG_DESTROY.
func (ns *NS) Reset(s Socket) error {
	conn, err := ns.dialDiag()
	if err != nil {
		return err
	}
	defer conn.Close()
	_, err = conn.Execute(sockdiag.Destroy(s.id))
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
			replies, err := conn.Execute(sockdiag.List(family, uint8(protocol), states[protocol]))
			if errors.Is(err, unix.ENOENT) && (protocol == UDP || family == unix.AF_INET6) {
				continue
			}
			if err != nil {
				return nil, fmt.Errorf("list %s sockets in %s: %w", protocol, ns, err)
			}
			for _, reply := range replies {
				s, err := sockdiag.Parse(uint8(protocol), reply.Data)
				if err != nil {
					return nil, fmt.Errorf("list %s sockets in %s: %w", protocol, ns, err)
				}
				sockets = append(sockets, Socket{
					Protocol: protocol, Local: s.Local, Remote: s.Remote, Mark: s.Mark, UID: s.UID, Inode: s.Inode,
					Unread: s.Unread, Unacknowledged: s.Unacknowledged, id: s.ID,
				})
			}
		}
	}
	return sockets, nil
}
