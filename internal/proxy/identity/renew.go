package identity

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/ambientd/ambientd/internal/sys/pace"
)

const (
	maxFetches   = 8
	fetchTimeout = 90 * time.Second // longer than the CA waits for an outside signer
	maxBackoff   = 150 * time.Second
	// tick is how often the wall clock is read. One long timer would sleep through a suspend or a clock step.
	tick = 500 * time.Millisecond
)

// Run fetches and renews certificates until ctx ends.
func (s *Store) Run(ctx context.Context) error {
	var wg sync.WaitGroup
	defer wg.Wait()
	wg.Go(func() { s.source.Run(ctx, s.sourceChanged) })
	if s.crlPath != "" {
		wg.Go(func() { s.watchRevocations(ctx) })
	}
	ticker := time.NewTicker(tick)
	defer ticker.Stop()
	for {
		for id, e := range s.takeDue() {
			wg.Go(func() { s.fetch(ctx, id, e) })
		}
		select {
		case <-ctx.Done():
			return nil
		case <-ticker.C:
		case <-s.wake:
		}
	}
}

// takeDue picks what to fetch now: identities that a connection waits for, then the longest overdue.
func (s *Store) takeDue() map[string]*entry {
	s.mu.Lock()
	defer s.mu.Unlock()
	now := s.now()
	var due []string
	for id, e := range s.entries {
		switch {
		case e.fetching || !e.isDue(now):
		case e.unwanted():
			delete(s.entries, id)
			s.fetched.Broadcast()
		default:
			due = append(due, id)
		}
	}
	slices.SortFunc(due, func(a, b string) int {
		x, y := s.entries[a], s.entries[b]
		return cmp.Or(y.waiters-x.waiters, x.due.Compare(y.due))
	})
	taken := map[string]*entry{}
	for _, id := range due[:min(len(due), maxFetches-s.running)] {
		taken[id] = s.entries[id]
		taken[id].fetching = true
		s.running++
	}
	return taken
}

func (e *entry) isDue(now time.Time) bool {
	clockWentBack := now.Before(e.tried.Add(-time.Minute))
	// A waiting connection does not sit out a long backoff.
	wanted := e.waiters > 0 && !e.cert.usableAt(now) && now.Sub(e.tried) >= time.Second
	return !now.Before(e.due) || clockWentBack || wanted
}

func (s *Store) fetch(ctx context.Context, id string, e *entry) {
	fetchCtx, cancel := context.WithTimeout(ctx, s.patience(e))
	cert, err := s.source.Fetch(fetchCtx, id)
	cancel()
	now := s.now()
	if err == nil && !cert.usableAt(now) {
		err = fmt.Errorf("the certificate expired at %s", cert.TLS.Leaf.NotAfter.Format(time.RFC3339))
	}

	s.mu.Lock()
	e.err, e.tried = err, now
	if err == nil {
		e.cert = cert
	}
	if err == nil && !s.outdated(cert) {
		e.failures, e.due = 0, cert.renewalTime(now)
	} else {
		// An outdated certificate came from a replica that is a moment behind.
		e.due = now.Add(backoff(e.failures, e.backoffLimit(now)))
		e.failures++
	}
	if e.again {
		e.due = now
	}
	next := e.due.Sub(now).Round(time.Millisecond)
	e.fetching, e.again = false, false
	s.running--
	s.fetched.Broadcast()
	s.mu.Unlock()
	s.wake.Raise()

	switch {
	case ctx.Err() != nil:
	case err != nil:
		s.fetches.WithLabelValues("failure").Inc()
		s.log.Warn("cannot get a certificate", "identity", id, "error", err, "retry", next)
	default:
		s.fetches.WithLabelValues("success").Inc()
		s.log.Debug("got a certificate", "identity", id, "expires", cert.TLS.Leaf.NotAfter, "renewal", next)
	}
}

// patience keeps one request that hangs from using up the rest of a certificate's life.
func (s *Store) patience(e *entry) time.Duration {
	s.mu.RLock()
	defer s.mu.RUnlock()
	if now := s.now(); e.cert.usableAt(now) {
		return min(fetchTimeout, max(e.cert.TLS.Leaf.NotAfter.Sub(now)/2, 10*time.Second))
	}
	return fetchTimeout
}

// backoffLimit shrinks as expiry nears, so that a CA which returns just in time is still noticed.
func (e *entry) backoffLimit(now time.Time) time.Duration {
	if !e.cert.usableAt(now) {
		return 15 * time.Second
	}
	return min(maxBackoff, max(e.cert.TLS.Leaf.NotAfter.Sub(now)/4, tick))
}

// backoff is the pause after failures in a row to get a certificate.
func backoff(failures int, limit time.Duration) time.Duration {
	return pace.Backoff{First: tick, Max: limit, Jitter: 0.2}.Nth(failures)
}

func (s *Store) sourceChanged() {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, e := range s.entries {
		e.due, e.again = time.Time{}, e.fetching
	}
	s.wake.Raise()
}

func (s *Store) renewIf(stale func(*Certificate) bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, e := range s.entries {
		if e.cert != nil && stale(e.cert) {
			e.due, e.failures = time.Time{}, 0
		}
	}
	s.wake.Raise()
}
