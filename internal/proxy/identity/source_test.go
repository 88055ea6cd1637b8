package identity

import (
	"context"
	"errors"
	"net"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	tlsv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/transport_sockets/tls/v3"
	discoveryv3 "github.com/envoyproxy/go-control-plane/envoy/service/discovery/v3"
	secretv3 "github.com/envoyproxy/go-control-plane/envoy/service/secret/v3"
	"google.golang.org/grpc"
	"google.golang.org/protobuf/types/known/anypb"

	"github.com/ambientd/ambientd/internal/proxy/controlconn"
	"github.com/ambientd/ambientd/internal/testkit/certificates"
	"github.com/ambientd/ambientd/internal/testkit/expect"
	"github.com/ambientd/ambientd/internal/testkit/setup"
)

func filesOf(leaf *certificates.Cert) map[string][]byte {
	return map[string][]byte{keyFile: leaf.KeyPEM(), chainFile: leaf.ChainPEM(), rootsFile: leaf.RootPEM()}
}

func serves(s *Store, leaf *certificates.Cert) func() bool {
	return func() bool {
		cert := s.Lookup(webID)
		return cert != nil && cert.TLS.Leaf.Equal(leaf.Chain[0])
	}
}

func TestFilesAreFollowedAndBadOnesLeaveTheLastGoodCertificate(t *testing.T) {
	dir := t.TempDir()
	synctest.Test(t, func(t *testing.T) {
		// mount replaces the files as kubelet does for a Secret.
		mount := func(files map[string][]byte) {
			version := setup.WriteFiles(t, expect.Must(os.MkdirTemp(dir, "..v")), files)
			for name := range files {
				_ = os.Symlink(filepath.Join("..data", name), filepath.Join(dir, name))
			}
			next := filepath.Join(dir, "..next")
			expect.NoError(t, errors.Join(os.Symlink(version, next), os.Rename(next, filepath.Join(dir, "..data"))))
			time.Sleep(2 * pollInterval)
			synctest.Wait()
		}
		s := expect.Must(New(Options{CertDir: dir}))
		setup.Start(t, s.Run)
		s.Hold(webID)
		root := certificates.NewRoot("root")
		first, second := current(root.Intermediate("i"), webID), current(root, webID)
		mount(filesOf(first))
		if !serves(s, first)() || len(s.Lookup(webID).TLS.Certificate) != 2 {
			t.Fatalf("want the leaf and its intermediate without the root: %+v", s.Dump())
		}

		wrongKey, wrongRoot := filesOf(second), filesOf(second)
		wrongKey[keyFile], wrongRoot[rootsFile] = first.KeyPEM(), certificates.NewRoot("other").RootPEM()
		for want, files := range map[string]map[string][]byte{
			"does not match": wrongKey,
			"does not chain": wrongRoot,
			"wrong identity": filesOf(current(root, dbID)),
			"expired":        filesOf(root.Leaf(webID, time.Now().Add(-time.Hour), time.Minute)),
			"no such file":   {},
		} {
			mount(files)
			s.mu.RLock()
			err := s.entries[webID].err
			s.mu.RUnlock()
			expect.Error(t, err, want)
			if !serves(s, first)() {
				t.Errorf("%s: the last good certificate is gone", want)
			}
		}
		mount(filesOf(second))
		if !serves(s, second)() {
			t.Error("the new files are not served")
		}
	})
}

// sdsServer pushes what the test gives it, and passes back each answer.
type sdsServer struct {
	secretv3.UnimplementedSecretDiscoveryServiceServer
	pushes  chan *tlsv3.Secret
	answers chan string
}

func (s *sdsServer) StreamSecrets(stream secretv3.SecretDiscoveryService_StreamSecretsServer) error {
	if req, err := stream.Recv(); err != nil || strings.Join(req.ResourceNames, ",") != "default,ROOTCA" {
		return errors.New("unexpected subscription")
	}
	for {
		select {
		case <-stream.Context().Done():
			return nil
		case secret := <-s.pushes:
			_ = stream.Send(&discoveryv3.DiscoveryResponse{TypeUrl: secretType, Nonce: "n", Resources: []*anypb.Any{expect.Must(anypb.New(secret))}})
			answer, _ := stream.Recv()
			s.answers <- answer.GetErrorDetail().GetMessage()
		}
	}
}

func (s *sdsServer) push(secret *tlsv3.Secret) string {
	s.pushes <- secret
	return <-s.answers
}

func data(b []byte) *corev3.DataSource {
	return &corev3.DataSource{Specifier: &corev3.DataSource_InlineBytes{InlineBytes: b}}
}

