package netns

import (
	"errors"
	"fmt"
	"os"
)

var (
	// ErrHost reports that a path or descriptor names the namespace that this process runs in.
	ErrHost = errors.New("it is the host's network namespace")
	// ErrNotNamespace reports that a path or descriptor names something other than a network namespace.
	ErrNotNamespace = errors.New("it is not a network namespace")

	errGoexit = errors.New("the function ended its goroutine without returning")
)

// ID identifies a namespace for as long as the namespace exists. The kernel reuses the IDs of dead ones.
type ID struct {
	Dev, Ino uint64
}

// String returns the form that the kernel shows in /proc/PID/ns/net.
func (id ID) String() string { return fmt.Sprintf("net:[%d]", id.Ino) }

// NS is a held network namespace. Its methods may be called concurrently, Close included.
type NS struct {
	file *os.File
	id   ID
}

// ID returns the namespace's identity.
func (ns *NS) ID() ID { return ns.id }

// String names the namespace in logs and errors.
func (ns *NS) String() string { return ns.id.String() }

// File returns the descriptor, to pass it to another process. ns still owns it.
func (ns *NS) File() *os.File { return ns.file }

// FD returns the number of the descriptor. It is valid until Close.
func (ns *NS) FD() int { return int(ns.file.Fd()) }

// Close releases the namespace. Sockets that were made in it stay usable, and keep it alive.
func (ns *NS) Close() error { return ns.file.Close() }
