package pki

import (
	"crypto/sha256"
	"crypto/x509"
	"encoding/binary"
	"fmt"
	"math/big"
	"slices"
)

// Serial identifies a certificate by a hash of its issuer's name, its issuer's key id and its serial number.
type Serial uint64

func newSerial(issuer, issuerKeyID []byte, number *big.Int) Serial {
	sum := sha256.Sum256(fmt.Appendf(nil, "%x/%x/%x", issuer, issuerKeyID, number))
	return Serial(binary.BigEndian.Uint64(sum[:]))
}

// Serials lists what could revoke a verified path, which ends in a root.
func Serials(path []*x509.Certificate) []Serial {
	serials := make([]Serial, 0, 2*(len(path)-1))
	for i, cert := range path[:len(path)-1] {
		// A list need not name its issuer's key. One that does applies to that key alone.
		serials = append(serials,
			newSerial(cert.RawIssuer, nil, cert.SerialNumber),
			newSerial(cert.RawIssuer, path[i+1].SubjectKeyId, cert.SerialNumber))
	}
	return serials
}

// Revocations is the set of revoked certificates.
type Revocations map[Serial]bool

// ParseRevocations reads any number of PEM lists, or one DER list.
// Signatures and dates are not checked: the file is the operator's, and a list can only take trust away.
func ParseRevocations(data []byte) (Revocations, error) {
	lists, err := Blocks(data, "X509 CRL")
	if err != nil {
		return nil, err
	}
	if len(lists) == 0 && len(data) > 0 {
		lists = [][]byte{data}
	}
	revoked := Revocations{}
	for i, der := range lists {
		list, err := x509.ParseRevocationList(der)
		if err != nil {
			return nil, fmt.Errorf("revocation list %d: %w", i+1, err)
		}
		for _, entry := range list.RevokedCertificateEntries {
			revoked[newSerial(list.RawIssuer, list.AuthorityKeyId, entry.SerialNumber)] = true
		}
	}
	return revoked, nil
}

// Any reports whether one of serials is revoked.
func (r Revocations) Any(serials []Serial) bool {
	return slices.ContainsFunc(serials, func(s Serial) bool { return r[s] })
}
