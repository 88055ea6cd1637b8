package sandbox_test

import (
	"bytes"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/ambientd/ambientd/e2e/sandbox/harness"
	"github.com/ambientd/ambientd/internal/testkit/expect"
)

// kubeconfigOf starts a stand-in for an API server.
func kubeconfigOf(t *testing.T, handler http.HandlerFunc) string {
	t.Helper()
	server := httptest.NewServer(handler)
	t.Cleanup(server.Close)
	path := filepath.Join(t.TempDir(), "kubeconfig")
	expect.NoError(t, os.WriteFile(path, fmt.Appendf(nil,
		"{current-context: c, contexts: [{name: c, context: {cluster: c}}], clusters: [{name: c, cluster: {server: %q}}]}", server.URL), 0o600))
	return path
}

func TestAnInterruptEndsAReadOfStandardInputAndLeavesNoFile(t *testing.T) {
	t.Parallel()
	kubeconfig := kubeconfigOf(t, http.NotFound)
	for _, args := range []string{"explain -f - web db", "explain -f /dev/stdin web db", "upgrade -f -"} {
		scratch := t.TempDir()
		cmd := harness.Ambientctl(t, "", append(strings.Fields(args), "--kubeconfig", kubeconfig)...)
		cmd.Env = append(cmd.Env, "TMPDIR="+scratch)
		stdin, err := cmd.StdinPipe()
		expect.NoError(t, err)
		expect.NoError(t, cmd.Start())
		// This is more than a pipe holds, so the program is reading by the time the write returns.
		_, err = stdin.Write(bytes.Repeat([]byte("#\n"), 1<<20))
		expect.NoError(t, err)
		expect.NoError(t, cmd.Process.Signal(os.Interrupt))
		if err := cmd.Wait(); cmd.ProcessState.ExitCode() != 130 {
			t.Errorf("%s ended with %v", args, err)
		}
		if left, err := os.ReadDir(scratch); err != nil || len(left) > 0 {
			t.Errorf("%s left %v behind: %v", args, left, err)
		}
	}
}

func TestWaitGivesUpOnAServerThatNeverAnswers(t *testing.T) {
	t.Parallel()
	kubeconfig := kubeconfigOf(t, func(_ http.ResponseWriter, r *http.Request) { <-r.Context().Done() })
	wantOutput(t, harness.Run(t, harness.Ambientctl(t, "", "wait", "svc/db", "--timeout=100ms", "--kubeconfig", kubeconfig)), 2, "gave up after 100ms")
}

func TestAnErrorCannotDriveTheTerminal(t *testing.T) {
	t.Parallel()
	dir := t.TempDir()
	expect.NoError(t, os.WriteFile(filepath.Join(dir, "a\x1b[2Jb.yaml"), []byte("a: ["), 0o600))
	wantOutput(t, harness.Run(t, harness.Ambientctl(t, dir, "explain", "-f", dir, "web", "db")), 1, "a [2Jb.yaml:1")
}
