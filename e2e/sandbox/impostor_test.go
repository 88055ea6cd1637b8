package sandbox_test

import (
	"context"
	"crypto"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"io"
	"net/url"
	"os"
	"path/filepath"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/ambientd/ambientd/e2e/sandbox/harness"
	"github.com/ambientd/ambientd/hbone"
	"github.com/ambientd/ambientd/internal/control/ca"
	"github.com/ambientd/ambientd/internal/mesh/pki"
	"github.com/ambientd/ambientd/internal/sandbox"
)

// testRoot is a CA that the test holds the key of.
type testRoot struct {
	cert *x509.Certificate
	key  crypto.Signer
}

func newTestRoot(t *testing.T) testRoot {
	return testRoot{}.sign(t, &x509.Certificate{
		Subject: pkix.Name{Organization: []string{"test"}}, NotAfter: time.Now().AddDate(1, 0, 0),
		IsCA: true, BasicConstraintsValid: true, KeyUsage: x509.KeyUsageCertSign,
	})
}

// sign certifies a new key. The zero testRoot makes it sign itself.
func (r testRoot) sign(t *testing.T, template *x509.Certificate) testRoot {
	key, err := pki.NewKey()
	if err != nil {
		t.Fatal(err)
	}
	if r.cert == nil {
		r = testRoot{template, key}
	}
	template.NotBefore = time.Now().Add(-48 * time.Hour)
	der, err := x509.CreateCertificate(rand.Reader, template, r.cert, key.Public(), r.key)
	if err != nil {
		t.Fatal(err)
	}
	cert, err := x509.ParseCertificate(der)
	if err != nil {
		t.Fatal(err)
	}
	return testRoot{cert, key}
}

func (r testRoot) issue(t *testing.T, trustDomain, account string, remaining time.Duration) tls.Certificate {
	leaf := r.sign(t, &x509.Certificate{
		URIs:     []*url.URL{{Scheme: "spiffe", Host: trustDomain, Path: "/ns/peers/sa/" + account}},
		NotAfter: time.Now().Add(remaining), KeyUsage: x509.KeyUsageDigitalSignature,
		ExtKeyUsage: []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth, x509.ExtKeyUsageClientAuth},
	})
	return tls.Certificate{Certificate: [][]byte{leaf.cert.Raw}, PrivateKey: leaf.key}
}

// control returns the settings that make the mesh's certificates come from r.
func (r testRoot) control(t *testing.T) sandbox.Program {
	key, err := pki.EncodeKey(r.key)
	if err != nil {
		t.Fatal(err)
	}
	dir, cert := t.TempDir(), pki.EncodeCertificates(r.cert)
	for name, content := range map[string][]byte{ca.CertFile: cert, ca.KeyFile: key, ca.ChainFile: cert, ca.RootsFile: cert} {
		if err := os.WriteFile(filepath.Join(dir, name), content, 0o600); err != nil {
			t.Fatal(err)
		}
	}
	return sandbox.Program{Args: []string{"--cacerts", dir}}
}

func TestOnlyAPeerWithTheRightCertificateGetsBytesThrough(t *testing.T) {
	t.Parallel()
	root, foreign := newTestRoot(t), newTestRoot(t)
	// Each case has a pod of its own, which claims to speak HBONE by itself.
	peers := []struct {
		pod                string
		certificate        tls.Certificate
		asClient, asServer bool
	}{
		{"genuine", root.issue(t, "cluster.local", "genuine", time.Hour), true, true},
		{"wrong-root", foreign.issue(t, "cluster.local", "wrong-root", time.Hour), false, false},
		{"wrong-account", root.issue(t, "cluster.local", "genuine", time.Hour), true, false},
		{"wrong-trust-domain", root.issue(t, "elsewhere.test", "wrong-trust-domain", time.Hour), false, false},
		{"expired", root.issue(t, "cluster.local", "expired", -time.Hour), false, false},
		{"no-certificate", tls.Certificate{}, false, false},
	}
	manifests := harness.Pod("shop/db", "node-1", harness.Ambient)
	for _, peer := range peers {
		manifests += harness.Pod("peers/"+peer.pod, "node-1", "networking.istio.io/tunnel=http")
	}
	m := harness.Up(t, harness.Options{Manifests: manifests, Control: root.control(t)})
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
