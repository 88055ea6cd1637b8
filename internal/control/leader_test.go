package control

import (
	"context"
	"log/slog"
	"os"
	"path/filepath"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/ambientd/ambientd/internal/kube"
)

// candidate is an elector whose way to the Lease, a symbolic link, can be cut.
type candidate struct {
	link    string
	leading atomic.Bool
	stop    func()
}

func TestOneReplicaLeadsAtATime(t *testing.T) {
	manifests, state, links := t.TempDir(), t.TempDir(), t.TempDir()
	synctest.Test(t, func(t *testing.T) {
		var leaders atomic.Int32
		start := func(name string) *candidate {
			c := &candidate{link: filepath.Join(links, name)}
			if err := os.Symlink(state, c.link); err != nil {
				t.Fatal(err)
			}
			client, err := kube.New(kube.Config{Manifests: manifests, StateDir: c.link, Writer: name})
			if err != nil {
				t.Fatal(err)
			}
			e := &elector{cluster: client, namespace: "mesh", name: name, leading: prometheus.NewGauge(prometheus.GaugeOpts{}), log: slog.New(slog.DiscardHandler)}
			ctx, cancel := context.WithCancel(t.Context())
			var wg sync.WaitGroup
			c.stop = func() { cancel(); wg.Wait() }
			t.Cleanup(c.stop)
			wg.Go(func() {
				_ = e.run(ctx, func(term context.Context) error {
					if leaders.Add(1) > 1 {
						t.Errorf("%s leads while another does", name)
					}
					c.leading.Store(true)
					<-term.Done()
					c.leading.Store(false)
					leaders.Add(-1)
					return nil
				})
			})
			// Out of step with the others, so that the order of their turns is fixed.
			time.Sleep(renewInterval / 3)
			return c
		}
		expect := func(after time.Duration, c *candidate, leading bool, why string) {
			t.Helper()
			time.Sleep(after)
			if synctest.Wait(); c.leading.Load() != leading {
				t.Fatalf("%s: leading = %v", why, !leading)
			}
		}

		a, b := start("a"), start("b")
		expect(3*leaseDuration, a, true, "the first replica renews its lease")

		if err := os.Remove(a.link); err != nil {
			t.Fatal(err)
		}
		expect(renewDeadline/2, a, true, "a short outage does not end a term")
		expect(renewDeadline/2, a, false, "a leader that cannot renew stops")
		expect(0, b, false, "another waits until the lease has run out")
		expect(leaseDuration, b, true, "and then takes over")

		c := start("c")
		b.stop()
		expect(renewInterval, c, true, "a leader that shuts down hands over at once")
	})
}
