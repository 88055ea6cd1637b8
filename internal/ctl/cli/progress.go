package cli

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"sync"
	"time"

	"github.com/spf13/cobra"
	"golang.org/x/term"
	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/ambientd/ambientd/internal/ctl/live"
	"github.com/ambientd/ambientd/internal/sys/pace"
	"github.com/ambientd/ambientd/internal/sys/terminal"
)

const (
	// quietFor keeps a short wait from printing anything.
	quietFor     = time.Second
	firstPoll    = 50 * time.Millisecond
	slowestPoll  = 2 * time.Second
	logLineEvery = 5 * time.Second
)

// progress says what a long wait is for: on a terminal in one line that it
// rewrites, and elsewhere in a new line now and then.
type progress struct {
	out      io.Writer
	terminal bool
	started  time.Time
	shown    time.Time
}

func newProgress(cmd *cobra.Command) *progress {
	return &progress{out: cmd.ErrOrStderr(), terminal: terminal.Is(cmd.ErrOrStderr()), started: time.Now()}
}

func (p *progress) update(waitingFor string) {
	elapsed := time.Since(p.started)
	line := fmt.Sprintf("[%s] waiting for %s", elapsed.Round(time.Second), printable(waitingFor))
	switch {
	case elapsed < quietFor:
		return
	case p.terminal:
		// A line that wraps cannot be rewritten.
		if width, _, err := term.GetSize(int(p.out.(*os.File).Fd())); err == nil && width > 1 {
			line = fmt.Sprintf("%.*s", width-1, line)
		}
		fmt.Fprint(p.out, "\r\x1b[K", line)
	case time.Since(p.shown) < logLineEvery:
		return
	default:
		fmt.Fprintln(p.out, line)
	}
	p.shown = time.Now()
}

func (p *progress) done() {
	if p.terminal && !p.shown.IsZero() {
		fmt.Fprint(p.out, "\r\x1b[K")
	}
}

// showProgress says what the command is waiting for, until stop is called.
func showProgress(cmd *cobra.Command, waitingFor func(context.Context) string) (stop func()) {
	ctx, cancel := context.WithCancel(cmd.Context())
	var group sync.WaitGroup
	group.Go(func() {
		p := newProgress(cmd)
		defer p.done()
		for pace.Sleep(ctx, slowestPoll) {
			p.update(waitingFor(ctx))
		}
	})
	return func() { cancel(); group.Wait() }
}

// await calls check until it waits for nothing, and shows progress meanwhile.
// An error is tried again too, unless it is hopeless or a lack of rights. At the timeout,
// which may be 0 for none, the exit status is exitNo.
func await(cmd *cobra.Command, timeout time.Duration, check func(context.Context) (waitingFor string, err error)) error {
	ctx := cmd.Context()
	if timeout != 0 {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, timeout)
		defer cancel()
	}
	p := newProgress(cmd)
	defer p.done()
	last := "the first answer"
	backoff := pace.Backoff{First: firstPoll, Max: slowestPoll}
	for {
		waitingFor, err := check(ctx)
		switch {
		case err == nil && waitingFor == "":
			return nil
		case errors.As(err, new(live.Hopeless)) || apierrors.IsForbidden(err) || apierrors.IsUnauthorized(err):
			return err
		case ctx.Err() != nil: // The answer was cut short, so the one before it says more.
		case err != nil:
			last = "an answer (" + err.Error() + ")"
		default:
			last = waitingFor
		}
		p.update(last)
		if !backoff.Sleep(ctx) {
			if err := cmd.Context().Err(); err != nil {
				return err
			}
			return refusal(fmt.Sprintf("gave up after %s, waiting for %s", timeout, printable(last)))
		}
	}
}
