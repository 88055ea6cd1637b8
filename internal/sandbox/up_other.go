//go:build !linux

package sandbox

import (
	"context"
	"errors"
)

var errNotLinux = errors.New("the sandbox is made of Linux namespaces: run it on Linux, or in a Linux virtual machine")

// Up needs Linux.
func Up(context.Context, Config) (*Sandbox, error) { return nil, errNotLinux }

// Supervise needs Linux.
func Supervise(context.Context) error { return errNotLinux }
