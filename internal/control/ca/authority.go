package ca

import (
	"bytes"
	"context"
	"crypto/x509"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/ambientd/ambientd/internal/mesh/pki"
	"github.com/ambientd/ambientd/internal/sys/pace"
)

const reloadInterval = 200 * time.Millisecond

// ErrNotReady means that no usable CA has been loaded yet.
var ErrNotReady = errors.New("the CA has no root yet")

// Forward has another signer issue a certificate, and returns the leaf and any intermediates.
type Forward func(context.Context, Request) ([]*x509.Certificate, error)

// Authority signs with the last good content of its files.
type Authority struct {
	load    func() (Files, error)
	forward Forward
	log     *slog.Logger

	mu      sync.Mutex
	lost    bool // load no longer returns any files
	bundle  *Bundle
	changed chan struct{}
}

// NewAuthority returns a CA that polls load, which must be cheap and returns no files while there are none.
// With forward, the files need hold only the roots.
func NewAuthority(load func() (Files, error), forward Forward, log *slog.Logger) *Authority {
	return &Authority{load: load, forward: forward, log: log, changed: make(chan struct{})}
}

// Run follows the files until ctx ends.
func (a *Authority) Run(ctx context.Context) error {
	var fault pace.Fault
	pace.Every(ctx, reloadInterval, func() {
		if err := a.Reload(); fault.IsNew(ctx, err) {
			a.log.Error("the CA's files are unusable; the last good ones, if any, keep serving", "error", err)
		}
	})
	return nil
}

// Reload reads the files once.
func (a *Authority) Reload() error {
	files, err := a.load()
	if err != nil {
		return err
	}
	a.mu.Lock()
	defer a.mu.Unlock()
	a.lost = len(files) == 0
	if a.lost || a.bundle != nil && maps.EqualFunc(files, a.bundle.files, bytes.Equal) {
		return nil
	}
	parse := ParseBundle
	if a.forward != nil {
		parse = ParseRoots
	}
	bundle, err := parse(files)
	if err != nil {
		return err
	}
	a.log.Info("CA loaded", "roots", len(bundle.Roots), "generation", bundle.Generation, "rotation", bundle.Step)
	close(a.changed)
	a.bundle, a.changed = bundle, make(chan struct{})
	return nil
}

// Current returns the bundle in use, or nil, and a channel that is closed when it is replaced.
func (a *Authority) Current() (*Bundle, <-chan struct{}) {
	a.mu.Lock()
	defer a.mu.Unlock()
	return a.bundle, a.changed
}

// Lost returns the files in use if they have gone from where they were loaded, and else nil. They are read-only.
func (a *Authority) Lost() Files {
	a.mu.Lock()
	defer a.mu.Unlock()
	if !a.lost || a.bundle == nil {
		return nil
	}
	return a.bundle.files
}

// Sign returns a leaf with its intermediates, and the bundle that they belong to.
func (a *Authority) Sign(ctx context.Context, r Request) ([]*x509.Certificate, *Bundle, error) {
	b, _ := a.Current()
	if b == nil {
		return nil, nil, ErrNotReady
	}
	if a.forward == nil {
		chain, err := b.Sign(r)
		return chain, b, err
	}
	chain, err := a.forward(ctx, r)
	if err != nil {
		return nil, nil, err
	}
	if err := checkIssued(chain[0], r); err != nil {
		return nil, nil, err
	}
	path, err := b.verify(chain, x509.ExtKeyUsageAny)
	if err != nil {
		return nil, nil, fmt.Errorf("the signer's certificate does not chain to the configured roots: %w", err)
	}
	return path[:max(len(path)-1, 1)], b, nil
}

func checkIssued(leaf *x509.Certificate, r Request) error {
	switch {
	case !pki.Certifies(leaf, r.CSR.PublicKey):
		return errors.New("the signer issued a certificate for another key")
	case leaf.IsCA:
		return errors.New("the signer issued a CA certificate")
	case fmt.Sprint(leaf.URIs) != fmt.Sprint(r.URIs):
		return fmt.Errorf("the signer issued a certificate for %v, not %v", leaf.URIs, r.URIs)
	}
	return nil
}

// VerifyClient checks a caller's chain against the current roots and revocation lists.
func (a *Authority) VerifyClient(chain []*x509.Certificate) error {
	b, _ := a.Current()
	if b == nil {
		return ErrNotReady
	}
	_, err := b.verify(chain, x509.ExtKeyUsageClientAuth)
	return err
}

// Expiry returns when the CA can no longer issue a certificate that verifies.
func (b *Bundle) Expiry() time.Time {
	byExpiry := func(x, y *x509.Certificate) int { return x.NotAfter.Compare(y.NotAfter) }
	certs := append(slices.Clone(b.chain), slices.MaxFunc(b.Roots, byExpiry))
	if b.cert != nil {
		certs = append(certs, b.cert)
	}
	return slices.MinFunc(certs, byExpiry).NotAfter
}
