package sandbox

import (
	"context"
	"errors"
	"fmt"
	"net"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/ambientd/ambientd/internal/sys/nodesock"
	"github.com/ambientd/ambientd/internal/sys/pace"
	"github.com/ambientd/ambientd/internal/sys/rawfd"
)

func (s *supervisor) serve(listener *net.UnixListener) {
	defer context.AfterFunc(s.ctx, func() { listener.Close() })()
	for {
		conn, err := listener.AcceptUnix()
		if err == nil {
			s.tasks.Go(func() { s.serveConn(conn) })
		} else if !pace.Sleep(s.ctx, 100*time.Millisecond) {
			return
		}
	}
}

func (s *supervisor) serveConn(conn *net.UnixConn) {
	defer conn.Close()
	ctx, cancel := context.WithCancel(s.ctx)
	defer cancel()
	defer context.AfterFunc(ctx, func() { _ = conn.CloseRead() })()

	req, fds, err := receive[request](conn)
	if err == nil {
		// The supervisor is root, so this admits only the sandbox's owner, whatever the state directory's mode.
		err = nodesock.CheckPeer(conn)
	}
	var answer reply
	var child *process
	if err == nil && req.Exec != nil {
		child, err = s.exec(req.Target, req.Exec, fds)
	}
	rawfd.CloseAll(fds)
	s.tasks.Go(func() {
		defer cancel()
		for {
			next, fds, err := receive[request](conn)
			rawfd.CloseAll(fds)
			if err != nil {
				return
			}
			if child != nil {
				child.signal(next.Signal)
			}
		}
	})

	switch {
	case err != nil:
	case child != nil:
		if send(conn, reply{PID: child.outerPID}) != nil {
			cancel()
		}
		answer.Status = child.wait(ctx)
	case req.Socket != nil || req.Tap:
		if err = s.sendSocket(conn, req); err == nil {
			return
		}
	case req.Info:
		answer.Info = s.info()
	case req.Sync:
		err = s.sync(ctx)
	case req.Restart != nil:
		err = s.restart(ctx, req.Restart)
	case req.Down:
		s.end(nil)
	default:
		err = errors.New("the running sandbox does not know this request: take it down and up again")
	}
	if err != nil {
		answer.Error = err.Error()
	}
	_ = send(conn, answer)
}

// resolve finds a target's network, and the Kubernetes namespace if it is a pod.
func (s *supervisor) resolve(target string) (h *host, namespace string, err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if p := s.pods[target]; p != nil {
		if p.host == nil {
			return nil, "", fmt.Errorf("pod %s does not run: %w", target, p.waiting)
		}
		return p.host, p.object.Namespace, nil
	}
	if err := s.refused[target]; err != nil {
		return nil, "", fmt.Errorf("pod %s cannot run: %w", target, err)
	}
	kind, name, _ := strings.Cut(target, "/")
	switch n := s.findNode(name); {
	case target == "control":
		return s.hub, "", nil
	case kind != "node" && kind != "proxy":
		return nil, "", fmt.Errorf("the sandbox has no pod %s", target)
	case n == nil:
		return nil, "", fmt.Errorf("the sandbox has no node %s", name)
	case kind == "node":
		return n.host, "", nil
	default:
		if proxy := n.proxy.live(); proxy != nil {
			return proxy.host, "", nil
		}
		return nil, "", fmt.Errorf("%s is down", n.proxy.name)
	}
}

func (s *supervisor) sendSocket(conn *net.UnixConn, req request) error {
	h, _, err := s.resolve(req.Target)
	if err != nil {
		return err
	}
	var fd int
	if req.Tap {
		fd, err = h.tap()
	} else {
		fd, err = h.socket(*req.Socket)
	}
	if err != nil {
		return err
	}
	defer unix.Close(fd)
	return send(conn, reply{}, fd)
}

func (s *supervisor) exec(target string, req *execRequest, stdio []int) (*process, error) {
	if len(stdio) != 3 {
		return nil, fmt.Errorf("a command needs 3 descriptors, not %d", len(stdio))
	}
	h, namespace, err := s.resolve(target)
	if err != nil {
		return nil, err
	}
	// The pod may be removed before the command starts.
	ns, err := h.ns.Dup()
	if err != nil {
		return nil, err
	}
	defer ns.Close()
	dir := string(req.Dir)
	if unix.Access(dir, unix.X_OK) != nil {
		dir = "/"
	}
	return s.reaper.start(launch{
		ns: ns, path: string(req.Path), dir: dir,
		args: convert[string](req.Args), env: convert[string](req.Env),
		stdio: [3]uintptr{uintptr(stdio[0]), uintptr(stdio[1]), uintptr(stdio[2])},
		mounts: func() error {
			// This makes /sys/class/net the target's, where the kernel allows it.
			_ = unix.Mount("sysfs", "/sys", "sysfs", unix.MS_RDONLY|unix.MS_NOSUID|unix.MS_NODEV|unix.MS_NOEXEC, "")
			return s.mountResolver(namespace)
		},
	})
}

func (s *supervisor) restart(ctx context.Context, req *restartRequest) error {
	var daemons []*daemon
	for _, n := range s.allNodes() {
		switch {
		case req.Node != "" && req.Node != n.name:
		case req.Part == Agent:
			daemons = append(daemons, n.agent)
		case req.Part == Proxy:
			daemons = append(daemons, n.proxy)
		}
	}
	switch {
	case req.Part == Control:
		daemons = []*daemon{s.control}
	case req.Part != Agent && req.Part != Proxy:
		return fmt.Errorf("unknown part %q: choose agent, proxy or control", req.Part)
	case req.Node != "" && len(daemons) == 0:
		return fmt.Errorf("the sandbox has no node %s", req.Node)
	}
	for _, d := range daemons {
		if err := d.restart(ctx, req.RestartOptions); err != nil {
			return err
		}
	}
	return nil
}
