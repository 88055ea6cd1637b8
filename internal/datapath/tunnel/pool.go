package tunnel

import (
	"slices"
	"time"

	"github.com/ambientd/ambientd/internal/datapath/loop"
)

// maxCongested is how many congested tunnels for one key are enough. By then the network is the bottleneck.
const maxCongested = 4

// betterTunnelWait is how long a dial may take before a congested tunnel will do.
const betterTunnelWait = 500 * time.Millisecond

// Pool shares client tunnels among streams. Like them, it belongs to one worker.
type Pool[K comparable] struct {
	// Dial starts making a tunnel for key, and later calls done on the loop.
	// Only one dial for a key runs at a time.
	Dial func(key K, done func(*Tunnel, error))

	entries map[K]*poolEntry
}

type poolEntry struct {
	tunnels []*Tunnel
	waiters []func(*Tunnel, error)
	// overdue says that the dial under way has taken betterTunnelWait.
	dialling, overdue bool
}

// available returns the first tunnel that is not congested, or else the one with
// the fewest streams. enough says that another tunnel would not help.
func (e *poolEntry) available() (best *Tunnel, enough bool) {
	congested := 0
	for _, t := range e.tunnels {
		if !t.Available() {
			continue
		}
		if !t.congested() {
			return t, true
		}
		congested++
		if best == nil || len(t.streams) < len(best.streams) {
			best = t
		}
	}
	return best, congested >= maxCongested
}

func (p *Pool[K]) entry(key K) *poolEntry {
	e := p.entries[key]
	if e == nil {
		if p.entries == nil {
			p.entries = map[K]*poolEntry{}
		}
		e = &poolEntry{}
		p.entries[key] = e
	}
	return e
}

// Get calls use, now or later, with an Available tunnel or the dial's error.
// It prefers a new tunnel to a congested one, and that to an error.
func (p *Pool[K]) Get(key K, use func(*Tunnel, error)) {
	e := p.entry(key)
	t, enough := e.available()
	if enough || t != nil && e.overdue {
		use(t, nil)
		return
	}
	e.waiters = append(e.waiters, use)
	if e.dialling {
		return
	}
	e.dialling = true
	patience := &loop.Timer{Fire: func() {
		e.overdue = true
		p.serve(key, e, nil)
	}}
	if t != nil {
		t.w.Start(patience, betterTunnelWait)
	}
	p.Dial(key, func(made *Tunnel, err error) {
		if t != nil {
			t.w.Stop(patience)
		}
		e.dialling, e.overdue = false, false
		if err == nil {
			p.Add(key, made)
		}
		p.serve(key, e, err)
		p.Prune(key)
	})
}

// serve has those who wait try again, or after a failed dial take what there is.
func (p *Pool[K]) serve(key K, e *poolEntry, failure error) {
	waiters := e.waiters
	e.waiters = nil
	for _, use := range waiters {
		if failure == nil {
			p.Get(key, use)
		} else if congested, _ := e.available(); congested != nil {
			use(congested, nil)
		} else {
			use(nil, failure)
		}
	}
}

// Add puts a tunnel into the pool.
func (p *Pool[K]) Add(key K, t *Tunnel) {
	e := p.entry(key)
	e.tunnels = append(e.tunnels, t)
}

// Prune forgets the tunnels for key that will take no more streams. An owner
// calls it when one has closed or moved.
func (p *Pool[K]) Prune(key K) {
	e := p.entries[key]
	if e == nil {
		return
	}
	e.tunnels = slices.DeleteFunc(e.tunnels, func(t *Tunnel) bool { return !t.Usable() })
	if len(e.tunnels) == 0 && !e.dialling {
		delete(p.entries, key)
	}
}
