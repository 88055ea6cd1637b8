package pki_test

import (
	"bytes"
	"crypto/x509"
	"encoding/pem"
	"slices"
	"testing"
	"time"

	"github.com/ambientd/ambientd/internal/mesh/pki"
	"github.com/ambientd/ambientd/internal/testkit/certificates"
	"github.com/ambientd/ambientd/internal/testkit/expect"
)

func TestHalfWrittenBundleIsAnError(t *testing.T) {
	bundle := slices.Concat(certificates.NewRoot("a").RootPEM(), certificates.NewRoot("b").RootPEM())
	windows := append([]byte("\ufeff"), bytes.ReplaceAll(bundle, []byte("\n"), []byte("\r\n"))...)
	if certs, err := pki.ParseCertificates(windows); len(certs) != 2 {
		t.Fatalf("got %d certificates, %v", len(certs), err)
	}
	_, err := pki.ParseCertificates(bundle[:len(bundle)-80])
	expect.Error(t, err, "cut short")
}

func TestOnlyMeshIdentitiesParse(t *testing.T) {
	for _, bad := range []string{
		"", "https://td/ns/a/sa/b", "spiffe://td/ns/a", "spiffe://td/ns/a/sa/b/c", "spiffe://td/ns//sa/b",
		"spiffe://td/sa/a/ns/b", "spiffe://td/ns/a/sa/b?x", "spiffe://u@td/ns/a/sa/b", "spiffe://td/ns/../sa/b", "spiffe://td/ns/a%2Fb/sa/b",
	} {
		if id, err := pki.ParseID(bad); err == nil {
			t.Errorf("%q parsed as %v", bad, id)
		}
	}
}

func TestRevocationAppliesToOneIssuersKey(t *testing.T) {
	ours, namesake := certificates.NewRoot("same name"), certificates.NewRoot("same name")
	leaf := ours.Leaf("spiffe://td/ns/a/sa/b", time.Now(), time.Hour)
	block, _ := pem.Decode(ours.Revoke(leaf.Chain[0]))
	if !expect.Must(pki.ParseRevocations(block.Bytes)).Any(pki.Serials(leaf.Chain)) {
		t.Error("the issuer's DER list did not revoke the leaf")
	}
	if expect.Must(pki.ParseRevocations(namesake.Revoke(leaf.Chain[0]))).Any(pki.Serials(leaf.Chain)) {
		t.Error("another CA's list revoked the leaf")
	}
}

func TestGenerationIgnoresTheOrderOfRoots(t *testing.T) {
	a, b := certificates.NewRoot("a").Chain[0], certificates.NewRoot("b").Chain[0]
	both := pki.Generation(a.SubjectKeyId, []*x509.Certificate{a, b})
	if both != pki.Generation(a.SubjectKeyId, []*x509.Certificate{b, a, b}) {
		t.Error("order matters")
	}
	if both == pki.Generation(b.SubjectKeyId, []*x509.Certificate{a, b}) || both == pki.Generation(a.SubjectKeyId, []*x509.Certificate{a}) {
		t.Error("another signer, or other roots, give the same generation")
	}
}

func FuzzParseID(f *testing.F) {
	f.Add("spiffe://cluster.local/ns/shop/sa/web")
	f.Add("spiffe://td/ns/a/sa/")
	f.Fuzz(func(t *testing.T, text string) {
		if id, err := pki.ParseID(text); err == nil && (id.String() != text || id.URL().String() != text) {
			t.Errorf("%q came back as %q and %q", text, id, id.URL())
		}
	})
}

func FuzzPEM(f *testing.F) {
	root := certificates.NewRoot("a")
	f.Add(root.RootPEM())
	f.Add(root.KeyPEM())
	f.Add(root.Revoke(root.Chain[0]))
	f.Fuzz(func(t *testing.T, text []byte) {
		_, _ = pki.ParseKey(text)
		_, _ = pki.ParseRevocations(text)
		if certs, err := pki.ParseCertificates(text); err == nil {
			if again, _ := pki.ParseCertificates(pki.EncodeCertificates(certs...)); !slices.EqualFunc(certs, again, (*x509.Certificate).Equal) {
				t.Error("certificates changed when encoded again")
			}
		}
	})
}
