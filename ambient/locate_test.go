package ambient

import (
	"fmt"
	"net/netip"
	"testing"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/ambientd/ambientd/ambient/status"
	"github.com/ambientd/ambientd/cniserver"
	"github.com/ambientd/ambientd/internal/testkit/expect"
)

func TestEveryEndOfAPodReleasesItsNamespaceAndProxy(t *testing.T) {
	for name, end := range map[string]func(*testNode, *testPod){
		"DEL": func(n *testNode, p *testPod) { expect.NoError(n.t, n.server.Handlers.Del(n.t.Context(), p.call)) },
		"DEL with no path": func(n *testNode, p *testPod) {
			expect.NoError(n.t, n.server.Handlers.Del(n.t.Context(), cniserver.Sandbox{ContainerID: p.call.ContainerID, IfName: "eth0"}))
		},
		"DEL after a restart": func(n *testNode, p *testPod) {
			n.restart()
			n.awaitProxy()
			expect.NoError(n.t, n.server.Handlers.Del(n.t.Context(), p.call))
		},
		"GC":         func(n *testNode, _ *testPod) { expect.NoError(n.t, n.server.Handlers.GC(n.t.Context(), "net", nil)) },
		"missed DEL": func(_ *testNode, p *testPod) { p.destroyNetns() },
		"finished": func(n *testNode, p *testPod) {
			n.api.patch(p.key(), `{"status":{"phase":"Succeeded","podIP":null,"podIPs":null}}`)
			p.awaitAnnotation("")
		},
		"namespace deleted first": func(n *testNode, p *testPod) {
			n.api.remove("namespaces//mesh")
			n.settle()
			expect.Equal(n.t, "a connection while the pod remains", p.dialOut(), outbound)
			n.api.remove(p.key())
		},
	} {
		t.Run(name, func(t *testing.T) {
			n := runningNode(t)
			p := n.enrolledPod("web")
			n.settle()
			end(n, p)
			expect.Eventually(t, "the pod is released", func() bool { return !n.proxy.serves(p) && holds(t, p.ns) == 0 })
			p.awaitAnnotation("")
			n.settle()
			expect.Equal(t, "served again", n.proxy.serves(p), false)
			expect.Equal(t, "its rules, which keep a dying pod from sending plaintext", tables(t, p.ns), podTables)
			if got := p.probe(); got == probed {
				t.Error("the address is still in the probe set")
			}
		})
	}
}

func TestALateDelOrAnotherNetworksGCSparesTheLiveSandbox(t *testing.T) {
	n := runningNode(t)
	p := n.enrolledPod("web")
	old := p.call
	p.destroyNetns()
	expect.NoError(t, p.newNetns().add())

	h := n.server.Handlers
	expect.NoError(t, h.Del(t.Context(), old))
	expect.NoError(t, h.GC(t.Context(), "other", nil))
	expect.NoError(t, h.GC(t.Context(), "net", []cniserver.Attachment{{ContainerID: p.call.ContainerID, IfName: "eth0"}}))
	expect.Equal(t, "a connection", p.dialOut(), outbound)
}

func TestAnAddressHandedOnKeepsItsProbesWhenTheOldPodIsDeleted(t *testing.T) {
	n := runningNode(t)
	old := n.enrolledPod("old")
	old.destroyNetns()
	next := n.createPod("mesh/next")
	next.ip, next.gateway = old.ip, old.gateway
	expect.NoError(t, next.newNetns().add())
	next.reportRunning()
	n.settle()
	n.api.remove(old.key())
	n.settle()
	next.awaitEnrolled()
	expect.Equal(t, "pods in the proxy", len(n.proxy.served()), 1)
}

func TestAddTakesBackANamespaceFoundByAnotherPodsStaleAddress(t *testing.T) {
	for _, namespace := range []string{"mesh", "plain"} {
		t.Run(namespace, func(t *testing.T) {
			n := runningNode(t)
			owner := n.createPod(namespace + "/owner").newNetns()
			stale := n.createPod("mesh/stale")
			stale.ip, stale.ns = owner.ip, owner.ns
			stale.reportRunning()
			expect.Eventually(t, "the stale address misleads the search", func() bool { return n.proxy.serves(stale) })

			expect.NoError(t, owner.add())
			expect.Equal(t, "served under the wrong identity", n.proxy.serves(stale), false)
			n.settle()
			expect.Equal(t, "served under the wrong identity later", n.proxy.serves(stale), false)
			if namespace == "mesh" {
				owner.awaitEnrolled()
			} else {
				owner.awaitOutside()
			}
		})
	}
}

// No ADD reaches the agent for a pod in an excluded namespace, so none takes its namespace back.
func TestAnExcludedPodCapturedByAnotherPodsStaleAddressIsFreed(t *testing.T) {
	for _, knownFirst := range []bool{true, false} {
		t.Run(fmt.Sprint("its address is known first=", knownFirst), func(t *testing.T) {
			n := runningNode(t)
			owner := n.createPod("kube-system/dns").newNetns()
			n.api.patch(owner.key(), `{"status":{"podIP":"192.0.2.9"}}`)
			stale := n.createPod("mesh/stale")
			stale.ip, stale.ns = owner.ip, owner.ns
			stale.reportRunning().awaitAnnotation(status.Enabled)
			if knownFirst {
				owner.reportRunning()
			}
			n.settle()

			stale.ip = netip.Addr{}
			expect.NoError(t, stale.newNetns().add())
			stale.reportRunning().awaitEnrolled()
			n.settle()
			owner.reportRunning()
			n.settle()
			expect.Equal(t, "the excluded pod's tables", tables(t, owner.ns), "")
			owner.awaitOutside()
		})
	}
}

func TestATerminatingPodStaysInTheMesh(t *testing.T) {
	n := runningNode(t)
	p := n.enrolledPod("web")
	n.api.patch(p.key(), fmt.Sprintf(`{"metadata":{"deletionTimestamp":%q}}`, metav1.Now().Format(time.RFC3339)))
	n.settle()
	p.awaitEnrolled()
}
