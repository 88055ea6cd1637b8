package sandbox

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"os/signal"
	"runtime"
	"strconv"
	"strings"
	"sync"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/ambientd/ambientd/netns"
)

// reaper starts every process in the sandbox and collects its status. The
// supervisor inherits all orphans and must wait for any child, so os/exec, which
// waits for its own, cannot be used beside it.
type reaper struct {
	// outerProc is /proc as it is outside the sandbox.
	outerProc *os.Root

	// mu keeps a process from being reaped, and its PID from being reused,
	// while it is being started or signalled.
	mu       sync.Mutex
	children map[int]*process
	closed   bool
}

// process is a child that leads its own session.
type process struct {
	reaper        *reaper
	pid, outerPID int
	exited        chan struct{}
	status        int // as a shell gives it; valid once exited is closed
}

// launch says how to start a process.
type launch struct {
	ns        *netns.NS
	path, dir string
	args, env []string
	stdio     [3]uintptr
	// mounts, if set, runs inside ns in a mount namespace of the process's own.
	mounts func() error
}

func (r *reaper) run(ctx context.Context) {
	ended := make(chan os.Signal, 1)
	signal.Notify(ended, unix.SIGCHLD)
	defer signal.Stop(ended)
	for {
		r.mu.Lock()
		r.reap(unix.WNOHANG)
		r.mu.Unlock()
		select {
		case <-ended:
		case <-ctx.Done():
			r.killAll()
			return
		}
	}
}

// killAll ends everything else in the sandbox's PID namespace. The kernel would
// do so too, but only after it has released the lock that Down waits for.
func (r *reaper) killAll() {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.closed = true
	if os.Getpid() == 1 {
		_ = unix.Kill(-1, unix.SIGKILL)
		r.reap(0)
	}
}

func (r *reaper) reap(options int) {
	for {
		var status unix.WaitStatus
		pid, err := unix.Wait4(-1, &status, options, nil)
		if errors.Is(err, unix.EINTR) {
			continue
		} else if pid <= 0 {
			return
		}
		if p := r.children[pid]; p != nil {
			delete(r.children, pid)
			p.status = status.ExitStatus()
			if status.Signaled() {
				p.status = 128 + int(status.Signal())
			}
			close(p.exited)
		}
	}
}

func (r *reaper) start(l launch) (*process, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.closed {
		return nil, errors.New("the sandbox is going down")
	}
	p := &process{reaper: r, exited: make(chan struct{})}
	pidfd := -1
	// This keeps the last value of each variable. Given nil, it would return the supervisor's own.
	env := (&exec.Cmd{Env: append([]string{}, l.env...)}).Environ()
	err := onSpareThread(func() (err error) {
		if err := unix.Setns(l.ns.FD(), unix.CLONE_NEWNET); err != nil {
			return err
		}
		if l.mounts != nil {
			if err := unix.Unshare(unix.CLONE_NEWNS); err != nil {
				return err
			}
			if err := l.mounts(); err != nil {
				return err
			}
		}
		p.pid, err = syscall.ForkExec(l.path, l.args, &syscall.ProcAttr{
			Dir:   l.dir,
			Env:   env,
			Files: l.stdio[:],
			Sys:   &syscall.SysProcAttr{Setsid: true, PidFD: &pidfd},
		})
		return err
	})
	if err != nil {
		return nil, fmt.Errorf("starting %s: %w", l.path, err)
	}
	r.children[p.pid] = p
	if pidfd >= 0 {
		p.outerPID = r.outerPID(pidfd)
		unix.Close(pidfd)
	}
	return p, nil
}

// outerPID relies on a pidfd's fdinfo giving the PID in the namespace of the
// /proc that it is read through.
func (r *reaper) outerPID(pidfd int) int {
	info, _ := r.outerProc.ReadFile("self/fdinfo/" + strconv.Itoa(pidfd))
	for line := range strings.Lines(string(info)) {
		if value, ok := strings.CutPrefix(line, "Pid:"); ok {
			pid, _ := strconv.Atoi(strings.TrimSpace(value))
			return pid
		}
	}
	return 0
}

// signal signals the process's group, unless the process has ended.
func (p *process) signal(sig syscall.Signal) {
	p.reaper.mu.Lock()
	defer p.reaper.mu.Unlock()
	if p.running() {
		_ = unix.Kill(-p.pid, sig)
	}
}

func (p *process) running() bool {
	select {
	case <-p.exited:
		return false
	default:
		return true
	}
}

// wait returns the exit status, and kills the process if ctx ends first.
func (p *process) wait(ctx context.Context) int {
	defer context.AfterFunc(ctx, func() { p.signal(unix.SIGKILL) })()
	<-p.exited
	return p.status
}

// onSpareThread runs f on a thread that is thrown away afterwards, since a
// thread of a Go program cannot return from a new mount namespace.
func onSpareThread(f func() error) error {
	done := make(chan error)
	go func() {
		runtime.LockOSThread()
		if unix.Gettid() != os.Getpid() {
			done <- f()
			return
		}
		// The main thread cannot end. Holding it makes the next try use another.
		defer runtime.UnlockOSThread()
		done <- onSpareThread(f)
	}()
	return <-done
}
