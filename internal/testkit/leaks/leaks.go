// Package leaks fails a suite that leaves goroutines running.
package leaks

import (
	"context"
	"fmt"
	"os"
	"testing"
	"time"

	"go.uber.org/goleak"

	"github.com/ambientd/ambientd/internal/testkit/expect"
)

// grace is how long a goroutine that was told to stop gets to end. goleak itself allows under half a second, which
// is too little on a busy machine.
const grace = 10 * time.Second

// Main is the body of a TestMain. It runs the tests and, if they pass, wants every goroutine that they started to
// end. It does not return.
func Main(m *testing.M) {
	if status := m.Run(); status != 0 {
		os.Exit(status)
	}
	if err := Check(); err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
	os.Exit(0)
}

// Check waits until the caller is the only goroutine, and otherwise returns the stacks of the others.
func Check() error {
	wait := expect.Wait{Limit: grace, Pauses: expect.Usual.Pauses}
	return wait.Poll(context.Background(), "goroutines to end", func(context.Context) error { return goleak.Find() })
}
