// Package flows is a proxy's bounded memory of who has connected to whom.
//
// What is called for each connection may run on an event loop: it holds the
// table's lock for one lookup, and bytes are counted without it.
package flows

import (
	"context"
	"sync"
	"time"

	"github.com/ambientd/ambientd/internal/mesh/flow"
	"github.com/ambientd/ambientd/internal/sys/pace"
)

// Options bound a Table.
type Options struct {
	// Limit is the most flows that are kept, besides open ones beyond it. At 0 none is.
	Limit int
	// Retention is how long a flow outlives its last connection.
	Retention time.Duration
}

// Table is safe for concurrent use.
type Table struct {
	opts Options

	mu         sync.Mutex
	entries    map[key]*Entry
	namespaces map[string]*namespace
}

// namespace holds the flows that the pods of one namespace report.
type namespace struct {
	flow.Coverage
	pods, flows int
	// Closed flows wait in one of two queues, and the longest of all gives way. So neither a busy neighbour, a
	// scan nor a crowd of strangers can push out the few flows from which policies are written.
	known, expendable queue
}

// NewTable returns an empty table.
func NewTable(opts Options) *Table {
	return &Table{opts: opts, entries: map[key]*Entry{}, namespaces: map[string]*namespace{}}
}

// Watch notes that a pod of a namespace is served from now until stop is called.
func (t *Table) Watch(name string) (stop func()) {
	t.mu.Lock()
	defer t.mu.Unlock()
	ns := t.namespace(name)
	ns.pods++
	return func() {
		t.mu.Lock()
		defer t.mu.Unlock()
		ns.pods--
	}
}

func (t *Table) namespace(name string) *namespace {
	ns := t.namespaces[name]
	if ns == nil {
		ns = &namespace{Coverage: flow.Coverage{Namespace: name, Since: time.Now()}}
		ns.known.owner, ns.expendable.owner = ns, ns
		t.namespaces[name] = ns
	}
	return ns
}

// Open counts a new connection, which is open until the Entry is closed.
func (t *Table) Open(k *flow.Key) *Entry {
	e := t.Resume(k)
	if e != nil {
		e.connections.Add(1)
	}
	return e
}

// Resume is Open for a connection that has been counted before, under another key or by another process.
func (t *Table) Resume(k *flow.Key) *Entry {
	if t.opts.Limit == 0 {
		return nil
	}
	packed, now := pack(k), time.Now().UnixNano()
	t.mu.Lock()
	defer t.mu.Unlock()
	e := t.entry(packed, k, now)
	t.setOpen(e, e.open.Load()+1, now)
	return e
}

// Close ends a connection that Open or Resume began.
func (t *Table) Close(e *Entry) {
	if e == nil {
		return
	}
	now := time.Now().UnixNano()
	t.mu.Lock()
	defer t.mu.Unlock()
	t.setOpen(e, e.open.Load()-1, now)
}

// Count counts a connection that is never open.
func (t *Table) Count(k *flow.Key) { t.Close(t.Open(k)) }

// Rejudge moves an open connection to the flow with these outcomes, if it is not in that one.
func (t *Table) Rejudge(e *Entry, outcome, dryRun flow.Outcome) *Entry {
	if e == nil {
		return nil
	}
	k := e.Key()
	if k.Outcome == outcome && k.DryRun == dryRun {
		return e
	}
	k.Outcome, k.DryRun = outcome, dryRun
	defer t.Close(e)
	return t.Resume(&k)
}

// Replace says how many connections some flows have open, where that is counted elsewhere. It takes what it last
// returned for the same subject, and closes those of them that are no longer listed. As with Rejudge, connections that
// only move to another name or outcome are not counted again.
func (t *Table) Replace(before []*Entry, open map[flow.Key]int) (after []*Entry) {
	if t.opts.Limit == 0 {
		return nil
	}
	now, listed, counted := time.Now().UnixNano(), map[*Entry]bool{}, map[route]uint64{}
	t.mu.Lock()
	defer t.mu.Unlock()
	for _, e := range before {
		counted[e.key.route] = uint64(e.open.Load())
	}
	for k, n := range open {
		e := t.entry(pack(&k), &k, now)
		t.setOpen(e, int64(n), now)
		if known := max(counted[e.key.route], e.connections.Load()); uint64(n) > known {
			e.connections.Add(uint64(n) - known)
		}
		after, listed[e] = append(after, e), true
	}
	for _, e := range before {
		if !listed[e] {
			t.setOpen(e, 0, now)
		}
	}
	return after
}

// entry returns a new one in no queue.
func (t *Table) entry(packed key, k *flow.Key, now int64) *Entry {
	if e := t.entries[packed]; e != nil {
		return e
	}
	for len(t.entries) >= t.opts.Limit && t.forgetOne() {
	}
	ns, remote := t.namespace(k.Local().Namespace), &k.Destination
	if k.Inbound {
		remote = &k.Source
	}
	e := &Entry{key: packed, queue: &ns.known}
	if k.Verdict != flow.Allow || remote.Identity == "" && (k.Inbound || k.Service == "" && k.Name == "") {
		e.queue = &ns.expendable
	}
	e.first.Store(now)
	ns.flows++
	t.entries[packed] = e
	return e
}

// setOpen keeps a flow in its queue exactly while it has no open connection.
func (t *Table) setOpen(e *Entry, open, now int64) {
	e.queue.remove(e)
	e.open.Store(open)
	e.last.Store(now)
	if open == 0 {
		e.queue.pushNewest(e)
	}
}

func (t *Table) forgetOne() bool {
	longest := &queue{}
	for _, ns := range t.namespaces {
		for _, q := range []*queue{&ns.expendable, &ns.known} {
			if q.length > longest.length {
				longest = q
			}
		}
	}
	e := longest.oldest
	if e == nil {
		return false
	}
	longest.owner.forgot(1, time.Unix(0, e.last.Load()))
	t.drop(e)
	return true
}

func (ns *namespace) forgot(flows uint64, until time.Time) {
	ns.Forgotten += flows
	if until.After(ns.ForgottenUntil) {
		ns.ForgottenUntil = until
	}
}

func (t *Table) drop(e *Entry) {
	e.queue.remove(e)
	e.queue.owner.flows--
	delete(t.entries, e.key)
}

// Run drops the flows that have outlived the retention, until ctx ends.
func (t *Table) Run(ctx context.Context) error {
	pace.Every(ctx, min(t.opts.Retention/4, time.Minute), func() {
		for t.expireSome() {
		}
	})
	return nil
}

// expireSome reports whether there may be more to do. It stops early, because event loops wait for the lock.
func (t *Table) expireSome() (more bool) {
	cutoff, budget := time.Now().Add(-t.opts.Retention), 1000
	t.mu.Lock()
	defer t.mu.Unlock()
	for name, ns := range t.namespaces {
		for _, q := range []*queue{&ns.expendable, &ns.known} {
			for ; budget > 0 && q.oldest != nil && q.oldest.last.Load() < cutoff.UnixNano(); budget-- {
				t.drop(q.oldest)
			}
		}
		if ns.Since.Before(cutoff) {
			ns.Since = cutoff
		}
		if ns.ForgottenUntil.Before(cutoff) {
			ns.Forgotten, ns.ForgottenUntil = 0, time.Time{}
		}
		if ns.pods == 0 && ns.flows == 0 && ns.Forgotten == 0 {
			delete(t.namespaces, name)
		}
	}
	return budget == 0
}
