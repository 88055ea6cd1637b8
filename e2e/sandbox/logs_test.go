package sandbox_test

import (
	"fmt"
	"os"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/ambientd/ambientd/e2e/sandbox/harness"
	"github.com/ambientd/ambientd/internal/sandbox"
	"github.com/ambientd/ambientd/internal/testkit/expect"
)

// blockLog restarts a part with a pipe for its log, and fills that pipe, as a stuck log collector lets it fill.
func blockLog(t *testing.T, m *harness.Mesh, part sandbox.Part, node, path string) {
	expect.NoError(t, os.Remove(path))
	expect.NoError(t, unix.Mkfifo(path, 0o600))
	pipe, err := unix.Open(path, unix.O_RDWR|unix.O_NONBLOCK|unix.O_CLOEXEC, 0)
	expect.NoError(t, err)
	t.Cleanup(func() {
		expect.NoError(t, os.Remove(path))
		unix.Close(pipe)
	})
	m.Restart(part, sandbox.RestartOptions{Node: node})
	for _, size := range []int{4096, 1} {
		for err = nil; err == nil; {
			_, err = unix.Write(pipe, make([]byte, size))
		}
		expect.Equal(t, "a write to the full pipe", err, error(unix.EAGAIN))
	}
}

func TestPodsStartAndTalkWhileNobodyReadsTheLogs(t *testing.T) {
	t.Parallel()
	debug := sandbox.Program{Args: []string{"--log-level=debug"}}
	m := harness.Up(t, harness.Options{Manifests: harness.Namespace("shop", true) + harness.Pod("shop/db", "node-1"), Agent: debug, Control: debug})
	blockLog(t, m, sandbox.Agent, "node-1", m.Node("node-1").Agent.Log)
	blockLog(t, m, sandbox.Control, "", m.Info().Control.Log)
	// A proxy that connects makes both of them log.
	m.Restart(sandbox.Proxy, sandbox.RestartOptions{})

	m.Echo("shop/db", 7000)
	for i := range 3 {
		name := fmt.Sprint("shop/web-", i)
		m.Apply(fmt.Sprint(i, ".yaml"), harness.Pod(name, "node-1"))
		m.WaitEnrolled(name, true)
		expect.NoError(t, harness.Exchange(m.Dial(name, m.Addr("shop/db", 7000)), 1, 1<<10))
	}
}
