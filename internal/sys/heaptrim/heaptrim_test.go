package heaptrim

import "testing"

func TestTheHeapIsTrimmedOnceAfterEachBurst(t *testing.T) {
	const mb = 1 << 20
	var h history
	for _, step := range []struct {
		name            string
		allocated, live uint64
		want            bool
	}{
		{"in a burst", 10 * mb, 4 * mb, false},
		{"after it", 10*mb + 100, 4 * mb, true},
		{"still at rest", 10*mb + 200, 4 * mb, false},
		{"in a small burst on a large heap", 20 * mb, 100 * mb, false},
		{"after it", 20 * mb, 100 * mb, false},
		{"in a large burst", 80 * mb, 100 * mb, false},
		{"after it", 80 * mb, 100 * mb, true},
	} {
		if got := h.due(step.allocated, step.live); got != step.want {
			t.Errorf("%s: due = %t", step.name, got)
		}
	}
}
