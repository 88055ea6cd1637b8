package ca

import (
	"context"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/x509"
	"encoding/pem"
	"log/slog"
	"net/url"
	"strings"
	"testing"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/structpb"

	"github.com/ambientd/ambientd/internal/control/authn"
	"github.com/ambientd/ambientd/internal/mesh/caapi"
	"github.com/ambientd/ambientd/internal/mesh/pki"
	"github.com/ambientd/ambientd/internal/testkit/certificates"
	"github.com/ambientd/ambientd/internal/testkit/expect"
)

const (
	webID = "spiffe://td/ns/shop/sa/web"
	dbID  = "spiffe://td/ns/shop/sa/db"
)

var (
	quiet     = slog.New(slog.DiscardHandler)
	nodeProxy = authn.Caller{Namespace: "mesh", ServiceAccount: "proxy", Pod: "p", Node: "n1"}
	webPod    = authn.Caller{Namespace: "shop", ServiceAccount: "web", Pod: "w", Node: "n1"}
)

func csrFor(uris ...string) string {
	template := &x509.CertificateRequest{DNSNames: []string{"istiod.istio-system.svc"}}
	for _, uri := range uris {
		template.URIs = append(template.URIs, expect.Must(url.Parse(uri)))
	}
	_, csr, _ := pki.NewRequest(template)
	return string(csr)
}

func authorityOf(t *testing.T, files Files, forward Forward) *Authority {
	t.Helper()
	a := NewAuthority(func() (Files, error) { return files, nil }, forward, quiet)
	expect.NoError(t, a.Reload())
	return a
}

func request(a *Authority, caller authn.Caller, csr, wanted string, seconds int64) (*caapi.IstioCertificateResponse, error) {
	return NewService(ServiceOptions{
		Authority: a, TrustDomain: "td", NodeAccounts: []string{"mesh/proxy"}, MaxTTL: 48 * time.Hour, Log: quiet,
		Authenticate: func(context.Context) (authn.Caller, error) { return caller, nil },
		RunsOn:       func(node, namespace, account string) bool { return node+"/"+namespace+"/"+account == "n1/shop/web" },
	}).createCertificate(context.Background(), func(req *caapi.IstioCertificateRequest) error {
		req.Csr, req.ValidityDuration = csr, seconds
		req.Metadata = expect.Must(structpb.NewStruct(map[string]any{caapi.ImpersonatedIdentity: wanted}))
		return nil
	})
}

func TestWhoGetsWhichIdentity(t *testing.T) {
	a := authorityOf(t, expect.Must(NewRoot("td")), nil)
	elsewhere, unbound := nodeProxy, nodeProxy
	elsewhere.Node, unbound.Node = "n2", ""
	damaged, _ := pem.Decode([]byte(csrFor(webID)))
	damaged.Bytes[len(damaged.Bytes)-1] ^= 1
	weak := expect.Must(x509.CreateCertificateRequest(rand.Reader, &x509.CertificateRequest{}, expect.Must(ecdsa.GenerateKey(elliptic.P224(), rand.Reader))))

	for name, c := range map[string]struct {
		caller      authn.Caller
		csr, wanted string
		code        codes.Code
		reason      string
	}{
		"a pod gets its own":               {webPod, csrFor(webID), "", codes.OK, ""},
		"a request need not name it":       {webPod, csrFor(), "", codes.OK, ""},
		"a proxy gets one of its node":     {nodeProxy, csrFor(webID), webID, codes.OK, ""},
		"but not one of another node":      {elsewhere, csrFor(webID), webID, codes.PermissionDenied, "on node n2"},
		"nor one that runs nowhere":        {nodeProxy, csrFor(dbID), dbID, codes.PermissionDenied, "on node n1"},
		"nor with an unbound credential":   {unbound, csrFor(webID), webID, codes.PermissionDenied, "bound to a pod"},
		"nor in another trust domain":      {nodeProxy, csrFor(), "spiffe://other/ns/shop/sa/web", codes.PermissionDenied, "trust domain td"},
		"a pod cannot ask for another":     {webPod, csrFor(dbID), dbID, codes.PermissionDenied, "trusted-node-accounts"},
		"or name another in its request":   {webPod, csrFor(webID, dbID), "", codes.PermissionDenied, dbID},
		"an identity that is not one":      {nodeProxy, csrFor(), "web", codes.InvalidArgument, "identity"},
		"a request that is not PEM":        {webPod, "hello", "", codes.InvalidArgument, "PEM"},
		"two requests":                     {webPod, csrFor() + csrFor(), "", codes.InvalidArgument, "exactly one"},
		"a huge request":                   {webPod, strings.Repeat("x", 1<<20), "", codes.InvalidArgument, "larger"},
		"a request with a wrong signature": {webPod, string(pem.EncodeToMemory(damaged)), "", codes.InvalidArgument, "own key"},
		"a weak key":                       {webPod, string(pem.EncodeToMemory(&pem.Block{Type: damaged.Type, Bytes: weak})), "", codes.InvalidArgument, "256 bits"},
	} {
		t.Run(name, func(t *testing.T) {
			resp, err := request(a, c.caller, c.csr, c.wanted, 0)
			expect.Error(t, err, c.reason)
			if status.Code(err) != c.code {
				t.Fatalf("got %v, want %v", status.Code(err), c.code)
			}
			if err == nil {
				leaf := expect.Must(pki.ParseCertificates([]byte(resp.CertChain[0])))[0]
				if len(leaf.URIs) != 1 || leaf.URIs[0].String() != webID || len(leaf.DNSNames) > 0 || leaf.IsCA {
					t.Errorf("issued %v %v, CA %v", leaf.URIs, leaf.DNSNames, leaf.IsCA)
				}
			}
		})
	}
}

