// Package heaptrim gives memory back to the kernel once a burst of work is over.
//
// Go collects when the heap has doubled. A node daemon mostly rests, so without
// this it would hold the garbage of its last burst for minutes.
package heaptrim

import (
	"context"
	"runtime/debug"
	"runtime/metrics"
	"time"

	"github.com/ambientd/ambientd/internal/sys/pace"
)

const (
	period = 500 * time.Millisecond
	// quietBytes is the most that a resting process allocates in a period.
	quietBytes = 64 << 10
	// minGarbage is the least that is worth a collection.
	minGarbage = 1 << 20
)

// Run trims the heap after each burst, until ctx ends.
func Run(ctx context.Context) {
	samples := []metrics.Sample{{Name: "/gc/heap/allocs:bytes"}, {Name: "/gc/heap/live:bytes"}}
	var h history
	for pace.Sleep(ctx, pace.UntilBeat(period)) {
		metrics.Read(samples)
		if h.due(samples[0].Value.Uint64(), samples[1].Value.Uint64()) {
			debug.FreeOSMemory()
		}
	}
}

// history holds the total allocated at the last look, and at the last trim.
type history struct{ seen, trimmed uint64 }

// due asks for garbage in proportion to the live heap, because that is what a
// collection costs.
func (h *history) due(allocated, live uint64) bool {
	quiet := allocated-h.seen <= quietBytes
	h.seen = allocated
	if !quiet || allocated-h.trimmed < max(minGarbage, live/2) {
		return false
	}
	h.trimmed = allocated
	return true
}
