package harness

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"testing"

	"github.com/ambientd/ambientd/internal/sandbox"
)

// builtDir is what build made, for Main to remove.
var builtDir string

var build = sync.OnceValues(func() (dir string, err error) {
	if dir := os.Getenv("AMBIENTD_TEST_BINARIES"); dir != "" {
		return filepath.Abs(dir)
	}
	if builtDir, err = os.MkdirTemp("", "ambientd-binaries-"); err != nil {
		return "", err
	}
	// Some tests run the programs as another user.
	if err := os.Chmod(builtDir, 0o755); err != nil {
		return "", err
	}
	// These settings share the build cache with "make build", even under -race.
	cmd := exec.Command("go", "build", "-tags=grpcnotrace", "-buildvcs=false", "-ldflags=-s -w", "-o", builtDir+"/", "github.com/ambientd/ambientd/cmd/...")
	cmd.Env = append(os.Environ(), "CGO_ENABLED=0")
	if output, err := cmd.CombinedOutput(); err != nil {
		return "", fmt.Errorf("%w\n%s", err, output)
	}
	return builtDir, touchSources()
})

// touchSources makes "go test" rerun its cached results when the programs'
// source changes: it keeps track of the files that a test looks at.
func touchSources() error {
	files, err := exec.Command("go", "list", "-deps", "-f",
		`{{if and .Module .Module.Main}}{{range .GoFiles}}{{$.Dir}}/{{.}}{{"\n"}}{{end}}{{end}}`, "github.com/ambientd/ambientd/cmd/...").Output()
	for file := range strings.Lines(string(files)) {
		_, _ = os.Stat(strings.TrimSpace(file))
	}
	return err
}

// Main runs a package's tests and then removes the binaries. Call it from TestMain.
func Main(m *testing.M) {
	m.Run()
	if builtDir != "" {
		os.RemoveAll(builtDir)
	}
}

// Binaries returns the directory of the four programs. They are built once,
// unless $AMBIENTD_TEST_BINARIES names a directory that has them.
func Binaries(t testing.TB) string {
	t.Helper()
	dir, err := build()
	if err != nil {
		t.Fatalf("building the binaries: %v", err)
	}
	return dir
}

// Ztunnel returns Istio's proxy, or skips the test.
func Ztunnel(t testing.TB) sandbox.Program {
	t.Helper()
	path := os.Getenv("ZTUNNEL_BIN")
	if path == "" {
		t.Skip("ZTUNNEL_BIN is not set")
	}
	return sandbox.Program{Path: path}
}

// Ambientctl returns a command that addresses the sandbox in stateDir, and that
// is killed when the test ends.
func Ambientctl(t testing.TB, stateDir string, args ...string) *exec.Cmd {
	t.Helper()
	program := filepath.Join(Binaries(t), "ambientctl")
	ctx, cancel := context.WithTimeout(t.Context(), 2*Patience)
	t.Cleanup(cancel)
	cmd := exec.CommandContext(ctx, program, args...)
	cmd.Env = append(os.Environ(), sandbox.EnvStateDir+"="+stateDir)
	return cmd
}

// Result is how a program ended.
type Result struct {
	Stdout, Stderr string
	Status         int
}

// Run runs a command to its end. Any exit status is a result, not a failure.
func Run(t testing.TB, cmd *exec.Cmd) Result {
	t.Helper()
	var stdout, stderr bytes.Buffer
	cmd.Stdout, cmd.Stderr = &stdout, &stderr
	err := cmd.Run()
	if _, exited := errors.AsType[*exec.ExitError](err); err != nil && !exited {
		t.Fatalf("running %s: %v", cmd, err)
	}
	return Result{stdout.String(), stderr.String(), cmd.ProcessState.ExitCode()}
}

// TryCtl runs ambientctl against the mesh.
func (m *Mesh) TryCtl(args ...string) Result {
	m.t.Helper()
	return Run(m.t, Ambientctl(m.t, m.Sandbox.StateDir(), args...))
}

// Ctl runs ambientctl against the mesh, requires success and returns its stdout.
func (m *Mesh) Ctl(args ...string) string {
	m.t.Helper()
	result := m.TryCtl(args...)
	if result.Status != 0 {
		m.t.Fatalf("ambientctl %s exited with status %d:\n%s%s", strings.Join(args, " "), result.Status, result.Stdout, result.Stderr)
	}
	return result.Stdout
}
