package harness

import (
	"context"
	"net"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/ambientd/ambientd/internal/sandbox"
	"github.com/ambientd/ambientd/internal/sys/rawfd"
)

// Socket is what an application sets on a socket before it connects or listens.
type Socket struct {
	// Device is the interface that it is bound to.
	Device string
	Mark   int
	// ReceiveBuffer turns the kernel's own sizing off.
	ReceiveBuffer int
	ReuseAddress  bool
}

func (s Socket) apply(fd int) (err error) {
	if s.Device != "" {
		err = unix.BindToDevice(fd, s.Device)
	}
	if s.Mark != 0 && err == nil {
		err = unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_MARK, s.Mark)
	}
	if s.ReceiveBuffer != 0 && err == nil {
		err = unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_RCVBUF, s.ReceiveBuffer)
	}
	if s.ReuseAddress && err == nil {
		err = unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_REUSEADDR, 1)
	}
	return err
}

// Dialer makes such sockets inside a target. They have no keepalive, whose probes would hide a forgotten connection.
func (s Socket) Dialer(in *sandbox.Sandbox, target string) *net.Dialer {
	dialer := in.Dialer(target)
	enter := dialer.ControlContext
	dialer.KeepAlive, dialer.Timeout = -1, Patience
	dialer.ControlContext = func(ctx context.Context, network, address string, conn syscall.RawConn) error {
		if err := enter(ctx, network, address, conn); err != nil {
			return err
		}
		return rawfd.Control(conn, s.apply)
	}
	return dialer
}

// Listen listens with such a socket inside a target. The caller closes it.
func (s Socket) Listen(ctx context.Context, in *sandbox.Sandbox, target, network, address string) (*net.TCPListener, error) {
	enter := in.ListenConfig(ctx, target).Control
	config := net.ListenConfig{KeepAlive: -1, Control: func(network, address string, conn syscall.RawConn) error {
		if err := enter(network, address, conn); err != nil {
			return err
		}
		return rawfd.Control(conn, s.apply)
	}}
	listener, err := config.Listen(ctx, network, address)
	if err != nil {
		return nil, err
	}
	return listener.(*net.TCPListener), nil
}
