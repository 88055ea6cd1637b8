package sandbox

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"os"
	"syscall"
)

// ErrNotRunning means that no supervisor answers in the state directory.
var ErrNotRunning = errors.New("no sandbox is running")

// Sandbox is a client of a sandbox's supervisor. It is safe for concurrent use.
type Sandbox struct {
	stateDir string
	// lifeline keeps an attached supervisor alive for as long as it is open.
	lifeline *net.UnixConn
}

// Open addresses the sandbox in stateDir. If none runs there, its methods
// return [ErrNotRunning].
func Open(stateDir string) *Sandbox { return &Sandbox{stateDir: stateDir} }

// StateDir returns the sandbox's state directory.
func (s *Sandbox) StateDir() string { return s.stateDir }

// Info describes the sandbox as it is now.
func (s *Sandbox) Info(ctx context.Context) (*Info, error) {
	answer, _, err := s.call(ctx, request{Info: true})
	return answer.Info, err
}

// Sync reads the manifests again. It returns when all their pods run, and every
// running proxy knows each pod's addresses and whether it is enrolled. It does
// not wait for the agent to act on a changed label.
func (s *Sandbox) Sync(ctx context.Context) error {
	_, _, err := s.call(ctx, request{Sync: true})
	return err
}

// RestartOptions says which instances of a part to restart, and how.
type RestartOptions struct {
	// Node limits the restart to one node. Empty means each node in turn.
	Node string
	// Kill ends the old process with SIGKILL before the new one starts.
	Kill bool
	// StayDown starts no new process, until the next restart.
	StayDown bool
	// Program, if set, is what the part runs from now on.
	Program *Program
}

// Restart replaces a part, or starts one that was stopped. It returns when the
// new process is ready and the old one has ended. A new proxy starts beside the
// old one, which is left running if the new one fails.
func (s *Sandbox) Restart(ctx context.Context, part Part, options RestartOptions) error {
	if options.Program != nil && options.Program.Path != "" {
		program := *options.Program
		var err error
		if program.Path, err = findProgram(program.Path, "", string(part)); err != nil {
			return err
		}
		options.Program = &program
	}
	_, _, err := s.call(ctx, request{Restart: &restartRequest{Part: part, RestartOptions: options}})
	return err
}

func (s *Sandbox) call(ctx context.Context, req request) (reply, []int, error) {
	conn, err := s.connect()
	if err != nil {
		return reply{}, nil, err
	}
	defer conn.Close()
	return exchange(ctx, conn, req)
}

func (s *Sandbox) connect() (*net.UnixConn, error) {
	var conn *net.UnixConn
	dir, err := openStateDir(s.stateDir)
	if err == nil {
		defer dir.Close()
		conn, err = net.DialUnix("unix", nil, socketAddr(dir.Fd()))
	}
	if errors.Is(err, fs.ErrNotExist) || errors.Is(err, syscall.ECONNREFUSED) {
		return nil, fmt.Errorf("%w in %s: start one with \"ambientctl sandbox up -f DIR\"", ErrNotRunning, s.stateDir)
	}
	return conn, err
}

// openStateDir refuses a directory of another user, who could have put any
// socket there: the default one is in a directory that everyone can write.
func openStateDir(path string) (*os.File, error) {
	dir, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	info, err := dir.Stat()
	switch {
	case err != nil:
	case !info.IsDir():
		err = fmt.Errorf("the sandbox's state directory %s is not a directory", path)
	case int(info.Sys().(*syscall.Stat_t).Uid) != os.Geteuid():
		err = fmt.Errorf("the sandbox's state directory %s belongs to another user: set %s to one of your own", path, EnvStateDir)
	}
	if err != nil {
		dir.Close()
		return nil, err
	}
	return dir, nil
}

func exchange(ctx context.Context, conn *net.UnixConn, req request, fds ...int) (reply, []int, error) {
	defer context.AfterFunc(ctx, func() { conn.Close() })()
	var answer reply
	var received []int
	err := send(conn, req, fds...)
	if err == nil {
		answer, received, err = receive[reply](conn)
	}
	switch {
	case err != nil && ctx.Err() != nil:
		return answer, nil, context.Cause(ctx)
	case err != nil:
		return answer, nil, fmt.Errorf("talking to the sandbox's supervisor: %w", err)
	case answer.Error != "":
		return answer, nil, errors.New(answer.Error)
	}
	return answer, received, nil
}
