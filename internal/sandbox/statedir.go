package sandbox

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"syscall"
	"time"

	"github.com/ambientd/ambientd/internal/sys/pace"
)

// The entries of a state directory. The supervisor holds a lock on the
// directory itself for as long as it lives.
const (
	planName    = "sandbox.json"
	logsName    = "logs"
	nodesName   = "nodes"
	clusterName = "cluster"
	etcName     = "etc"
)

// stateEntries is all that Down removes. The plan goes last, since it is what
// marks the others as ours.
var stateEntries = []string{socketName, logsName, nodesName, clusterName, etcName, planName}

// claimStateDir returns the state directory, locked and free of an earlier
// sandbox's files.
func claimStateDir(path string) (*os.File, error) {
	if err := os.MkdirAll(path, 0o700); err != nil {
		return nil, fmt.Errorf("making the sandbox's state directory: %w", err)
	}
	dir, err := openStateDir(path)
	if err != nil {
		return nil, err
	}
	if !tryLock(dir) {
		err = fmt.Errorf("a sandbox is already running in %s: end it with \"ambientctl sandbox down\", or set %s to another directory", path, EnvStateDir)
	} else {
		err = clearStateDir(path)
	}
	if err != nil {
		dir.Close()
		return nil, err
	}
	return dir, nil
}

func tryLock(dir *os.File) bool {
	return syscall.Flock(int(dir.Fd()), syscall.LOCK_EX|syscall.LOCK_NB) == nil
}

func clearStateDir(path string) error {
	entries, err := os.ReadDir(path)
	if err != nil {
		return err
	}
	if !slices.ContainsFunc(entries, func(e fs.DirEntry) bool { return e.Name() == planName }) {
		for _, entry := range entries {
			if slices.Contains(stateEntries, entry.Name()) {
				return fmt.Errorf("%s holds %q, which no sandbox made: set %s to an empty directory", path, entry.Name(), EnvStateDir)
			}
		}
		return nil
	}
	for _, name := range stateEntries {
		if err := os.RemoveAll(filepath.Join(path, name)); err != nil {
			return err
		}
	}
	return nil
}

// Down ends every process in the sandbox and removes its files. It also clears
// up after a supervisor that was killed, and succeeds if there is nothing to do.
func (s *Sandbox) Down(ctx context.Context) error {
	if s.lifeline != nil {
		defer s.lifeline.Close()
	}
	dir, err := openStateDir(s.stateDir)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	} else if err != nil {
		return err
	}
	defer dir.Close()
	for !tryLock(dir) {
		// The supervisor answers by ending, which the lock shows.
		_, _, _ = s.call(ctx, request{Down: true})
		if !pace.Sleep(ctx, pollInterval) {
			return fmt.Errorf("waiting for the sandbox to end: %w", context.Cause(ctx))
		}
	}
	if _, err := os.Stat(filepath.Join(s.stateDir, planName)); err != nil {
		return nil
	}
	return removeStateDir(s.stateDir)
}

func removeStateDir(path string) error {
	err := clearStateDir(path)
	// This fails, as it should, if the user keeps files of their own there.
	_ = syscall.Rmdir(path)
	return err
}

// pollInterval is the wait between two looks at a condition.
const pollInterval = 25 * time.Millisecond