func leafSecret(key, chain *certificates.Cert) *tlsv3.Secret {
	return &tlsv3.Secret{Name: "default", Type: &tlsv3.Secret_TlsCertificate{TlsCertificate: &tlsv3.TlsCertificate{
		PrivateKey: data(key.KeyPEM()), CertificateChain: data(chain.ChainPEM()),
	}}}
}

func rootSecret(v *tlsv3.CertificateValidationContext) *tlsv3.Secret {
	return &tlsv3.Secret{Name: "ROOTCA", Type: &tlsv3.Secret_ValidationContext{ValidationContext: v}}
}

func TestSDSSocketWinsAndIsFollowed(t *testing.T) {
	t.Chdir(t.TempDir())
	root := certificates.NewRoot("root")
	setup.WriteFiles(t, filepath.Dir(defaultSDSSocket), nil)
	setup.WriteFiles(t, defaultCertDir, filesOf(current(root, webID)))
	options := Options{CA: controlconn.Options{Address: "127.0.0.1:1"}}
	if _, ok := expect.Must(New(options)).source.(fileSource); !ok {
		t.Error("with no socket, files should win over the CA")
	}
	server := &sdsServer{pushes: make(chan *tlsv3.Secret), answers: make(chan string)}
	serve := func() (stop func()) {
		g := grpc.NewServer(grpc.WaitForHandlers(true))
		secretv3.RegisterSecretDiscoveryServiceServer(g, server)
		go g.Serve(expect.Must(net.Listen("unix", defaultSDSSocket))) //nolint:errcheck // It ends with Stop.
		t.Cleanup(g.Stop)
		return g.Stop
	}
	stop := serve()
	s := expect.Must(New(options))
	setup.Start(t, s.Run)
	s.Hold(webID)

	first, second := current(root, webID), current(certificates.NewRoot("next"), webID)
	server.push(leafSecret(first, first))
	server.push(rootSecret(&tlsv3.CertificateValidationContext{TrustedCa: data(root.RootPEM())}))
	expect.Eventually(t, "the first certificate", serves(s, first))
	if reason := server.push(leafSecret(first, second)); !strings.Contains(reason, "does not match") {
		t.Errorf("a key of another certificate was answered with %q", reason)
	}
	stop()
	if !serves(s, first)() {
		t.Error("the last good certificate is gone")
	}

	serve()
	spire := &tlsv3.SPIFFECertValidatorConfig{TrustDomains: []*tlsv3.SPIFFECertValidatorConfig_TrustDomain{{Name: "td", TrustBundle: data(second.RootPEM())}}}
	server.push(rootSecret(&tlsv3.CertificateValidationContext{CustomValidatorConfig: &corev3.TypedExtensionConfig{TypedConfig: expect.Must(anypb.New(spire))}}))
	server.push(leafSecret(second, second))
	expect.Eventually(t, "the certificate from the restarted server", serves(s, second))
}

func TestSharedProxyRefusesSourcesOfOneIdentity(t *testing.T) {
	_, err := New(Options{Shared: true, CertDir: t.TempDir()})
	expect.Error(t, err, "PROXY_MODE=dedicated")
}

func TestSavedCertificatesOfEveryFormAreRead(t *testing.T) {
	root := certificates.NewRoot("root")
	leaf := current(root, webID)
	quoted := func(pem []byte) string { return `"` + strings.ReplaceAll(string(pem), "\n", `\n`) + `"` }
	stored := func(c *certificates.Cert) map[string][]byte {
		return map[string][]byte{"identity.json": []byte(`{"id":"` + webID + `","key":` + quoted(c.KeyPEM()) + `,"chain":` + quoted(c.ChainPEM()) + `,"roots":` + quoted(c.RootPEM()) + `}`)}
	}
	for name, c := range map[string]struct {
		files  map[string][]byte
		usable bool
	}{
		"ours":              {stored(leaf), true},
		"the Istio agent's": {filesOf(leaf), true},
		"expired":           {stored(root.Leaf(webID, time.Now().Add(-time.Hour), time.Minute)), false},
		"damaged":           {map[string][]byte{"identity.json": []byte("{")}, false},
	} {
		// The missing root file stops a fetch before it dials.
		s := expect.Must(New(Options{CA: controlconn.Options{Address: "127.0.0.1:1", RootCA: "missing"}, OutputDir: setup.WriteFiles(t, t.TempDir(), c.files)}))
		presented, _ := s.Enrolled()
		_, err := s.source.Fetch(context.Background(), webID)
		if (presented != nil) != c.usable || (err == nil) != c.usable {
			t.Errorf("%s: presented: %v; fetch: %v", name, presented != nil, err)
		}
	}
}
