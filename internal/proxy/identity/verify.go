package identity

import (
	"crypto/x509"
	"errors"
	"fmt"
	"slices"

	"github.com/ambientd/ambientd/internal/mesh/pki"
)

var (
	// ErrUnavailable means that there is no valid certificate for an identity.
	ErrUnavailable = errors.New("no certificate")
	// ErrWrongIdentity means that a certificate is sound but names somebody else.
	ErrWrongIdentity = errors.New("wrong identity")
	// ErrRevoked means that a certificate of the peer's chain is on a revocation list.
	ErrRevoked = errors.New("certificate revoked")
)

// Peer is what an open connection keeps about the other end. It is plain data, so it can move to another process.
type Peer struct {
	// ID is the SPIFFE id.
	ID string
	// Serials identify the certificates of the verified chain, for Revoked.
	Serials []pki.Serial
}

// VerifyServer checks the chain of a server that own dialled. It must name one of the expected identities.
func (s *Store) VerifyServer(own *Certificate, chain []*x509.Certificate, expected []string) (Peer, error) {
	peer, err := s.verifyChain(own, chain, x509.ExtKeyUsageServerAuth)
	if err != nil {
		return Peer{}, err
	}
	for _, id := range pki.IDs(chain[0]) {
		peer.ID = id.String()
		if slices.Contains(expected, peer.ID) {
			return peer, nil
		}
	}
	return Peer{}, fmt.Errorf("%w: the server is %v, expected one of %v", ErrWrongIdentity, chain[0].URIs, expected)
}

// VerifyClient checks the chain of a client that dialled own. It must name an identity in own's trust domain.
func (s *Store) VerifyClient(own *Certificate, chain []*x509.Certificate) (Peer, error) {
	return s.verifyInDomain(own, chain, x509.ExtKeyUsageClientAuth, "client")
}

// VerifyAnyServer is VerifyServer for one that may have any identity in own's trust domain.
func (s *Store) VerifyAnyServer(own *Certificate, chain []*x509.Certificate) (Peer, error) {
	return s.verifyInDomain(own, chain, x509.ExtKeyUsageServerAuth, "server")
}

func (s *Store) verifyInDomain(own *Certificate, chain []*x509.Certificate, usage x509.ExtKeyUsage, role string) (Peer, error) {
	peer, err := s.verifyChain(own, chain, usage)
	if err != nil {
		return Peer{}, err
	}
	for _, id := range pki.IDs(chain[0]) {
		if id.TrustDomain == own.trustDomain {
			peer.ID = id.String()
			return peer, nil
		}
	}
	return Peer{}, fmt.Errorf("%w: the %s is %v, expected trust domain %s", ErrWrongIdentity, role, chain[0].URIs, own.trustDomain)
}

func (s *Store) verifyChain(own *Certificate, chain []*x509.Certificate, usage x509.ExtKeyUsage) (Peer, error) {
	paths, err := own.verify(chain, usage, s.now())
	if err != nil {
		return Peer{}, fmt.Errorf("verify the peer's certificate: %w", err)
	}
	for _, path := range paths {
		if peer := (Peer{Serials: pki.Serials(path)}); !s.Revoked(peer) {
			return peer, nil
		}
	}
	return Peer{}, fmt.Errorf("%w: %v, serial %s, or one of its issuers", ErrRevoked, chain[0].URIs, chain[0].SerialNumber)
}

// Revoked reports whether the revocation lists name a certificate of the peer's chain.
func (s *Store) Revoked(peer Peer) bool {
	return s.revocations.Load().revoked.Any(peer.Serials)
}

// RevocationsChanged returns a channel that is closed when the lists next change.
// Take the channel first and check open connections after, so that no change is missed.
func (s *Store) RevocationsChanged() <-chan struct{} {
	return s.revocations.Load().replaced
}
