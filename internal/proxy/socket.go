package proxy

import (
	"errors"

	"golang.org/x/sys/unix"

	"github.com/ambientd/ambientd/internal/datapath/sock"
	"github.com/ambientd/ambientd/internal/datapath/tunnel"
	"github.com/ambientd/ambientd/internal/proxy/env"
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
