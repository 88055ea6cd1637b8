package sandbox_test

import (
	"context"
	"encoding/json"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"testing"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/ambientd/ambientd/ambient/status"
	"github.com/ambientd/ambientd/e2e/sandbox/harness"
	"github.com/ambientd/ambientd/internal/sandbox"
	"github.com/ambientd/ambientd/internal/sys/promtext"
)

// cleanUp runs "ambientd cleanup" on a node. An empty /proc keeps it to the sandbox's own namespaces.
func cleanUp(t *testing.T, m *harness.Mesh, node string, args ...string) ([]byte, error) {
	dir := m.Node(node).Dir
	return harness.Output(t.Context(), m.Sandbox, "node/"+node, append([]string{
		filepath.Join(harness.Binaries(t), "ambientd"), "cleanup", "--node-name", node, "--manifests", m.Dir, "--state-dir", m.Info().ClusterState,
		"--host-root", dir, "--netns-dir", filepath.Join(dir, "netns"), "--proc-dir", t.TempDir(),
		"--status-socket", filepath.Join(t.TempDir(), "none.sock"),
	}, args...)...)
}

func TestStatusShowsEachPodAndCleanupFreesTheNode(t *testing.T) {
	t.Parallel()
	binDir, confDir := t.TempDir(), t.TempDir()
	primary := `{"cniVersion":"1.0.0","name":"pods","plugins":[{"type":"ptp"}]}`
	if err := os.WriteFile(filepath.Join(confDir, "10-pods.conflist"), []byte(primary), 0o600); err != nil {
		t.Fatal(err)
	}
	installer := []string{"--install-cni=true", "--cni-bin-dir", binDir, "--cni-conf-dir", confDir}
	m := harness.Up(t, harness.Options{
		Manifests: harness.Namespace("shop", true) + harness.Pod("shop/web", "node-1") + harness.Pod("shop/db", "node-1") +
			harness.Pod("legacy/billing", "node-1"),
		Agent: sandbox.Program{Args: installer},
	})
	installed := func() int {
		binaries, _ := os.ReadDir(binDir)
		configs, _ := os.ReadDir(confDir)
		return len(binaries) + len(configs) - 1
	}
	if installed() != 2 {
		t.Fatalf("a ready agent has installed %d files, want the plugin and its configuration", installed())
	}

	ambientd, nodeDir := filepath.Join(harness.Binaries(t), "ambientd"), m.Node("node-1").Dir
	report := func(args ...string) harness.Result {
		cmd := exec.Command(ambientd, append([]string{"status", "--status-socket", "status.sock"}, args...)...)
		cmd.Dir = filepath.Join(nodeDir, "run")
		return harness.Run(t, cmd)
	}
	m.Eventually("the report has the pod in the mesh", func() error {
		var node status.Node
		result := report("-o", "json", "shop/web")
		if err := json.Unmarshal([]byte(result.Stdout), &node); err != nil {
			return fmt.Errorf("%w: %s", err, result.Stderr)
		}
		if pod := node.Pods[0]; len(node.Pods) != 1 || node.Proxies != 1 || pod.Annotation != status.Enabled ||
			pod.Rules != status.RulesCorrect || !pod.Listening || !pod.Served {
			return fmt.Errorf("%+v", node)
		}
		return nil
	})
	if table := strings.Join(strings.Fields(report().Stdout), " "); !strings.Contains(table, "legacy/billing Outside NotSelected - Absent") {
		t.Errorf("the table does not explain the pod outside the mesh: %s", table)
	}
	if result := report("shop/none"); result.Status != 1 || !strings.Contains(result.Stderr, "no pod that matches") {
		t.Errorf("an unknown pod gave %+v", result)
	}
	metrics := promtext.Parse(m.Get("node/node-1", "http://127.0.0.1:15024/metrics"))
	if got := metrics.Sum("ambientd_agent_pods", "state=Enrolled"); got != 2 {
		t.Errorf("the metrics count %v enrolled pods", got)
	}

	for _, part := range []sandbox.Part{sandbox.Agent, sandbox.Proxy} {
		if err := m.Stop(t.Context(), part, "node-1"); err != nil {
			t.Fatal(err)
		}
	}
	output, err := cleanUp(t, m, "node-1", installer...)
	if want := "Pods freed: 2. Pods handed back to istio-cni: 0. Annotations removed: 2."; err != nil || !strings.Contains(string(output), want) {
		t.Fatalf("cleanup gave %q, %v", output, err)
	}
	left, _ := filepath.Glob(filepath.Join(binDir, "*"))
	if plugin := filepath.Join(binDir, "ambient-cni"); installed() != 2 || !slices.Equal(left, []string{plugin, plugin + ".uninstalled"}) {
		t.Errorf("cleanup left %d files, among them %v; want only the plugin and its marker", installed(), left)
	}
	m.Echo("shop/db", echoPort)
	if err := m.Ping("shop/web", m.Addr("shop/db", echoPort)); err != nil {
		t.Errorf("with no agent and no proxy: %v", err)
	}
}

