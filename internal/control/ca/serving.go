package ca

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"log/slog"
	"net"
	"slices"
	"sync/atomic"
	"time"

	"github.com/ambientd/ambientd/internal/mesh/pki"
	"github.com/ambientd/ambientd/internal/sys/pace"
)

const servingLifetime = 30 * 24 * time.Hour

// Serving keeps control's own TLS certificate. It is reissued when the CA changes, and at half its life.
type Serving struct {
	authority *Authority
	names     []string
	log       *slog.Logger
	cert      atomic.Pointer[tls.Certificate]
}

// NewServing returns a keeper of a certificate for names, which are DNS names or IPs.
func NewServing(authority *Authority, names []string, log *slog.Logger) *Serving {
	return &Serving{authority: authority, names: names, log: log}
}

// Ready reports whether there is a valid certificate.
func (s *Serving) Ready() bool {
	cert := s.cert.Load()
	return cert != nil && time.Now().Before(cert.Leaf.NotAfter)
}

// TLSConfig asks for a client certificate, and leaves checking it to the authenticator.
func (s *Serving) TLSConfig() *tls.Config {
	return &tls.Config{
		MinVersion: tls.VersionTLS13,
		ClientAuth: tls.RequestClientCert,
		GetCertificate: func(*tls.ClientHelloInfo) (*tls.Certificate, error) {
			if cert := s.cert.Load(); cert != nil {
				return cert, nil
			}
			return nil, ErrNotReady
		},
	}
}

// Run renews until ctx ends.
func (s *Serving) Run(ctx context.Context) error {
	var issuedBy *Bundle
	var renewAt time.Time
	retry := pace.Backoff{First: time.Second, Max: time.Minute}
	for {
		wait := time.Second
		bundle, changed := s.authority.Current()
		if now := time.Now().Round(0); bundle != nil && (bundle != issuedBy || now.After(renewAt)) {
			if err := s.issue(ctx); err == nil {
				issuedBy, renewAt = bundle, now.Add(s.cert.Load().Leaf.NotAfter.Sub(now)/2)
				retry.Reset()
			} else if !errors.Is(err, context.Canceled) {
				wait = retry.Next()
				s.log.Error("cannot issue control's own certificate", "error", err, "retry", wait)
			}
		}
		select {
		case <-ctx.Done():
			return nil
		case <-changed:
		case <-time.After(wait):
		}
	}
}

func (s *Serving) issue(ctx context.Context) error {
	r := Request{TTL: servingLifetime}
	for _, name := range s.names {
		if ip := net.ParseIP(name); ip != nil {
			r.IPs = append(r.IPs, ip)
		} else {
			r.DNSNames = append(r.DNSNames, name)
		}
	}
	key, csr, err := pki.NewRequest(&x509.CertificateRequest{DNSNames: r.DNSNames, IPAddresses: r.IPs})
	if err != nil {
		return err
	}
	if r.CSR, err = ParseCSR(csr); err != nil {
		return err
	}
	chain, bundle, err := s.authority.Sign(ctx, r)
	if err != nil {
		return err
	}
	cert := &tls.Certificate{PrivateKey: key, Leaf: chain[0]}
	// The bridge serves a proxy whose root file is behind: kubelet takes a minute or two to update a mount.
	for _, c := range slices.Concat(chain, bundle.bridge) {
		cert.Certificate = append(cert.Certificate, c.Raw)
	}
	s.cert.Store(cert)
	return nil
}
