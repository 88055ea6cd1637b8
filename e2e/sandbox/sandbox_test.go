package sandbox_test

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/ambientd/ambientd/e2e/sandbox/harness"
	"github.com/ambientd/ambientd/examples"
	"github.com/ambientd/ambientd/internal/sandbox"
	"github.com/ambientd/ambientd/internal/testkit/expect"
)

func TestSandboxCommands(t *testing.T) {
	t.Parallel()
	asEachUser(t, func(t *testing.T, u *user) {
		if result := u.run("sandbox", "exec", "shop/web", "--", "true"); result.Status != 1 || !strings.Contains(result.Stderr, "no sandbox is running") {
			t.Errorf("exec before up: %+v", result)
		}
		manifests := filepath.Join(u.tmp, "examples")
		if err := os.CopyFS(manifests, examples.Files); err != nil {
			t.Fatal(err)
		}
		defer u.run("sandbox", "down")
		if table := u.mustRun("sandbox", "up", "-f", "examples/shop"); !strings.Contains(table, "10.244.2.2,fd00:10:244:2::2") {
			t.Errorf("up printed:\n%s", table)
		}
		if result := u.run("sandbox", "up", "-f", "examples/shop"); result.Status != 1 || !strings.Contains(result.Stderr, "already running") {
			t.Errorf("a second up: %+v", result)
		}
		checkExec(t, u)
		checkExecPassesSignals(t, u)
		for _, part := range []string{"agent", "proxy", "control"} {
			u.mustRun("sandbox", "restart", part)
			u.mustRun("sandbox", "restart", part, "--kill")
		}

		u.mustRun("sandbox", "exec", "shop/db", "--", "sh", "-c", "sleep 600 >/dev/null 2>&1 &")
		u.mustRun("sandbox", "down")
		u.mustRun("sandbox", "down")
		if err := os.RemoveAll(manifests); err != nil {
			t.Fatal(err)
		}
		u.checkNothingLeft()
	})
}

func checkExec(t *testing.T, u *user) {
	cmd := u.command("sandbox", "exec", "-n", "shop", "web", "--", "sh", "-c", `cat; echo "$GREETING" "$1" "$PWD" >&2; exit 7`, "sh", "\xff --flag")
	cmd.Stdin = strings.NewReader("from stdin")
	cmd.Env = append(cmd.Env, "GREETING=hello")
	if got, want := harness.Run(t, cmd), (harness.Result{Stdout: "from stdin", Stderr: "hello \xff --flag " + u.tmp + "\n", Status: 7}); got != want {
		t.Errorf("exec gave %+v, want %+v", got, want)
	}
	for _, test := range []struct {
		target  string
		command []string
		status  int
		want    string
	}{
		{"shop/web", []string{"cat", "/proc/net/fib_trie"}, 0, "10.244.1.2"},
		{"node/node-2", []string{"cat", "/proc/net/fib_trie"}, 0, "172.30.0.12"},
		{"shop/web", []string{"cat", "/etc/resolv.conf"}, 0, "search shop.svc.cluster.local"},
		{"shop/web", []string{"sh", "-c", "kill -9 $$"}, 137, ""},
		{"shop/web", []string{"no-such-program"}, 127, "no-such-program"},
		{"shop/nobody", []string{"true"}, 1, "no pod shop/nobody"},
		{"node/nowhere", []string{"true"}, 1, "no node nowhere"},
	} {
		result := u.run(append([]string{"sandbox", "exec", test.target, "--"}, test.command...)...)
		if result.Status != test.status || !strings.Contains(result.Stdout+result.Stderr, test.want) {
			t.Errorf("%q in %s gave %+v, want status %d and %q", test.command, test.target, result, test.status, test.want)
		}
	}
}

func checkExecPassesSignals(t *testing.T, u *user) {
	for _, signal := range []syscall.Signal{syscall.SIGINT, syscall.SIGTERM, syscall.SIGUSR1} {
		cmd := u.command("sandbox", "exec", "shop/web", "--", "sh", "-c", fmt.Sprintf("trap 'exit 42' %d; echo ready; while :; do sleep 0.1; done", signal))
		stdout, err := cmd.StdoutPipe()
		if err != nil {
			t.Fatal(err)
		}
		if err := cmd.Start(); err != nil {
			t.Fatal(err)
		}
		bufio.NewScanner(stdout).Scan()
		_ = cmd.Process.Signal(signal)
		if err := cmd.Wait(); cmd.ProcessState.ExitCode() != 42 {
			t.Errorf("after the signal %q: %v, want the trap's status 42", signal, err)
		}
	}
}

