package sandbox_test

import (
	"errors"
	"fmt"
	"io"
	"net"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/ambientd/ambientd/e2e/sandbox/harness"
	"github.com/ambientd/ambientd/internal/sandbox"
	"github.com/ambientd/ambientd/internal/testkit/expect"
)

func readGreeting(m *harness.Mesh, from, address string) (greeting string, err error) {
	conn, err := m.TryDial(from, address)
	if err != nil {
		return "", err
	}
	defer conn.Close()
	_ = conn.SetDeadline(time.Now().Add(harness.Patience))
	text, err := io.ReadAll(conn)
	return string(text), err
}

// A plaintext client is left out: between it and the proxy, as without the mesh, the reset races with its connect.
func TestAGreetingArrivesAheadOfItsReset(t *testing.T) {
	const greeting, tries = "too many connections", 300
	harness.OnEachBackend(t, func(t *testing.T, backend string) {
		m := harness.Up(t, harness.Options{Manifests: insideAndOut, Backend: backend})
		for _, pod := range []string{"shop/db", "legacy/db"} {
			m.Serve(pod, echoPort, func(conn *net.TCPConn) {
				_, _ = io.WriteString(conn, greeting)
				_ = conn.SetLinger(0)
			})
		}
		for _, r := range meshRoutes[:2] {
			address := m.Addr(r.to, echoPort)
			for try := range tries {
				if got, err := readGreeting(m, r.from, address); got != greeting || !errors.Is(err, syscall.ECONNRESET) {
					t.Fatalf("%v, try %d: read %q, %v", r, try, got, err)
				}
			}
		}
	})
}

// pair is both ends of a connection.
type pair struct {
	route
	client, server *net.TCPConn
}

// connect opens a connection on a port that nothing else uses. Both ends have small buffers and no keepalive.
func (r route) connect(t *testing.T, m *harness.Mesh, port uint16) pair {
	t.Helper()
	socket := harness.Socket{ReceiveBuffer: 16 << 10}
	l, err := socket.Listen(t.Context(), m.Sandbox, r.to, "tcp", fmt.Sprint(":", port))
	expect.NoError(t, err)
	defer l.Close()
	client, err := socket.Dialer(m.Sandbox, r.from).DialContext(t.Context(), "tcp", m.Addr(r.to, port))
	expect.NoError(t, err)
	server, err := l.AcceptTCP()
	expect.NoError(t, err)
	t.Cleanup(func() { client.Close(); server.Close() })
	deadline := time.Now().Add(harness.Patience)
	expect.NoError(t, errors.Join(client.SetDeadline(deadline), server.SetDeadline(deadline)))
	return pair{r, client.(*net.TCPConn), server}
}

func connectEach(t *testing.T, m *harness.Mesh, routes []route) (pairs []pair) {
	t.Helper()
	for _, r := range routes {
		pairs = append(pairs, r.connect(t, m, slowPort))
	}
	return pairs
}

// talk sends a byte each way.
func (p pair) talk() error {
	for _, ends := range [][2]*net.TCPConn{{p.client, p.server}, {p.server, p.client}} {
		_, writeErr := ends[0].Write([]byte{1})
		_, readErr := ends[1].Read(make([]byte, 1))
		if err := errors.Join(writeErr, readErr); err != nil {
			return fmt.Errorf("%v: %w", p.route, err)
		}
	}
	return nil
}

// Conntrack's own time-outs are cut from minutes to a second.
func TestAHalfClosedConnectionOutlastsAPausedReader(t *testing.T) {
	const size = 500_000
	harness.OnEachBackend(t, func(t *testing.T, backend string) {
		m := harness.Up(t, harness.Options{Manifests: insideAndOut, Backend: backend, Proxy: sandbox.Program{Env: []string{"KEEPALIVE_ENABLED=false"}}})
		for _, pod := range []string{"shop/web", "shop/db"} {
			m.Shell(pod, "for state in close_wait fin_wait last_ack; do echo 1 >/proc/sys/net/netfilter/nf_conntrack_tcp_timeout_$state; done")
		}
		var transfers errgroup.Group
		for _, p := range connectEach(t, m, meshRoutes) {
			transfers.Go(func() error {
				_, err := io.CopyN(p.server, harness.Stream(0), size)
				return errors.Join(err, p.server.CloseWrite())
			})
			transfers.Go(func() error {
				closeErr := p.client.CloseWrite()
				time.Sleep(4 * time.Second) // The zero window is probed after 1.6 s and 3.2 s.
				if n, err := io.Copy(io.Discard, p.client); n != size || err != nil {
					return fmt.Errorf("%v: read %d bytes, %w", p.route, n, err)
				}
				return closeErr
			})
		}
		expect.NoError(t, transfers.Wait())
	})
}

// The store takes longer than a CNI DEL otherwise may.
func TestAJobsUploadArrivesAlthoughItsPodGoes(t *testing.T) {
	const size, piece = 600_000, 10_000
	harness.OnEachBackend(t, func(t *testing.T, backend string) {
		m := harness.Up(t, harness.Options{Manifests: insideAndOut, Backend: backend, Files: map[string]string{
			"jobs.yaml": harness.Pod("shop/job-1", "node-1") + harness.Pod("shop/job-2", "node-1"),
		}})
		var stores errgroup.Group
		for _, p := range connectEach(t, m, []route{{"shop/job-1", "shop/db"}, {"shop/job-2", "legacy/db"}}) {
			stores.Go(func() (err error) {
				var total, n int64
				for ; err == nil; total += n {
					time.Sleep(110 * time.Millisecond)
					n, err = io.CopyN(io.Discard, p.server, piece)
				}
				if total != size || !errors.Is(err, io.EOF) {
					return fmt.Errorf("%v: the store got %d bytes, then %w", p.route, total, err)
				}
				return nil
			})
			_, err := io.CopyN(p.client, harness.Stream(0), size)
			expect.NoError(t, errors.Join(err, p.client.SetLinger(60), p.client.Close()))
		}
		m.Remove("jobs.yaml")
		expect.NoError(t, stores.Wait())
	})
}
