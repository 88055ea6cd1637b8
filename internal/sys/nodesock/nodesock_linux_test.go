package nodesock

import (
	"context"
	"errors"
	"io"
	"log/slog"
	"net"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"sync"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/ambientd/ambientd/internal/testkit/expect"
)

func socketPath(t *testing.T) string {
	dir, err := os.MkdirTemp("", "sock")
	expect.NoError(t, err)
	t.Cleanup(func() { os.RemoveAll(dir) })
	return filepath.Join(dir, "run", "node.sock")
}

func greeter(path, greeting string) *Server {
	return &Server{
		Network: "unix", Path: path, MaxConns: 1, Logger: slog.New(slog.DiscardHandler),
		Handle: func(_ context.Context, conn *net.UnixConn) { _, _ = io.WriteString(conn, greeting) },
	}
}

func start(t *testing.T, path, greeting string) (stop func()) {
	ctx, cancel := context.WithCancel(context.Background())
	done := make(chan error, 1)
	go func() { done <- greeter(path, greeting).Run(ctx) }()
	stop = sync.OnceFunc(func() {
		cancel()
		expect.NoError(t, <-done)
	})
	t.Cleanup(stop)
	awaitGreeting(t, path, greeting)
	return stop
}

func awaitGreeting(t *testing.T, path, want string) {
	t.Helper()
	expect.Eventually(t, "a server that greets with "+want, func() bool {
		conn, err := Dial("unix", path)
		if err != nil {
			return false
		}
		defer conn.Close()
		got, _ := io.ReadAll(conn)
		return string(got) == want
	})
}

// asNobody runs f on a thread with another effective user id. The thread is
// never unlocked, so it ends with f.
func asNobody(t *testing.T, f func()) {
	if os.Geteuid() != 0 {
		t.Skip("needs real root to act as another user")
	}
	result := make(chan unix.Errno)
	go func() {
		runtime.LockOSThread()
		const unchanged = ^uintptr(0)
		_, _, errno := unix.RawSyscall(unix.SYS_SETRESUID, unchanged, 65534, unchanged)
		if errno == 0 {
			f()
		}
		result <- errno
	}()
	if errno := <-result; errno != 0 {
		t.Skipf("needs real root to act as another user: %v", errno)
	}
}

func TestSocketIsForItsOwnerOnly(t *testing.T) {
	path := socketPath(t)
	start(t, path, "hello")
	info, err := os.Stat(path)
	expect.NoError(t, err)
	if info.Mode().Perm() != 0o600 {
		t.Fatalf("the mode is %v", info.Mode())
	}
}

func TestOtherUsersAreRefusedEvenIfTheModeAllowsThem(t *testing.T) {
	path := socketPath(t)
	start(t, path, "hello")
	dir := filepath.Dir(path)
	expect.NoError(t, errors.Join(os.Chmod(filepath.Dir(dir), 0o755), os.Chmod(dir, 0o777), os.Chmod(path, 0o666)))

	var conn net.Conn
	var listener net.Listener
	var dialErr, listenErr error
	asNobody(t, func() {
		conn, dialErr = net.Dial("unix", path)
		listener, listenErr = net.Listen("unix", path+"2")
	})
	expect.NoError(t, errors.Join(dialErr, listenErr))
	defer conn.Close()
	defer listener.Close()
	if got, _ := io.ReadAll(conn); len(got) != 0 {
		t.Errorf("another user was served %q", got)
	}
	if _, err := Dial("unix", path+"2"); !errors.Is(err, ErrForeignPeer) {
		t.Errorf("dialling another user's server: %v", err)
	}
	awaitGreeting(t, path, "hello")
}

func TestPredecessorLeavesItsSuccessorsSocket(t *testing.T) {
	path := socketPath(t)
	stopOld := start(t, path, "old")
	stopNew := start(t, path, "new")
	stopOld()
	_, err := os.Stat(path)
	expect.NoError(t, err)
	stopNew()
	if _, err := os.Stat(path); err == nil {
		t.Fatal("the last server left its socket behind")
	}
}

func TestRemovedSocketComesBack(t *testing.T) {
	path := socketPath(t)
	start(t, path, "hello")
	expect.NoError(t, os.RemoveAll(filepath.Dir(path)))
	awaitGreeting(t, path, "hello")
}

func TestUnusablePathIsExplained(t *testing.T) {
	occupied := filepath.Dir(socketPath(t))
	expect.NoError(t, os.WriteFile(occupied, []byte("data"), 0o600))
	for path, want := range map[string]string{
		occupied:                            "other than a socket",
		occupied + strings.Repeat("x", 100): "may have 107",
	} {
		if err := greeter(path, "").Run(t.Context()); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}
