package harness

import (
	"fmt"
	"os/exec"
	"testing"
)

// Needs skips a test unless the programs are installed.
func Needs(t testing.TB, programs ...string) {
	t.Helper()
	for _, program := range programs {
		if _, err := exec.LookPath(program); err != nil {
			t.Skipf("needs %s: %v", program, err)
		}
	}
}

// Shell runs commands inside a target, requires each to succeed and returns their output.
func (m *Mesh) Shell(target, format string, args ...any) string {
	m.t.Helper()
	output, err := Output(m.t.Context(), m.Sandbox, target, "sh", "-ec", fmt.Sprintf(format, args...))
	m.must(err)
	return string(output)
}

// Nft adds to a target's nftables ruleset.
func (m *Mesh) Nft(target, format string, args ...any) {
	m.t.Helper()
	_, err := Output(m.t.Context(), m.Sandbox, target, "nft", fmt.Sprintf(format, args...))
	m.must(err)
}
