// Package testcert makes throw-away certificates for tests and examples.
package testcert

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"net"
	"net/url"
	"time"
)

// Authority is a root that signs leaves. Its methods panic on failure.
type Authority struct {
	root tls.Certificate
	Pool *x509.CertPool
}

// New makes a root that lasts a day.
func New() *Authority {
	root := sign(&x509.Certificate{
		Subject: pkix.Name{CommonName: "test root"}, NotAfter: time.Now().Add(24 * time.Hour),
		IsCA: true, BasicConstraintsValid: true, KeyUsage: x509.KeyUsageCertSign,
	}, nil)
	a := &Authority{root: root, Pool: x509.NewCertPool()}
	a.Pool.AddCert(root.Leaf)
	return a
}

// Issue signs a leaf for the SPIFFE id and for 127.0.0.1. With a negative
// lifetime it has expired.
func (a *Authority) Issue(id string, lifetime time.Duration) tls.Certificate {
	return sign(&x509.Certificate{
		URIs: []*url.URL{must(url.Parse(id))}, IPAddresses: []net.IP{net.IPv4(127, 0, 0, 1)},
		NotAfter: time.Now().Add(lifetime), KeyUsage: x509.KeyUsageDigitalSignature,
		ExtKeyUsage: []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth, x509.ExtKeyUsageClientAuth},
	}, &a.root)
}

// Config returns mutual TLS settings, for a client or a server with that id.
func (a *Authority) Config(id string) *tls.Config {
	return &tls.Config{
		Certificates: []tls.Certificate{a.Issue(id, time.Hour)},
		RootCAs:      a.Pool, ServerName: "127.0.0.1",
		ClientCAs: a.Pool, ClientAuth: tls.RequireAndVerifyClientCert,
		NextProtos: []string{"h2"},
	}
}

// RootPEM returns the root certificate.
func (a *Authority) RootPEM() []byte {
	cert, _ := PEM(a.root)
	return cert
}

// CACerts returns the files that plug the root into a mesh's CA, by name.
func (a *Authority) CACerts() map[string][]byte {
	cert, key := PEM(a.root)
	return map[string][]byte{"ca-cert.pem": cert, "ca-key.pem": key, "cert-chain.pem": cert, "root-cert.pem": cert}
}

// PEM encodes a certificate and its key.
func PEM(c tls.Certificate) (cert, key []byte) {
	return pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: c.Leaf.Raw}),
		pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: must(x509.MarshalPKCS8PrivateKey(c.PrivateKey))})
}

func sign(template *x509.Certificate, parent *tls.Certificate) tls.Certificate {
	key := must(ecdsa.GenerateKey(elliptic.P256(), rand.Reader))
	template.NotBefore = time.Now().Add(-24 * time.Hour)
	if parent == nil {
		parent = &tls.Certificate{Leaf: template, PrivateKey: key}
	}
	der := must(x509.CreateCertificate(rand.Reader, template, parent.Leaf, &key.PublicKey, parent.PrivateKey))
	return tls.Certificate{Certificate: [][]byte{der}, PrivateKey: key, Leaf: must(x509.ParseCertificate(der))}
}

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}
