package main

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/containernetworking/cni/libcni"
	"github.com/containernetworking/cni/pkg/invoke"
	"github.com/containernetworking/cni/pkg/types"

	"github.com/ambientd/ambientd/cniserver"
	"github.com/ambientd/ambientd/internal/sys/nodesock"
	"github.com/ambientd/ambientd/internal/testkit/expect"
	"github.com/ambientd/ambientd/internal/testkit/nstest"
)

// binDir holds the plugin, built as a release is.
var binDir string

func TestMain(m *testing.M) {
	nstest.Enter()
	var err error
	if binDir, err = os.MkdirTemp("", "cni-bin"); err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
	build := exec.Command("go", "build", "-buildvcs=false", "-ldflags=-s -w", "-o", binDir, ".")
	build.Env, build.Stderr = append(os.Environ(), "CGO_ENABLED=0"), os.Stderr
	status := 1
	if build.Run() == nil {
		status = m.Run()
	}
	os.RemoveAll(binDir)
	os.Exit(status)
}

func wantCode(t *testing.T, err error, code uint, text string) {
	t.Helper()
	if got, ok := errors.AsType[*types.Error](err); !ok || got.Code != code || !strings.Contains(got.Error(), text) {
		t.Fatalf("got %v (%#v), want CNI error %d about %q", err, got, code, text)
	}
}

// referencePlugins returns the directory of the CNI project's own plugins.
func referencePlugins(t *testing.T) string {
	for _, dir := range []string{"/usr/lib/cni", "/usr/libexec/cni", "/opt/cni/bin"} {
		if _, err := os.Stat(filepath.Join(dir, "ptp")); err == nil {
			return dir
		}
	}
	t.Skip("needs the reference CNI plugins (containernetworking-plugins)")
	return ""
}

// node is a container runtime's view of one machine.
type node struct {
	*libcni.CNIConfig
	t           *testing.T
	dir, socket string
	pods        int
}

func newNode(t *testing.T, path ...string) *node {
	dir, err := os.MkdirTemp("", "cni")
	expect.NoError(t, err)
	t.Cleanup(func() { os.RemoveAll(dir) })
	runtime := libcni.NewCNIConfigWithCacheDir(append(path, binDir), filepath.Join(dir, "cache"), &invoke.DefaultExec{RawExec: &invoke.RawExec{}})
	return &node{CNIConfig: runtime, t: t, dir: dir, socket: filepath.Join(dir, "cni.sock")}
}

// entry returns the plugin's entry. Later keys win.
func (n *node) entry(keys string) string {
	if keys != "" {
		keys = "," + keys
	}
	return fmt.Sprintf(`{"type":"ambient-cni","agent_socket":%q,"exclude_namespaces":["ambient-system"],"agent_timeout":"1m"%s}`, n.socket, keys)
}

func (n *node) network(version string, plugins ...string) *libcni.NetworkConfigList {
	list, err := libcni.NetworkConfFromBytes(fmt.Appendf(nil, `{"cniVersion":%q,"name":"pods","plugins":[%s]}`, version, strings.Join(plugins, ",")))
	expect.NoError(n.t, err)
	return list
}

// alone returns a network of the latest version with only the plugin in it.
func (n *node) alone(keys string) *libcni.NetworkConfigList { return n.network("1.1.0", n.entry(keys)) }

func (n *node) pod(namespace, name string) *libcni.RuntimeConf {
	n.pods++
	return &libcni.RuntimeConf{
		ContainerID: fmt.Sprint("container-", n.pods),
		NetNS:       nstest.Mount(n.t, nstest.New(n.t), n.dir),
		IfName:      "eth0",
		Args: [][2]string{
			{"IgnoreUnknown", "1"}, {"K8S_POD_NAMESPACE", namespace}, {"K8S_POD_NAME", name},
			{"K8S_POD_INFRA_CONTAINER_ID", "infra"}, {"K8S_POD_UID", "uid-" + name},
		},
	}
}

func (n *node) add(network *libcni.NetworkConfigList, pod *libcni.RuntimeConf) error {
	_, err := n.AddNetworkList(n.t.Context(), network, pod)
	return err
}

type call struct {
	Command string
	Sandbox cniserver.Sandbox
	Valid   []cniserver.Attachment
}

// agent is a real server whose handler records its calls.
type agent struct {
	answer func(context.Context, call) error
	stop   func()

	mu    sync.Mutex
	calls []call
	log   bytes.Buffer
}

// startAgent answers every call with nil if answer is nil.
func (n *node) startAgent(answer func(context.Context, call) error) *agent {
	a := &agent{answer: answer}
	logger := slog.New(slog.NewTextHandler(a, &slog.HandlerOptions{Level: slog.LevelDebug}))
	server := cniserver.NewServer(cniserver.ServerConfig{Path: n.socket, Handler: a, Logger: logger})
	ctx, cancel := context.WithCancel(context.Background())
	done := make(chan error, 1)
	go func() { done <- server.Run(ctx) }()
	a.stop = sync.OnceFunc(func() {
		cancel()
		expect.NoError(n.t, <-done)
	})
	n.t.Cleanup(a.stop)
	expect.Eventually(n.t, "the agent listens", func() bool {
		conn, err := nodesock.Dial("unix", n.socket)
		return err == nil && conn.Close() == nil
	})
	return a
}

func (a *agent) handle(ctx context.Context, c call) error {
	a.mu.Lock()
	a.calls = append(a.calls, c)
	a.mu.Unlock()
	if a.answer == nil {
		return nil
	}
	return a.answer(ctx, c)
}

func (a *agent) Add(ctx context.Context, s cniserver.Sandbox) error {
	return a.handle(ctx, call{Command: "ADD", Sandbox: s})
}

func (a *agent) Del(ctx context.Context, s cniserver.Sandbox) error {
	return a.handle(ctx, call{Command: "DEL", Sandbox: s})
}

func (a *agent) Check(ctx context.Context, s cniserver.Sandbox) error {
	return a.handle(ctx, call{Command: "CHECK", Sandbox: s})
}

func (a *agent) GC(ctx context.Context, network string, valid []cniserver.Attachment) error {
	return a.handle(ctx, call{Command: "GC", Sandbox: cniserver.Sandbox{Network: network}, Valid: valid})
}

func (a *agent) Status(ctx context.Context) error { return a.handle(ctx, call{Command: "STATUS"}) }

func (a *agent) Write(line []byte) (int, error) {
	a.mu.Lock()
	defer a.mu.Unlock()
	return a.log.Write(line)
}

func (a *agent) seen() []call {
	a.mu.Lock()
	defer a.mu.Unlock()
	return slices.Clone(a.calls)
}

// logged counts the lines that hold all the given texts.
func (a *agent) logged(texts ...string) (n int) {
	a.mu.Lock()
	defer a.mu.Unlock()
	for line := range strings.Lines(a.log.String()) {
		if !slices.ContainsFunc(texts, func(text string) bool { return !strings.Contains(line, text) }) {
			n++
		}
	}
	return n
}

func hang(ctx context.Context, _ call) error {
	<-ctx.Done()
	return fmt.Errorf("waiting for a proxy: %w", ctx.Err())
}
