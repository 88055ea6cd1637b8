// Package ca is the mesh's certificate authority: its key material, the service that signs, and root rotation.
// It knows nothing of Kubernetes; package kubeca has those parts.
package ca

import (
	"crypto"
	"crypto/rand"
	"crypto/x509"
	"crypto/x509/pkix"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/ambientd/ambientd/internal/mesh/pki"
)

// Files is the CA's stored form: the keys of a Secret, or the files of a directory.
type Files map[string][]byte

// The first five names are Istio's, so control and istiod can take over each other's root.
const (
	CertFile  = "ca-cert.pem"
	KeyFile   = "ca-key.pem"
	ChainFile = "cert-chain.pem"
	RootsFile = "root-cert.pem"
	CRLFile   = "ca-crl.pem"

	bridgeFile = "bridge-chain.pem"
	stepFile   = "rotation"
	nextPrefix = "next-"
)

const rootLifetime = 10 * 365 * 24 * time.Hour

// Bundle is parsed Files. It never changes.
type Bundle struct {
	// Roots are the trust anchors that go out with every certificate.
	Roots []*x509.Certificate
	// CRL is the revocation lists as stored, if any.
	CRL []byte
	// Generation is what pki.Generation gives for a certificate signed now. It is empty without a key.
	Generation string
	// Step is the step of the rotation under way, if any.
	Step Step

	files   Files
	cert    *x509.Certificate
	key     crypto.Signer
	chain   []*x509.Certificate // from cert up to, but without, the root
	bridge  []*x509.Certificate // vouches for this CA to a client that trusts only the previous root
	revoked pki.Revocations
}

// NewRoot makes a self-signed CA.
func NewRoot(trustDomain string) (Files, error) {
	key, err := pki.NewKey()
	if err != nil {
		return nil, err
	}
	template := &x509.Certificate{
		// Each root has its own name, so that no verifier has to tell two apart by key.
		Subject:               pkix.Name{Organization: []string{trustDomain}, CommonName: "ambientd root " + rand.Text()[:8]},
		NotBefore:             time.Now().Add(-time.Hour),
		NotAfter:              time.Now().Add(rootLifetime),
		KeyUsage:              x509.KeyUsageCertSign | x509.KeyUsageCRLSign,
		BasicConstraintsValid: true,
		IsCA:                  true,
	}
	cert, err := create(template, template, key.Public(), key)
	if err != nil {
		return nil, err
	}
	keyPEM, err := pki.EncodeKey(key)
	if err != nil {
		return nil, err
	}
	certPEM := pki.EncodeCertificates(cert)
	return Files{CertFile: certPEM, KeyFile: keyPEM, RootsFile: certPEM}, nil
}

func create(template, parent *x509.Certificate, public crypto.PublicKey, key crypto.Signer) (*x509.Certificate, error) {
	der, err := x509.CreateCertificate(rand.Reader, template, parent, public, key)
	if err != nil {
		return nil, err
	}
	return x509.ParseCertificate(der)
}

// names returns Istio's file names, or those of a kubernetes.io/tls Secret such as cert-manager writes.
func (f Files) names() (cert, key, roots string) {
	if len(f[CertFile]) == 0 && len(f["tls.crt"]) > 0 {
		return "tls.crt", "tls.key", "ca.crt"
	}
	return CertFile, KeyFile, RootsFile
}

// certificates returns nothing for a file that is absent or blank.
func (f Files) certificates(name string) ([]*x509.Certificate, error) {
	if strings.TrimSpace(string(f[name])) == "" {
		return nil, nil
	}
	certs, err := pki.ParseCertificates(f[name])
	if err != nil {
		return nil, fmt.Errorf("%s: %w", name, err)
	}
	return certs, nil
}

// ParseBundle checks that the files make a CA that can sign now.
func ParseBundle(f Files) (*Bundle, error) {
	certName, keyName, rootsName := f.names()
	own, certErr := f.certificates(certName)
	chain, chainErr := f.certificates(ChainFile)
	roots, rootsErr := f.certificates(rootsName)
	bridge, bridgeErr := f.certificates(bridgeFile)
	if err := errors.Join(certErr, chainErr, rootsErr, bridgeErr); err != nil {
		return nil, err
	}
	if len(own) == 0 {
		return nil, fmt.Errorf("%s is missing", certName)
	}
	b := &Bundle{Roots: roots, CRL: f[CRLFile], Step: Step(strings.TrimSpace(string(f[stepFile]))), files: f, cert: own[0], bridge: bridge}
	var err error
	if b.key, err = pki.ParseKey(f[keyName]); err != nil {
		return nil, fmt.Errorf("%s: %w", keyName, err)
	}
	if !pki.Certifies(b.cert, b.key.Public()) {
		return nil, fmt.Errorf("%s does not match %s", keyName, certName)
	}
	if !b.cert.IsCA || b.cert.KeyUsage != 0 && b.cert.KeyUsage&x509.KeyUsageCertSign == 0 {
		return nil, fmt.Errorf("%s is not allowed to sign certificates", certName)
	}
	if len(roots) == 0 {
		if b.cert.CheckSignatureFrom(b.cert) != nil {
			return nil, fmt.Errorf("%s is missing, and %s is not a root", rootsName, certName)
		}
		b.Roots = own[:1]
	}
	path, err := b.verify(slices.Concat(own, chain), x509.ExtKeyUsageAny)
	if err != nil {
		return nil, fmt.Errorf("%s does not chain to %s: %w", certName, rootsName, err)
	}
	b.chain = path[:len(path)-1]
	if b.revoked, err = pki.ParseRevocations(b.CRL); err != nil {
		return nil, fmt.Errorf("%s: %w", CRLFile, err)
	}
	b.Generation = pki.Generation(b.cert.SubjectKeyId, b.Roots)
	return b, nil
}

// ParseRoots returns a bundle with no key, for a CA that forwards requests to another signer.
func ParseRoots(f Files) (*Bundle, error) {
	roots, err := pki.ParseCertificates(f[RootsFile])
	if err != nil {
		return nil, err
	}
	return &Bundle{Roots: roots, files: f}, nil
}

// verify returns the path from chain[0] to a root.
func (b *Bundle) verify(chain []*x509.Certificate, usage x509.ExtKeyUsage) ([]*x509.Certificate, error) {
	paths, err := chain[0].Verify(x509.VerifyOptions{
		Roots: pki.Pool(b.Roots), Intermediates: pki.Pool(chain[1:]), KeyUsages: []x509.ExtKeyUsage{usage},
	})
	if err != nil {
		return nil, err
	}
	if b.revoked.Any(pki.Serials(paths[0])) {
		return nil, errors.New("the certificate is revoked")
	}
	return paths[0], nil
}
