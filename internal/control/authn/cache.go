package authn

import (
	"context"
	"crypto/sha256"
	"errors"
	"maps"
	"sync"
	"time"

	"golang.org/x/sync/singleflight"
)

const (
	cacheFresh = 30 * time.Second
	// cacheStale bounds how long the token of a deleted pod can work while the API server is away.
	cacheStale = time.Hour
	cacheSize  = 20_000
)

// Cache remembers accepted tokens. A proxy that starts with a hundred pods then costs one review,
// and known proxies can still renew their certificates while the API server is down.
type Cache struct {
	verify func(context.Context, string) (Caller, error)
	flight singleflight.Group

	mu       sync.Mutex
	accepted map[[sha256.Size]byte]acceptance
}

type acceptance struct {
	caller       Caller
	fresh, stale time.Time
}

// NewCache wraps verify, which returns ErrUnavailable when it has no verdict.
func NewCache(verify func(context.Context, string) (Caller, error)) *Cache {
	return &Cache{verify: verify, accepted: map[[sha256.Size]byte]acceptance{}}
}

// Verify checks a token.
func (c *Cache) Verify(ctx context.Context, token string) (Caller, error) {
	sum := sha256.Sum256([]byte(token))
	c.mu.Lock()
	last := c.accepted[sum]
	c.mu.Unlock()
	if time.Now().Before(last.fresh) {
		return last.caller, nil
	}
	caller, err, _ := c.flight.Do(string(sum[:]), func() (any, error) {
		caller, err := c.verify(ctx, token)
		switch {
		case err == nil:
			c.remember(sum, token, caller)
		case !errors.Is(err, ErrUnavailable):
			c.mu.Lock()
			delete(c.accepted, sum)
			c.mu.Unlock()
		}
		return caller, err
	})
	if errors.Is(err, ErrUnavailable) && time.Now().Before(last.stale) {
		return last.caller, nil
	}
	return caller.(Caller), err
}

func (c *Cache) remember(sum [sha256.Size]byte, token string, caller Caller) {
	claims, err := readClaims(token)
	if err != nil {
		return
	}
	now := time.Now()
	left := time.Unix(claims.Expiry, 0).Sub(now)
	c.mu.Lock()
	defer c.mu.Unlock()
	if len(c.accepted) >= cacheSize {
		maps.DeleteFunc(c.accepted, func(_ [sha256.Size]byte, a acceptance) bool { return now.After(a.stale) })
	}
	if len(c.accepted) < cacheSize {
		c.accepted[sum] = acceptance{caller, now.Add(min(left, cacheFresh)), now.Add(min(left, cacheStale))}
	}
}
