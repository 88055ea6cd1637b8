package control

import (
	"context"
	"fmt"
	"path/filepath"
	"sync"

	"github.com/ambientd/ambientd/internal/control/ca"
	"github.com/ambientd/ambientd/internal/mesh/pki"
	"github.com/ambientd/ambientd/internal/sys/atomicfile"
)

type published struct {
	mu      sync.Mutex
	roots   []byte
	changed chan struct{}
}

// Roots returns the trust bundle as PEM, or nil before there is one, and a channel that is closed when it may have changed.
func (s *CAServer) Roots() (pem []byte, changed <-chan struct{}) {
	s.published.mu.Lock()
	defer s.published.mu.Unlock()
	return s.published.roots, s.published.changed
}

// publish passes each state of the CA on to the proxies, to Roots and, in manifest mode, to the root file.
func (s *CAServer) publish(ctx context.Context) error {
	for {
		bundle, changed := s.authority.Current()
		if bundle != nil {
			roots := pki.EncodeCertificates(bundle.Roots...)
			if s.o.Cluster.Manifests() {
				if err := atomicfile.Write(filepath.Join(s.o.StateDir, ca.RootsFile), roots, 0o644); err != nil {
					return fmt.Errorf("publish the root: %w", err)
				}
			}
			s.xds.SetGeneration(bundle.Generation)
			s.published.mu.Lock()
			close(s.published.changed)
			s.published.roots, s.published.changed = roots, make(chan struct{})
			s.published.mu.Unlock()
		}
		select {
		case <-ctx.Done():
			return nil
		case <-changed:
		}
	}
}
