package proxy

import (
	"context"
	"crypto"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net"
	"net/netip"
	"os"
	"os/exec"
	"os/signal"
	"path/filepath"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/ambientd/ambientd/hbone"
	"github.com/ambientd/ambientd/internal/mesh"
	"github.com/ambientd/ambientd/internal/mesh/xds/workload"
	"github.com/ambientd/ambientd/internal/proxy/env"
	"github.com/ambientd/ambientd/internal/proxy/identity"
	"github.com/ambientd/ambientd/internal/proxy/telemetry"
	"github.com/ambientd/ambientd/internal/sys/pace"
	"github.com/ambientd/ambientd/internal/testkit/certificates"
	"github.com/ambientd/ambientd/internal/testkit/expect"
	"github.com/ambientd/ambientd/internal/testkit/leaks"
	"github.com/ambientd/ambientd/internal/testkit/nstest"
	"github.com/ambientd/ambientd/internal/testkit/setup"
	"github.com/ambientd/ambientd/netns"
	"github.com/ambientd/ambientd/ztunnelapi"
)

// The tests here run real proxy processes for one pod, with no control plane:
// the test binary runs itself, with the mesh and the certificate built in.

const (
	patience    = time.Minute
	childMarker = "PROXY_TEST_CREDENTIALS"
	podID       = "spiffe://cluster.local/ns/shop/sa/db"
	podIP       = "10.9.0.2"
	echoAddress = podIP + ":8080"
	// The mesh also knows a pod at the peer's second address.
	remoteID = "spiffe://cluster.local/ns/shop/sa/cache"
	remoteIP = "10.9.0.3"
	// That pod is also the gateway to a service on another network.
	farIP = "10.96.0.1"
)

func TestMain(m *testing.M) {
	if dir := os.Getenv(childMarker); dir != "" {
		// The proxy itself runs in this child, so its goroutines are checked here.
		if err := errors.Join(runChild(dir), leaks.Check()); err != nil {
			fmt.Println(err)
			os.Exit(1)
		}
		return
	}
	nstest.Enter()
	leaks.Main(m)
}

type fileCertificate string

func (fileCertificate) Run(ctx context.Context, _ func()) { <-ctx.Done() }

// Fetch reads a leaf, its root and its key from one file.
func (dir fileCertificate) Fetch(_ context.Context, id string) (*identity.Certificate, error) {
	file := filepath.Join(string(dir), "pod.pem")
	pair, err := tls.LoadX509KeyPair(file, file)
	if err != nil {
		return nil, err
	}
	roots, err := x509.ParseCertificates(pair.Certificate[1])
	if err != nil {
		return nil, err
	}
	return identity.NewCertificate(id, pair.PrivateKey.(crypto.Signer), []*x509.Certificate{pair.Leaf}, roots)
}

func runChild(dir string) error {
	config, err := env.Parse(os.Environ())
	if err != nil {
		return err
	}
	logs, err := telemetry.OpenLogs(os.Stdout, config.Log)
	if err != nil {
		return err
	}
	defer logs.Close()
	p, err := New(config, logs)
	if err != nil {
		return err
	}
	if p.certs, err = identity.New(identity.Options{Source: fileCertificate(dir), Log: logs.Logger("identity")}); err != nil {
		return err
	}
	p.store.Update(func(tx *mesh.Tx) {
		for name, ip := range map[string]string{"db": podIP, "cache": remoteIP} {
			err = errors.Join(err, tx.PutWorkload("1", &workload.Workload{
				Uid: name, Name: name, Namespace: "shop", ServiceAccount: name, TunnelProtocol: workload.TunnelProtocol_HBONE,
				Addresses: [][]byte{netip.MustParseAddr(ip).AsSlice()},
			}))
		}
		err = errors.Join(err, addFarService(tx))
	})
	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGTERM)
	defer stop()
	if os.Getenv(shuffleMarker) != "" {
		// Not ctx, since tunnels must also move while the proxy drains.
		running, cancel := context.WithCancel(context.Background())
		defer cancel()
		go pace.Every(running, 2*time.Millisecond, p.shuffle)
	}
	return errors.Join(err, p.Run(ctx))
}

