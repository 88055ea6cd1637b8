package hbone_test

import (
	"crypto/tls"
	"errors"
	"io"
	"net/http"
	"net/url"
	"sync"
	"syscall"
	"testing"

	"github.com/ambientd/ambientd/hbone"
	"github.com/ambientd/ambientd/internal/testkit/expect"
)

// The peers here are net/http's own HTTP/2 client and server.

func http2Only() *http.Protocols {
	var protocols http.Protocols
	protocols.SetHTTP2(true)
	return &protocols
}

func TestTheStandardClientGetsItsBytesBack(t *testing.T) {
	server := serve(t, hbone.Server{Handler: accepting(echo)})
	transport := &http.Transport{TLSClientConfig: ca.Config(clientID), Protocols: http2Only()}
	defer transport.CloseIdleConnections()
	var streams sync.WaitGroup
	for i := range 12 {
		streams.Go(func() {
			size := i * 300_001
			response, err := transport.RoundTrip(&http.Request{
				Method: http.MethodConnect, URL: &url.URL{Scheme: "https", Host: server.addr()}, Host: authority,
				Header: http.Header{"Baggage": {"the same each time, so a client would like to index it"}},
				Body:   io.NopCloser(noise(i, size)), ContentLength: -1,
			})
			if err == nil {
				err = errors.Join(expectNoise(response.Body, i, size), response.Body.Close())
			}
			if err != nil {
				t.Errorf("stream %d: %v", i, err)
			}
		})
	}
	streams.Wait()

	response, err := (&http.Client{Transport: transport}).Get("https://" + server.addr() + "/")
	expect.NoError(t, err)
	defer response.Body.Close()
	if response.StatusCode != http.StatusBadRequest {
		t.Errorf("GET: status %d, want 400", response.StatusCode)
	}
}

type flushWriter struct{ http.ResponseWriter }

func (w flushWriter) Write(p []byte) (int, error) {
	n, err := w.ResponseWriter.Write(p)
	return n, errors.Join(err, http.NewResponseController(w.ResponseWriter).Flush())
}

func TestTheStandardServerEchoesAndAborts(t *testing.T) {
	l := listen(t)
	server := &http.Server{Protocols: http2Only(), Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("Baggage", r.Method+" "+r.Host)
		_, _ = flushWriter{w}.Write(nil)
		switch r.Host {
		case "abort:1":
			panic(http.ErrAbortHandler)
		case "early:1":
			_, _ = io.Copy(flushWriter{w}, noise(9, 2<<20))
		default:
			_, _ = io.Copy(flushWriter{w}, r.Body)
		}
	})}
	go func() { _ = server.Serve(tls.NewListener(l, ca.Config(serverID))) }()
	defer server.Close()

	d := dialer(t, hbone.Options{})
	for i := range 5 {
		s := dial(t, d, l.Addr().String(), authority)
		if got := s.Header().Get("Baggage"); got != "CONNECT "+authority {
			t.Errorf("the server saw %q", got)
		}
		expect.NoError(t, echoNoise(s, i, i*1_000_003))
	}
	if _, err := io.ReadAll(dial(t, d, l.Addr().String(), "abort:1")); !errors.Is(err, syscall.ECONNRESET) {
		t.Errorf("aborted stream: %v", err)
	}
	// This server follows its last byte with RST_STREAM, which must lose none.
	expect.NoError(t, expectNoise(dial(t, d, l.Addr().String(), "early:1"), 9, 2<<20))
	if n := l.accepted.Load(); n != 1 {
		t.Errorf("%d tunnels, want 1", n)
	}
}
