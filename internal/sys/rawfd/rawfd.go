// Package rawfd moves descriptors: in and out of the Go runtime's files and
// connections, and between processes over a Unix socket.
package rawfd

import (
	"errors"
	"fmt"
	"net"
	"os"
	"syscall"

	"golang.org/x/sys/unix"
)

var (
	// ErrLost means that a message arrived without some of its descriptors.
	ErrLost = errors.New("descriptors were lost: there were too many, or this process is at its limit")
	// ErrTooLong means that a packet did not fit into the buffer.
	ErrTooLong = errors.New("the packet is too long")
)

// Send writes data, which must not be empty, with copies of fds attached.
func Send(conn *net.UnixConn, data []byte, fds ...int) error {
	var rights []byte
	if len(fds) > 0 {
		rights = unix.UnixRights(fds...)
	}
	_, _, err := conn.WriteMsgUnix(data, rights, nil)
	return err
}

// Receive makes one read, with room for at least most descriptors. The caller
// owns them. After an error there are none.
func Receive(conn *net.UnixConn, data []byte, most int) (n int, fds []int, err error) {
	control := make([]byte, unix.CmsgSpace(4*most))
	n, size, flags, _, err := conn.ReadMsgUnix(data, control)
	// The kernel wrote these headers, so the only error is another kind of message.
	messages, _ := unix.ParseSocketControlMessage(control[:max(size, 0)])
	for _, m := range messages {
		rights, _ := unix.ParseUnixRights(&m)
		fds = append(fds, rights...)
	}
	switch {
	case err != nil:
	case flags&unix.MSG_TRUNC != 0:
		err = ErrTooLong
	case flags&unix.MSG_CTRUNC != 0:
		err = ErrLost
	default:
		return n, fds, nil
	}
	CloseAll(fds)
	return 0, nil, err
}

// CloseAll closes descriptors.
func CloseAll(fds []int) {
	for _, fd := range fds {
		unix.Close(fd)
	}
}

// Control calls f with the descriptor of raw, and returns its error.
func Control(raw syscall.RawConn, f func(fd int) error) (err error) {
	closed := raw.Control(func(fd uintptr) { err = f(int(fd)) })
	return errors.Join(closed, err)
}

// Use is Control for a file or a connection.
func Use(c syscall.Conn, f func(fd int) error) error {
	raw, err := c.SyscallConn()
	if err != nil {
		return err
	}
	return Control(raw, f)
}

// Dup returns another descriptor for c, which the Go runtime does not poll.
func Dup(c syscall.Conn) (dup int, err error) {
	err = Use(c, func(fd int) (err error) {
		dup, err = unix.FcntlInt(uintptr(fd), unix.F_DUPFD_CLOEXEC, 0)
		return err
	})
	if err != nil {
		return -1, fmt.Errorf("duplicating a descriptor: %w", err)
	}
	return dup, nil
}

// UnixConn takes over the descriptor of a Unix socket, also when it fails.
func UnixConn(fd int) (*net.UnixConn, error) {
	file := os.NewFile(uintptr(fd), "Unix socket")
	defer file.Close()
	conn, err := net.FileConn(file)
	if err != nil {
		return nil, err
	}
	return conn.(*net.UnixConn), nil
}
