package ambient

import (
	"errors"
	"fmt"
	"net/http"
	"testing"

	"golang.org/x/sync/errgroup"

	"github.com/ambientd/ambientd/ambient/status"
	"github.com/ambientd/ambientd/internal/testkit/expect"
)

func TestARestartWithASlowAPIServerLosesNoProbe(t *testing.T) {
	n := runningNode(t)
	p := n.enrolledPod("web")
	defer staysInMesh(t, p)()
	expect.NoError(t, n.stop())
	asked := make(chan struct{}, 1)
	n.api.setFault(func(*http.Request) int {
		select {
		case asked <- struct{}{}:
		default:
		}
		return hang
	})
	n.launch()
	<-asked
	expect.Equal(t, "a probe", p.probe(), probed)
	ready, _ := n.get("/readyz")
	live, _ := n.get("/healthz")
	expect.Equal(t, "readiness and liveness", [2]int{ready, live}, [2]int{http.StatusServiceUnavailable, http.StatusOK})

	n.api.setFault(nil)
	n.awaitProxy()
	n.settle()
	expect.Equal(t, "restarts of its proxy", n.proxy.timesStopped(p), 0)
}

func TestAPodCapturedButNotYetAnnotatedSurvivesARestart(t *testing.T) {
	n := runningNode(t)
	n.api.setFault(func(r *http.Request) int {
		if r.Method == http.MethodPatch {
			return http.StatusInternalServerError
		}
		return 0
	})
	running, starting := n.startPod("mesh/running"), n.createPod("mesh/starting").newNetns()
	expect.NoError(t, starting.add())
	defer staysInMesh(t, running)()
	n.restart()
	n.awaitProxy()
	expect.Equal(t, "the annotation", running.annotation(), "")
	expect.Equal(t, "a connection of the pod with no address in its status", starting.dialOut(), outbound)

	n.api.setFault(nil)
	for _, p := range []*testPod{running, starting.reportRunning()} {
		p.awaitEnrolled()
		expect.Equal(t, "restarts of "+p.name+"'s proxy", n.proxy.timesStopped(p), 0)
	}
}

func TestRulesWithNoAnnotationGoWhenTheLabelWentWhileTheAgentWasDown(t *testing.T) {
	n := runningNode(t)
	p := n.enrolledPod("web")
	expect.NoError(t, n.stop())
	n.api.patch(p.key(), `{"metadata":{"annotations":null}}`)
	n.label("mesh", false)
	n.start()
	p.awaitOutside()
}

func TestNewSettingsAreSwappedInWithNoGap(t *testing.T) {
	n := runningNode(t, inMode(RepairByDeleting))
	p := n.enrolledPod("web")
	defer staysInMesh(t, p)()
	for _, ipv6 := range []bool{false, true, false} {
		n.args.IPv6 = ipv6
		n.restart()
		expect.Equal(t, "rules", p.report().Rules, status.RulesCorrect)
	}
	expect.Equal(t, "changes taken for drift", len(n.api.messages(p.name, "CaptureBroken")), 0)
}

func TestARestartUnderTrafficAndNewPodsBreaksNothing(t *testing.T) {
	n := runningNode(t, withoutSweep)
	var old, fresh []*testPod
	for i := range 50 {
		old = append(old, n.runningPod(fmt.Sprint("plain/old-", i)))
	}
	n.label("plain", true)
	for _, p := range old {
		p.awaitEnrolled()
	}
	for i := range 20 {
		fresh = append(fresh, n.createPod(fmt.Sprint("mesh/new-", i)).newNetns())
	}

	stop := staysInMesh(t, old...)
	expect.NoError(t, n.stop())
	n.launch()
	var adds errgroup.Group
	for _, p := range fresh {
		adds.Go(func() (err error) {
			// A kubelet tries again, should the proxy be slow to redial.
			for range 10 {
				if err = p.add(); !errors.Is(err, errPending) {
					break
				}
			}
			return err
		})
	}
	expect.NoError(t, adds.Wait())
	stop()
	for _, p := range append(old, fresh...) {
		p.awaitEnrolled()
		expect.Equal(t, "restarts of "+p.name+"'s proxy", n.proxy.timesStopped(p), 0)
	}
	for _, pod := range n.server.Status().Pods {
		expect.Equal(t, pod.Name+"'s rules", pod.Rules, status.RulesCorrect)
	}
}

func TestAfterARebootWithNoAPIServerAPodWaitsAndIsThenCaptured(t *testing.T) {
	n := runningNode(t)
	p := n.enrolledPod("web")
	n.reboot(p)
	n.api.failAll(hang)
	n.launch()
	n.startProxy()
	wantTryAgain(t, p.newNetns().addBriefly())

	n.api.setFault(nil)
	n.awaitProxy()
	expect.NoError(t, p.add())
	p.awaitEnrolled()
}

func TestTheNewestLiveProxyGetsEachPod(t *testing.T) {
	n := runningNode(t)
	var pods []*testPod
	expect := func(newest *testProxy, connected int) {
		t.Helper()
		expect.Eventually(t, "the agent counts the proxies", func() bool { return n.metric("ztunnel_connected") == connected })
		pods = append(pods, n.startPod(fmt.Sprint("mesh/pod-", len(pods))))
		expect.Equal(t, "the newest proxy has the new pod", newest.serves(pods[len(pods)-1]), true)
		expect.Eventually(t, "it has every pod", func() bool { return len(newest.served()) == len(pods) })
	}
	a, b := n.proxy, n.startProxy()
	expect(b, 2)
	b.stop()
	expect(a, 1)
	c := n.startProxy()
	expect(c, 2)
	a.stop()
	expect(c, 1)
	for _, p := range pods {
		p.awaitEnrolled()
	}
}

func TestSnapshotsHoldNoPodThatWasDeletedWhileTheProxyReconnected(t *testing.T) {
	n := runningNode(t, withoutSweep)
	stays := n.enrolledPod("stays")
	box := n.createPod("plain/spare").newNetns()
	for round := range 200 {
		p := n.createPod(fmt.Sprint("mesh/pod-", round))
		p.ns, p.call = box.ns, box.call
		p.call.PodNamespace, p.call.PodName, p.call.PodUID = p.namespace, p.name, p.uid
		// Every other pod is half enrolled: it has rules, and no proxy has seen it.
		if round%2 == 0 {
			expect.NoError(t, p.add())
		}
		n.proxy.stop()
		if round%2 == 1 {
			_ = n.server.Handlers.add(t.Context(), p.call)
		}
		n.proxy = n.startProxy()
		n.api.remove(p.key())
		expect.Eventually(t, "the proxy is ready with only the live pod", func() bool {
			return n.server.Handlers.pods.record(p.uid) == nil && n.proxy.client.Ready() == nil &&
				len(n.proxy.served()) == 1 && n.proxy.serves(stays)
		})
	}
	expect.Equal(t, "holds on the dead pods' namespace", holds(t, box.ns), 0)
	expect.NoError(t, n.server.Healthy())
}
