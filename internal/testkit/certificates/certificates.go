// Package certificates makes throw-away CAs, leaves and revocation lists for tests and benchmarks. Keys are P-256,
// as in a mesh. Its functions panic on failure.
package certificates

import (
	"crypto"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"math/big"
	"net"
	"net/url"
	"time"

	"github.com/ambientd/ambientd/internal/mesh/pki"
	"github.com/ambientd/ambientd/internal/testkit/expect"
)

// Cert is a key with its chain, which ends in the root.
type Cert struct {
	Key   crypto.Signer
	Chain []*x509.Certificate
}

// NewRoot makes a root that is valid for a year on each side of now.
func NewRoot(name string) *Cert { return (*Cert)(nil).Intermediate(name) }

// Intermediate makes a CA below c.
func (c *Cert) Intermediate(name string) *Cert {
	return c.Issue(&x509.Certificate{
		Subject:   pkix.Name{CommonName: name},
		NotBefore: time.Now().AddDate(-1, 0, 0), NotAfter: time.Now().AddDate(1, 0, 0),
		KeyUsage: x509.KeyUsageCertSign | x509.KeyUsageCRLSign, IsCA: true, BasicConstraintsValid: true,
	})
}

// Leaf makes a certificate for a URI and for 127.0.0.1.
func (c *Cert) Leaf(uri string, from time.Time, lifetime time.Duration) *Cert {
	return c.Issue(&x509.Certificate{
		URIs: []*url.URL{expect.Must(url.Parse(uri))}, IPAddresses: []net.IP{net.IPv4(127, 0, 0, 1)},
		NotBefore: from, NotAfter: from.Add(lifetime),
		KeyUsage:    x509.KeyUsageDigitalSignature,
		ExtKeyUsage: []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth, x509.ExtKeyUsageClientAuth},
	})
}

// Issue signs template for a new key. A nil c makes it self-signed.
func (c *Cert) Issue(template *x509.Certificate) *Cert {
	key := expect.Must(pki.NewKey())
	if c == nil {
		der := expect.Must(x509.CreateCertificate(rand.Reader, template, template, key.Public(), key))
		return &Cert{key, []*x509.Certificate{expect.Must(x509.ParseCertificate(der))}}
	}
	der := expect.Must(x509.CreateCertificate(rand.Reader, template, c.Chain[0], key.Public(), c.Key))
	return &Cert{key, append([]*x509.Certificate{expect.Must(x509.ParseCertificate(der))}, c.Chain...)}
}

// Roots returns the end of the chain.
func (c *Cert) Roots() []*x509.Certificate { return c.Chain[len(c.Chain)-1:] }

// KeyPEM returns the key.
func (c *Cert) KeyPEM() []byte { return expect.Must(pki.EncodeKey(c.Key)) }

// ChainPEM returns the chain, with its root.
func (c *Cert) ChainPEM() []byte { return pki.EncodeCertificates(c.Chain...) }

// RootPEM returns the root.
func (c *Cert) RootPEM() []byte { return pki.EncodeCertificates(c.Roots()...) }

// TLS returns the key and chain for crypto/tls.
func (c *Cert) TLS() tls.Certificate { return expect.Must(tls.X509KeyPair(c.ChainPEM(), c.KeyPEM())) }

// Files returns a CA in the layout of the cacerts Secret.
func (c *Cert) Files() map[string][]byte {
	return map[string][]byte{
		"ca-cert.pem": pki.EncodeCertificates(c.Chain[0]), "ca-key.pem": c.KeyPEM(),
		"cert-chain.pem": c.ChainPEM(), "root-cert.pem": c.RootPEM(),
	}
}

// Revoke returns a PEM revocation list, signed by c.
func (c *Cert) Revoke(certs ...*x509.Certificate) []byte {
	list := &x509.RevocationList{Number: big.NewInt(1), ThisUpdate: time.Now(), NextUpdate: time.Now().Add(time.Hour)}
	for _, cert := range certs {
		list.RevokedCertificateEntries = append(list.RevokedCertificateEntries, x509.RevocationListEntry{SerialNumber: cert.SerialNumber, RevocationTime: time.Now()})
	}
	return pem.EncodeToMemory(&pem.Block{Type: "X509 CRL", Bytes: expect.Must(x509.CreateRevocationList(rand.Reader, list, c.Chain[0], c.Key))})
}
