package soak

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/ambientd/ambientd/e2e/sandbox/harness"
)

const port = 8080

// allowed are the paths that work unless a fault cuts them.
var allowed = [][2]string{
	{"clients/web", "vault/db"}, {"clients/web", "vault/cache"}, {"clients/api", "vault/db"}, {"clients/api", "vault/cache"},
	{"clients/web", "flip/app"}, {"clients/api", "outside/legacy"}, {"outside/legacy", "clients/api"},
}

type soak struct {
	t      *testing.T
	m      *harness.Mesh
	random *rand.Rand // the test goroutine's

	// These are odd while flip/app is enrolled, and while the guest is denied.
	flipped, guestDenied atomic.Int64
	churned              int

	clients                          sync.WaitGroup
	bytes, connections, cut, refused atomic.Int64
}

var errCorrupt = errors.New("a corrupt byte")

// converse returns how many bytes came back. It compares them as they come, so
// that a connection which a fault cuts is checked too.
func (s *soak) converse(ctx context.Context, from, address string, seed uint64, size int64) (int64, error) {
	ctx, cancel := context.WithTimeout(ctx, 20*time.Second)
	defer cancel()
	conn, err := s.m.Sandbox.Dial(ctx, from, "tcp", address)
	if err != nil {
		return 0, err
	}
	var writer sync.WaitGroup
	defer writer.Wait()
	defer conn.Close()
	defer context.AfterFunc(ctx, func() { conn.Close() })()
	writer.Go(func() { _, _ = io.CopyN(conn, harness.Stream(seed), size) })
	source, got, want := harness.Stream(seed), make([]byte, 16<<10), make([]byte, 16<<10)
	var total int64
	for total < size && err == nil {
		var n int
		n, err = conn.Read(got)
		_, _ = source.Read(want[:n])
		if total += int64(n); total > size || !bytes.Equal(got[:n], want[:n]) {
			return total, errCorrupt
		}
	}
	return total, err
}

func (s *soak) repeat(ctx context.Context, step func(*rand.Rand)) {
	random := rand.New(rand.NewPCG(s.random.Uint64(), 0))
	s.clients.Go(func() {
		for ctx.Err() == nil {
			step(random)
			time.Sleep(time.Duration(random.IntN(200)) * time.Millisecond)
		}
	})
}

func (s *soak) startTraffic(ctx context.Context) {
	for i, path := range allowed {
		address := s.m.Addr(path[1], port)
		if i%2 == 1 {
			address = s.m.Addr6(path[1], port)
		}
		s.repeat(ctx, func(random *rand.Rand) {
			n, err := s.converse(ctx, path[0], address, random.Uint64(), 1+random.Int64N(1<<random.IntN(23)))
			s.bytes.Add(n)
			s.connections.Add(1)
			if errors.Is(err, errCorrupt) {
				s.t.Errorf("%v: %v within %d bytes", path, err, n)
			} else if err != nil {
				s.cut.Add(1)
			}
		})
	}
	var always atomic.Int64
	always.Store(1)
	for _, f := range []struct {
		from, to string
		epoch    *atomic.Int64
	}{
		{"outside/legacy", "vault/db", &always}, {"outside/legacy", "vault/cache", &always}, {"outside/legacy", "flip/app", &s.flipped},
		{"clients/intruder", "vault/db", &always}, {"clients/intruder", "vault/cache", &always}, {"clients/guest", "vault/cache", &s.guestDenied},
	} {
		address := s.m.Addr(f.to, port)
		s.repeat(ctx, func(*rand.Rand) { s.probe(ctx, f.from, f.to, address, f.epoch) })
	}
}

// probe makes a connection that must carry nothing if the epoch is odd throughout.
func (s *soak) probe(ctx context.Context, from, to, address string, epoch *atomic.Int64) {
	ctx, cancel := context.WithTimeout(ctx, 2*time.Second)
	defer cancel()
	before := epoch.Load()
	n, _ := s.converse(ctx, from, address, 0, 1)
	switch {
	case before%2 == 0 || epoch.Load() != before:
	case n > 0:
		s.t.Errorf("a forbidden connection from %s reached %s", from, to)
	default:
		s.refused.Add(1)
	}
}

// awaitProgress lets traffic run between two faults.
func (s *soak) awaitProgress() {
	done := func() int64 { return s.connections.Load() - s.cut.Load() }
	want := done() + 2*int64(len(allowed))
	s.m.Eventually("traffic to flow", func() error {
		if done() < want {
			return errors.New("too few connections have finished")
		}
		return nil
	})
}

func (s *soak) checkEveryPath() {
	for _, path := range allowed {
		address := s.m.Addr(path[1], port)
		s.m.Eventually(fmt.Sprint(path), func() error {
			_, err := s.converse(s.t.Context(), path[0], address, 0, 1<<20)
			return err
		})
	}
}
