package dns

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"net"
	"net/netip"
	"slices"
	"sync"
	"time"

	"github.com/miekg/dns"
	"golang.org/x/sync/singleflight"

	"github.com/ambientd/ambientd/internal/datapath/sock"
)

const (
	maxCachedNames = 4096
	// maxTried is how many addresses of each family one connection may try.
	maxTried      = 8
	lookupTimeout = 10 * time.Second
	minTTL        = time.Second
	maxTTL        = 5 * time.Minute
	// defaultTTL is for an answer from the hosts file or over TCP.
	defaultTTL = 5 * time.Second
	// maxStale is how long old addresses serve while the name server is away.
	maxStale = 5 * time.Minute
)

// ResolverOptions configure a Resolver.
type ResolverOptions struct {
	// IPv6 allows IPv6 addresses.
	IPv6 bool
	// Mark exempts queries from capture, where the proxy's own namespace is captured.
	Mark int
}

// Resolver finds the addresses of hostname-only workloads, as the proxy's own
// resolv.conf and hosts file direct, and caches them for their TTL.
type Resolver struct {
	// lookup returns a TTL of 0 if it saw none.
	lookup  func(ctx context.Context, hostname string) ([]netip.Addr, time.Duration, error)
	flights singleflight.Group

	mu    sync.RWMutex
	cache map[string]resolution
}

type resolution struct {
	v4, v6           []netip.Addr
	err              error
	expires, useless time.Time
}

// NewResolver returns a resolver with an empty cache.
func NewResolver(opts ResolverOptions) *Resolver {
	return &Resolver{lookup: opts.lookup, cache: map[string]resolution{}}
}

// Cached is Resolve without waiting. It returns nil if it has no address.
func (r *Resolver) Cached(hostname string, like netip.Addr) []netip.Addr {
	found, fresh := r.get(hostname)
	if !fresh || found.err != nil {
		return nil
	}
	return found.pick(like)
}

// Resolve returns addresses of hostname in the order in which to try them: at random, but like's family first.
// Callers that ask for one name at one time share a lookup.
func (r *Resolver) Resolve(ctx context.Context, hostname string, like netip.Addr) ([]netip.Addr, error) {
	found := r.resolve(ctx, hostname)
	if found.err != nil {
		return nil, fmt.Errorf("resolving %s: %w", hostname, found.err)
	}
	return found.pick(like), nil
}

// Has reports whether hostname resolves to ip.
func (r *Resolver) Has(ctx context.Context, hostname string, ip netip.Addr) bool {
	found := r.resolve(ctx, hostname)
	return slices.Contains(found.v4, ip) || slices.Contains(found.v6, ip)
}

func (r *Resolver) resolve(ctx context.Context, hostname string) resolution {
	found, fresh := r.get(hostname)
	if !fresh {
		select {
		case result := <-r.flights.DoChan(hostname, func() (any, error) { return r.refresh(hostname), nil }):
			found = result.Val.(resolution)
		case <-ctx.Done():
			found.err = context.Cause(ctx)
		}
	}
	return found
}

func (r *Resolver) get(hostname string) (found resolution, fresh bool) {
	r.mu.RLock()
	defer r.mu.RUnlock()
	found = r.cache[hostname]
	return found, time.Now().Before(found.expires)
}

func (r *Resolver) refresh(hostname string) resolution {
	old, fresh := r.get(hostname)
	if fresh {
		return old
	}
	ctx, cancel := context.WithTimeout(context.Background(), lookupTimeout)
	defer cancel()
	addresses, ttl, err := r.lookup(ctx, hostname)
	if err == nil && len(addresses) == 0 {
		err = &net.DNSError{Err: "no address", Name: hostname, IsNotFound: true}
	}
	now := time.Now()
	next := resolution{err: err, expires: now.Add(minTTL)}
	dnsErr, _ := errors.AsType[*net.DNSError](err)
	if err == nil {
		next.expires = now.Add(min(cmp.Or(ttl, defaultTTL), maxTTL))
		next.useless = next.expires.Add(maxStale)
		for _, ip := range addresses {
			ip = ip.Unmap()
			if ip.Is4() {
				next.v4 = append(next.v4, ip)
			} else {
				next.v6 = append(next.v6, ip)
			}
		}
	} else if (dnsErr == nil || !dnsErr.IsNotFound) && now.Before(old.useless) {
		// Each retry holds connections up for as long as the server stays silent.
		next = old
		next.expires = now.Add(3 * lookupTimeout)
	}

	r.mu.Lock()
	defer r.mu.Unlock()
	delete(r.cache, hostname)
	for victim := range r.cache {
		if len(r.cache) < maxCachedNames {
			break
		}
		delete(r.cache, victim)
	}
	r.cache[hostname] = next
	return next
}

func (r resolution) pick(like netip.Addr) (order []netip.Addr) {
	families := [][]netip.Addr{r.v6, r.v4}
	if like.Unmap().Is4() {
		slices.Reverse(families)
	}
	for _, from := range families {
		for _, i := range rand.Perm(len(from))[:min(len(from), maxTried)] {
			order = append(order, from[i])
		}
	}
	return order
}

// lookup uses Go's resolver, which knows search lists, the hosts file and
// retries but hides TTLs, so it reads those off the replies as they pass.
func (o ResolverOptions) lookup(ctx context.Context, hostname string) ([]netip.Addr, time.Duration, error) {
	var mu sync.Mutex
	var lowest time.Duration
	see := func(ttl time.Duration) {
		mu.Lock()
		defer mu.Unlock()
		lowest = min(cmp.Or(lowest, ttl), ttl)
	}
	dialer := net.Dialer{Control: sock.Marking(o.Mark)}
	resolver := net.Resolver{PreferGo: true, Dial: func(ctx context.Context, network, address string) (net.Conn, error) {
		conn, err := dialer.DialContext(ctx, network, address)
		if udp, ok := conn.(*net.UDPConn); ok {
			return ttlReader{udp, see}, nil
		}
		return conn, err
	}}
	network := "ip4"
	if o.IPv6 {
		network = "ip"
	}
	addresses, err := resolver.LookupNetIP(ctx, network, hostname)
	// A lookup that has timed out may still be reading.
	mu.Lock()
	defer mu.Unlock()
	return addresses, lowest, err
}

// ttlReader tells see the TTL of each record that is read, raised to minTTL.
type ttlReader struct {
	*net.UDPConn
	see func(time.Duration)
}

func (r ttlReader) Read(b []byte) (int, error) {
	n, err := r.UDPConn.Read(b)
	var reply dns.Msg
	if err == nil && reply.Unpack(b[:n]) == nil {
		for _, record := range reply.Answer {
			r.see(max(time.Duration(record.Header().Ttl)*time.Second, minTTL))
		}
	}
	return n, err
}
