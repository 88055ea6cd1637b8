package tunnel

import "iter"

// readEffort is the fixed cost of a read and of the write that follows it, as
// the number of bytes that take as long to carry.
const readEffort = 8 << 10

// effort is what a worker has carried in the present period of its loop's load.
type effort struct {
	total   int
	tunnels []*Tunnel // those whose own effort is not 0
	// sequence holds the method value of shares, which would otherwise be allocated in each period.
	sequence iter.Seq2[*Tunnel, float64]
}

// spend counts one read of n bytes. t is nil for a relay.
func (e *effort) spend(t *Tunnel, n int) {
	e.total += readEffort + n
	if t == nil {
		return
	}
	if t.effort == 0 {
		e.tunnels = append(e.tunnels, t)
	}
	t.effort += readEffort + n
}

// shares yields each open tunnel that has had work, with its share of all the worker's.
func (e *effort) shares(yield func(*Tunnel, float64) bool) {
	for _, t := range e.tunnels {
		if !t.closed && !yield(t, float64(t.effort)/float64(e.total)) {
			return
		}
	}
}

// Balancer is told after each period of a worker's load what share of the work
// each tunnel had. It may Export tunnels.
type Balancer func(w *Worker, shares iter.Seq2[*Tunnel, float64])

func (w *Worker) endPeriod() {
	e := &w.effort
	if w.Balance != nil && len(e.tunnels) > 0 {
		w.Balance(w, e.sequence)
	}
	for _, t := range e.tunnels {
		t.effort = 0
	}
	clear(e.tunnels)
	e.total, e.tunnels = 0, e.tunnels[:0]
}
