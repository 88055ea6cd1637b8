package sandbox_test

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/url"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"golang.org/x/net/http2"

	"github.com/ambientd/ambientd/e2e/sandbox/harness"
	"github.com/ambientd/ambientd/internal/control/ca"
	"github.com/ambientd/ambientd/internal/mesh/dump"
	"github.com/ambientd/ambientd/internal/mesh/pki"
	"github.com/ambientd/ambientd/internal/sandbox"
	"github.com/ambientd/ambientd/internal/testkit/certificates"
	"github.com/ambientd/ambientd/internal/testkit/expect"
	"github.com/ambientd/ambientd/internal/testkit/setup"
)

var certificateMesh = harness.Namespace("shop", true) + harness.Pod("shop/web", "node-1") + harness.Pod("shop/db", "node-2") +
	harness.Namespace("outside", false) + harness.Pod("outside/visitor", "node-1")

// handshakeEachTime makes a proxy open a tunnel for each connection, so that each one checks certificates.
const handshakeEachTime = "POOL_MAX_STREAMS_PER_CONNECTION=1"

// keepCalling uses one long connection and many short ones until stop, and fails the test if any of them fails.
func keepCalling(t *testing.T, m *harness.Mesh, from, address string) (stop func()) {
	held := m.Dial(from, address)
	return setup.Start(t, func(ctx context.Context) error {
		for calls := 1; ; calls++ {
			if err := errors.Join(harness.Exchange(held, 1, 64), m.Ping(from, address)); err != nil {
				return fmt.Errorf("call %d from %s: %w", calls, from, err)
			}
			select {
			case <-ctx.Done():
				return nil
			case <-time.After(25 * time.Millisecond):
			}
		}
	})
}

// dumpedCertificate returns what a proxy, ours or ztunnel, holds for an account of namespace shop.
func dumpedCertificate(t *testing.T, m *harness.Mesh, target, account string) (leaf *x509.Certificate, roots string) {
	t.Helper()
	m.Eventually("a certificate for "+account, func() error {
		var held dump.Dump
		if err := json.Unmarshal([]byte(m.Get(target, "http://127.0.0.1:15000/config_dump")), &held); err != nil {
			return err
		}
		for _, c := range held.Certificates {
			if strings.HasSuffix(c.Identity, "/ns/shop/sa/"+account) && len(c.CertChain) > 0 {
				leaf = expect.Must(pki.ParseCertificates(c.CertChain[0].PEM))[0]
				for _, root := range c.RootCerts {
					roots += root.SerialNumber + " "
				}
				return nil
			}
		}
		return fmt.Errorf("the proxy has %+v", held.Certificates)
	})
	return leaf, roots
}

// visitor signs a certificate with the CA as it is now.
func visitor(m *harness.Mesh) tls.Certificate {
	bundle := expect.Must(ca.ParseBundle(expect.Must(ca.StateDir(m.Info().ClusterState).Load())))
	key, csr, _ := pki.NewRequest(&x509.CertificateRequest{})
	id := pki.ID{TrustDomain: "cluster.local", Namespace: "outside", ServiceAccount: "visitor"}
	chain := expect.Must(bundle.Sign(ca.Request{CSR: expect.Must(ca.ParseCSR(csr)), URIs: []*url.URL{id.URL()}, TTL: time.Hour}))
	return tls.Certificate{Certificate: [][]byte{chain[0].Raw}, PrivateKey: key}
}

// visit returns nil if shop/db's proxy accepts cert, which it shows by starting HTTP/2.
func visit(m *harness.Mesh, cert tls.Certificate) error {
	conn := tls.Client(m.Dial("outside/visitor", m.Addr("shop/db", 15008)), &tls.Config{
		InsecureSkipVerify: true, NextProtos: []string{"h2"},
		GetClientCertificate: func(*tls.CertificateRequestInfo) (*tls.Certificate, error) { return &cert, nil },
	})
	defer conn.Close()
	_ = conn.SetDeadline(time.Now().Add(harness.Patience))
	if _, err := io.WriteString(conn, http2.ClientPreface); err != nil {
		return err
	}
	_, err := conn.Read(make([]byte, 1))
	return err
}

