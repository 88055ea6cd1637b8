package ca

import (
	"crypto/x509"
	"errors"
	"fmt"
	"maps"
	"slices"

	"github.com/ambientd/ambientd/internal/mesh/pki"
)

// Step is a state of a root rotation. It is stored with the CA, which is what lets a rotation be resumed.
type Step string

// Each step is safe once every proxy has taken the one before.
const (
	// StepTrust trusts both roots and signs with the old.
	StepTrust Step = "trust"
	// StepSign trusts both roots and signs with the new.
	StepSign Step = "sign"
	// StepDrop trusts only the new root.
	StepDrop Step = "drop"
)

// beginRotation returns the files of StepTrust.
func beginRotation(from, to *Bundle) (Files, error) {
	if name, _, _ := from.files.names(); name != CertFile {
		return nil, errors.New("the CA is a kubernetes.io/tls Secret, which its issuer would overwrite; rotate it there")
	}
	if to.Generation == from.Generation {
		return nil, errors.New("the new CA is the one in use")
	}
	_, keyName, _ := to.files.names()
	f := maps.Clone(from.files)
	f[nextPrefix+CertFile] = pki.EncodeCertificates(to.cert)
	f[nextPrefix+KeyFile] = to.files[keyName]
	f[nextPrefix+RootsFile] = pki.EncodeCertificates(to.Roots...)
	f[nextPrefix+ChainFile] = pki.EncodeCertificates(slices.Concat(to.chain, to.Roots)...)
	added := slices.DeleteFunc(slices.Clone(to.Roots), func(c *x509.Certificate) bool { return slices.ContainsFunc(from.Roots, c.Equal) })
	f[RootsFile] = pki.EncodeCertificates(slices.Concat(from.Roots, added)...)
	if len(to.CRL) > 0 {
		f[CRLFile] = slices.Concat(from.CRL, []byte("\n"), to.CRL)
	}
	f[stepFile] = []byte(StepTrust)
	return f, nil
}

// nextStep returns the files of the step after the current one.
func nextStep(b *Bundle) (Files, error) {
	f := maps.Clone(b.files)
	promote := func(names ...string) {
		for _, name := range names {
			f[name] = f[nextPrefix+name]
			delete(f, nextPrefix+name)
		}
	}
	switch b.Step {
	case StepTrust:
		promote(CertFile, KeyFile, ChainFile)
		f[stepFile] = []byte(StepSign)
		to, err := ParseBundle(f)
		if err != nil {
			return nil, fmt.Errorf("the new CA: %w", err)
		}
		if f[bridgeFile], err = b.vouchFor(to.cert); err != nil {
			return nil, err
		}
	case StepSign:
		promote(RootsFile)
		f[stepFile] = []byte(StepDrop)
	case StepDrop:
		delete(f, stepFile)
	default:
		return nil, fmt.Errorf("rotation step %q is unknown to this release", b.Step)
	}
	return f, nil
}

// vouchFor cross-signs another CA's certificate, and returns it with this CA's own chain.
func (b *Bundle) vouchFor(other *x509.Certificate) ([]byte, error) {
	cross, err := create(&x509.Certificate{
		RawSubject:            other.RawSubject,
		SubjectKeyId:          other.SubjectKeyId,
		NotBefore:             other.NotBefore,
		NotAfter:              b.cert.NotAfter,
		KeyUsage:              x509.KeyUsageCertSign,
		BasicConstraintsValid: true,
		IsCA:                  true,
	}, b.cert, other.PublicKey, b.key)
	if err != nil {
		return nil, fmt.Errorf("cross-sign the new CA: %w", err)
	}
	return pki.EncodeCertificates(append([]*x509.Certificate{cross}, b.chain...)...), nil
}
