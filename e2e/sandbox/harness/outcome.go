package harness

import (
	"context"
	"errors"
	"io"
	"os"
	"syscall"

	"golang.org/x/sys/unix"
)

// The outcomes that are not the name of an errno.
const (
	OK       = "ok"
	EOF      = "EOF"
	NoAnswer = "no answer"
)

// Outcome is what an application learns from a socket call, without the addresses that an error's text has.
func Outcome(err error) string {
	if errno, ok := errors.AsType[syscall.Errno](err); ok {
		return unix.ErrnoName(errno)
	}
	switch {
	case err == nil:
		return OK
	case errors.Is(err, io.EOF):
		return EOF
	case errors.Is(err, os.ErrDeadlineExceeded), errors.Is(err, context.DeadlineExceeded), errors.Is(err, context.Canceled):
		return NoAnswer
	}
	return err.Error()
}
