package controlconn

import (
	"errors"
	"os"
	"syscall"
)

func setMark(c syscall.RawConn, mark int) error {
	var setErr error
	err := c.Control(func(fd uintptr) {
		setErr = os.NewSyscallError("set SO_MARK", syscall.SetsockoptInt(int(fd), syscall.SOL_SOCKET, syscall.SO_MARK, mark))
	})
	return errors.Join(err, setErr)
}
