package tripwire

import (
	"context"
	"errors"
	"fmt"
	"os"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// Bell rings for as long as one of its wires is tripped, so that nobody has to go round them.
type Bell struct {
	// epoll holds the wires' sockets, each until it is closed. The Go runtime waits for it like any other file.
	epoll *os.File
	raw   syscall.RawConn
}

// NewBell returns a Bell with no wires.
func NewBell() (*Bell, error) {
	fd, err := unix.EpollCreate1(unix.EPOLL_CLOEXEC)
	if err != nil {
		return nil, fmt.Errorf("create an epoll instance: %w", err)
	}
	err = unix.SetNonblock(fd, true)
	b := &Bell{epoll: os.NewFile(uintptr(fd), "epoll")}
	if err == nil {
		b.raw, err = b.epoll.SyscallConn()
	}
	if err != nil {
		return nil, errors.Join(fmt.Errorf("prepare to wait for an epoll instance: %w", err), b.Close())
	}
	return b, nil
}

func (b *Bell) attach(socket int) (err error) {
	closed := b.raw.Control(func(fd uintptr) {
		err = unix.EpollCtl(int(fd), unix.EPOLL_CTL_ADD, socket, &unix.EpollEvent{Events: unix.EPOLLIN})
	})
	return errors.Join(closed, err)
}

// Wait reports whether a wire was tripped before ctx ended. Once ctx has ended, b is of no more use.
func (b *Bell) Wait(ctx context.Context) bool {
	defer context.AfterFunc(ctx, func() { _ = b.epoll.SetReadDeadline(time.Now()) })()
	return b.raw.Read(rings) == nil
}

// rings takes an error for a ring, since a needless look does no harm.
func rings(epoll uintptr) bool {
	var event [1]unix.EpollEvent
	n, err := unix.EpollWait(int(epoll), event[:], 0)
	return n != 0 || err != nil
}

// Close leaves the wires open.
func (b *Bell) Close() error { return b.epoll.Close() }
