package dns

import (
	"cmp"
	"context"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"golang.org/x/sys/unix"

	"github.com/ambientd/ambientd/internal/testkit/nstest"
)

var v4, v6 = netip.MustParseAddr("192.0.2.1"), netip.MustParseAddr("2001:db8::1")

func TestResolverCachesForTheTTLAndOutlastsAnOutage(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var failure error
		lookups := 0
		r := NewResolver(ResolverOptions{})
		r.lookup = func(context.Context, string) ([]netip.Addr, time.Duration, error) {
			lookups++
			time.Sleep(time.Millisecond)
			return []netip.Addr{v6, v4}, time.Minute, failure
		}
		expect := func(when string, like, want netip.Addr, wantLookups int) {
			if got, err := r.Resolve(t.Context(), "outside.test", like); cmp.Or(got...) != want || (err == nil) != want.IsValid() || lookups != wantLookups {
				t.Errorf("%s: %v, %v after %d lookups", when, got, err, lookups)
			}
		}
		var callers sync.WaitGroup
		for range 10 {
			callers.Go(func() { expect("at once", v4, v4, 1) })
		}
		callers.Wait()
		time.Sleep(59 * time.Second)
		if got := r.Cached("outside.test", v6); cmp.Or(got...) != v6 {
			t.Errorf("Cached = %v", got)
		}

		time.Sleep(2 * time.Second)
		failure = &net.DNSError{IsTimeout: true}
		expect("in an outage", v4, v4, 2)
		time.Sleep(maxStale)
		expect("after a long outage", v4, netip.Addr{}, 3)
		expect("a failure is cached", v4, netip.Addr{}, 3)

		time.Sleep(minTTL)
		failure = nil
		expect("after it", v4, v4, 4)
		time.Sleep(time.Minute)
		failure = &net.DNSError{IsNotFound: true}
		expect("once deleted", v4, netip.Addr{}, 5)
	})
}

func TestResolverFollowsResolvConfAndSeesTheTTL(t *testing.T) {
	// Both the mount and the loopback are in the test binary's own namespaces.
	conf := filepath.Join(t.TempDir(), "resolv.conf")
	if err := os.WriteFile(conf, []byte("nameserver 127.0.0.1\nsearch test\n"), 0o600); err != nil {
		t.Fatal(err)
	}
	if err := unix.Mount(conf, "/etc/resolv.conf", "", unix.MS_BIND, ""); err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = unix.Unmount("/etc/resolv.conf", unix.MNT_DETACH) })
	nameServer(t, nstest.Host(t), "127.0.0.1:53")

	addresses, ttl, err := ResolverOptions{IPv6: true, Mark: 1}.lookup(t.Context(), "outside")
	if err != nil || len(addresses) != 1 || addresses[0].Unmap() != v4 || ttl != 77*time.Second {
		t.Errorf("%v for %s: %v", addresses, ttl, err)
	}
}
