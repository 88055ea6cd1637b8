package tunnel

import "slices"

// Pool shares client tunnels among streams. Like them, it belongs to one worker.
type Pool[K comparable] struct {
	// Dial starts making a tunnel for key, and later calls done on the loop.
	// Only one dial for a key runs at a time.
	Dial func(key K, done func(*Tunnel, error))

	entries map[K]*poolEntry
}

type poolEntry struct {
	tunnels []*Tunnel
	waiters []func(*Tunnel, error) // not empty exactly while a dial runs
}

func (e *poolEntry) available() *Tunnel {
	for _, t := range e.tunnels {
		if t.Available() {
			return t
		}
	}
	return nil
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
func (p *Pool[K]) Get(key K, use func(*Tunnel, error)) {
	e := p.entry(key)
	if t := e.available(); t != nil {
		use(t, nil)
		return
	}
	e.waiters = append(e.waiters, use)
	if len(e.waiters) > 1 {
		return
	}
	p.Dial(key, func(t *Tunnel, err error) {
		waiters := e.waiters
		e.waiters = nil
		if err == nil {
			p.Add(key, t)
		}
		for _, use := range waiters {
			if err != nil {
				use(nil, err)
			} else {
				p.Get(key, use)
			}
		}
		p.Prune(key)
	})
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
	if len(e.tunnels)+len(e.waiters) == 0 {
		delete(p.entries, key)
	}
}
