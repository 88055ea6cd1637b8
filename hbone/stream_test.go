package hbone_test

import (
	"context"
	"crypto/tls"
	"errors"
	"io"
	"net/http"
	"os"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/ambientd/ambientd/hbone"
	"github.com/ambientd/ambientd/internal/testkit/certificates"
	"github.com/ambientd/ambientd/internal/testkit/expect"
)

func TestConcurrentStreamsShareATunnelAndArriveIntact(t *testing.T) {
	server := serve(t, hbone.Server{Handler: accepting(echo)})
	d := dialer(t, hbone.Options{})
	var streams sync.WaitGroup
	for i := range 40 {
		s := dial(t, d, server.addr(), authority)
		streams.Go(func() {
			if err := echoNoise(s, i, i*i*2011); err != nil {
				t.Errorf("stream %d: %v", i, err)
			}
		})
	}
	streams.Wait()
	if n := server.accepted.Load(); n != 1 {
		t.Errorf("%d tunnels, want 1", n)
	}
}

func TestAFullTunnelMakesThePoolOpenAnother(t *testing.T) {
	server := serve(t, hbone.Server{Handler: accepting(echo), Options: hbone.Options{MaxStreams: 4}})
	d := dialer(t, hbone.Options{})
	for range 10 {
		roundTrip(t, dial(t, d, server.addr(), authority), "hello")
	}
	if n := server.accepted.Load(); n != 3 {
		t.Errorf("%d tunnels for 10 streams at 4 each, want 3", n)
	}
}

func TestTheServerCanEndItsDirectionAndKeepReading(t *testing.T) {
	result := make(chan error, 1)
	server := serve(t, hbone.Server{Handler: accepting(func(s *hbone.Stream) {
		_, _ = io.WriteString(s, "first")
		_ = s.CloseWrite()
		result <- expectNoise(s, 1, 3<<20)
	})})
	s := dial(t, dialer(t, hbone.Options{}), server.addr(), authority)
	if got, err := io.ReadAll(s); err != nil || string(got) != "first" {
		t.Fatalf("read %q, %v", got, err)
	}
	_, err := io.Copy(s, noise(1, 3<<20))
	expect.NoError(t, errors.Join(err, s.Close()))
	expect.NoError(t, receive(t, result))
}

func TestAResetIsNeverACleanEnd(t *testing.T) {
	server := serve(t, hbone.Server{Handler: accepting(func(s *hbone.Stream) {
		_, _ = io.CopyN(s, s, 5)
		_, _ = s.Read(make([]byte, 1))
		_ = s.Reset()
	})})
	d := dialer(t, hbone.Options{})
	s, neighbour := dial(t, d, server.addr(), authority), dial(t, d, server.addr(), authority)
	roundTrip(t, s, "hello")
	_, _ = s.Write([]byte{1})
	if _, err := io.ReadAll(s); !errors.Is(err, syscall.ECONNRESET) {
		t.Errorf("read after a reset: %v", err)
	}
	roundTrip(t, neighbour, "hello")
}

func TestStalledStreamsHoldBackNoNeighbourAndBufferLittle(t *testing.T) {
	const stalled, size = 8, 12 << 20
	var written atomic.Int64
	server := serve(t, hbone.Server{Handler: func(r *hbone.Request) {
		if r.Authority == authority {
			accepting(echo)(r)
			return
		}
		accepting(func(s *hbone.Stream) {
			for source := noise(7, size); ; {
				n, err := io.CopyN(s, source, 32<<10)
				written.Add(n)
				if err != nil {
					return
				}
			}
		})(r)
	}})
	d := dialer(t, hbone.Options{})
	var bulk []*hbone.Stream
	for range stalled {
		bulk = append(bulk, dial(t, d, server.addr(), "bulk:1"))
	}
	small := dial(t, d, server.addr(), authority)
	for still, last := 0, int64(0); still < 200; still++ {
		roundTrip(t, small, "still here")
		if now := written.Load(); now != last {
			still, last = 0, now
		}
	}
	if n := written.Load(); n > stalled*(5<<20) {
		t.Errorf("%d bytes were taken from writers whose readers have stalled", n)
	}
	for _, s := range bulk {
		expect.NoError(t, expectNoise(s, 7, size))
	}
	if n := server.accepted.Load(); n != 1 {
		t.Errorf("%d tunnels, want 1", n)
	}
}