func addFarService(tx *mesh.Tx) error {
	address := func(ip string) *workload.NetworkAddress {
		return &workload.NetworkAddress{Address: netip.MustParseAddr(ip).AsSlice()}
	}
	return errors.Join(
		tx.PutService("1", &workload.Service{
			Name: "far", Namespace: "shop", Hostname: "far.example", SubjectAltNames: []string{remoteID}, Addresses: []*workload.NetworkAddress{address(farIP)},
			Ports: []*workload.Port{{ServicePort: 80, TargetPort: 80}, {ServicePort: 81, TargetPort: 81}},
		}),
		tx.PutWorkload("1", &workload.Workload{
			Uid: "far", Name: "far", Namespace: "shop", ServiceAccount: "cache", Network: "east", TunnelProtocol: workload.TunnelProtocol_HBONE,
			Services:       map[string]*workload.PortList{"shop/far.example": {}},
			NetworkGateway: &workload.GatewayAddress{Destination: &workload.GatewayAddress_Address{Address: address(remoteIP)}, HboneMtlsPort: 15008},
		}))
}

// node has an agent's ZDS socket, a pod with an echo server, and a remote peer.
type node struct {
	t         *testing.T
	dir       string
	ca        *certificates.Cert
	pod, peer *netns.NS
	stopAgent func()
}

func newNode(t *testing.T) *node {
	dir, err := os.MkdirTemp("", "node") // a test's own directory is too long for a socket
	expect.NoError(t, err)
	t.Cleanup(func() { os.RemoveAll(dir) })
	n := &node{t: t, dir: dir, ca: certificates.NewRoot("root"), pod: nstest.New(t), peer: nstest.New(t)}
	n.install(n.ca.Pair(podID, time.Hour))
	nstest.Veth(t, nstest.End{NS: n.pod, Name: "eth0", Addrs: []string{podIP + "/24"}},
		nstest.End{NS: n.peer, Name: "eth0", Addrs: []string{"10.9.0.1/24", remoteIP + "/24"}})

	var running sync.WaitGroup
	t.Cleanup(running.Wait)
	app := nstest.Listen(t, n.pod, ":8080")
	running.Go(func() {
		for {
			conn, err := app.Accept()
			if err != nil {
				return
			}
			running.Go(func() {
				defer conn.Close()
				defer context.AfterFunc(t.Context(), func() { conn.Close() })()
				_, _ = io.Copy(struct{ io.Writer }{conn}, struct{ io.Reader }{conn})
			})
		}
	})
	n.startAgent(func(agent *ztunnelapi.Server) {
		if err := agent.Add(t.Context(), ztunnelapi.Workload{UID: "uid", Name: "db", Namespace: "shop", ServiceAccount: "db"}, n.pod.File()); !errors.Is(err, ztunnelapi.ErrNoProxy) {
			t.Fatal(err)
		}
	})
	return n
}

func (n *node) startAgent(addPods func(*ztunnelapi.Server)) {
	agent := ztunnelapi.NewServer(ztunnelapi.ServerConfig{Path: n.path("zds.sock"), Timeout: patience, Logger: slog.New(slog.DiscardHandler)})
	addPods(agent)
	n.stopAgent = setup.Start(n.t, agent.Run)
}

func (n *node) path(name string) string { return filepath.Join(n.dir, name) }

func (n *node) install(leaf tls.Certificate) {
	cert, key := certificates.PEM(leaf)
	expect.NoError(n.t, os.WriteFile(n.path("pod.pem"), append(append(cert, n.ca.RootPEM()...), key...), 0o600))
}

// process is a proxy, in a network namespace of its own.
type process struct {
	t   *testing.T
	cmd *exec.Cmd
	ns  *netns.NS
	log string
	// exited is closed once the process has been reaped.
	exited chan struct{}
}

