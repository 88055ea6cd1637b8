// Package pki holds what the CA and the proxy both know about certificates: PEM, SPIFFE ids and trust summaries.
package pki

import (
	"bytes"
	"crypto"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/x509"
	"encoding/pem"
	"errors"
	"fmt"
)

// Blocks returns the content of every PEM block of one type.
// A block that is cut short is an error, so that a half-written bundle is never taken for a smaller one.
func Blocks(text []byte, blockType string) ([][]byte, error) {
	text = bytes.TrimPrefix(text, []byte("\ufeff"))
	var found [][]byte
	seen := 0
	for block, rest := pem.Decode(text); block != nil; block, rest = pem.Decode(rest) {
		seen++
		if block.Type == blockType {
			found = append(found, block.Bytes)
		}
	}
	if seen != bytes.Count(text, []byte("-----BEGIN")) {
		return nil, errors.New("a PEM block is damaged or cut short")
	}
	return found, nil
}

// ParseCertificates reads one or more PEM certificates.
func ParseCertificates(text []byte) ([]*x509.Certificate, error) {
	blocks, err := Blocks(text, "CERTIFICATE")
	if err != nil {
		return nil, err
	}
	if len(blocks) == 0 {
		return nil, errors.New("no PEM certificate found")
	}
	certs := make([]*x509.Certificate, len(blocks))
	for i, der := range blocks {
		if certs[i], err = x509.ParseCertificate(der); err != nil {
			return nil, fmt.Errorf("certificate %d: %w", i+1, err)
		}
	}
	return certs, nil
}

// EncodeCertificates is the inverse of ParseCertificates.
func EncodeCertificates(certs ...*x509.Certificate) []byte {
	var text []byte
	for _, c := range certs {
		text = append(text, pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: c.Raw})...)
	}
	return text
}

// NewKey makes the kind of key that every part of the mesh uses.
func NewKey() (crypto.Signer, error) {
	return ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
}

// ParseKey reads the first PKCS #8, PKCS #1 or SEC 1 private key. Its errors never quote the input.
func ParseKey(text []byte) (crypto.Signer, error) {
	text = bytes.TrimPrefix(text, []byte("\ufeff"))
	for block, rest := pem.Decode(text); block != nil; block, rest = pem.Decode(rest) {
		if key, err := x509.ParsePKCS8PrivateKey(block.Bytes); err == nil {
			if signer, ok := key.(crypto.Signer); ok {
				return signer, nil
			}
		}
		if key, err := x509.ParseECPrivateKey(block.Bytes); err == nil {
			return key, nil
		}
		if key, err := x509.ParsePKCS1PrivateKey(block.Bytes); err == nil {
			return key, nil
		}
	}
	return nil, errors.New("no unencrypted PEM private key found")
}

// EncodeKey writes a key as PKCS #8.
func EncodeKey(key crypto.PrivateKey) ([]byte, error) {
	der, err := x509.MarshalPKCS8PrivateKey(key)
	if err != nil {
		return nil, err
	}
	return pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: der}), nil
}

// NewRequest makes a key and a PEM certificate request for it.
func NewRequest(template *x509.CertificateRequest) (crypto.Signer, []byte, error) {
	key, err := NewKey()
	if err != nil {
		return nil, nil, err
	}
	der, err := x509.CreateCertificateRequest(rand.Reader, template, key)
	if err != nil {
		return nil, nil, err
	}
	return key, pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE REQUEST", Bytes: der}), nil
}

// Certifies reports whether cert is for the public key.
func Certifies(cert *x509.Certificate, public crypto.PublicKey) bool {
	key, ok := public.(interface{ Equal(crypto.PublicKey) bool })
	return ok && key.Equal(cert.PublicKey)
}

// Pool returns a pool of certs.
func Pool(certs []*x509.Certificate) *x509.CertPool {
	pool := x509.NewCertPool()
	for _, c := range certs {
		pool.AddCert(c)
	}
	return pool
}
