// Package nstest runs tests on the real kernel without touching the machine: [Main] moves a test binary into
// namespaces of its own, and the other helpers build small networks there.
package nstest

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"os/signal"
	"runtime"
	"strings"
	"syscall"
	"testing"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/ambientd/ambientd/internal/sys/unshare"
)

// insideEnv marks the re-executed binary and its children. Its value tells which kind of root they are.
const (
	insideEnv  = "AMBIENTD_NSTEST"
	realRoot   = "root"
	mappedRoot = "userns"
)

// Main is the body of a TestMain. It runs the tests in new network and mount namespaces, with lo up, and for an
// ordinary user as root of a new user namespace. It does not return.
func Main(m *testing.M) {
	Enter()
	os.Exit(m.Run())
}

// Enter is Main for a TestMain that has more to do. It returns only in the process that is inside the namespaces.
func Enter() {
	if os.Getenv(insideEnv) == "" {
		os.Exit(reexec())
	}
	if err := prepare(); err != nil {
		fmt.Fprintln(os.Stderr, "nstest:", unshare.ExplainForbidden(err))
		os.Exit(1)
	}
}

// KernelBefore reports whether Linux is older than a release.
func KernelBefore(major, minor int) bool {
	var name unix.Utsname
	var a, b int
	_ = unix.Uname(&name)
	_, _ = fmt.Sscanf(unix.ByteSliceToString(name.Release[:]), "%d.%d", &a, &b)
	return a < major || a == major && b < minor
}

// RealRoot reports whether the tests have the machine's root privileges, which eBPF needs.
func RealRoot() bool { return os.Getenv(insideEnv) == realRoot }

// NeedRealRoot skips a test that cannot run in a user namespace.
func NeedRealRoot(t testing.TB) {
	t.Helper()
	if !RealRoot() {
		t.Skip("needs real root, not a user namespace")
	}
}

// NeedProgram returns the path of an outside program, and skips the test if it is not installed.
func NeedProgram(t testing.TB, name string) string {
	t.Helper()
	for _, candidate := range []string{name, "/usr/sbin/" + name, "/sbin/" + name} {
		if path, err := exec.LookPath(candidate); err == nil {
			return path
		}
	}
	t.Skipf("needs the program %s", name)
	return ""
}

func reexec() int {
	self, err := os.Executable()
	if err != nil {
		fmt.Fprintln(os.Stderr, "nstest:", err)
		return 1
	}
	cmd := exec.Command(self, os.Args[1:]...)
	cmd.Stdin, cmd.Stdout, cmd.Stderr = os.Stdin, os.Stdout, os.Stderr
	cmd.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: unix.SIGKILL}
	kind := mappedRoot
	if unshare.Privileged() && inInitialUserNamespace() {
		kind = realRoot
	}
	cmd.Env = append(os.Environ(), insideEnv+"="+kind)

	// Pdeathsig fires when the starting thread ends, so that thread must last.
	runtime.LockOSThread()
	signals := make(chan os.Signal, 1)
	signal.Notify(signals, unix.SIGINT, unix.SIGTERM, unix.SIGQUIT)
	if err := unshare.Start(cmd, unix.CLONE_NEWNET|unix.CLONE_NEWNS); err != nil {
		fmt.Fprintln(os.Stderr, "nstest: create namespaces:", err)
		return 1
	}
	go func() {
		for s := range signals {
			_ = cmd.Process.Signal(s)
		}
	}()
	err = cmd.Wait()
	if exit, ok := errors.AsType[*exec.ExitError](err); ok && exit.ExitCode() > 0 {
		return exit.ExitCode()
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, "nstest:", err)
		return 1
	}
	return 0
}

func inInitialUserNamespace() bool {
	uidMap, err := os.ReadFile("/proc/self/uid_map")
	return err != nil || strings.Join(strings.Fields(string(uidMap)), " ") == "0 0 4294967295"
}

// prepare is where AppArmor's restriction shows: it lets the namespaces be made, and then denies their use.
func prepare() error {
	if err := unix.Mount("", "/", "", unix.MS_REC|unix.MS_PRIVATE, ""); err != nil {
		return fmt.Errorf("make mounts private: %w", err)
	}
	return loUp()
}

func loUp() error {
	if err := netlink.LinkSetUp(&netlink.Device{LinkAttrs: netlink.LinkAttrs{Index: 1}}); err != nil {
		return fmt.Errorf("set lo up: %w", err)
	}
	return nil
}
