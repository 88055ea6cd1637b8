//go:build !linux

package controlconn

import (
	"errors"
	"syscall"
)

func setMark(syscall.RawConn, int) error {
	return errors.New("a packet mark needs Linux")
}
