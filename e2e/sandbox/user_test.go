package sandbox_test

import (
	"bytes"
	"os"
	"os/exec"
	"path/filepath"
	"syscall"
	"testing"

	"github.com/ambientd/ambientd/e2e/sandbox/harness"
)

// user runs ambientctl with a temporary directory that nothing else uses.
type user struct {
	t          *testing.T
	tmp        string
	credential *syscall.Credential
}

// asEachUser runs test as the present user and, if that is root, also as an
// ordinary one.
func asEachUser(t *testing.T, test func(*testing.T, *user)) {
	credentials := map[string]*syscall.Credential{"as an ordinary user": nil}
	if os.Geteuid() == 0 {
		credentials = map[string]*syscall.Credential{"as root": nil, "as an ordinary user": {Uid: 65534, Gid: 65534}}
	}
	for name, credential := range credentials {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			// The parents of t.TempDir are closed to other users.
			tmp, err := os.MkdirTemp("", "ambientd-user-")
			if err != nil {
				t.Fatal(err)
			}
			t.Cleanup(func() { os.RemoveAll(tmp) })
			if err := os.Chmod(tmp, 0o777); err != nil {
				t.Fatal(err)
			}
			test(t, &user{t, tmp, credential})
		})
	}
}

// command uses the user's default state directory.
func (u *user) command(args ...string) *exec.Cmd {
	cmd := harness.Ambientctl(u.t, "", args...)
	cmd.Dir = u.tmp
	cmd.Env = append(cmd.Env, "TMPDIR="+u.tmp, "LC_ALL=C")
	cmd.SysProcAttr = &syscall.SysProcAttr{Credential: u.credential}
	return cmd
}

func (u *user) run(args ...string) harness.Result {
	u.t.Helper()
	return harness.Run(u.t, u.command(args...))
}

func (u *user) mustRun(args ...string) string {
	u.t.Helper()
	result := u.run(args...)
	if result.Status != 0 {
		u.t.Fatalf("ambientctl %q: %+v", args, result)
	}
	return result.Stdout
}

// checkNothingLeft looks for files, and for processes, which the directory's
// name gives away in their arguments or environment.
func (u *user) checkNothingLeft() {
	u.t.Helper()
	if entries, err := os.ReadDir(u.tmp); err != nil || len(entries) > 0 {
		u.t.Errorf("left in the temporary directory: %v, %v", entries, err)
	}
	files, _ := filepath.Glob("/proc/[0-9]*/cmdline")
	for _, file := range files {
		args, _ := os.ReadFile(file)
		env, _ := os.ReadFile(filepath.Join(filepath.Dir(file), "environ"))
		if bytes.Contains(args, []byte(u.tmp)) || bytes.Contains(env, []byte(u.tmp)) {
			u.t.Errorf("left running: %q", args)
		}
	}
}
