package tunnel

import (
	"errors"
	"fmt"
	"syscall"

	"golang.org/x/sys/unix"
)

// File is a connection or file that the Go runtime polls.
type File interface {
	syscall.Conn
	Close() error
}

// TakeDescriptor closes f and returns a descriptor of the same socket, which
// the Go runtime no longer polls.
func TakeDescriptor(f File) (fd int, err error) {
	defer f.Close()
	raw, err := f.SyscallConn()
	if err == nil {
		var dupErr error
		err = raw.Control(func(own uintptr) { fd, dupErr = unix.FcntlInt(own, unix.F_DUPFD_CLOEXEC, 0) })
		err = errors.Join(err, dupErr)
	}
	if err != nil {
		return noSocket, fmt.Errorf("taking over a socket: %w", err)
	}
	return fd, nil
}

// SocketPair returns two joined sockets. A stream attached to one can be read
// and written through the other, even by another tunnel.
func SocketPair() ([2]int, error) {
	pair, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return pair, fmt.Errorf("creating a socket pair: %w", err)
	}
	return pair, nil
}
