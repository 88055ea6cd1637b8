package tunnel

// readEffort is the fixed cost of a read and of the write that follows it, as
// the number of bytes that take as long to carry.
const readEffort = 8 << 10

// Effort is what a worker has carried in the present period of its loop's load.
type Effort struct {
	total int
	// Those whose own effort is not 0.
	tunnels []*Tunnel
	relays  []*Relay
}

// spend counts one read of n bytes.
func (e *Effort) spend(t *Tunnel, n int) {
	if t.effort == 0 {
		e.tunnels = append(e.tunnels, t)
	}
	t.effort += readEffort + n
	e.total += readEffort + n
}

func (e *Effort) spendOnRelay(r *Relay, n int) {
	if r.effort == 0 {
		e.relays = append(e.relays, r)
	}
	r.effort += readEffort + n
	e.total += readEffort + n
}

// Tunnels yields each open tunnel that has had work, with its share of all the worker's.
func (e *Effort) Tunnels(yield func(*Tunnel, float64) bool) {
	for _, t := range e.tunnels {
		if !t.closed && !yield(t, float64(t.effort)/float64(e.total)) {
			return
		}
	}
}

// Relays does the same for relays.
func (e *Effort) Relays(yield func(*Relay, float64) bool) {
	for _, r := range e.relays {
		if !r.closed && !yield(r, float64(r.effort)/float64(e.total)) {
			return
		}
	}
}

// Balancer is called after each period of a worker's load. It may Export tunnels and relays.
type Balancer func(*Worker, *Effort)

func (w *Worker) endPeriod() {
	e := &w.effort
	if w.Balance != nil && e.total > 0 {
		w.Balance(w, e)
	}
	for _, t := range e.tunnels {
		t.effort = 0
	}
	for _, r := range e.relays {
		r.effort = 0
	}
	clear(e.tunnels)
	clear(e.relays)
	e.total, e.tunnels, e.relays = 0, e.tunnels[:0], e.relays[:0]
}
