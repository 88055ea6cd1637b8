package tunnel

import (
	"maps"
	"testing"
	"time"

	"github.com/ambientd/ambientd/internal/testkit/expect"
)

func TestAWorkerReportsItsLoadAndItsTunnelsShares(t *testing.T) {
	r := newServer(t, nil)
	r.sync()
	var last map[*Tunnel]float64
	r.w.Call(func() {
		r.w.Balance = func(w *Worker, e *Effort) {
			if w.Busy() {
				last = maps.Collect(e.Tunnels)
			}
		}
	})
	expect.Eventually(t, "the worker's only tunnel to have all of its time", func() (seen bool) {
		r.sync()
		r.w.Call(func() {
			time.Sleep(250 * time.Millisecond) // which the loop takes for work
			seen = len(last) == 1 && last[r.tunnel] == 1
		})
		return seen
	})
	expect.Eventually(t, "a worker with nothing to do to have no load", func() bool { return r.w.Load() == 0 })
}
