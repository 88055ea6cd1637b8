// Package nodesock serves and dials the Unix sockets that join the parts on a
// node. Whoever can use one can redirect any pod's traffic, so the file has
// mode 0600 and each end checks who the other is.
package nodesock

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"net"
	"os"
	"path/filepath"
	"sync"
	"syscall"
	"time"

	"github.com/ambientd/ambientd/internal/sys/pace"
	"github.com/ambientd/ambientd/internal/sys/rawfd"
)

const (
	// checkInterval is how soon a removed socket file comes back.
	checkInterval = time.Second
	// acceptPause keeps a server that is out of descriptors from spinning.
	acceptPause = 100 * time.Millisecond
	// maxPath is the size of sun_path, less its terminator.
	maxPath = 107
)

// ErrForeignPeer means that the other end is neither root nor our own user.
var ErrForeignPeer = errors.New("peer is not root")

// Server accepts connections on one socket file.
type Server struct {
	// Network is "unix" or "unixpacket".
	Network string
	Path    string
	// MaxConns is how many connections are handled at once. Others wait in the
	// kernel's queue.
	MaxConns int
	// Handle runs in a goroutine of its own. The connection is closed when
	// Handle returns or ctx ends.
	Handle func(ctx context.Context, conn *net.UnixConn)
	Logger *slog.Logger
}

// Run serves until ctx ends, and returns once every handler has. It replaces
// whatever socket is at the path, and binds again if the file is removed, as a
// predecessor does when it exits late.
func (s *Server) Run(ctx context.Context) error {
	ctx, cancel := context.WithCancel(ctx)
	var handlers sync.WaitGroup
	defer handlers.Wait()
	defer cancel()

	slots := make(chan struct{}, s.MaxConns)
	for {
		listener, file, err := s.listen()
		if err != nil {
			return fmt.Errorf("listening on %s: %w", s.Path, err)
		}
		bound, unbind := context.WithCancel(ctx)
		var accepting sync.WaitGroup
		accepting.Go(func() {
			for {
				conn := s.accept(bound, listener, slots)
				if conn == nil {
					return
				}
				handlers.Go(func() {
					defer func() { <-slots }()
					defer conn.Close()
					defer context.AfterFunc(ctx, func() { conn.Close() })()
					s.Handle(ctx, conn)
				})
			}
		})
		s.waitForRemoval(ctx)
		// A successor may have bound the path already.
		if now, err := os.Lstat(s.Path); err == nil && os.SameFile(now, file) {
			os.Remove(s.Path)
		}
		unbind()
		listener.Close()
		accepting.Wait()
		if ctx.Err() != nil {
			return nil
		}
		s.Logger.Warn("socket file was removed; binding it again", "path", s.Path)
	}
}

func (s *Server) listen() (*net.UnixListener, fs.FileInfo, error) {
	if len(s.Path) > maxPath {
		return nil, nil, fmt.Errorf("the path has %d bytes, and a socket's may have %d", len(s.Path), maxPath)
	}
	if err := os.MkdirAll(filepath.Dir(s.Path), 0o755); err != nil {
		return nil, nil, err
	}
	if old, err := os.Lstat(s.Path); err == nil {
		if old.Mode().Type() != fs.ModeSocket {
			return nil, nil, errors.New("something other than a socket is there")
		}
		if err := os.Remove(s.Path); err != nil && !errors.Is(err, fs.ErrNotExist) {
			return nil, nil, err
		}
	}
	// Linux gives the file the mode that the socket has at bind, so there is no
	// moment at which others may connect.
	config := net.ListenConfig{Control: func(_, _ string, raw syscall.RawConn) error {
		return rawfd.Control(raw, func(fd int) error { return syscall.Fchmod(fd, 0o600) })
	}}
	l, err := config.Listen(context.Background(), s.Network, s.Path)
	if err != nil {
		return nil, nil, err
	}
	listener := l.(*net.UnixListener)
	listener.SetUnlinkOnClose(false)
	// If the file is gone already, the next check binds it again.
	file, _ := os.Lstat(s.Path)
	return listener, file, nil
}

// accept takes a slot and returns the next trusted connection, or nil once ctx
// has ended.
func (s *Server) accept(ctx context.Context, listener *net.UnixListener, slots chan struct{}) *net.UnixConn {
	select {
	case slots <- struct{}{}:
	case <-ctx.Done():
		return nil
	}
	for {
		conn, err := listener.AcceptUnix()
		if err == nil {
			err = CheckPeer(conn)
			if err == nil {
				return conn
			}
			conn.Close()
		}
		if ctx.Err() == nil {
			s.Logger.Warn("connection not accepted", "path", s.Path, "error", err)
		}
		select {
		case <-time.After(acceptPause):
		case <-ctx.Done():
			<-slots
			return nil
		}
	}
}

func (s *Server) waitForRemoval(ctx context.Context) {
	for pace.Sleep(ctx, pace.UntilBeat(checkInterval)) {
		if _, err := os.Lstat(s.Path); errors.Is(err, fs.ErrNotExist) {
			return
		}
	}
}

// Dial connects to a Server, and refuses one that another user runs.
func Dial(network, path string) (*net.UnixConn, error) {
	conn, err := net.DialUnix(network, nil, &net.UnixAddr{Net: network, Name: path})
	if err != nil {
		return nil, err
	}
	if err := CheckPeer(conn); err != nil {
		conn.Close()
		return nil, fmt.Errorf("dialling %s: %w", path, err)
	}
	return conn, nil
}

// CheckPeer returns ErrForeignPeer unless the other end is root or this process's user.
func CheckPeer(conn *net.UnixConn) error {
	uid, err := peerUID(conn)
	if err != nil {
		return fmt.Errorf("reading the peer's credentials: %w", err)
	}
	if uid != 0 && uid != os.Geteuid() {
		return fmt.Errorf("%w: its user id is %d", ErrForeignPeer, uid)
	}
	return nil
}
