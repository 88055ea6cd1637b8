package harness

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"os"

	"github.com/ambientd/ambientd/internal/sandbox"
)

// Output runs a command inside target and returns what it wrote to stdout and
// stderr. An exit status other than 0 is an error.
func Output(ctx context.Context, s *sandbox.Sandbox, target string, args ...string) ([]byte, error) {
	r, w, err := os.Pipe()
	if err != nil {
		return nil, err
	}
	defer r.Close()
	running, err := s.Start(ctx, target, sandbox.Command{Args: args, Stdout: w, Stderr: w})
	w.Close()
	if err != nil {
		return nil, err
	}
	output, readErr := io.ReadAll(r)
	status, err := running.Wait()
	if err == nil && status != 0 {
		err = fmt.Errorf("%s in %s exited with status %d: %s", args[0], target, status, bytes.TrimSpace(output))
	}
	return output, errors.Join(err, readErr)
}
