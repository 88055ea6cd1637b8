// Package harness runs the built binaries in a sandbox for a test.
//
// Each test gets a sandbox of its own, so tests may run in parallel and may use
// any address and port. A test that fails is followed by the end of every log.
package harness

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/ambientd/ambientd/internal/sandbox"
	"github.com/ambientd/ambientd/internal/testkit/expect"
)

// Patience is how long the harness waits for anything. It is far longer than
// anything takes, because a busy machine must not fail a test.
const Patience = expect.Patience

// Options describes a test's mesh.
type Options struct {
	// Manifests is the content of the file "mesh.yaml".
	Manifests string
	// Files are further files of the manifest directory, by name.
	Files map[string]string

	// Backend defaults to $AMBIENTD_TEST_BACKEND, and else to the agent's choice.
	Backend               string
	Agent, Control, Proxy sandbox.Program
	NodeProxy             map[string]sandbox.Program
}

// Mesh is a running sandbox. Those of its methods that return no error fail the
// test instead, and so belong on the test's own goroutine.
type Mesh struct {
	Sandbox *sandbox.Sandbox
	// Dir is the manifest directory.
	Dir string

	t testing.TB
}

// Up starts a mesh, which ends with the test. The test fails if a part crashes.
func Up(t testing.TB, options Options) *Mesh {
	t.Helper()
	m := &Mesh{t: t, Dir: t.TempDir()}
	m.Write("mesh.yaml", options.Manifests)
	for name, content := range options.Files {
		m.Write(name, content)
	}
	if options.Backend == "" {
		options.Backend = os.Getenv("AMBIENTD_TEST_BACKEND")
	}
	var err error
	m.Sandbox, err = sandbox.Up(t.Context(), sandbox.Config{
		StateDir: filepath.Join(t.TempDir(), "state"), Manifests: m.Dir, Binaries: Binaries(t), Attached: true,
		Backend: options.Backend, Agent: options.Agent, Control: options.Control, Proxy: options.Proxy, NodeProxy: options.NodeProxy,
	})
	if err != nil {
		t.Fatalf("starting the sandbox: %v", err)
	}
	t.Cleanup(m.down)
	return m
}

// For returns the same mesh for use in a subtest.
func (m *Mesh) For(t testing.TB) *Mesh { return &Mesh{Sandbox: m.Sandbox, Dir: m.Dir, t: t} }

func (m *Mesh) down() {
	ctx, cancel := context.WithTimeout(context.Background(), Patience)
	defer cancel()
	if info, err := m.Sandbox.Info(ctx); err == nil {
		processes := []sandbox.Process{info.Control}
		for _, node := range info.Nodes {
			processes = append(processes, node.Agent, node.Proxy)
		}
		for _, p := range processes {
			if p.Crashes > 0 {
				m.t.Errorf("the writer of %s crashed %d times", filepath.Base(p.Log), p.Crashes)
			}
		}
	}
	if m.t.Failed() {
		logs, _ := filepath.Glob(filepath.Join(m.Sandbox.StateDir(), "logs", "*"))
		for _, log := range logs {
			if text, _ := os.ReadFile(log); len(text) > 0 {
				lines := strings.SplitAfter(string(text), "\n")
				m.t.Logf("the end of %s:\n%s", filepath.Base(log), strings.Join(lines[max(0, len(lines)-40):], ""))
			}
		}
	}
	if err := m.Sandbox.Down(ctx); err != nil {
		m.t.Errorf("ending the sandbox: %v", err)
	}
}

func (m *Mesh) must(err error) {
	m.t.Helper()
	if err != nil {
		m.t.Fatal(err)
	}
}

// Info describes the sandbox as it is now.
func (m *Mesh) Info() *sandbox.Info {
	m.t.Helper()
	info, err := m.Sandbox.Info(m.t.Context())
	m.must(err)
	return info
}

// Pod describes the pod NAMESPACE/NAME.
func (m *Mesh) Pod(name string) sandbox.Pod {
	m.t.Helper()
	pod, ok := m.Info().Pod(name)
	if !ok {
		m.t.Fatalf("the sandbox has no pod %s", name)
	}
	return pod
}

// Node describes a node.
func (m *Mesh) Node(name string) sandbox.Node {
	m.t.Helper()
	node, ok := m.Info().Node(name)
	if !ok {
		m.t.Fatalf("the sandbox has no node %s", name)
	}
	return node
}

// Write replaces a file of the manifest directory in one step, and waits for nothing.
func (m *Mesh) Write(name, content string) {
	m.t.Helper()
	hidden := filepath.Join(m.Dir, ".next")
	m.must(os.WriteFile(hidden, []byte(content), 0o644))
	m.must(os.Rename(hidden, filepath.Join(m.Dir, name)))
}

// Apply writes a file and waits until its pods run and every proxy knows them.
// For a label use [Mesh.WaitEnrolled] next, and for anything else [Mesh.Eventually].
func (m *Mesh) Apply(name, content string) {
	m.t.Helper()
	m.Write(name, content)
	m.must(m.Sandbox.Sync(m.t.Context()))
}

// Remove deletes a file and waits until its pods are gone.
func (m *Mesh) Remove(name string) {
	m.t.Helper()
	m.must(os.Remove(filepath.Join(m.Dir, name)))
	m.must(m.Sandbox.Sync(m.t.Context()))
}

// WaitEnrolled waits until a pod has joined or left the mesh and every proxy knows.
func (m *Mesh) WaitEnrolled(pod string, enrolled bool) {
	m.t.Helper()
	m.Eventually(fmt.Sprintf("%s being enrolled: %t", pod, enrolled), func() error {
		if m.Pod(pod).Enrolled != enrolled {
			return errors.New("its annotation says otherwise")
		}
		return nil
	})
	m.must(m.Sandbox.Sync(m.t.Context()))
}

// Restart replaces a part and waits until the new one is ready.
func (m *Mesh) Restart(part sandbox.Part, options sandbox.RestartOptions) {
	m.t.Helper()
	m.must(m.Sandbox.Restart(m.t.Context(), part, options))
}

// Stop kills a part on one node, or on all if node is empty, and keeps it down until [Mesh.Restart].
func (m *Mesh) Stop(ctx context.Context, part sandbox.Part, node string) error {
	return m.Sandbox.Restart(ctx, part, sandbox.RestartOptions{Node: node, Kill: true, StayDown: true})
}

// Eventually calls check until it returns nil.
func (m *Mesh) Eventually(what string, check func() error) {
	m.t.Helper()
	expect.Soon(m.t, what, check)
}
