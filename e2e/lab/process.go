package lab

import (
	"context"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"syscall"
)

// A Process is a program that runs in the fabric's network, in the background.
type Process struct {
	// Log is the path of the file that takes its output.
	Log string

	cmd    *exec.Cmd
	exited chan struct{}
}

// StartProcess starts a program in the fabric's network, in a new empty working
// directory, with env added to its environment. It dies with this process.
func (c *Cluster) StartProcess(env []string, program string, args ...string) (*Process, error) {
	if c.Foreign() {
		return nil, ErrForeign
	}
	dir, err := os.MkdirTemp(c.Dir, filepath.Base(program)+"-")
	if err != nil {
		return nil, err
	}
	log, err := os.Create(dir + ".log")
	if err != nil {
		return nil, err
	}
	defer log.Close()
	cmd := c.Command(context.Background(), program, args...)
	cmd.Dir, cmd.Stdout, cmd.Stderr = dir, log, log
	cmd.Env = append(cmd.Env, env...)
	cmd.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	p := &Process{Log: log.Name(), cmd: cmd, exited: make(chan struct{})}
	started := make(chan error)
	go func() {
		// The death signal comes when the starting thread ends, so keep that thread.
		runtime.LockOSThread()
		defer close(p.exited)
		err := cmd.Start()
		started <- err
		if err == nil {
			_ = cmd.Wait() // the usual end is Stop's signal
		}
	}()
	if err := <-started; err != nil {
		return nil, err
	}
	return p, nil
}

// PID returns the process id.
func (p *Process) PID() int { return p.cmd.Process.Pid }

// Stop kills the process and waits for it.
func (p *Process) Stop() {
	_ = p.cmd.Process.Kill() // fails only if it has exited
	<-p.exited
}
