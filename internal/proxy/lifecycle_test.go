package proxy

import (
	"syscall"
	"testing"

	"github.com/ambientd/ambientd/internal/testkit/expect"
	"github.com/ambientd/ambientd/internal/testkit/nstest"
)

func TestAProxyThatStopsWithConnectionsOpenLeavesNoGoroutine(t *testing.T) {
	n := newNode(t)
	p := n.start("CONNECTION_TERMINATION_DEADLINE=1s").waitReady()
	// Its handshake never begins.
	silent, err := nstest.Dial(t.Context(), n.peer, "tcp", podIP+":15008")
	expect.NoError(t, err)
	defer silent.Close()
	_, err = n.tunnelled(n.dialer(n.peer))
	expect.NoError(t, err)
	_, err = n.relayed()
	expect.NoError(t, err)

	expect.NoError(t, p.cmd.Process.Signal(syscall.SIGTERM))
	<-p.exited
	expect.Equal(t, "the exit status, which TestMain sets to 1 for a leak", p.cmd.ProcessState.ExitCode(), 0)
}
