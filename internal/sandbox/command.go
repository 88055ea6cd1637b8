package sandbox

import (
	"cmp"
	"context"
	"errors"
	"net"
	"os"
	"os/exec"
	"sync"
	"syscall"
)

// Command is one of the machine's own programs, to be run in a target's network.
type Command struct {
	Args []string // the program, looked up on the caller's PATH, and its arguments
	Env  []string // added to the caller's environment
	// Nil files mean /dev/null.
	Stdin, Stdout, Stderr *os.File
}

// Running is a started [Command]. It leads a process group of its own.
type Running struct {
	// PID is as seen from outside the sandbox.
	PID int

	conn    *net.UnixConn
	sending sync.Mutex
	release func() bool
}

// Start runs a command inside target, in the caller's working directory. The
// command is killed when ctx ends. The caller must call [Running.Wait].
func (s *Sandbox) Start(ctx context.Context, target string, command Command) (*Running, error) {
	if len(command.Args) == 0 {
		return nil, errors.New("no command to run")
	}
	path, err := exec.LookPath(command.Args[0])
	if err != nil {
		return nil, err
	}
	dir, err := os.Getwd()
	if err != nil {
		dir = "/"
	}
	null, err := os.OpenFile(os.DevNull, os.O_RDWR, 0)
	if err != nil {
		return nil, err
	}
	defer null.Close()
	var stdio []int
	for _, file := range []*os.File{command.Stdin, command.Stdout, command.Stderr} {
		stdio = append(stdio, int(cmp.Or(file, null).Fd()))
	}

	conn, err := s.connect()
	if err != nil {
		return nil, err
	}
	answer, _, err := exchange(ctx, conn, request{Target: target, Exec: &execRequest{
		Path: []byte(path),
		Dir:  []byte(dir),
		Args: convert[[]byte](command.Args),
		Env:  convert[[]byte](append(os.Environ(), command.Env...)),
	}}, stdio...)
	if err != nil {
		conn.Close()
		return nil, err
	}
	return &Running{PID: answer.PID, conn: conn, release: context.AfterFunc(ctx, func() { conn.Close() })}, nil
}

// Signal signals the command's process group.
func (r *Running) Signal(signal syscall.Signal) error {
	r.sending.Lock()
	defer r.sending.Unlock()
	return send(r.conn, request{Signal: signal})
}

// Wait returns the command's exit status as a shell would give it: 128 plus the
// number of the signal, if one ended it.
func (r *Running) Wait() (int, error) {
	defer r.conn.Close()
	answer, _, err := receive[reply](r.conn)
	cancelled := !r.release()
	if err != nil && cancelled {
		return 0, errors.New("the command was cancelled")
	} else if err != nil {
		return 0, errors.New("the sandbox went down while the command ran")
	}
	return answer.Status, nil
}
