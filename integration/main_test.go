// Package integration tests the built binaries together, in the sandbox.
package integration

import (
	"testing"

	"github.com/ambientd/ambientd/integration/harness"
)

func TestMain(m *testing.M) { harness.Main(m) }