func TestTheMeshRunsWhereIPv6SocketsCannotBeMade(t *testing.T) {
	t.Parallel()
	self, err := os.Executable()
	if err != nil {
		t.Fatal(err)
	}
	withoutIPv6 := func(name string) sandbox.Program {
		return sandbox.Program{Path: self, Env: []string{withoutIPv6Env + "=" + filepath.Join(harness.Binaries(t), name)}}
	}
	m := harness.Up(t, harness.Options{
		Manifests: harness.Namespace("shop", true) + harness.Pod("shop/web", "node-1") + harness.Pod("shop/api", "node-1") +
			harness.Pod("shop/db", "node-2") + harness.Service("shop/db", "10.96.0.7", 80, echoPort),
		Agent: withoutIPv6("ambientd"), Proxy: withoutIPv6("ambient-proxy"),
	})
	checkCrossing(t, m, "shop/web", "shop/db", m.Echo("shop/db", echoPort), 4, inTunnel)

	resolver := net.Resolver{PreferGo: true, Dial: func(ctx context.Context, network, _ string) (net.Conn, error) {
		// Nothing listens at this address, so only the proxy can answer.
		return m.Sandbox.Dial(ctx, "shop/web", network, m.Addr("shop/db", 53))
	}}
	m.Eventually("the proxy resolves a service", func() error {
		_, err := resolver.LookupNetIP(t.Context(), "ip4", "db.shop.svc.cluster.local.")
		return err
	})

	node := m.Node("node-1")
	for _, part := range []sandbox.Process{node.Agent, node.Proxy} {
		if log := m.Log(part); strings.Count(log, "has no IPv6") != 1 {
			t.Errorf("the log does not say exactly once that there is no IPv6:\n%s", log)
		}
	}
}

func TestAKernelTrialFailsWithoutSocketDiagnostics(t *testing.T) {
	t.Parallel()
	if os.Geteuid() != 0 {
		t.Skip("the trial needs root")
	}
	self, err := os.Executable()
	if err != nil {
		t.Fatal(err)
	}
	cmd := exec.Command(self, "kernel")
	cmd.Env = []string{withoutDiagEnv + "=" + filepath.Join(harness.Binaries(t), "ambientd")}
	if got := harness.Run(t, cmd); !strings.Contains(got.Stdout, `"nftables":"the agent needs CONFIG_INET_DIAG`) {
		t.Errorf("got %+v", got)
	}
}

// Each makes the test binary run the program that it names, with some sockets refused:
// as by a kernel booted with ipv6.disable=1, or by one that has no socket diagnostics.
const (
	withoutIPv6Env = "AMBIENTD_TEST_WITHOUT_IPV6"
	withoutDiagEnv = "AMBIENTD_TEST_WITHOUT_DIAG"
)

func init() {
	const family, protocol = 0, 2
	if program := os.Getenv(withoutIPv6Env); program != "" {
		execRefusingSockets(program, family, unix.AF_INET6, unix.EAFNOSUPPORT)
	}
	if program := os.Getenv(withoutDiagEnv); program != "" {
		execRefusingSockets(program, protocol, unix.NETLINK_SOCK_DIAG, unix.EPROTONOSUPPORT)
	}
}

// execRefusingSockets becomes a program for which socket(2) fails if one of its arguments has a value.
func execRefusingSockets(program string, argument, value uint32, refusal unix.Errno) {
	const load, jumpIfEqual, verdict = unix.BPF_LD | unix.BPF_W | unix.BPF_ABS, unix.BPF_JMP | unix.BPF_JEQ, unix.BPF_RET
	const callNumber, firstArgument = 0, 16
	filter := []unix.SockFilter{
		{Code: load, K: callNumber},
		{Code: jumpIfEqual, K: unix.SYS_SOCKET, Jf: 3},
		{Code: load, K: firstArgument + 8*argument},
		{Code: jumpIfEqual, K: value, Jf: 1},
		{Code: verdict, K: unix.SECCOMP_RET_ERRNO | uint32(refusal)},
		{Code: verdict, K: unix.SECCOMP_RET_ALLOW},
	}
	runtime.LockOSThread()
	_, _, errno := unix.Syscall(unix.SYS_SECCOMP, unix.SECCOMP_SET_MODE_FILTER, 0,
		uintptr(unsafe.Pointer(&unix.SockFprog{Len: uint16(len(filter)), Filter: &filter[0]})))
	if errno != 0 {
		panic(errno)
	}
	panic(unix.Exec(program, append([]string{program}, os.Args[1:]...), os.Environ()))
}