func TestSandboxNetwork(t *testing.T) {
	t.Parallel()
	m := harness.Up(t, harness.Options{Manifests: shopPods() + harness.Service("shop/db", "None", echoPort, echoPort) +
		strings.Replace(harness.Pod("shop/host", "node-2"), "spec:\n", "spec:\n  hostNetwork: true\n", 1)})
	m.Echo("shop/db", echoPort)
	m.Echo("node/node-2", echoPort)

	if err := m.Ping("shop/web", fmt.Sprint("db.shop.svc.cluster.local.:", echoPort)); err != nil {
		t.Errorf("reaching a headless Service by name: %v", err)
	}
	_, err := m.TryDial("shop/web", "nothing.shop.svc.cluster.local.:80")
	if dnsErr, ok := errors.AsType[*net.DNSError](err); !ok || !dnsErr.IsNotFound {
		t.Errorf("an unknown name gave %v", err)
	}
	if err := m.Ping("shop/web", m.Addr("shop/host", echoPort)); err != nil {
		t.Errorf("reaching a pod in its node's network: %v", err)
	}
	for _, nowhere := range []string{"192.0.2.1:80", "[2001:db8::1]:80"} {
		if _, err := m.TryDial("shop/web", nowhere); !errors.Is(err, syscall.ENETUNREACH) {
			t.Errorf("dialling %s gave %v, want no route", nowhere, err)
		}
	}
}

// From an enrolled pod every connect succeeds, so a client that was given an
// IPv6 address would not fall back to a server that listens only on IPv4.
func TestHeadlessServiceHasOneFamilyByDefault(t *testing.T) {
	t.Parallel()
	m := harness.Up(t, harness.Options{Manifests: harness.Namespace("shop", true) + shopPods() + harness.Service("shop/db", "None", echoPort, echoPort)})
	for _, client := range []string{"legacy/billing", "shop/web"} {
		m.Eventually("the lookup from "+client, func() error {
			ips, err := m.Sandbox.Dialer(client).Resolver.LookupNetIP(t.Context(), "ip", "db.shop.svc.cluster.local.")
			if err == nil && (len(ips) != 1 || ips[0].Unmap() != m.IP("shop/db", 4)) {
				err = fmt.Errorf("it gave %v", ips)
			}
			return err
		})
	}
}

func TestFailedProxyUpgradeLeavesTheOldProxyServing(t *testing.T) {
	t.Parallel()
	m := harness.Up(t, harness.Options{Manifests: harness.Namespace("shop", true) + shopPods()})
	db, old := m.Echo("shop/db", echoPort), m.Node("node-1").Proxy.PID

	err := m.Sandbox.Restart(t.Context(), sandbox.Proxy, sandbox.RestartOptions{Program: &sandbox.Program{Path: "false"}})
	if err == nil || m.Node("node-1").Proxy.PID != old {
		t.Fatalf("the upgrade gave %v, and the proxy went from %d to %d", err, old, m.Node("node-1").Proxy.PID)
	}
	checkCrossing(t, m, "shop/web", "shop/db", db, 4, inTunnel)

	m.Restart(sandbox.Proxy, sandbox.RestartOptions{})
	if m.Node("node-1").Proxy.PID == old {
		t.Error("the proxy was not replaced")
	}
	checkCrossing(t, m, "shop/web", "shop/db", db, 4, inTunnel)
}

func TestCrashedPartIsStartedAgain(t *testing.T) {
	t.Parallel()
	manifests := t.TempDir()
	if err := os.WriteFile(filepath.Join(manifests, "web.yaml"), []byte(harness.Pod("shop/web", "node-1")), 0o644); err != nil {
		t.Fatal(err)
	}
	// No socket address has room for this name.
	state := filepath.Join(t.TempDir(), strings.Repeat("long ", 30))
	sb, err := sandbox.Up(t.Context(), sandbox.Config{StateDir: state, Manifests: manifests, Binaries: harness.Binaries(t), Attached: true})
	if err != nil {
		t.Fatal(err)
	}
	defer sb.Down(context.Background()) //nolint:errcheck // Other tests check it.
	info, err := sb.Info(t.Context())
	if err != nil || info.Nodes[0].Proxy.PID <= 0 {
		t.Fatalf("%+v, %v", info, err)
	}
	if err := syscall.Kill(info.Nodes[0].Proxy.PID, syscall.SIGKILL); err != nil {
		t.Fatal(err)
	}
	expect.Soon(t, "a new proxy", func() error {
		if info, err := sb.Info(t.Context()); err != nil || info.Nodes[0].Proxy.Crashes != 1 {
			return fmt.Errorf("%+v, %w", info, err)
		}
		_, err := sb.Get(t.Context(), "proxy/node-1", "http://127.0.0.1:15021/healthz/ready")
		return err
	})
}
