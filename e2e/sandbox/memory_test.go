package sandbox_test

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/ambientd/ambientd/e2e/sandbox/harness"
	"github.com/ambientd/ambientd/internal/sandbox"
	"github.com/ambientd/ambientd/internal/testkit/expect"
)

const (
	floodPort  = 8090
	heldMetric = "ambientd_proxy_buffered_bytes"
	// smallSendBuffer spares the machine where a test has hundreds of senders.
	smallSendBuffer = 16 << 10
)

func awaitLimit(m *harness.Mesh, node, limit string) {
	m.Eventually("the limit "+limit+" on "+node, func() error {
		if m.Metric(node, "ambientd_proxy_limit_reached_total", "limit="+limit) == 0 {
			return errors.New("it has not been reached")
		}
		return nil
	})
}

// serveFlood sends each client an endless stream. A sendBuffer of 0 leaves its size to the kernel.
func serveFlood(m *harness.Mesh, pod string, sendBuffer int) string {
	m.Serve(pod, floodPort, func(conn *net.TCPConn) {
		if sendBuffer > 0 {
			_ = conn.SetWriteBuffer(sendBuffer)
		}
		_, _ = io.Copy(conn, harness.Stream(0))
	})
	return m.Addr(pod, floodPort)
}

// drainFlood reads more of a flood than all buffers on its way can have held.
func drainFlood(conn net.Conn) error {
	got, want := make([]byte, 512<<10), make([]byte, 512<<10)
	_, _ = harness.Stream(0).Read(want)
	_ = conn.SetDeadline(time.Now().Add(harness.Patience))
	if _, err := io.ReadFull(conn, got); err != nil {
		return err
	}
	if !bytes.Equal(got, want) {
		return errors.New("the bytes differ")
	}
	return nil
}

var socketMemory = regexp.MustCompile(`skmem:\(r(\d+),.*?,w(\d+)`)

// pinned returns the memory of all TCP sockets in some pods, once that many senders wait for their window.
func pinned(m *harness.Mesh, stalled int, pods ...string) (total int) {
	m.Eventually("the senders to stall", func() error {
		var table string
		for _, pod := range pods {
			table += m.Shell(pod, "ss -tnmo")
		}
		before := total
		total = 0
		for _, match := range socketMemory.FindAllStringSubmatch(table, -1) {
			received, _ := strconv.Atoi(match[1])
			sending, _ := strconv.Atoi(match[2])
			total += received + sending
		}
		if waiting := strings.Count(table, "timer:(persist") + strings.Count(table, "timer:(on"); waiting < stalled || total != before {
			return fmt.Errorf("%d sockets wait, and %d bytes have become %d", waiting, before, total)
		}
		return nil
	})
	return total
}

func TestAStalledReaderPinsLittleMoreKernelMemoryThanWithoutTheMesh(t *testing.T) {
	t.Parallel()
	harness.Needs(t, "ss")
	const stalled = 20
	manifests := webAndDB + harness.Pod("shop/job", "node-1") + harness.Pod("shop/app", "node-1") + harness.Pod("shop/cache", "node-1") +
		harness.Namespace("plain", false) + harness.Pod("plain/web", "node-1") + harness.Pod("plain/db", "node-2") + harness.Pod("plain/store", "node-2")
	m := harness.Up(t, harness.Options{Manifests: manifests})
	cost := func(client, server string, hops int) int {
		address := serveFlood(m, server, 0)
		for range stalled {
			m.Dial(client, address)
		}
		return pinned(m, hops*stalled, client, server) / stalled
	}
	plain, tunnelled, relayed := cost("plain/web", "plain/db", 1), cost("shop/web", "shop/db", 2), cost("shop/job", "plain/store", 2)
	joined := cost("shop/app", "shop/cache", 2)
	t.Logf("a stalled reader pins %d bytes without the mesh, %d by tunnel, %d by relay and %d on one node", plain, tunnelled, relayed, joined)
	if max(tunnelled, relayed, joined) > 3*plain {
		t.Error("that is over three times as much")
	}
}

func TestAPodAtItsMemoryLimitKeepsItsHealthyConnectionsAndEveryByte(t *testing.T) {
	t.Parallel()
	const limit, tunnels, stalled = 8 << 20, 2, 99
	m := harness.Up(t, harness.Options{Manifests: webAndDB, Proxy: sandbox.Program{Env: []string{
		fmt.Sprint("MAX_BUFFERED_BYTES_PER_POD=", limit), "ZTUNNEL_WORKER_THREADS=1",
	}}})
	m.Echo("shop/db", echoPort)
	flood := serveFlood(m, "shop/db", smallSendBuffer)
	var healthy, readers []net.Conn
	for range tunnels {
		healthy = append(healthy, m.Dial("shop/web", m.Addr("shop/db", echoPort)))
		for range stalled {
			readers = append(readers, m.Dial("shop/web", flood))
		}
	}
	awaitLimit(m, "node-1", "buffered_bytes")
	for i, conn := range healthy {
		// That is more than a tunnel's own window.
		expect.NoError(t, harness.Exchange(conn, uint64(i), 20<<20))
	}
	if got := m.Metric("node-1", heldMetric); got == 0 || got > limit {
		t.Errorf("%v bytes wait for the readers", got)
	}
	for _, conn := range readers {
		expect.NoError(t, errors.Join(drainFlood(conn), conn.Close()))
	}
	awaitMetric(m, "node-1", heldMetric, 0, 0)
	awaitMetric(m, "node-2", heldMetric, 0, 0)
}

