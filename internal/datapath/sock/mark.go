package sock

import (
	"syscall"

	"github.com/ambientd/ambientd/internal/sys/rawfd"
)

// Marking returns a net.Dialer's Control function that calls SetMark.
func Marking(mark int) func(network, address string, raw syscall.RawConn) error {
	return func(_, _ string, raw syscall.RawConn) error {
		return rawfd.Control(raw, func(fd int) error { return SetMark(fd, mark) })
	}
}
