package mesh

import (
	"hash/maphash"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/ambientd/ambientd/internal/mesh/xds/workload"
)

// Store holds the current Snapshot. Readers never wait for a writer.
type Store struct {
	current atomic.Pointer[Snapshot]

	writing     sync.Mutex // guards the fields below, and orders notifications
	lastTx      uint64
	profiles    interner[Profile]
	placements  interner[Placement]
	subscribers []*func(Change)
	// split and own are reused for each workload.
	split splitWorkload
	own   workload.Workload
}

// Change says what one update did, in order.
type Change struct {
	New       *Snapshot
	Workloads []WorkloadChange
	Services  []ServiceChange
	Policies  []PolicyChange
}

// WorkloadChange has no Old for an addition and no New for a removal.
type WorkloadChange struct{ Old, New *Workload }

// ServiceChange has no Old for an addition and no New for a removal.
type ServiceChange struct{ Old, New *Service }

// PolicyChange has no Old for an addition and no New for a removal.
type PolicyChange struct{ Old, New *Policy }

// NewStore returns an empty store.
func NewStore() *Store {
	s := &Store{profiles: newInterner(decodeProfile), placements: newInterner(decodePlacement)}
	s.current.Store(&Snapshot{seed: maphash.MakeSeed()})
	return s
}

// Snapshot returns the current state.
func (s *Store) Snapshot() *Snapshot { return s.current.Load() }

// Update runs edit, publishes all of its changes at once, and then tells the
// subscribers. The Tx must not be used after edit returns.
func (s *Store) Update(edit func(*Tx)) {
	s.writing.Lock()
	defer s.writing.Unlock()

	next := *s.Snapshot()
	s.lastTx++
	tx := &Tx{id: s.lastTx, store: s, next: &next, change: Change{New: &next}}
	edit(tx)
	tx.mergeEndpoints()
	tx.mergePolicies()
	s.current.Store(&next)

	if len(tx.change.Workloads)+len(tx.change.Services)+len(tx.change.Policies) == 0 {
		return
	}
	for _, notify := range s.subscribers {
		(*notify)(tx.change)
	}
}

// Subscribe has notify called after each update that changed something. It
// runs on the updating goroutine, so it delays the next update and must not
// start one, subscribe or cancel.
func (s *Store) Subscribe(notify func(Change)) (cancel func()) {
	s.writing.Lock()
	defer s.writing.Unlock()
	s.subscribers = append(s.subscribers, &notify)
	return func() {
		s.writing.Lock()
		defer s.writing.Unlock()
		s.subscribers = slices.DeleteFunc(s.subscribers, func(f *func(Change)) bool { return f == &notify })
	}
}
