package harness

import (
	"errors"
	"testing"

	"github.com/ambientd/ambientd/netns/redirect"
)

// OnEachBackend runs a test in parallel with others, once for each capture backend that works here.
func OnEachBackend(t *testing.T, test func(t *testing.T, backend string)) {
	t.Parallel()
	t.Run("nftables", func(t *testing.T) {
		t.Parallel()
		test(t, "nftables")
	})
	t.Run("ebpf", func(t *testing.T) {
		t.Parallel()
		r, err := redirect.New(redirect.EBPF)
		if errors.Is(err, redirect.ErrNotSupported) {
			t.Skipf("needs real root and Linux 6.6: %v", err)
		} else if err != nil {
			t.Fatal(err)
		}
		_ = r.Close()
		test(t, "ebpf")
	})
}
