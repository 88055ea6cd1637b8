package ambient

import (
	"context"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/ambientd/ambientd/ambient/membership"
	"github.com/ambientd/ambientd/internal/testkit/expect"
	"github.com/ambientd/ambientd/internal/testkit/leaks"
	"github.com/ambientd/ambientd/internal/testkit/nstest"
	"github.com/ambientd/ambientd/netns"
	"github.com/ambientd/ambientd/netns/redirect"
)

func TestMain(m *testing.M) {
	nstest.Enter()
	leaks.Main(m)
}

const patience = 60 * time.Second

// What a connection is greeted with, by where it ends up.
const (
	direct   = "direct"
	outbound = "proxy 15001"
	inbound  = "proxy 15006"
	proxyDNS = "proxy 15053"
	probed   = "app 169.254.7.127"
)

// testNode is a node made of namespaces, with an agent that can be stopped and
// started. Namespace "mesh" is labelled for the mesh and "plain" is not.
type testNode struct {
	t    *testing.T
	api  *fakeAPI
	args AmbientArgs
	dir  string
	host *netns.NS

	server *Server
	ready  atomic.Bool
	stop   func() error
	proxy  *testProxy
	serial atomic.Int32
}

func newNode(t *testing.T, tune ...func(*AmbientArgs)) *testNode {
	t.Helper()
	t.Parallel()
	// A socket's path is short, and t.TempDir has the test's name in it.
	dir, err := os.MkdirTemp("", "agent")
	expect.NoError(t, err)
	t.Cleanup(func() { _ = os.RemoveAll(dir) })
	n := &testNode{t: t, api: newFakeAPI(t), args: DefaultArgs(), dir: dir, host: nstest.New(t)}
	n.args.NodeName, n.args.Kubeconfig = "node", n.api.kubeconfig
	n.args.Backend, n.args.RepairInterval = redirect.NFTables, 250*time.Millisecond
	n.args.withdrawalDelay = 200 * time.Millisecond
	n.args.ZDSSocket, n.args.StatusSocket = filepath.Join(dir, "zds.sock"), filepath.Join(dir, "status.sock")
	n.args.NetnsDir, n.args.ProcDir = filepath.Join(dir, "netns"), filepath.Join(dir, "proc")
	n.args.HostNetns = nstest.Mount(t, n.host, dir)
	n.args.Logger = slog.New(slog.NewTextHandler(t.Output(), nil))
	expect.NoError(t, os.Mkdir(n.args.NetnsDir, 0o755))
	expect.NoError(t, os.Mkdir(n.args.ProcDir, 0o755))
	for _, f := range tune {
		f(&n.args)
	}

	for _, port := range []string{":9000", ":9001"} {
		go greet(nstest.Listen(t, n.host, port), func(net.Conn) string { return direct })
	}
	nstest.Do(t, n.host, func() error {
		conn, err := net.ListenPacket("udp4", ":53")
		if err == nil {
			t.Cleanup(func() { _ = conn.Close() })
			go answer(conn, direct)
		}
		return err
	})
	n.api.put("nodes", &corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: "node", Labels: map[string]string{"pool": "a"}}})
	for _, name := range []string{"mesh", "plain", "kube-system"} {
		n.api.put("namespaces", &corev1.Namespace{ObjectMeta: metav1.ObjectMeta{Name: name}})
	}
	n.label("mesh", true)
	return n
}

// runningNode is a node whose agent is ready and has a proxy.
func runningNode(t *testing.T, tune ...func(*AmbientArgs)) *testNode {
	t.Helper()
	n := newNode(t, tune...)
	n.startAll()
	return n
}

func (n *testNode) startAll() {
	n.t.Helper()
	n.start()
	n.proxy = n.startProxy()
	n.awaitProxy()
}

func (n *testNode) awaitProxy() {
	n.t.Helper()
	expect.Eventually(n.t, "a proxy has its snapshot", n.server.Dataplane.zds.Synced)
}

// launch starts the agent without waiting for it.
func (n *testNode) launch() {
	n.t.Helper()
	ctx, cancel := context.WithCancel(context.Background())
	server, err := NewServer(ctx, &n.ready, filepath.Join(n.dir, "cni.sock"), n.args)
	expect.NoError(n.t, err)
	result := make(chan error, 1)
	go func() { result <- server.Run(ctx) }()
	stop := sync.OnceValue(func() error {
		cancel()
		return <-result
	})
	n.server, n.stop = server, stop
	n.t.Cleanup(func() { _ = stop() })
}

func (n *testNode) start() {
	n.t.Helper()
	n.launch()
	expect.Eventually(n.t, "the agent has started", n.server.Handlers.hasStarted)
}

func (n *testNode) restart() {
	n.t.Helper()
	expect.NoError(n.t, n.stop())
	n.start()
}

// settle returns once the agent has seen every earlier write to the API and has reconciled each pod since.
func (n *testNode) settle() {
	n.t.Helper()
	h, name := n.server.Handlers, fmt.Sprint("marker-", n.serial.Add(1))
	n.api.put("namespaces", &corev1.Namespace{ObjectMeta: metav1.ObjectMeta{Name: name}})
	n.api.put("pods", &corev1.Pod{ObjectMeta: metav1.ObjectMeta{Namespace: name, Name: name, UID: types.UID(name)}})
	expect.Eventually(n.t, "the watches catch up", func() bool {
		_, ok := h.pods.namespaces.Get("", name)
		return ok && h.pods.record(name) != nil
	})
	n.api.remove("pods/" + name + "/" + name)
	expect.Eventually(n.t, "the marker is gone", func() bool { return h.pods.record(name) == nil })
	h.pass(n.t.Context(), h.pods.all())
}

func (n *testNode) label(namespace string, on bool) {
	value := "null"
	if on {
		value = `"ambient"`
	}
	n.api.patch("namespaces//"+namespace, fmt.Sprintf(`{"metadata":{"labels":{%q:%s}}}`, membership.ModeLabel, value))
}

func (n *testNode) get(path string) (int, string) {
	response := httptest.NewRecorder()
	n.server.httpHandler().ServeHTTP(response, httptest.NewRequest(http.MethodGet, path, nil))
	return response.Code, response.Body.String()
}

// metric returns the value of a series, written as /metrics shows it.
func (n *testNode) metric(series string) int {
	_, page := n.get("/metrics")
	for line := range strings.Lines(page) {
		if value, ok := strings.CutPrefix(strings.TrimSpace(line), series+" "); ok {
			number, err := strconv.Atoi(value)
			expect.NoError(n.t, err)
			return number
		}
	}
	return 0
}

func (n *testNode) repairs(mode RepairMode, cause cause, result string) int {
	return n.metric(fmt.Sprintf("ambientd_agent_repairs_total{cause=%q,mode=%q,result=%q}", cause, mode, result))
}
