package ztunnelapi

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"net"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"testing"
	"time"

	"google.golang.org/protobuf/proto"

	"github.com/ambientd/ambientd/internal/sys/nodesock"
	"github.com/ambientd/ambientd/internal/sys/rawfd"
	"github.com/ambientd/ambientd/internal/testkit/expect"
	"github.com/ambientd/ambientd/internal/testkit/leaks"
	"github.com/ambientd/ambientd/internal/testkit/nstest"
	"github.com/ambientd/ambientd/ztunnelapi/internal/zdspb"
)

const patience = time.Minute

func TestMain(m *testing.M) {
	nstest.Enter()
	leaks.Main(m)
}

// socketPath avoids t.TempDir, whose paths can be too long for a socket.
func socketPath(t *testing.T) string {
	dir, err := os.MkdirTemp("", "zds")
	expect.NoError(t, err)
	t.Cleanup(func() { os.RemoveAll(dir) })
	return filepath.Join(dir, "ztunnel.sock")
}

// background runs f until the test ends or stop is called.
func background(t *testing.T, f func(context.Context) error) (stop func()) {
	ctx, cancel := context.WithCancel(context.Background())
	done := make(chan error, 1)
	go func() { done <- f(ctx) }()
	stop = sync.OnceFunc(func() {
		cancel()
		if err := <-done; err != nil {
			t.Error(err)
		}
	})
	t.Cleanup(stop)
	return stop
}

func startServer(t *testing.T) (*Server, string) {
	path := socketPath(t)
	s := NewServer(ServerConfig{Path: path, Timeout: patience})
	background(t, s.Run)
	return s, path
}

func workload(uid string) Workload {
	return Workload{UID: uid, Name: "pod-" + uid, Namespace: "shop", ServiceAccount: "default"}
}

// newNetns returns a file to stand for a namespace: ZDS only compares and passes them.
func newNetns(t *testing.T) *os.File {
	f, err := os.CreateTemp(t.TempDir(), "netns")
	expect.NoError(t, err)
	t.Cleanup(func() { f.Close() })
	return f
}

// copiesOf counts this process's other descriptors for f.
func copiesOf(t *testing.T, f *os.File) int {
	want, err := f.Stat()
	expect.NoError(t, err)
	fds, err := filepath.Glob("/proc/self/fd/*")
	expect.NoError(t, err)
	n := -1
	for _, fd := range fds {
		if got, err := os.Stat(fd); err == nil && os.SameFile(got, want) {
			n++
		}
	}
	return n
}

// table is a Handler that remembers its pods.
type table struct {
	mu        sync.Mutex
	pods      map[string]fs.FileInfo
	refusal   error
	snapshots []map[string]bool
}

func newTable() *table { return &table{pods: map[string]fs.FileInfo{}} }

func (h *table) AddWorkload(w Workload, netns *os.File) error {
	defer netns.Close()
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.refusal != nil {
		return h.refusal
	}
	if w != workload(w.UID) {
		return fmt.Errorf("got %+v", w)
	}
	info, err := netns.Stat()
	h.pods[w.UID] = info
	return err
}

func (h *table) DeleteWorkload(uid string) {
	h.mu.Lock()
	defer h.mu.Unlock()
	delete(h.pods, uid)
}

func (h *table) RetainWorkloads(uids map[string]bool) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.snapshots = append(h.snapshots, uids)
	maps.DeleteFunc(h.pods, func(uid string, _ fs.FileInfo) bool { return !uids[uid] })
}

func (h *table) refuse(err error) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.refusal = err
}

func (h *table) uids() []string {
	h.mu.Lock()
	defer h.mu.Unlock()
	return slices.Sorted(maps.Keys(h.pods))
}

func (h *table) has(uid string) bool { return slices.Contains(h.uids(), uid) }

func (h *table) serves(uid string, netns *os.File) bool {
	h.mu.Lock()
	defer h.mu.Unlock()
	info, err := netns.Stat()
	return err == nil && os.SameFile(h.pods[uid], info)
}

type testProxy struct {
	*table
	*Client
	stop func()
}

func startProxy(t *testing.T, path string, h *table) testProxy {
	t.Helper()
	c := NewClient(ClientConfig{Path: path, Handler: h, RetryInterval: 5 * time.Millisecond})
	stop := background(t, c.Run)
	select {
	case <-c.Synced():
	case <-time.After(patience):
		t.Fatalf("the proxy is not ready: %v", c.Ready())
	}
	return testProxy{h, c, stop}
}

// rawPeer is either end of a connection, driven packet by packet.
type rawPeer struct {
	t *testing.T
	*receiver
}

func dialRaw(t *testing.T, path string) rawPeer {
	t.Helper()
	var conn *net.UnixConn
	expect.Eventually(t, "the server listens", func() bool {
		var err error
		conn, err = nodesock.Dial(network, path)
		return err == nil
	})
	return newRawPeer(t, conn)
}

func newRawPeer(t *testing.T, conn *net.UnixConn) rawPeer {
	t.Cleanup(func() { conn.Close() })
	expect.NoError(t, conn.SetDeadline(time.Now().Add(patience)))
	return rawPeer{t, &receiver{conn: conn}}
}

func (p rawPeer) send(m proto.Message) { p.t.Helper(); expect.NoError(p.t, send(p.conn, m, nil)) }
func (p rawPeer) hello()               { p.t.Helper(); p.send(&zdspb.Hello{Version: zdspb.Hello_V1}) }
func (p rawPeer) ack()                 { p.t.Helper(); p.send(ackResponse(nil)) }

func (p rawPeer) expect(want *zdspb.Request) {
	p.t.Helper()
	var got zdspb.Request
	files, err := p.receive(&got)
	expect.NoError(p.t, err)
	rawfd.CloseAll(files)
	if !proto.Equal(&got, want) || (len(files) == 1) != (want.GetAdd() != nil) {
		p.t.Fatalf("got %v with %d descriptors, want %v", &got, len(files), want)
	}
}

func (p rawPeer) expectClosed() {
	p.t.Helper()
	var got zdspb.Request
	if _, err := p.receive(&got); err == nil || errors.Is(err, os.ErrDeadlineExceeded) {
		p.t.Fatalf("the connection is open: read %v, %v", &got, err)
	}
}