func checkRotation(t *testing.T, m *harness.Mesh, rotate func()) {
	m.Echo("shop/web", 8080)
	m.Echo("shop/db", 8080)
	old := visitor(m)
	expect.NoError(t, visit(m, old))
	stopOut, stopBack := keepCalling(t, m, "shop/web", m.Addr("shop/db", 8080)), keepCalling(t, m, "shop/db", m.Addr("shop/web", 8080))
	rotate()
	stopOut()
	stopBack()

	roots := expect.Must(pki.ParseCertificates(expect.Must(os.ReadFile(filepath.Join(m.Info().ClusterState, ca.RootsFile)))))
	for target, account := range map[string]string{"proxy/node-1": "web", "proxy/node-2": "db"} {
		leaf, held := dumpedCertificate(t, m, target, account)
		if len(roots) != 1 || held != roots[0].SerialNumber.String()+" " || leaf.CheckSignatureFrom(roots[0]) != nil {
			t.Errorf("%s trusts %s and was signed by %v, want only %v", target, held, leaf.Issuer, roots[0].Subject)
		}
	}
	expect.NoError(t, visit(m, visitor(m)))
	if visit(m, old) == nil {
		t.Error("a peer signed by the old root is still accepted")
	}
}

func TestRootRotatesUnderTrafficAndResumes(t *testing.T) {
	t.Parallel()
	m := harness.Up(t, harness.Options{Manifests: certificateMesh, Proxy: sandbox.Program{Env: []string{handshakeEachTime}}})
	checkRotation(t, m, func() {
		expect.NoError(t, m.Stop(t.Context(), sandbox.Control, ""))
		if r := m.TryCtl("ca", "rotate", "--timeout=2s"); r.Status == 0 || !strings.Contains(r.Stderr, "resume") || strings.Contains(r.Stdout, "Step 2") {
			t.Fatalf("with control down, the rotation gave %+v", r)
		}
		m.Restart(sandbox.Control, sandbox.RestartOptions{})
		if out := m.Ctl("ca", "rotate"); !strings.Contains(out, "Step 1") || !strings.Contains(out, "is rotated") {
			t.Errorf("the rotation printed:\n%s", out)
		}
	})
}

func TestRootRotationWaitsForZtunnelToRenew(t *testing.T) {
	t.Parallel()
	ztunnel := harness.Ztunnel(t)
	m := harness.Up(t, harness.Options{Manifests: certificateMesh, Proxy: sandbox.Program{Env: []string{handshakeEachTime}}})
	// Its root for control never changes, as if kubelet were slow to update the mount.
	root := string(expect.Must(os.ReadFile(filepath.Join(m.Info().ClusterState, ca.RootsFile))))
	ztunnel.Env = []string{"SECRET_TTL=20s", handshakeEachTime, "CA_ROOT_CA=" + root, "XDS_ROOT_CA=" + root}
	m.Restart(sandbox.Proxy, sandbox.RestartOptions{Node: "node-2", Kill: true, Program: &ztunnel})
	checkRotation(t, m, func() {
		if out := m.Ctl("ca", "rotate"); !strings.Contains(out, "node/node-2: the proxy has yet to renew") {
			t.Errorf("the rotation never waited for ztunnel:\n%s", out)
		}
	})
}

func TestRevokedPeerIsCutOffAndGetsANewCertificate(t *testing.T) {
	t.Parallel()
	issuer, lists := certificates.NewRoot("corporate").Intermediate("mesh"), t.TempDir()
	m := harness.Up(t, harness.Options{
		Manifests: certificateMesh + harness.Pod("shop/cache", "node-1"),
		Control:   sandbox.Program{Args: []string{"--cacerts", setup.WriteFiles(t, t.TempDir(), issuer.Files())}},
		Proxy:     sandbox.Program{Env: []string{"CRL_PATH=" + filepath.Join(lists, "crl.pem")}},
	})
	m.Echo("shop/db", 8080)
	m.Echo("shop/cache", 8080)
	held, joined := m.Dial("shop/web", m.Addr("shop/db", 8080)), m.Dial("shop/web", m.Addr("shop/cache", 8080))
	expect.NoError(t, errors.Join(harness.Exchange(held, 1, 64), harness.Exchange(joined, 1, 64)))
	guest := issuer.Leaf("spiffe://cluster.local/ns/outside/sa/visitor", time.Now().Add(-time.Minute), time.Hour)
	expect.NoError(t, visit(m, guest.TLS()))

	web, _ := dumpedCertificate(t, m, "proxy/node-1", "web")
	setup.WriteFiles(t, lists, map[string][]byte{"crl.pem": issuer.Revoke(web, guest.Chain[0])})
	m.Eventually("the open connections to close", func() error {
		if harness.Exchange(held, 1, 64) == nil || harness.Exchange(joined, 1, 64) == nil {
			return errors.New("one still works")
		}
		return nil
	})
	if visit(m, guest.TLS()) == nil {
		t.Error("a revoked certificate is accepted")
	}
	m.Eventually("a call with web's next certificate", func() error { return m.Ping("shop/web", m.Addr("shop/db", 8080)) })
}
