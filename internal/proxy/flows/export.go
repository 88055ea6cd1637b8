package flows

import (
	"bufio"
	"cmp"
	"encoding/json"
	"fmt"
	"io"
	"iter"
	"maps"
	"slices"
	"time"

	"github.com/ambientd/ambientd/internal/mesh/flow"
)

// Coverage says how far back the table goes, for each namespace.
func (t *Table) Coverage() []flow.Coverage {
	t.mu.Lock()
	defer t.mu.Unlock()
	all := make([]flow.Coverage, 0, len(t.namespaces))
	for _, ns := range t.namespaces {
		all = append(all, ns.Coverage)
	}
	return all
}

// Len counts the flows.
func (t *Table) Len() int {
	t.mu.Lock()
	defer t.mu.Unlock()
	return len(t.entries)
}

// All yields every flow, the most recent first.
func (t *Table) All() iter.Seq[flow.Flow] {
	return func(yield func(flow.Flow) bool) {
		t.mu.Lock()
		entries := slices.AppendSeq(make([]*Entry, 0, len(t.entries)), maps.Values(t.entries))
		t.mu.Unlock()
		slices.SortFunc(entries, func(a, b *Entry) int { return cmp.Compare(b.last.Load(), a.last.Load()) })
		now := time.Now()
		for _, e := range entries {
			if !yield(flow.Flow{Key: e.Key(), Counts: e.counts(now)}) {
				return
			}
		}
	}
}

// WriteJSON writes a flow.Table, a flow at a time. It keeps the flows that were open within a time and have an end in a
// namespace. Zero and "" keep all.
func (t *Table) WriteJSON(out io.Writer, namespace string, within time.Duration) error {
	w, cutoff := bufio.NewWriter(out), time.Now().Add(-within)
	encoder := json.NewEncoder(w)
	fmt.Fprintf(w, `{"limit":%d,"coverage":`, t.opts.Limit)
	if err := encoder.Encode(t.Coverage()); err != nil {
		return err
	}
	fmt.Fprint(w, `,"flows":[`)
	separator := ""
	for f := range t.All() {
		if within > 0 && f.Last.Before(cutoff) || namespace != "" && f.Source.Namespace != namespace && f.Destination.Namespace != namespace {
			continue
		}
		fmt.Fprint(w, separator)
		if err := encoder.Encode(&f); err != nil {
			return err
		}
		separator = ","
	}
	fmt.Fprintln(w, "]}")
	return w.Flush()
}

// Inherit adds a predecessor's flows, which come in the order of All. Their open connections are resumed separately.
func (t *Table) Inherit(coverage []flow.Coverage, inherited []flow.Flow) {
	if t.opts.Limit == 0 {
		return
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	for _, c := range coverage {
		ns := t.namespace(c.Namespace)
		ns.forgot(c.Forgotten, c.ForgottenUntil)
		if c.Since.Before(ns.Since) {
			ns.Since = c.Since
		}
	}
	for _, f := range inherited {
		e := t.entry(pack(&f.Key), &f.Key, f.First.UnixNano())
		if e.last.Load() == 0 {
			e.last.Store(f.Last.UnixNano())
			e.queue.pushOldest(e)
		}
		e.first.Store(min(e.first.Load(), f.First.UnixNano()))
		e.up.Add(f.BytesUp)
		e.down.Add(f.BytesDown)
		if f.Old { // Both processes have been told of the same connections.
			e.connections.Store(max(e.connections.Load(), f.Connections))
		} else {
			e.connections.Add(f.Connections)
		}
	}
}
