package harness

import (
	"fmt"
	"os"
	"strings"

	"github.com/ambientd/ambientd/internal/sandbox"
	"github.com/ambientd/ambientd/internal/sys/promtext"
)

// Get fetches a URL from inside a target.
func (m *Mesh) Get(target, url string) string {
	m.t.Helper()
	body, err := m.Sandbox.Get(m.t.Context(), target, url)
	m.must(err)
	return string(body)
}

// Metric sums the series of a node's proxy that have a name and all the given
// labels, each as KEY=VALUE.
func (m *Mesh) Metric(node, name string, labels ...string) float64 {
	m.t.Helper()
	return promtext.Parse(m.Get("proxy/"+node, sandbox.ProxyMetricsURL)).Sum(name, labels...)
}

// Log returns all that a part has logged.
func (m *Mesh) Log(p sandbox.Process) string {
	m.t.Helper()
	text, err := os.ReadFile(p.Log)
	m.must(err)
	return string(text)
}

// WaitLog waits until a line of a part's log contains all the texts.
func (m *Mesh) WaitLog(p sandbox.Process, texts ...string) {
	m.t.Helper()
	m.Eventually("a log line", func() error {
	lines:
		for line := range strings.Lines(m.Log(p)) {
			for _, text := range texts {
				if !strings.Contains(line, text) {
					continue lines
				}
			}
			return nil
		}
		return fmt.Errorf("no line of %s has %q", p.Log, texts)
	})
}

// Tap records the TCP on a target's eth0 from now until the test ends.
func (m *Mesh) Tap(target string) *sandbox.Tap {
	m.t.Helper()
	tap, err := m.Sandbox.Tap(m.t.Context(), target)
	m.must(err)
	m.t.Cleanup(func() { tap.Close() })
	return tap
}
