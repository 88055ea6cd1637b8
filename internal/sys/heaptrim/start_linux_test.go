package heaptrim

import (
	"runtime"
	"runtime/debug"
	"testing"

	"github.com/ambientd/ambientd/internal/testkit/expect"
)

func TestAStartLeavesTheCollectorAsItWasSet(t *testing.T) {
	defer debug.SetGCPercent(debug.SetGCPercent(77))
	large := make([]byte, 2*smallHeap)
	runtime.GC()
	Start(t.Context())
	runtime.KeepAlive(large)
	expect.Equal(t, "the percentage", debug.SetGCPercent(77), 77)
}
