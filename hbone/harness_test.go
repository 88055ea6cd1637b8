package hbone_test

import (
	"bytes"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/ambientd/ambientd/hbone"
	"github.com/ambientd/ambientd/internal/testkit/certificates"
	"github.com/ambientd/ambientd/internal/testkit/expect"
)

const (
	patience  = time.Minute
	clientID  = "spiffe://test/ns/a/sa/client"
	serverID  = "spiffe://test/ns/a/sa/server"
	authority = "app:80"
)

var ca = certificates.NewRoot("root")

type countingListener struct {
	net.Listener
	accepted atomic.Int32
}

func (l *countingListener) Accept() (net.Conn, error) {
	conn, err := l.Listener.Accept()
	if err == nil {
		l.accepted.Add(1)
	}
	return conn, err
}

func listen(t testing.TB) *countingListener {
	t.Helper()
	l, err := net.Listen("tcp", "127.0.0.1:0")
	expect.NoError(t, err)
	t.Cleanup(func() { l.Close() })
	return &countingListener{Listener: l}
}

type testServer struct {
	*countingListener
	errors   chan error
	shutdown context.CancelFunc
	wait     func() error
}

func (s *testServer) addr() string { return s.Addr().String() }

func serve(t testing.TB, server hbone.Server) *testServer {
	t.Helper()
	s := &testServer{countingListener: listen(t), errors: make(chan error, 16)}
	if server.TLS == nil {
		server.TLS = ca.Config(serverID)
	}
	server.OnError = func(err error) {
		select {
		case s.errors <- err:
		default:
		}
	}
	var ctx context.Context
	ctx, s.shutdown = context.WithCancel(context.Background())
	done := make(chan error, 1)
	go func() { done <- server.Serve(ctx, s.countingListener) }()
	s.wait = sync.OnceValue(func() error { return <-done })
	t.Cleanup(func() { s.shutdown(); expect.NoError(t, s.wait()) })
	return s
}

// accepting makes a handler that accepts every request.
func accepting(handle func(*hbone.Stream)) func(*hbone.Request) {
	return func(r *hbone.Request) {
		if s, err := r.Accept(nil); err == nil {
			defer s.Close()
			handle(s)
		}
	}
}

func echo(s *hbone.Stream) { _, _ = io.Copy(s, s) }

func dialer(t testing.TB, options hbone.Options) *hbone.Dialer {
	d := &hbone.Dialer{TLS: ca.Config(clientID), Options: options}
	t.Cleanup(func() { expect.NoError(t, d.Close()) })
	return d
}

func dial(t testing.TB, d *hbone.Dialer, server, target string) *hbone.Stream {
	t.Helper()
	s, err := d.Dial(t.Context(), server, target, nil)
	expect.NoError(t, err)
	t.Cleanup(func() { s.Close() })
	expect.NoError(t, s.SetDeadline(time.Now().Add(patience)))
	return s
}

func receive[T any](t *testing.T, c <-chan T) T {
	t.Helper()
	select {
	case v := <-c:
		return v
	case <-time.After(patience):
		t.Fatal("timed out")
		panic("unreachable")
	}
}

func noise(seed, size int) io.Reader {
	return io.LimitReader(rand.NewChaCha8([32]byte{byte(seed)}), int64(size))
}

// expectNoise reads r to its end, and compares it with noise(seed, size).
func expectNoise(r io.Reader, seed, size int) error {
	got, want := sha256.New(), sha256.New()
	_, _ = io.Copy(want, noise(seed, size))
	n, err := io.Copy(got, r)
	if err == nil && !bytes.Equal(got.Sum(nil), want.Sum(nil)) {
		err = fmt.Errorf("got %d bytes that differ from the %d sent", n, size)
	}
	return err
}

// echoNoise sends noise through an echoing stream.
func echoNoise(s *hbone.Stream, seed, size int) error {
	sent := make(chan error, 1)
	go func() {
		_, err := io.Copy(s, noise(seed, size))
		sent <- errors.Join(err, s.CloseWrite())
	}()
	return errors.Join(expectNoise(s, seed, size), <-sent)
}

func roundTrip(t *testing.T, s io.ReadWriter, message string) {
	t.Helper()
	_, err := io.WriteString(s, message)
	expect.NoError(t, err)
	got := make([]byte, len(message))
	_, err = io.ReadFull(s, got)
	expect.NoError(t, err)
	if string(got) != message {
		t.Fatalf("echo = %q, want %q", got, message)
	}
}