func TestHeadersAndRefusalsReachTheOtherEnd(t *testing.T) {
	long := strings.Repeat("x", 40<<10)
	server := serve(t, hbone.Server{Handler: func(r *hbone.Request) {
		switch r.Authority {
		case "denied:1":
			r.Refuse(http.StatusUnauthorized)
		case authority:
			if s, err := r.Accept(http.Header{"Baggage": {r.Header.Get("Baggage") + "!"}}); err == nil {
				s.Close()
			}
		}
	}})
	d := dialer(t, hbone.Options{})
	s, err := d.Dial(t.Context(), server.addr(), authority, http.Header{"Baggage": {long}})
	expect.NoError(t, err)
	defer s.Close()
	if got := s.Header().Get("Baggage"); got != long+"!" {
		t.Errorf("response header has %d bytes, want %d", len(got), len(long)+1)
	}
	if got := s.ConnectionState().PeerCertificates[0].URIs[0].String(); got != serverID {
		t.Errorf("peer = %s", got)
	}
	for target, want := range map[string]int{"denied:1": 401, "ignored:1": 503} {
		_, err := d.Dial(t.Context(), server.addr(), target, nil)
		if status, ok := errors.AsType[*hbone.StatusError](err); !ok || status.Code != want {
			t.Errorf("%s: %v, want status %d", target, err, want)
		}
	}
	if _, err := d.Dial(t.Context(), server.addr(), authority, http.Header{"Baggage": {"a\r\nb: c"}}); err == nil {
		t.Error("a header with a line break was sent")
	}
}

func TestGivingUpADialCancelsTheRequest(t *testing.T) {
	ctx, cancel := context.WithCancel(t.Context())
	cancelled := make(chan struct{})
	server := serve(t, hbone.Server{Handler: func(r *hbone.Request) {
		cancel()
		<-r.Context().Done()
		close(cancelled)
	}})
	if _, err := dialer(t, hbone.Options{}).Dial(ctx, server.addr(), authority, nil); !errors.Is(err, context.Canceled) {
		t.Errorf("Dial: %v", err)
	}
	receive(t, cancelled)
}

func TestShutdownLetsOpenStreamsFinish(t *testing.T) {
	server := serve(t, hbone.Server{Handler: accepting(echo), DrainTimeout: 2 * patience})
	d := dialer(t, hbone.Options{})
	s := dial(t, d, server.addr(), authority)
	server.shutdown()
	for {
		late, err := d.Dial(t.Context(), server.addr(), authority, nil)
		if err != nil {
			break
		}
		expect.NoError(t, errors.Join(echoNoise(late, 1, 10), late.Close()))
	}
	expect.NoError(t, echoNoise(s, 2, 1<<20))
	done := make(chan error, 1)
	go func() { done <- server.wait() }()
	expect.NoError(t, receive(t, done))
}

func TestALostTunnelResetsItsStreams(t *testing.T) {
	server := serve(t, hbone.Server{Handler: accepting(echo)})
	s := dial(t, dialer(t, hbone.Options{}), server.addr(), authority)
	server.shutdown()
	if _, err := io.ReadAll(s); err == nil || errors.Is(err, os.ErrDeadlineExceeded) {
		t.Errorf("read from a cut stream: %v", err)
	}
}

func TestPeersWithoutAGoodCertificateGetNoStream(t *testing.T) {
	stranger := certificates.NewRoot("root")
	for name, certs := range map[string][]tls.Certificate{
		"wrong root": {stranger.Pair(clientID, time.Hour)},
		"expired":    {ca.Pair(clientID, -time.Hour)},
		"none":       nil,
	} {
		t.Run(name, func(t *testing.T) {
			refuse := func(*hbone.Request) { t.Error("a request got through") }
			bad := dialer(t, hbone.Options{})
			bad.TLS.Certificates = certs
			_, err := bad.Dial(t.Context(), serve(t, hbone.Server{Handler: refuse}).addr(), authority, nil)
			if _, ok := errors.AsType[tls.AlertError](err); !ok {
				t.Errorf("as client: %v, want the server's alert", err)
			}

			config := ca.Config(serverID)
			config.Certificates = certs
			server := serve(t, hbone.Server{TLS: config, Handler: refuse})
			if _, err := dialer(t, hbone.Options{}).Dial(t.Context(), server.addr(), authority, nil); err == nil {
				t.Error("as server: it was accepted")
			}
		})
	}
}
