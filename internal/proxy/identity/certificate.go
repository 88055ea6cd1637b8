package identity

import (
	"crypto"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/ambientd/ambientd/internal/mesh/pki"
)

// Certificate is one identity's key, chain and trust anchors. It never changes; a renewal makes a new one.
type Certificate struct {
	// ID is the SPIFFE id.
	ID string
	// TLS holds the leaf and the intermediates, without the root.
	TLS *tls.Certificate
	// Roots verifies peers. RootCerts lists its content.
	Roots     *x509.CertPool
	RootCerts []*x509.Certificate

	chain       []*x509.Certificate
	trustDomain string
	generation  string
}

// NewCertificate checks that the parts belong together and are for id. It does not look at the clock.
func NewCertificate(id string, key crypto.Signer, chain, roots []*x509.Certificate) (*Certificate, error) {
	want, err := pki.ParseID(id)
	if err != nil {
		return nil, err
	}
	if len(chain) == 0 || len(roots) == 0 {
		return nil, errors.New("a certificate needs a leaf and a root")
	}
	leaf := chain[0]
	if !pki.Certifies(leaf, key.Public()) {
		return nil, errors.New("the private key does not match the certificate")
	}
	if !slices.Contains(pki.IDs(leaf), want) {
		return nil, fmt.Errorf("%w: the certificate is for %v, not %s", ErrWrongIdentity, leaf.URIs, id)
	}
	c := &Certificate{
		ID:          id,
		TLS:         &tls.Certificate{PrivateKey: key, Leaf: leaf},
		Roots:       pki.Pool(roots),
		RootCerts:   roots,
		trustDomain: want.TrustDomain,
		generation:  pki.Generation(leaf.AuthorityKeyId, roots),
	}
	at := leaf.NotBefore
	for i, cert := range chain {
		if i == 0 || !slices.ContainsFunc(roots, cert.Equal) {
			c.chain = append(c.chain, cert)
			c.TLS.Certificate = append(c.TLS.Certificate, cert.Raw)
		}
	}
	// A leaf is backdated, possibly to before its CA was made.
	for _, cert := range slices.Concat(chain, roots) {
		if cert.NotBefore.After(at) && cert.NotBefore.Before(leaf.NotAfter) {
			at = cert.NotBefore
		}
	}
	if _, err := c.verify(c.chain, x509.ExtKeyUsageAny, at); err != nil {
		if _, errNow := c.verify(c.chain, x509.ExtKeyUsageAny, time.Now()); errNow != nil {
			return nil, fmt.Errorf("the certificate does not chain to the roots that came with it: %w", err)
		}
	}
	return c, nil
}

// parseCertificate is NewCertificate for PEM.
func parseCertificate(id string, keyPEM, chainPEM, rootsPEM []byte) (*Certificate, error) {
	key, err := pki.ParseKey(keyPEM)
	if err != nil {
		return nil, fmt.Errorf("key: %w", err)
	}
	chain, err := pki.ParseCertificates(chainPEM)
	if err != nil {
		return nil, fmt.Errorf("chain: %w", err)
	}
	roots, err := pki.ParseCertificates(rootsPEM)
	if err != nil {
		return nil, fmt.Errorf("roots: %w", err)
	}
	return NewCertificate(id, key, chain, roots)
}

func (c *Certificate) verify(chain []*x509.Certificate, usage x509.ExtKeyUsage, now time.Time) ([][]*x509.Certificate, error) {
	if len(chain) == 0 {
		return nil, errors.New("no certificate was presented")
	}
	return chain[0].Verify(x509.VerifyOptions{
		Roots:         c.Roots,
		Intermediates: pki.Pool(chain[1:]),
		KeyUsages:     []x509.ExtKeyUsage{usage},
		CurrentTime:   now,
	})
}

func (c *Certificate) usableAt(now time.Time) bool {
	return c != nil && now.Before(c.TLS.Leaf.NotAfter)
}

// renewalTime is halfway through the certificate's own dates. CAs backdate, so for a short-lived
// certificate that moment can be past on arrival; then it is halfway through what is left.
func (c *Certificate) renewalTime(now time.Time) time.Time {
	leaf := c.TLS.Leaf
	half := leaf.NotBefore.Add(leaf.NotAfter.Sub(leaf.NotBefore) / 2)
	left := leaf.NotAfter.Sub(now)
	if half.Sub(now) >= left/4 {
		return half
	}
	return now.Add(max(left/2, time.Second))
}
