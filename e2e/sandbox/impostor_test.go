package sandbox_test

import (
	"context"
	"crypto/tls"
	"io"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/ambientd/ambientd/e2e/sandbox/harness"
	"github.com/ambientd/ambientd/hbone"
	"github.com/ambientd/ambientd/internal/sandbox"
	"github.com/ambientd/ambientd/internal/testkit/certificates"
	"github.com/ambientd/ambientd/internal/testkit/setup"
)

func TestOnlyAPeerWithTheRightCertificateGetsBytesThrough(t *testing.T) {
	t.Parallel()
	root, foreign := certificates.NewRoot("root"), certificates.NewRoot("root")
	// Each case has a pod of its own, which claims to speak HBONE by itself.
	peers := []struct {
		pod                string
		certificate        tls.Certificate
		asClient, asServer bool
	}{
		{"genuine", root.Pair("spiffe://cluster.local/ns/peers/sa/genuine", time.Hour), true, true},
		{"wrong-root", foreign.Pair("spiffe://cluster.local/ns/peers/sa/wrong-root", time.Hour), false, false},
		{"wrong-account", root.Pair("spiffe://cluster.local/ns/peers/sa/genuine", time.Hour), true, false},
		{"wrong-trust-domain", root.Pair("spiffe://elsewhere.test/ns/peers/sa/wrong-trust-domain", time.Hour), false, false},
		{"expired", root.Pair("spiffe://cluster.local/ns/peers/sa/expired", -time.Hour), false, false},
		{"no-certificate", tls.Certificate{}, false, false},
	}
	manifests := harness.Pod("shop/db", "node-1", harness.Ambient)
	for _, peer := range peers {
		manifests += harness.Pod("peers/"+peer.pod, "node-1", "networking.istio.io/tunnel=http")
	}
	control := sandbox.Program{Args: []string{"--cacerts", setup.WriteFiles(t, t.TempDir(), root.Files())}}
	m := harness.Up(t, harness.Options{Manifests: manifests, Control: control})
	db := m.Echo("shop/db", echoPort)

	for _, peer := range peers {
		pod := "peers/" + peer.pod
		// The peer checks nothing, so any refusal is the proxy's.
		config := &tls.Config{
			InsecureSkipVerify: true, ClientAuth: tls.RequestClientCert,
			GetCertificate:       func(*tls.ClientHelloInfo) (*tls.Certificate, error) { return &peer.certificate, nil },
			GetClientCertificate: func(*tls.CertificateRequestInfo) (*tls.Certificate, error) { return &peer.certificate, nil },
		}
		t.Run(peer.pod+" as the client", func(t *testing.T) {
			m, before := m.For(t), len(db.Clients())
			dialer := &hbone.Dialer{TLS: config, DialContext: m.Sandbox.Dialer(pod).DialContext, Options: hbone.Options{HandshakeTimeout: harness.Patience}}
			defer dialer.Close()
			stream, err := dialer.Dial(t.Context(), m.Addr("shop/db", hbonePort), m.Addr("shop/db", echoPort), nil)
			if err == nil {
				defer stream.Close()
				err = harness.Exchange(stream, 1, 1000)
			}
			if reached := len(db.Clients()) > before; reached != peer.asClient || (err == nil) != peer.asClient {
				t.Errorf("reached the application: %t, with the error %v", reached, err)
			}
		})
		t.Run(peer.pod+" as the server", func(t *testing.T) {
			m := m.For(t)
			var asked atomic.Bool
			server := &hbone.Server{TLS: config, Options: hbone.Options{HandshakeTimeout: harness.Patience}, Handler: func(r *hbone.Request) {
				asked.Store(true)
				if stream, err := r.Accept(nil); err == nil {
					defer stream.Close()
					_, _ = io.Copy(stream, stream)
				}
			}}
			listener, plain := m.Listen(pod, hbonePort), m.Echo(pod, echoPort)
			var serving sync.WaitGroup
			defer serving.Wait()
			ctx, stop := context.WithCancel(t.Context())
			defer stop()
			serving.Go(func() { _ = server.Serve(ctx, listener) })

			err := m.Ping("shop/db", m.Addr(pod, echoPort))
			if asked.Load() != peer.asServer || (err == nil) != peer.asServer {
				t.Errorf("got a request: %t, and the client the error %v", asked.Load(), err)
			}
			if len(plain.Clients()) > 0 {
				t.Error("the proxy fell back to plain TCP")
			}
		})
	}
}
