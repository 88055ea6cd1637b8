// Package identity keeps a proxy's certificates: it gets them from a Source, renews them, and verifies peers.
package identity

import (
	"cmp"
	"context"
	"fmt"
	"log/slog"
	"sync"
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/ambientd/ambientd/internal/proxy/controlconn"
	"github.com/ambientd/ambientd/internal/sys/pace"
)

// Options configure a Store.
type Options struct {
	// CA is the certificate service. It is used unless there is an SDS socket or a CertDir.
	CA controlconn.Options
	// Shared makes the proxy ask for other pods' identities, rather than its own.
	Shared bool
	// TTL is the lifetime asked of the CA. Zero leaves it to the CA.
	TTL time.Duration
	// CRLPath is a watched file of revocation lists.
	CRLPath string
	// CertDir is a watched directory with a key, a chain and roots.
	CertDir string
	// SDSSocket is the socket of an SDS server.
	SDSSocket string
	// OutputDir is where a VM keeps the certificate that it got from the CA.
	OutputDir string
	// Source replaces all of the above but CRLPath.
	Source Source
	// Now is the wall clock. The default is time.Now.
	Now func() time.Time

	Registerer prometheus.Registerer
	Log        *slog.Logger
}

// Store holds one certificate for each identity in use.
type Store struct {
	source      Source
	crlPath     string
	now         func() time.Time
	log         *slog.Logger
	fetches     *prometheus.CounterVec
	revocations atomic.Pointer[revocations]
	wake        pace.Signal

	mu         sync.RWMutex
	entries    map[string]*entry
	running    int       // fetches in flight
	generation *string   // what the CA says that new certificates look like, or nil
	announced  string    // the last generation that control named
	sameCA     bool      // whether that control has proved to be the CA
	fetched    sync.Cond // broadcast when a fetch ends or an entry goes
}

type entry struct {
	cert     *Certificate
	err      error // of the last fetch
	holds    int
	waiters  int
	fetching bool
	again    bool // the source changed during the fetch
	failures int
	// Both are wall-clock times: the monotonic clock stands still while a machine is suspended.
	tried, due time.Time
}

func (e *entry) unwanted() bool { return e.holds == 0 && e.waiters == 0 }

// New chooses the source and reads the revocation lists. Nothing is fetched before Run.
func New(o Options) (*Store, error) {
	log := cmp.Or(o.Log, slog.New(slog.DiscardHandler))
	source, err := chooseSource(o, log)
	if err != nil {
		return nil, err
	}
	if o.Now == nil {
		o.Now = time.Now
	}
	s := &Store{
		source:  source,
		crlPath: o.CRLPath,
		now:     func() time.Time { return o.Now().Round(0) },
		log:     log,
		fetches: newFetchCounter(),
		wake:    pace.NewSignal(),
		entries: map[string]*entry{},
	}
	s.fetched.L = &s.mu
	s.revocations.Store(&revocations{replaced: make(chan struct{})})
	if s.crlPath != "" {
		if err := s.loadRevocations(); err != nil {
			return nil, fmt.Errorf("CRL_PATH: %w", err)
		}
	}
	if o.Registerer != nil {
		if err := o.Registerer.Register(collector{s}); err != nil {
			return nil, err
		}
	}
	return s, nil
}

// Hold fetches a certificate for id and keeps it renewed. It is forgotten when every hold has been released.
func (s *Store) Hold(id string) (release func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	e := s.entry(id)
	e.holds++
	return sync.OnceFunc(func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		e.holds--
		if e.unwanted() {
			delete(s.entries, id)
			s.fetched.Broadcast()
		}
	})
}

// entry finds or adds id. The caller holds mu.
func (s *Store) entry(id string) *entry {
	e := s.entries[id]
	if e == nil {
		e = &entry{}
		s.entries[id] = e
		s.wake.Raise()
	}
	return e
}

// Lookup returns the certificate for id, or nil if there is none that is valid. It never waits.
func (s *Store) Lookup(id string) *Certificate {
	s.mu.RLock()
	defer s.mu.RUnlock()
	if e := s.entries[id]; e != nil && e.cert.usableAt(s.now()) {
		return e.cert
	}
	return nil
}

// HasCertificate reports whether any identity has a valid certificate.
func (s *Store) HasCertificate() bool {
	s.mu.RLock()
	defer s.mu.RUnlock()
	for _, e := range s.entries {
		if e.cert.usableAt(s.now()) {
			return true
		}
	}
	return false
}

// Get waits for a valid certificate for id, ahead of prefetches and renewals.
// One that nobody holds is kept until it is due for renewal.
func (s *Store) Get(ctx context.Context, id string) (*Certificate, error) {
	if cert := s.Lookup(id); cert != nil {
		return cert, nil
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	e := s.entry(id)
	e.waiters++
	defer func() { e.waiters-- }()
	s.wake.Raise()
	for !e.cert.usableAt(s.now()) {
		if err := pace.Wait(ctx, &s.fetched); err != nil {
			return nil, fmt.Errorf("%w for %s: %w", ErrUnavailable, id, cmp.Or(e.err, err))
		}
	}
	return e.cert, nil
}

// Adopt renews every certificate that is not of the CA's given generation (see pki.Generation), and returns when
// none is left. That is how a step of a root rotation reaches this proxy at once.
// The generation is expected of new certificates until ctx ends.
// It does nothing unless the certificates come from the CA of the control at that address.
func (s *Store) Adopt(ctx context.Context, address, generation string) error {
	s.mu.Lock()
	if !s.issuedBy(address, generation) {
		s.mu.Unlock()
		return nil
	}
	s.generation = &generation
	s.mu.Unlock()
	context.AfterFunc(ctx, func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		if s.generation == &generation {
			s.generation = nil
		}
	})
	s.renewIf(func(c *Certificate) bool { return c.generation != generation })

	s.mu.Lock()
	defer s.mu.Unlock()
	for s.behind() && ctx.Err() == nil {
		_ = pace.Wait(ctx, &s.fetched)
	}
	return ctx.Err()
}

// issuedBy reports whether the control that announces generation is this store's CA. One control can have
// two addresses, so a certificate of a generation that it has announced counts too. The caller holds mu.
func (s *Store) issuedBy(address, generation string) bool {
	ca, ok := s.source.(interface{ address() string })
	if !ok {
		return false
	}
	for _, e := range s.entries {
		if e.cert != nil && (e.cert.generation == generation || e.cert.generation == s.announced) {
			s.sameCA = true
		}
	}
	s.announced = generation
	return s.sameCA || ca.address() == address
}

// behind counts a first fetch in flight too, since its answer may predate the generation. The caller holds mu.
func (s *Store) behind() bool {
	for _, e := range s.entries {
		if s.outdated(e.cert) || e.cert == nil && e.fetching {
			return true
		}
	}
	return false
}

func (s *Store) outdated(cert *Certificate) bool {
	return s.generation != nil && cert.usableAt(s.now()) && cert.generation != *s.generation
}
