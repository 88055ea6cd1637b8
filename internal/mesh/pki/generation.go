package pki

import (
	"crypto/sha256"
	"crypto/x509"
	"encoding/hex"
	"slices"
)

// Generation names a state of the CA: which key signs, and which roots are trusted.
// The CA computes it from its own files and a proxy from a certificate that it was issued,
// so the two can tell whether a step of a root rotation has reached that certificate.
func Generation(signerKeyID []byte, roots []*x509.Certificate) string {
	raw := make([]string, len(roots))
	for i, root := range roots {
		raw[i] = string(root.Raw)
	}
	slices.Sort(raw)
	h := sha256.New()
	h.Write(signerKeyID)
	for _, der := range slices.Compact(raw) {
		h.Write([]byte(der))
	}
	return hex.EncodeToString(h.Sum(nil)[:8])
}