func (n *node) start(env ...string) *process {
	t := n.t
	log, err := os.CreateTemp(n.dir, "log")
	expect.NoError(t, err)
	defer log.Close()
	p := &process{t: t, cmd: exec.Command(os.Args[0]), ns: nstest.New(t), log: log.Name(), exited: make(chan struct{})}
	p.cmd.Stdout, p.cmd.Stderr = log, log
	p.cmd.Env = append([]string{
		childMarker + "=" + n.dir, "INPOD_UDS=" + n.path("zds.sock"), "XDS_ADDRESS=", "CA_ADDRESS=localhost:1",
		"ENABLE_ORIG_SRC=false", "UNSTABLE_ENABLE_SOCKS5=true", "ZTUNNEL_WORKER_THREADS=2", "GOMAXPROCS=4",
		"GORACE=halt_on_error=1 atexit_sleep_ms=0",
	}, env...)
	nstest.Do(t, p.ns, p.cmd.Start)
	go func() { _ = p.cmd.Wait(); close(p.exited) }()
	t.Cleanup(func() {
		p.kill()
		if state := p.cmd.ProcessState; state.Exited() && !state.Success() {
			t.Errorf("a proxy ended with %s", state)
		}
		if t.Failed() {
			t.Logf("log of proxy %d:\n%s", p.cmd.Process.Pid, p.logged())
		}
	})
	return p
}

func (p *process) kill() {
	_ = p.cmd.Process.Kill()
	<-p.exited
}

func (p *process) logged() string {
	text, _ := os.ReadFile(p.log)
	return string(text)
}

func (n *node) dialer(ns *netns.NS) *hbone.Dialer {
	config := n.ca.Config("spiffe://cluster.local/ns/shop/sa/web")
	d := &hbone.Dialer{TLS: config, Options: hbone.Options{HandshakeTimeout: patience}}
	d.DialContext = func(ctx context.Context, network, address string) (net.Conn, error) {
		return nstest.Dial(ctx, ns, network, address)
	}
	n.t.Cleanup(func() { d.Close() })
	return d
}

// tunnelled connects to the echo server through the pod's HBONE port.
func (n *node) tunnelled(d *hbone.Dialer) (net.Conn, error) {
	s, err := d.Dial(n.t.Context(), podIP+":15008", echoAddress, nil)
	if err != nil {
		return nil, err
	}
	n.t.Cleanup(func() { s.Close() })
	return s, echo(s, "hello")
}

// outbound connects from the pod to an address through SOCKS5.
func (n *node) outbound(address string) (net.Conn, error) {
	conn, err := nstest.Dial(n.t.Context(), n.pod, "tcp", "127.0.0.1:15080")
	if err != nil {
		return nil, err
	}
	n.t.Cleanup(func() { conn.Close() })
	to := netip.MustParseAddrPort(address)
	_ = conn.SetDeadline(time.Now().Add(patience))
	if _, err := conn.Write(append(append([]byte{5, 1, 0, 5, 1, 0, 1}, to.Addr().AsSlice()...), byte(to.Port()>>8), byte(to.Port()))); err != nil {
		return nil, err
	}
	if _, err := io.ReadFull(conn, make([]byte, 12)); err != nil {
		return nil, err
	}
	return conn, echo(conn, "hello")
}

// relayed connects to the echo server as plain TCP, since the mesh does not know loopback.
func (n *node) relayed() (net.Conn, error) { return n.outbound("127.0.0.1:8080") }

var errCorrupt = errors.New("the echo differs")

func echo(conn net.Conn, message string) error {
	_ = conn.SetDeadline(time.Now().Add(patience))
	if _, err := io.WriteString(conn, message); err != nil {
		return err
	}
	got := make([]byte, len(message))
	n, err := io.ReadFull(conn, got)
	if string(got[:n]) != message[:n] {
		return errCorrupt
	}
	return err
}
