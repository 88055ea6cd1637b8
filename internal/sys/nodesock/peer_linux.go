package nodesock

import (
	"net"
	"syscall"

	"github.com/ambientd/ambientd/internal/sys/rawfd"
)

func peerUID(conn *net.UnixConn) (uid int, err error) {
	err = rawfd.Use(conn, func(fd int) error {
		cred, err := syscall.GetsockoptUcred(fd, syscall.SOL_SOCKET, syscall.SO_PEERCRED)
		if err == nil {
			uid = int(cred.Uid)
		}
		return err
	})
	return uid, err
}
