package certificates

import (
	"crypto"
	"crypto/tls"
	"crypto/x509"
	"time"

	"github.com/ambientd/ambientd/internal/mesh/pki"
	"github.com/ambientd/ambientd/internal/testkit/expect"
)

// Pair makes a leaf for a URI, without its chain, that has been valid for a day and has the given time left. If that
// is negative the leaf has expired.
func (c *Cert) Pair(uri string, left time.Duration) tls.Certificate {
	const age = 24 * time.Hour
	leaf := c.Leaf(uri, time.Now().Add(-age), age+left)
	return tls.Certificate{Certificate: [][]byte{leaf.Chain[0].Raw}, PrivateKey: leaf.Key, Leaf: leaf.Chain[0]}
}

// PEM encodes the leaf and the key of a pair.
func PEM(pair tls.Certificate) (cert, key []byte) {
	return pki.EncodeCertificates(pair.Leaf), expect.Must(pki.EncodeKey(pair.PrivateKey.(crypto.Signer)))
}

// Pool returns a pool that holds the root.
func (c *Cert) Pool() *x509.CertPool {
	pool := x509.NewCertPool()
	pool.AddCert(c.Roots()[0])
	return pool
}

// Config returns mutual TLS settings for a client or a server with that URI. c must be a root.
func (c *Cert) Config(uri string) *tls.Config {
	return &tls.Config{
		Certificates: []tls.Certificate{c.Pair(uri, time.Hour)},
		RootCAs:      c.Pool(), ServerName: "127.0.0.1",
		ClientCAs: c.Pool(), ClientAuth: tls.RequireAndVerifyClientCert,
		NextProtos: []string{"h2"},
	}
}
