// Command demo is "ambientctl demo" without the rest of ambientctl, whose Helm and
// Kubernetes clients are two fifths of all there is to compile. `make demo` runs it.
package main

import (
	"context"
	"fmt"
	"os"
	"os/signal"
	"slices"
	"syscall"

	"github.com/ambientd/ambientd/internal/sandbox"
	"github.com/ambientd/ambientd/internal/sandbox/demo"
)

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM, syscall.SIGHUP)
	defer stop()
	if err := run(ctx, os.Args[1:]); err != nil {
		fmt.Fprintln(os.Stderr, "demo:", err)
		os.Exit(1)
	}
}

func run(ctx context.Context, args []string) error {
	switch {
	case len(args) == 0:
		return demo.Run(ctx, demo.Options{Out: os.Stdout})
	case slices.Equal(args, []string{"sandbox", "supervise"}):
		// sandbox.Up runs this program again as the supervisor.
		return sandbox.Supervise(ctx)
	}
	return fmt.Errorf(`unknown argument %q: the options are those of "ambientctl demo", which "make build" builds`, args[0])
}
