//go:build !linux

package nodesock

import (
	"errors"
	"net"
)

func peerUID(*net.UnixConn) (int, error) {
	return 0, errors.New("node sockets need Linux")
}
