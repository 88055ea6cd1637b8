package sandbox

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"

	"github.com/ambientd/ambientd/internal/sys/rawfd"
	"github.com/ambientd/ambientd/internal/sys/unshare"
)

// The descriptors that the supervisor inherits, after stdio.
const (
	stateDirFD = 3 + iota
	lifelineFD
)

const supervisorLog = "sandbox.log"

// Up starts a sandbox and returns when every pod is ready. If it fails, or ctx
// ends first, nothing is left behind.
func Up(ctx context.Context, config Config) (*Sandbox, error) {
	plan, err := config.plan()
	if err != nil {
		return nil, err
	}
	dir, err := claimStateDir(plan.StateDir)
	if err != nil {
		return nil, err
	}
	defer dir.Close()
	supervisor, lifeline, err := startSupervisor(plan, dir)
	if err != nil {
		return nil, errors.Join(err, removeStateDir(plan.StateDir))
	}

	stop := context.AfterFunc(ctx, func() { lifeline.Close() })
	err = followStart(lifeline, plan)
	if !stop() {
		err = context.Cause(ctx)
	}
	if err != nil {
		lifeline.Close()
		_ = supervisor.Process.Kill()
		_ = supervisor.Wait()
		return nil, errors.Join(err, removeStateDir(plan.StateDir))
	}
	go supervisor.Wait() //nolint:errcheck // Only reaps it. Down learns of its end from the lock.
	if !config.Attached {
		lifeline.Close()
		lifeline = nil
	}
	return &Sandbox{stateDir: plan.StateDir, lifeline: lifeline}, nil
}

func startSupervisor(plan plan, stateDir *os.File) (*exec.Cmd, *net.UnixConn, error) {
	text, err := json.Marshal(plan)
	if err != nil {
		return nil, nil, err
	}
	if err := os.WriteFile(filepath.Join(plan.StateDir, planName), text, 0o600); err != nil {
		return nil, nil, err
	}
	log, err := openLog(filepath.Join(plan.StateDir, logsName, supervisorLog))
	if err != nil {
		return nil, nil, err
	}
	defer log.Close()
	pair, err := syscall.Socketpair(syscall.AF_UNIX, syscall.SOCK_STREAM|syscall.SOCK_CLOEXEC, 0)
	if err != nil {
		return nil, nil, err
	}
	theirs := os.NewFile(uintptr(pair[1]), "lifeline")
	defer theirs.Close()
	ours, err := rawfd.UnixConn(pair[0])
	if err != nil {
		return nil, nil, err
	}

	cmd := exec.Command(plan.Supervisor, "sandbox", "supervise")
	cmd.Dir = plan.StateDir
	cmd.Stdout, cmd.Stderr = log, log
	cmd.ExtraFiles = []*os.File{stateDir, theirs}
	cmd.SysProcAttr = &syscall.SysProcAttr{Setsid: true}
	if err := unshare.Start(cmd, syscall.CLONE_NEWNET|syscall.CLONE_NEWNS|syscall.CLONE_NEWPID); err != nil {
		ours.Close()
		return nil, nil, fmt.Errorf("making the sandbox's namespaces: %w", err)
	}
	return cmd, ours, nil
}

// followStart reads the supervisor's reports until it is ready or has failed.
func followStart(lifeline *net.UnixConn, plan plan) error {
	for {
		report, _, err := receive[reply](lifeline)
		switch {
		case err != nil:
			return fmt.Errorf("the sandbox's supervisor ended while starting%s", logTail(filepath.Join(plan.StateDir, logsName, supervisorLog)))
		case report.Error != "":
			return errors.New(report.Error)
		case report.Progress == "":
			return nil
		case plan.Progress != nil:
			plan.Progress(report.Progress)
		}
	}
}

func openLog(path string) (*os.File, error) {
	if err := os.MkdirAll(filepath.Dir(path), 0o700); err != nil {
		return nil, err
	}
	return os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o600)
}

// logTail returns the end of a log, ready to be added to an error.
func logTail(path string) string {
	text, err := os.ReadFile(path)
	if err != nil || len(text) == 0 {
		return ""
	}
	lines := strings.Split(strings.TrimSpace(string(text)), "\n")
	return "; its log ends with:\n  " + strings.Join(lines[max(0, len(lines)-15):], "\n  ")
}
