package main

import (
	"crypto/x509"
	"crypto/x509/pkix"
	"time"

	"github.com/ambientd/ambientd/internal/testkit/certificates"
)

const certificateName = "bench.test"

// newCertificates returns, as PEM, a root and a leaf followed by its key. They
// use P-256, as the meshes' do.
func newCertificates() (root, pair []byte) {
	issuer := certificates.NewRoot("bench root")
	leaf := issuer.Issue(&x509.Certificate{
		Subject: pkix.Name{CommonName: certificateName}, DNSNames: []string{certificateName},
		NotBefore: time.Now().Add(-time.Hour), NotAfter: time.Now().AddDate(0, 0, 7),
		KeyUsage: x509.KeyUsageDigitalSignature, ExtKeyUsage: []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth, x509.ExtKeyUsageClientAuth},
	})
	cert, key := certificates.PEM(leaf.TLS())
	return issuer.RootPEM(), append(cert, key...)
}
