package tunnel

import (
	"iter"
	"maps"
	"testing"
	"time"
)

func TestAWorkerReportsItsLoadAndItsTunnelsShares(t *testing.T) {
	r := newServer(t, nil)
	r.sync()
	var last map[*Tunnel]float64
	r.w.Call(func() {
		r.w.Balance = func(w *Worker, shares iter.Seq2[*Tunnel, float64]) {
			if w.Busy() {
				last = maps.Collect(shares)
			}
		}
	})
	for deadline, seen := time.Now().Add(patience), false; !seen; {
		if r.sync(); time.Now().After(deadline) {
			t.Fatal("the worker's only tunnel never had all of its time")
		}
		r.w.Call(func() {
			time.Sleep(250 * time.Millisecond) // which the loop takes for work
			seen = len(last) == 1 && last[r.tunnel] == 1
		})
	}
	for deadline := time.Now().Add(patience); r.w.Load() > 0; time.Sleep(10 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("a worker with nothing to do has a load of %v", r.w.Load())
		}
	}
}
