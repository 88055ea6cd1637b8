package identity

import (
	"context"
	"crypto/x509"
	"errors"
	"fmt"
	"io/fs"
	"maps"

	"github.com/ambientd/ambientd/internal/mesh/pki"
)

type revocations struct {
	revoked  pki.Revocations
	replaced chan struct{}
}

// loadRevocations keeps the lists that it has unless the file holds new ones.
// A file that is missing or empty is one being replaced, and must not let revoked peers back in.
func (s *Store) loadRevocations() error {
	data, err := readFile(s.crlPath)
	if errors.Is(err, fs.ErrNotExist) || err == nil && len(data) == 0 {
		return nil
	}
	if err != nil {
		return err
	}
	revoked, err := pki.ParseRevocations(data)
	if err != nil {
		return fmt.Errorf("%s: %w", s.crlPath, err)
	}
	if old := s.revocations.Load(); !maps.Equal(old.revoked, revoked) {
		s.revocations.Store(&revocations{revoked: revoked, replaced: make(chan struct{})})
		close(old.replaced)
		s.log.Info("revocation lists loaded", "path", s.crlPath, "revoked", len(revoked))
	}
	return nil
}

func (s *Store) watchRevocations(ctx context.Context) {
	watchFiles(ctx, []string{s.crlPath}, func() {
		if err := s.loadRevocations(); err != nil {
			s.log.Error("keeping the previous revocation lists", "error", err)
		}
		s.renewIf(func(c *Certificate) bool {
			paths, err := c.verify(c.chain, x509.ExtKeyUsageAny, s.now())
			return err == nil && s.Revoked(Peer{Serials: pki.Serials(paths[0])})
		})
	})
}
