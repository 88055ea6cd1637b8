package ambient

// A node has one agent at work. In an upgrade its successor starts beside it:
//
//  1. it tries the kernel, reads the API and rehearses the plugin's install, and changes nothing on the node;
//  2. its standby socket then says that it is prepared, which passes its pod's startup probe;
//  3. Kubernetes then stops the old agent, which has served all along;
//  4. the successor takes the node's lock and starts. The plugin repeats a call that falls in between.

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"time"

	"golang.org/x/sys/unix"

	"github.com/ambientd/ambientd/internal/sys/nodesock"
	"github.com/ambientd/ambientd/internal/sys/pace"
)

const (
	standbyInterval = 20 * time.Millisecond
	// portPatience is how long the port may outlive the previous agent's sockets.
	portPatience = 5 * time.Second
)

var errAnotherAgent = errors.New("another agent is running")

// lockNode returns errAnotherAgent unless this is the node's only agent, which it stays until the file is closed.
func (s *Server) lockNode() (*os.File, error) {
	dir := filepath.Dir(s.pluginSocket)
	if err := os.MkdirAll(dir, 0o755); err != nil {
		return nil, err
	}
	lock, err := os.Open(dir)
	if err != nil {
		return nil, err
	}
	// The first release takes no lock, so its socket is asked too.
	err = unix.Flock(int(lock.Fd()), unix.LOCK_EX|unix.LOCK_NB)
	if errors.Is(err, unix.EWOULDBLOCK) || agentAnswers(s.pluginSocket) {
		err = fmt.Errorf("%w on %s", errAnotherAgent, s.pluginSocket)
	}
	if err != nil {
		return nil, errors.Join(err, lock.Close())
	}
	return lock, nil
}

// standBy repeats lockNode until the other agent has ended, or ctx has.
func (s *Server) standBy(ctx context.Context) (*os.File, error) {
	s.args.Logger.Info("another agent serves this node; standing by until it ends")
	for pace.Sleep(ctx, standbyInterval) {
		if lock, err := s.lockNode(); !errors.Is(err, errAnotherAgent) {
			return lock, err
		}
	}
	return nil, nil
}

// prepared returns nil if the agent is at work, or should be allowed to take over.
func (s *Server) prepared() error {
	if !s.standingBy.Load() {
		return nil
	}
	if !s.Handlers.pods.isComplete() {
		return errStarting
	}
	if installer, ok := s.args.Installer.(interface{ Rehearse() error }); ok {
		if err := installer.Rehearse(); err != nil {
			return err
		}
	}
	return s.node.rolloutMayGoOn()
}

func (s *Server) serveStandbySocket(ctx context.Context) error {
	socket := nodesock.Server{
		Network: "unix", Path: s.args.StandbySocket, MaxConns: 1, Logger: s.args.Logger,
		Handle: func(_ context.Context, conn *net.UnixConn) {
			if err := s.prepared(); err != nil {
				fmt.Fprint(conn, err)
			}
		},
	}
	return socket.Run(ctx)
}

// listenHTTP waits for a port that the previous agent holds. Until then that agent answers the probes of both pods.
func (s *Server) listenHTTP(ctx context.Context) (net.Listener, error) {
	for deadline := time.Now().Add(portPatience); ; {
		if s.standingBy.Load() {
			deadline = time.Now().Add(portPatience)
		}
		listener, err := net.Listen("tcp", s.args.HTTPListen)
		if !errors.Is(err, unix.EADDRINUSE) || s.args.StandbySocket == "" || time.Now().After(deadline) || !pace.Sleep(ctx, standbyInterval) {
			return listener, err
		}
	}
}

// agentAnswers reports whether a process listens on a socket, even one too busy to accept.
func agentAnswers(socket string) bool {
	conn, err := net.DialTimeout("unix", socket, time.Second)
	if err == nil {
		_ = conn.Close()
	}
	return err == nil || errors.Is(err, unix.EAGAIN)
}