// memoryGroup is a cgroup below the test's own, so the limits above it still hold.
type memoryGroup string

// newMemoryGroup returns "" where the test may not make one.
func newMemoryGroup(t *testing.T, limit int) memoryGroup {
	own, err := os.ReadFile("/proc/self/cgroup")
	expect.NoError(t, err)
	mount, file, match := "/sys/fs/cgroup/memory", "memory.limit_in_bytes", regexp.MustCompile(`(?m)^\d+:memory:(.*)$`).FindSubmatch(own)
	if match == nil {
		mount, file, match = "/sys/fs/cgroup", "memory.max", regexp.MustCompile(`(?m)^0::(.*)$`).FindSubmatch(own)
	}
	if match == nil {
		return ""
	}
	dir, err := os.MkdirTemp(filepath.Join(mount, string(match[1])), "ambientd-test-")
	if err != nil {
		return ""
	}
	t.Cleanup(func() { expect.Soon(t, "the cgroup to empty", func() error { return os.Remove(dir) }) })
	if memoryGroup(dir).set(file, limit) != nil {
		return ""
	}
	// Version 1 counts sockets apart, and only once they have a limit. This one is never reached.
	_ = memoryGroup(dir).set("memory.kmem.tcp.limit_in_bytes", 16*limit)
	return memoryGroup(dir)
}

func (g memoryGroup) set(name string, value int) error {
	file, err := os.OpenFile(filepath.Join(string(g), name), os.O_WRONLY, 0)
	if err != nil {
		return err
	}
	_, err = fmt.Fprint(file, value)
	return errors.Join(err, file.Close())
}

// peak returns the most that the group has used, sockets included.
func (g memoryGroup) peak() (total int) {
	for _, name := range []string{"memory.peak", "memory.max_usage_in_bytes", "memory.kmem.tcp.max_usage_in_bytes"} {
		text, _ := os.ReadFile(filepath.Join(string(g), name))
		n, _ := strconv.Atoi(strings.TrimSpace(string(text)))
		total += n
	}
	return total
}

// proxy returns a proxy that starts in the group.
func (g memoryGroup) proxy(t *testing.T) sandbox.Program {
	script := fmt.Sprintf(`echo 0 >'%s/cgroup.procs' && exec '%s/ambient-proxy'`, g, harness.Binaries(t))
	return sandbox.Program{Path: "/bin/sh", Args: []string{"-c", script}}
}

func TestManyPodsWithStalledReadersKeepTheProxyInsideItsCgroup(t *testing.T) {
	t.Parallel()
	// The kernel's default receive buffers alone would pass the limit.
	const limit, pods, stalled = 128 << 20, 8, 140
	manifests := webAndDB
	for i := range pods {
		manifests += harness.Pod(fmt.Sprint("shop/reader-", i), "node-1") + harness.Pod(fmt.Sprint("shop/writer-", i), "node-2")
	}
	groups, proxies := map[string]memoryGroup{}, map[string]sandbox.Program{}
	for _, node := range []string{"node-1", "node-2"} {
		if g := newMemoryGroup(t, limit); g != "" {
			groups[node], proxies[node] = g, g.proxy(t)
		} else {
			t.Log("no cgroup can be made here, so the total is set by hand")
			proxies[node] = sandbox.Program{Env: []string{fmt.Sprint("MAX_BUFFERED_BYTES=", limit/2)}}
		}
	}
	m := harness.Up(t, harness.Options{Manifests: manifests, NodeProxy: proxies})
	awaitMetric(m, "node-2", "ambientd_proxy_buffered_bytes_limit", limit/2, limit/2)
	m.Echo("shop/db", echoPort)
	modest := m.Dial("shop/web", serveFlood(m, "shop/db", smallSendBuffer))

	for i := range pods {
		reader, writer := fmt.Sprint("shop/reader-", i), fmt.Sprint("shop/writer-", i)
		m.Echo(writer, echoPort)
		healthy, flood := m.Dial(reader, m.Addr(writer, echoPort)), serveFlood(m, writer, smallSendBuffer)
		for range stalled {
			m.Eventually("a connection, which an overdrawn pod is refused", func() error {
				conn, err := m.TryDial(reader, flood)
				if err == nil {
					t.Cleanup(func() { conn.Close() })
				}
				return err
			})
		}
		expect.NoError(t, errors.Join(harness.Exchange(healthy, 0, 1<<20), m.Ping("shop/web", m.Addr("shop/db", echoPort))))
	}
	awaitLimit(m, "node-2", "total_buffered_bytes")
	for node := range proxies {
		awaitMetric(m, node, heldMetric, 1, limit/2)
	}
	if err := drainFlood(modest); err != nil {
		t.Errorf("a pod with one stalled reader paid for the others: %v", err)
	}
	for node, g := range groups {
		t.Logf("the proxy of %s has used %d MiB", node, g.peak()>>20)
		if g.peak() > limit {
			t.Error("that is beyond its limit")
		}
	}
}
