package sandbox_test

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/ambientd/ambientd/e2e/sandbox/harness"
)

// terminal is a run of ambientctl whose output goes to a pseudo-terminal.
type terminal struct {
	t      *testing.T
	cmd    *exec.Cmd
	master *os.File
	unread string
}

func onTerminal(t *testing.T, m *harness.Mesh, variable string, args ...string) *terminal {
	t.Helper()
	fd, err := unix.Open("/dev/ptmx", unix.O_RDWR|unix.O_NOCTTY|unix.O_NONBLOCK|unix.O_CLOEXEC, 0)
	if err != nil {
		t.Fatal(err)
	}
	master := os.NewFile(uintptr(fd), "terminal")
	t.Cleanup(func() { master.Close() })
	number, numberErr := unix.IoctlGetInt(fd, unix.TIOCGPTN)
	unlockErr := unix.IoctlSetPointerInt(fd, unix.TIOCSPTLCK, 0)
	screen, err := os.OpenFile(fmt.Sprint("/dev/pts/", number), os.O_RDWR|unix.O_NOCTTY, 0)
	if err := errors.Join(numberErr, unlockErr, err); err != nil {
		t.Fatal(err)
	}
	defer screen.Close()
	cmd := harness.Ambientctl(t, m.Sandbox.StateDir(), args...)
	cmd.Env, cmd.Stdout, cmd.Stderr = append(cmd.Env, "TERM=xterm", "NO_COLOR=", variable), screen, screen
	if err := errors.Join(master.SetReadDeadline(time.Now().Add(harness.Patience)), cmd.Start()); err != nil {
		t.Fatal(err)
	}
	return &terminal{t: t, cmd: cmd, master: master}
}

// until reads up to the next occurrence of text, and returns what came before it.
func (term *terminal) until(text string) string {
	term.t.Helper()
	for buffer := make([]byte, 4096); ; {
		if before, after, found := strings.Cut(term.unread, text); found {
			term.unread = after
			return before
		}
		n, err := term.master.Read(buffer)
		if term.unread += string(buffer[:n]); err != nil {
			term.t.Fatalf("%s did not print %q: %v, after %q", term.cmd, text, err, term.unread)
		}
	}
}

func (term *terminal) wantStatus(want int) {
	term.t.Helper()
	if err := term.cmd.Wait(); term.cmd.ProcessState.ExitCode() != want {
		term.t.Errorf("%s ended with %v, want status %d", term.cmd, err, want)
	}
}

func TestTerminalsGetColourProgressAndARefreshingTop(t *testing.T) {
	t.Parallel()
	m := harness.Up(t, harness.Options{Manifests: shopWithDatabase(), Files: map[string]string{"policy.yaml": policyDocument("AuthorizationPolicy", "shop/all", "{rules: [{}]}")}})

	for variable, colour := range map[string]bool{"A=b": true, "NO_COLOR=1": false, "TERM=dumb": false} {
		explain := onTerminal(t, m, variable, "explain", "shop/web", "shop/db")
		if text := explain.until("Verdict"); strings.Contains(text, "\x1b[32mALLOW\x1b[0m") != colour || strings.Contains(text, "\x1b") != colour {
			t.Errorf("with %s: %q", variable, text)
		}
		explain.wantStatus(0)
	}
	if text := m.Ctl("explain", "shop/web", "shop/db"); strings.Contains(text, "\x1b") {
		t.Errorf("a pipe got colours: %q", text)
	}

	// A terminal's line is rewritten. A log gets whole lines.
	args := []string{"wait", "--for=delete", "ap/shop/all", "--timeout=0"}
	rewritten, logged := onTerminal(t, m, "A=b", args...), onTerminal(t, m, "TERM=dumb", args...)
	rewritten.until("waiting for AuthorizationPolicy shop/all to be deleted\r\x1b[K[")
	logged.until("waiting for AuthorizationPolicy shop/all to be deleted\r\n")
	m.Remove("policy.yaml")
	rewritten.until("\r\x1b[KAuthorizationPolicy shop/all is gone")
	rewritten.wantStatus(0)
	logged.wantStatus(0)

	m.Echo("shop/db", 7000)
	top := onTerminal(t, m, "NO_COLOR=1", "top", "-A", "--interval=100ms")
	top.until("No traffic")
	m.Dial("shop/web", m.Addr("shop/db", 7000))
	top.until("\x1b[2J")
	top.until("shop/web  shop/db      mTLS      1 ")
	if err := top.cmd.Process.Signal(os.Interrupt); err != nil {
		t.Fatal(err)
	}
	top.until("interrupted")
	top.wantStatus(130)

	for typed, want := range map[string]string{"status ": "shop/db", "enroll -n ": "legacy", "wait ": "peerauthentication", "wait svc ": "shop/db", "graph -o ": "dot", "doc": "doctor"} {
		wantOutput(t, m.TryCtl(append([]string{"__complete"}, strings.Split(typed, " ")...)...), 0, want)
	}
	wantOutput(t, m.TryCtl("completion", "bash"), 0, "__start_ambientctl")
	wantOutput(t, m.TryCtl("version"), 0, strings.Fields(m.Ctl("--version"))[2])
}
