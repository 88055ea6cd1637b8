package heaptrim

import (
	"context"
	"os"
	"runtime/debug"
	"runtime/metrics"
	"time"

	"github.com/prometheus/procfs"
	"golang.org/x/sys/unix"

	"github.com/ambientd/ambientd/internal/sys/pace"
)

const (
	// startTime covers a start's burst of work, which sets the peak of a process that then rests.
	startTime = 3 * time.Second
	// startPercent is the heap's growth between collections in that time. They are cheap up to smallHeap.
	startPercent, smallHeap = 30, 6 << 20
)

// Start keeps a process small while it starts, and returns when that is over.
func Start(ctx context.Context) {
	unmapProgram()
	defer debug.SetGCPercent(debug.SetGCPercent(startPercent))
	ctx, cancel := context.WithTimeout(ctx, startTime)
	defer cancel()
	live := []metrics.Sample{{Name: "/gc/heap/live:bytes"}}
	for pace.Sleep(ctx, 10*time.Millisecond) {
		if metrics.Read(live); live[0].Value.Uint64() > smallHeap {
			return
		}
	}
}

// unmapProgram lets go of the program's code, much of which only the packages' initialisation has run. Pages
// that are still needed come back from the page cache. A failure only leaves them all mapped.
func unmapProgram() {
	program, _ := os.Executable()
	self, err := procfs.Self()
	if err != nil {
		return
	}
	mappings, _ := self.ProcMaps()
	for _, m := range mappings {
		// A position-independent program has read-only pages that it has changed, but none of those can be executed.
		if m.Pathname == program && m.Perms.Execute {
			_, _, _ = unix.Syscall(unix.SYS_MADVISE, m.StartAddr, m.EndAddr-m.StartAddr, unix.MADV_DONTNEED)
		}
	}
}
