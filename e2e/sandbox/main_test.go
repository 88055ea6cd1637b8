// These tests run the built binaries together, in the sandbox. They need no cluster, so `make test` runs them.

package sandbox_test

import (
	"testing"

	"github.com/ambientd/ambientd/e2e/sandbox/harness"
)

func TestMain(m *testing.M) { harness.Main(m) }
