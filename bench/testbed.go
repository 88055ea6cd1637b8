package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"time"

	"github.com/ambientd/ambientd/internal/sandbox"
	"github.com/ambientd/ambientd/internal/sys/pace"
	"github.com/ambientd/ambientd/internal/testkit/expect"
)

const clientPod = "bench/client"

// path is the way from the client to a server pod.
type path struct {
	name, server, node string
	// offset keeps the two paths' ports apart in the client's forwarder.
	offset uint16
}

var (
	across = path{name: "across", server: "bench/far", node: "node-2", offset: 10000}
	local  = path{name: "local", server: "bench/near", node: "node-1", offset: 11000}
	paths  = []path{across, local}
	// outside leads to a pod that is never enrolled, so only the client's proxy is on the way.
	outside = path{name: "outside", server: "bench/outside", node: local.node}
)

// The ports of a server pod.
const (
	iperfPort = 5201
	echoPort  = 7000
	oncePort  = 7001
	httpPort  = 8080
)

var serverPorts = []uint16{iperfPort, echoPort, oncePort, httpPort}

// testbed is one subject in a sandbox of its own.
type testbed struct {
	subject
	options *options
	sandbox *sandbox.Sandbox
	dir     string
	trial   string // the one that is running

	servers map[path]netip.Addr
	// life ends the programs that last as long as the testbed.
	life     context.Context
	end      context.CancelFunc
	programs sync.WaitGroup

	forwarders     map[string]int // PID by pod
	stopForwarders func()
}

func newTestbed(ctx context.Context, o *options, s subject) (*testbed, error) {
	note("Starting %s.", s.name)
	dir, err := os.MkdirTemp("", "ambientd-bench-")
	if err != nil {
		return nil, err
	}
	t := &testbed{subject: s, options: o, dir: dir, servers: map[path]netip.Addr{}}
	t.life, t.end = context.WithCancel(ctx)
	if err := t.start(ctx); err != nil {
		t.close()
		return nil, err
	}
	return t, nil
}

func (t *testbed) start(ctx context.Context) (err error) {
	if err := os.Mkdir(t.manifest(""), 0o700); err != nil {
		return err
	}
	pods := t.podManifest(clientPod, local.node) + t.podManifest(local.server, local.node) +
		t.podManifest(across.server, across.node) + t.podManifest(outside.server, across.node)
	if err := os.WriteFile(t.manifest("pods.yaml"), []byte(pods), 0o600); err != nil {
		return err
	}
	t.sandbox, err = sandbox.Up(ctx, sandbox.Config{
		StateDir: filepath.Join(t.dir, "state"), Manifests: t.manifest(""), Binaries: t.options.binaries,
		Backend: t.backend, Proxy: t.proxy, Attached: true,
	})
	if err != nil {
		return err
	}
	info, err := t.sandbox.Info(ctx)
	if err != nil {
		return err
	}
	plain, _ := info.Pod(outside.server)
	t.servers[outside] = plain.IPs[0]
	for _, p := range paths {
		pod, _ := info.Pod(p.server)
		if pod.Enrolled != t.isMesh() {
			return fmt.Errorf("%s is enrolled: %t", p.server, pod.Enrolled)
		}
		t.servers[p] = pod.IPs[0]
		if _, err := t.daemon(t.life, p.server, roleCommand("serve")); err != nil {
			return err
		}
	}
	if err := t.startForwarders(); err != nil {
		return err
	}
	return t.warmUp(ctx)
}

func (t *testbed) close() {
	t.end()
	t.programs.Wait()
	var err error
	if t.sandbox != nil {
		err = t.sandbox.Down(context.Background())
	}
	if err := errors.Join(err, os.RemoveAll(t.dir)); err != nil {
		note("Clearing up after %s: %v", t.name, err)
	}
}

func (t *testbed) manifest(name string) string { return filepath.Join(t.dir, "manifests", name) }

func (t *testbed) podManifest(pod, node string) string {
	namespace, name, _ := strings.Cut(pod, "/")
	mode := "none"
	if t.isMesh() && pod != outside.server {
		mode = "ambient"
	}
	return fmt.Sprintf(`---
apiVersion: v1
kind: Pod
metadata: {namespace: %s, name: %s, labels: {app: %[2]s, istio.io/dataplane-mode: %s}}
spec: {nodeName: %s, serviceAccountName: %[2]s, containers: [{name: app, image: none}]}
`, namespace, name, mode, node)
}

// address is what the client dials to reach a port of a path's server.
func (t *testbed) address(p path, port uint16) netip.AddrPort {
	if t.forwarder != nil {
		return netip.AddrPortFrom(loopback, p.offset+port)
	}
	return netip.AddrPortFrom(t.servers[p], port)
}

var loopback = netip.MustParseAddr("127.0.0.1")

// daemon runs a program in a pod until ctx ends.
func (t *testbed) daemon(ctx context.Context, pod string, command sandbox.Command) (pid int, err error) {
	command.Stderr = os.Stderr
	running, err := t.sandbox.Start(ctx, pod, command)
	if err != nil {
		return 0, err
	}
	t.programs.Go(func() { _, _ = running.Wait() })
	return running.PID, nil
}

// dialEcho opens a connection to a path's echo server and makes one round trip.
// The connection closes when ctx ends.
func (t *testbed) dialEcho(ctx context.Context, p path) (net.Conn, error) {
	conn, err := t.sandbox.Dial(ctx, clientPod, "tcp", t.address(p, echoPort).String())
	if err != nil {
		return nil, err
	}
	context.AfterFunc(ctx, func() { conn.Close() })
	return conn, ping(conn, make([]byte, messageSize))
}

const messageSize = 64

func ping(conn net.Conn, message []byte) error {
	if _, err := conn.Write(message); err != nil {
		return err
	}
	_, err := io.ReadFull(conn, message)
	return err
}

// warmUp waits for both paths to work, so that no trial pays for a certificate
// or a first tunnel.
func (t *testbed) warmUp(ctx context.Context) error {
	for _, p := range paths {
		err := expect.Usual.Poll(ctx, "a connection to "+p.server, func(ctx context.Context) error {
			_, err := t.dialEcho(ctx, p)
			return err
		})
		if err != nil {
			return err
		}
	}
	return nil
}

// renew replaces the proxies with processes that have seen no load.
func (t *testbed) renew(ctx context.Context) (err error) {
	if t.isMesh() {
		err = t.sandbox.Restart(ctx, sandbox.Proxy, sandbox.RestartOptions{Kill: true, Program: &t.proxy})
	} else {
		t.stopForwarders()
		err = t.startForwarders()
	}
	if err != nil {
		return err
	}
	return t.warmUp(ctx)
}

// proxies returns the processes that carry a path's connections, the client's first.
func (t *testbed) proxies(ctx context.Context, p path) (processes, error) {
	if t.forwarder != nil {
		return processes{t.forwarders[clientPod], t.forwarders[p.server]}, nil
	}
	if !t.isMesh() {
		return nil, nil
	}
	info, err := t.sandbox.Info(ctx)
	if err != nil {
		return nil, err
	}
	var pids processes
	for _, node := range info.Nodes {
		if node.Name == local.node || node.Name == p.node {
			pids = append(pids, node.Proxy.PID)
		}
	}
	return pids, nil
}

func sleep(ctx context.Context, d time.Duration) error {
	if !pace.Sleep(ctx, d) {
		return ctx.Err()
	}
	return nil
}