func TestLifetimeIsBoundedAndLeavesRoomToRenew(t *testing.T) {
	a := authorityOf(t, expect.Must(NewRoot("td")), nil)
	for seconds, want := range map[int64]time.Duration{-1: 24 * time.Hour, 0: 24 * time.Hour, 60: time.Minute, 1 << 62: 48 * time.Hour} {
		before := time.Now().Truncate(time.Second)
		leaf := expect.Must(pki.ParseCertificates([]byte(expect.Must(request(a, webPod, csrFor(), "", seconds)).CertChain[0])))[0]
		if issued := leaf.NotAfter.Add(-want); issued.Before(before) || issued.After(time.Now()) {
			t.Errorf("asked for %d s: expires %v, want %v from now", seconds, leaf.NotAfter, want)
		}
		if half := leaf.NotBefore.Add(leaf.NotAfter.Sub(leaf.NotBefore) / 2); half.Sub(before) < want/4 {
			t.Errorf("asked for %d s: half of its life is over at %v", seconds, half)
		}
	}
}

func TestPluggedInChainIsSentWithTheRootsLast(t *testing.T) {
	issuer := certificates.NewRoot("root").Intermediate("one").Intermediate("two")
	certManager := Files{"tls.crt": issuer.ChainPEM(), "tls.key": issuer.KeyPEM(), "ca.crt": issuer.RootPEM()}
	for _, files := range []Files{issuer.Files(), certManager} {
		chain := expect.Must(request(authorityOf(t, files, nil), webPod, csrFor(), "", 0)).CertChain
		if len(chain) != 4 || strings.Join(chain[1:], "") != string(issuer.ChainPEM()) {
			t.Errorf("got %d elements, want the leaf, two intermediates and the root", len(chain))
		}
	}
}

func TestBadFilesAreRefusedAndTheLastGoodOnesServe(t *testing.T) {
	good, other := certificates.NewRoot("root").Intermediate("issuer"), certificates.NewRoot("other")
	leaf := good.Leaf(webID, time.Now(), time.Hour)
	files := Files(good.Files())
	a := NewAuthority(func() (Files, error) { return files, nil }, nil, quiet)
	_, err := request(a, webPod, csrFor(), "", 0)
	expect.Error(t, err, "no root yet")
	expect.NoError(t, a.Reload())
	loaded, _ := a.Current()

	for want, edit := range map[string]Files{
		"does not match":   {KeyFile: other.KeyPEM()},
		"no unencrypted":   {KeyFile: nil},
		"does not chain":   {RootsFile: other.RootPEM()},
		"is not a root":    {RootsFile: nil},
		"cut short":        {CertFile: good.ChainPEM()[:100]},
		"allowed to sign":  {CertFile: leaf.ChainPEM(), KeyFile: leaf.KeyPEM()},
		"revocation list ": {CRLFile: []byte("junk")},
	} {
		files = good.Files()
		for name, data := range edit {
			files[name] = data
		}
		expect.Error(t, a.Reload(), want)
		if now, _ := a.Current(); now != loaded {
			t.Errorf("%s: the bundle was replaced", want)
		}
	}

	expect.NoError(t, a.VerifyClient(leaf.Chain))
	files = good.Files()
	files[CRLFile] = good.Revoke(leaf.Chain[0])
	expect.NoError(t, a.Reload())
	expect.Error(t, a.VerifyClient(leaf.Chain), "revoked")
}

func TestOutsideSignersAnswerIsChecked(t *testing.T) {
	trusted := certificates.NewRoot("trusted").Intermediate("issuer")
	signWith := func(issuer *certificates.Cert, edit func(*Request)) Forward {
		return func(_ context.Context, r Request) ([]*x509.Certificate, error) {
			edit(&r)
			return expect.Must(ParseBundle(issuer.Files())).Sign(r)
		}
	}
	for want, forward := range map[string]Forward{
		"":               signWith(trusted, func(r *Request) { r.TTL = time.Minute }),
		"does not chain": signWith(certificates.NewRoot("other"), func(*Request) {}),
		"another key":    signWith(trusted, func(r *Request) { r.CSR = expect.Must(ParseCSR([]byte(csrFor()))) }),
		"not [" + webID:  signWith(trusted, func(r *Request) { r.URIs = []*url.URL{expect.Must(url.Parse(dbID))} }),
	} {
		_, err := request(authorityOf(t, Files{RootsFile: trusted.RootPEM()}, forward), webPod, csrFor(), "", 0)
		expect.Error(t, err, want)
	}
}

func FuzzParseCSR(f *testing.F) {
	f.Add([]byte(csrFor(webID)))
	f.Fuzz(func(t *testing.T, text []byte) {
		if csr, err := ParseCSR(text); err == nil && csr.CheckSignature() != nil {
			t.Error("accepted a request that its key did not sign")
		}
	})
}
