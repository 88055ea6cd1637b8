package ca

import (
	"crypto/ecdsa"
	"crypto/ed25519"
	"crypto/rsa"
	"crypto/x509"
	"errors"
	"fmt"
	"net"
	"net/url"
	"time"

	"github.com/ambientd/ambientd/internal/mesh/pki"
)

const (
	maxRequestSize = 16 << 10
	// backdate allows for a peer whose clock is behind.
	backdate = 2 * time.Minute
)

// Request is a certificate that the CA has decided to issue.
type Request struct {
	// CSR supplies the key. The names are those below, whatever it says.
	CSR      *x509.CertificateRequest
	URIs     []*url.URL
	DNSNames []string
	IPs      []net.IP
	TTL      time.Duration
}

// ParseCSR reads a PEM certificate request, and checks its signature and the strength of its key.
func ParseCSR(text []byte) (*x509.CertificateRequest, error) {
	if len(text) > maxRequestSize {
		return nil, fmt.Errorf("it is larger than %d bytes", maxRequestSize)
	}
	blocks, err := pki.Blocks(text, "CERTIFICATE REQUEST")
	if err != nil {
		return nil, err
	}
	if len(blocks) != 1 {
		return nil, errors.New("it must be exactly one PEM CERTIFICATE REQUEST")
	}
	csr, err := x509.ParseCertificateRequest(blocks[0])
	if err != nil {
		return nil, err
	}
	strong := false
	switch key := csr.PublicKey.(type) {
	case *rsa.PublicKey:
		strong = key.N.BitLen() >= 2048 && key.N.BitLen() <= 8192
	case *ecdsa.PublicKey:
		strong = key.Params().BitSize >= 256
	case ed25519.PublicKey:
		strong = true
	}
	if !strong {
		return nil, errors.New("its key must be ECDSA of at least 256 bits, RSA of 2048 to 8192 bits, or Ed25519")
	}
	if err := csr.CheckSignature(); err != nil {
		return nil, fmt.Errorf("it is not signed by its own key: %w", err)
	}
	return csr, nil
}

// Sign returns the new leaf and the intermediates above it.
func (b *Bundle) Sign(r Request) ([]*x509.Certificate, error) {
	now := time.Now()
	notAfter := now.Add(r.TTL)
	for _, issuer := range append([]*x509.Certificate{b.cert}, b.chain...) {
		if issuer.NotAfter.Before(notAfter) {
			notAfter = issuer.NotAfter
		}
	}
	if !notAfter.After(now) {
		return nil, fmt.Errorf("the CA's own certificate expired at %s", notAfter.Format(time.RFC3339))
	}
	leaf, err := create(&x509.Certificate{
		URIs:        r.URIs,
		DNSNames:    r.DNSNames,
		IPAddresses: r.IPs,
		// ztunnel renews halfway between the two dates. Backdating a short certificate in full would make it loop.
		NotBefore:             now.Add(-min(backdate, r.TTL/4)),
		NotAfter:              notAfter,
		KeyUsage:              x509.KeyUsageDigitalSignature | x509.KeyUsageKeyEncipherment,
		ExtKeyUsage:           []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth, x509.ExtKeyUsageClientAuth},
		BasicConstraintsValid: true,
	}, b.cert, r.CSR.PublicKey, b.key)
	if err != nil {
		return nil, err
	}
	return append([]*x509.Certificate{leaf}, b.chain...), nil
}
