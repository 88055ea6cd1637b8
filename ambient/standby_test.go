package ambient

import (
	"context"
	"fmt"
	"io"
	"net"
	"net/http"
	"path/filepath"
	"strings"
	"testing"

	"github.com/ambientd/ambientd/internal/testkit/expect"
)

// launchSuccessor starts a second agent, which n then refers to, and returns the first one's stop.
func (n *testNode) launchSuccessor(name string) (stopPrevious func() error) {
	stopPrevious = n.stop
	n.args.StandbySocket = filepath.Join(n.dir, name+".sock")
	n.launch()
	expect.Eventually(n.t, name+" stands by", n.server.standingBy.Load)
	return stopPrevious
}

// awaitAnswer waits until the standby socket gives a reason that has the text, or gives none if text is empty.
func (n *testNode) awaitAnswer(text string) {
	n.t.Helper()
	expect.Eventually(n.t, "the standby socket answers "+text, func() bool {
		conn, err := net.Dial("unix", n.args.StandbySocket)
		if err != nil {
			return false
		}
		defer conn.Close()
		why, err := io.ReadAll(conn)
		return err == nil && strings.Contains(string(why), text) && (text != "" || len(why) == 0)
	})
}

func (n *testNode) awaitPrepared() { n.awaitAnswer("") }

func TestASuccessorTouchesNothingUntilTheOldAgentEnds(t *testing.T) {
	free, err := net.Listen("tcp", "127.0.0.1:0")
	expect.NoError(t, err)
	expect.NoError(t, free.Close())
	n := runningNode(t, func(a *AmbientArgs) { a.HTTPListen = free.Addr().String() })
	p, old := n.enrolledPod("web"), n.server
	defer neverPlaintext(t, p)()

	n.args.DNSCapture = false
	stopOld := n.launchSuccessor("next")
	n.awaitPrepared()
	successor := n.server
	expect.NoError(t, successor.Ready())
	n.server = old
	during := n.enrolledPod("during")
	expect.Equal(t, "the successor has started", successor.Handlers.hasStarted(), false)
	expect.Equal(t, "a lookup under the old settings", p.lookUp(), proxyDNS)

	n.server = successor
	expect.NoError(t, stopOld())
	n.awaitProxy()
	n.enrolledPod("after")
	expect.Equal(t, "a lookup under the new settings", p.lookUp(), direct)
	expect.Equal(t, "restarts of the proxy", n.proxy.timesStopped(p)+n.proxy.timesStopped(during), 0)
	expect.Eventually(t, "the successor has the port", func() bool {
		response, err := http.Get("http://" + n.args.HTTPListen + "/readyz")
		if err != nil {
			return false
		}
		defer response.Body.Close()
		return response.StatusCode == http.StatusOK
	})
}

func TestASuccessorThatCannotReadTheAPIIsNotPrepared(t *testing.T) {
	n := runningNode(t)
	n.api.failAll(http.StatusForbidden)
	n.launchSuccessor("next")
	expect.Error(t, n.server.Ready(), "have not been read")
	n.awaitAnswer("have not been read")
	n.api.setFault(nil)
	n.awaitPrepared()
}

func TestOnlyOneOfTwoSuccessorsTakesOverAndTheOtherLeavesNoTrace(t *testing.T) {
	n, p, installer := installedNode(t)
	stopOld := n.launchSuccessor("second")
	second := n.server
	stopSecond := n.launchSuccessor("third")
	third, stopThird := n.server, n.stop
	expect.NoError(t, stopOld())
	expect.Eventually(t, "one takes over", func() bool { return second.Handlers.hasStarted() || third.Handlers.hasStarted() })
	expect.Equal(t, "the other stands by", second.standingBy.Load() != third.standingBy.Load(), true)

	stopIdle := stopThird
	if second.standingBy.Load() {
		stopIdle = stopSecond
	}
	n.api.remove("daemonsets/" + n.args.Namespace + "/" + n.args.DaemonSet)
	expect.NoError(t, stopIdle())
	expect.Equal(t, "the plugin was removed", installer.uninstalled.Load(), false)
	expect.Equal(t, "the pod's tables", tables(t, p.ns), podTables)
}

func TestASuccessorWaitsForAnAgentThatTakesNoLock(t *testing.T) {
	n := newNode(t)
	previous, err := new(net.ListenConfig).Listen(context.Background(), "unix", filepath.Join(n.dir, "cni.sock"))
	expect.NoError(t, err)
	n.launchSuccessor("next")
	n.awaitPrepared()
	expect.Equal(t, "the successor has started", n.server.Handlers.hasStarted(), false)
	expect.NoError(t, previous.Close())
	expect.Eventually(t, "it takes over", n.server.Handlers.hasStarted)
}

type rehearsingInstaller struct{ fakeInstaller }

func (i *rehearsingInstaller) Rehearse() error { return i.Ready() }

func TestASuccessorThatCouldNotInstallThePluginIsNotPrepared(t *testing.T) {
	n, installer := runningNode(t), &rehearsingInstaller{}
	installer.unready.Store(true)
	n.args.Installer = installer
	n.launchSuccessor("next")
	n.awaitAnswer("no primary CNI")
	installer.unready.Store(false)
	n.awaitPrepared()
}

func TestARolloutStopsWhileTooManyNodesLackAnAgent(t *testing.T) {
	n, _, _ := installedNode(t)
	down := func(nodes int) {
		n.api.patch("daemonsets/istio-system/agent", fmt.Sprintf(`{"spec":{"updateStrategy":{"rollingUpdate":{"maxSurge":"10%%"}}},
			"status":{"desiredNumberScheduled":20,"numberUnavailable":%d}}`, nodes))
	}
	down(2)
	n.launchSuccessor("next")
	n.awaitAnswer("2 of the nodes have no working agent")
	down(1)
	n.awaitPrepared()
}
