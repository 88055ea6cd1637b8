package ambient

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/ambientd/ambientd/ambient/membership"
	"github.com/ambientd/ambientd/ambient/status"
	"github.com/ambientd/ambientd/cniserver"
	"github.com/ambientd/ambientd/internal/testkit/expect"
	"github.com/ambientd/ambientd/netns"
	"github.com/ambientd/ambientd/ztunnelapi"
)

// addBriefly is an ADD whose caller soon gives up.
func (p *testPod) addBriefly() error {
	ctx, cancel := context.WithTimeout(p.n.t.Context(), 300*time.Millisecond)
	defer cancel()
	return p.n.server.Handlers.Add(ctx, p.call)
}

func wantTryAgain(t *testing.T, err error) {
	t.Helper()
	if !errors.Is(err, cniserver.ErrTryAgain) {
		t.Fatalf("got %v, want an answer to try again", err)
	}
}

func TestAPodIsCapturedAndServedWhenAddReturns(t *testing.T) {
	n := runningNode(t)
	p := n.createPod("mesh/web").newNetns()
	expect.NoError(t, p.add())

	expect.Equal(t, "a connection", p.dialOut(), outbound)
	expect.Equal(t, "a lookup", p.lookUp(), proxyDNS)
	expect.Equal(t, "a probe", p.probe(), probed)
	expect.Equal(t, "identity", n.proxy.served()[p.uid].Workload, ztunnelapi.Workload{UID: p.uid, Name: "web", Namespace: "mesh", ServiceAccount: "account"})
	p.awaitAnnotation(status.Enabled)
	expect.Equal(t, "enrolments", n.metric(`ambientd_agent_enrollments_total{trigger="cni"}`), 1)

	expect.NoError(t, p.add())
	expect.Equal(t, "restarts after a repeated ADD", n.proxy.timesStopped(p), 0)
}

func TestPodsThatDoNotBelongAreLeftAloneAndTheReasonIsReported(t *testing.T) {
	n := runningNode(t)
	n.label("kube-system", true)
	optOut := func(pod *corev1.Pod) { pod.Labels = map[string]string{membership.ModeLabel: membership.ModeNone} }
	pods := map[membership.Reason]*testPod{
		membership.NotSelected:       n.startPod("plain/web"),
		membership.ExcludedNamespace: n.startPod("kube-system/dns"),
		membership.OptedOut:          n.startPod("mesh/out", optOut),
		membership.Sidecar:           n.startPod("mesh/sidecar", annotated(membership.SidecarAnnotation, "{}")),
		membership.HostNetwork:       n.startPod("mesh/host", func(pod *corev1.Pod) { pod.Spec.HostNetwork = true }),
	}
	n.settle()
	for reason, p := range pods {
		p.awaitOutside()
		expect.Equal(t, p.name+"'s tables", tables(t, p.ns), "")
		expect.Equal(t, p.name+"'s reason", p.report().Membership.Reason, reason)
		expect.Equal(t, p.name+"'s state", p.report().State, status.StateOutside)
	}
	expect.Equal(t, "pods in the proxy", len(n.proxy.served()), 0)
}

func TestAddNeverPassesAPodThatItCannotLookUp(t *testing.T) {
	n := runningNode(t)
	n.api.lag("pods", true)
	n.api.failAll(http.StatusInternalServerError)
	p := n.createPod("mesh/web").newNetns()
	wantTryAgain(t, p.addBriefly())

	failures := 0
	n.api.setFault(func(*http.Request) int {
		if failures++; failures <= 2 {
			return http.StatusInternalServerError
		}
		return 0
	})
	expect.NoError(t, p.add())
	expect.Equal(t, "a connection", p.dialOut(), outbound)
}

func TestAddAnswersFromTheCacheWhileTheAPIServerIsDown(t *testing.T) {
	n := runningNode(t)
	plain, meshed := n.createPod("plain/web").newNetns(), n.createPod("mesh/web").newNetns()
	n.settle()
	n.api.failAll(hang)

	expect.NoError(t, plain.add())
	expect.NoError(t, meshed.add())
	expect.Equal(t, "the plain pod's connection", plain.dialOut(), direct)
	expect.Equal(t, "unconfirmed answers", n.metric(`ambientd_agent_failures_total{reason="NamespaceUnconfirmed"}`), 1)
	expect.Equal(t, "the meshed pod's connection", meshed.dialOut(), outbound)
	n.api.setFault(nil)
	meshed.awaitEnrolled()
}

func TestNoAddFailsWhileTheAgentsTokenIsRefused(t *testing.T) {
	n := runningNode(t)
	n.api.failAll(http.StatusUnauthorized)
	var pods []*testPod
	for i := range 5 {
		pods = append(pods, n.startPod(fmt.Sprint("mesh/web-", i)))
		expect.Equal(t, "a connection", pods[i].dialOut(), outbound)
	}
	n.api.setFault(nil)
	for _, p := range pods {
		p.awaitEnrolled()
	}
}

func TestAddReadsPastALaggingWatch(t *testing.T) {
	n := runningNode(t)
	n.api.lag("pods", true)
	n.api.lag("namespaces", true)
	n.label("plain", true)
	p := n.startPod("plain/web")
	p.awaitEnrolled()

	n.api.lag("pods", false)
	expect.Eventually(t, "the watch shows the pod", func() bool { return n.server.Handlers.pods.record(p.uid).presence.Load() == watched })
	n.server.Handlers.pass(t.Context(), n.server.Handlers.pods.all())
	n.api.lag("namespaces", false)
	n.settle()
	expect.Equal(t, "times the stale caches un-enrolled the pod", n.proxy.timesStopped(p), 0)

	n.label("plain", false)
	p.awaitOutside()
}

func TestAPodOfAJustLabelledNamespaceIsCapturedThoughTheWatchLags(t *testing.T) {
	n := runningNode(t)
	n.api.lag("namespaces", true)
	n.label("plain", true)
	p := n.createPod("plain/web").newNetns()
	expect.Eventually(t, "the watch shows the pod", func() bool { return n.server.Handlers.pods.record(p.uid) != nil })

	expect.NoError(t, p.add())
	expect.Equal(t, "its first connection", p.dialOut(), outbound)
	n.server.Handlers.pass(t.Context(), n.server.Handlers.pods.all())
	expect.Equal(t, "a connection while the watch still lags", p.dialOut(), outbound)
}

func TestAPodRecreatedUnderItsNameIsNotTakenForTheOldOne(t *testing.T) {
	for _, runtimeSendsUID := range []bool{true, false} {
		t.Run(fmt.Sprint("uid=", runtimeSendsUID), func(t *testing.T) {
			n := runningNode(t)
			old := n.enrolledPod("web")
			n.settle()
			n.api.lag("pods", true)
			n.api.patch(old.key(), `{"status":{"phase":"Failed"}}`)
			n.api.remove(old.key())

			next := n.createPod("mesh/web").newNetns()
			if !runtimeSendsUID {
				next.call.PodUID = ""
			}
			expect.NoError(t, next.add())
			expect.Equal(t, "the proxy serves the new UID", n.proxy.serves(next), true)
			next.reportRunning().awaitEnrolled()

			// The old pod's end would strip the annotation, if the write went by name.
			h := n.server.Handlers
			stale := newPodRecord(h.pods.record(old.uid).object.Load())
			stale.outcome.Store(&outcome{state: status.StateOutside})
			expect.NoError(t, h.publisher.publish(t.Context(), stale))
			expect.Equal(t, "the annotation", next.annotation(), status.Enabled)

			n.api.lag("pods", false)
			expect.Eventually(t, "the old pod is released", func() bool { return !n.proxy.serves(old) })
			next.awaitEnrolled()
		})
	}
}

func TestAStaticPodGoesByItsConfigHashAndOutlivesItsMirror(t *testing.T) {
	n := runningNode(t)
	const hash = "0123456789abcdef0123456789abcdef"
	static := []func(*corev1.Pod){annotated(corev1.MirrorPodAnnotationKey, hash), annotated(configHashAnnotation, hash)}
	p := n.enrolledPod("static", static...)
	expect.Equal(t, "the sandbox's UID", p.call.PodUID, hash)

	n.api.remove(p.key())
	n.settle()
	n.createPod("mesh/static", static...)
	p.reportRunning().awaitEnrolled()
	expect.Equal(t, "restarts of its proxy", n.proxy.timesStopped(p), 0)
}

func TestAMirrorPodCannotStandInForAnotherPod(t *testing.T) {
	n := runningNode(t)
	p := n.enrolledPod("web")
	mirror := n.createPod("plain/mirror", annotated(corev1.MirrorPodAnnotationKey, p.uid), annotated(configHashAnnotation, p.uid))
	n.settle()
	expect.Equal(t, "a connection beside the mirror", p.dialOut(), outbound)
	n.api.remove(mirror.key())
	n.settle()
	expect.Equal(t, "a connection after the mirror has gone", p.dialOut(), outbound)
	expect.Equal(t, "restarts of its proxy", n.proxy.timesStopped(p), 0)
}

func TestWithoutAProxyAddFailsClosedAndThePodIsPending(t *testing.T) {
	n := newNode(t)
	n.start()
	p := n.createPod("mesh/web").newNetns()
	expect.Eventually(t, "ADD names the missing proxy", func() bool {
		err := p.addBriefly()
		wantTryAgain(t, err)
		return errors.Is(err, ztunnelapi.ErrNoProxy)
	})
	p.awaitAnnotation(status.Pending)
	p.awaitEvent("EnrollmentPending", "no proxy")
	if got := p.dialOut(); !strings.Contains(got, "refused") {
		t.Fatalf("a connection gave %q, want it refused", got)
	}
	expect.NoError(t, n.server.Handlers.Status(t.Context()))

	n.startProxy()
	p.awaitEnrolled()
}

func TestAddRefusesWhatIsNotAPodsNamespace(t *testing.T) {
	n := runningNode(t)
	p := n.createPod("mesh/web").newNetns()
	for path, want := range map[string]error{n.args.HostNetns: netns.ErrHost, n.api.kubeconfig: netns.ErrNotNamespace} {
		if p.call.Netns = path; !errors.Is(p.add(), want) {
			t.Errorf("%s: got %v, want %v", path, p.add(), want)
		}
	}
	if p.call.Netns = "relative"; p.add() == nil {
		t.Error("a relative path was accepted")
	}
	expect.Equal(t, "the host's tables", tables(t, n.host), "ambientd_host")
	expect.Equal(t, "pods in the proxy", len(n.proxy.served()), 0)
}

func TestAddFindsTheRuntimesDirectoryWhereverItIsMounted(t *testing.T) {
	n := runningNode(t, func(a *AmbientArgs) { a.HostRoot = a.ProcDir })
	n.enrolledPod("web")
}

func TestCheckReadsTheKernel(t *testing.T) {
	n := runningNode(t, func(a *AmbientArgs) { a.RepairMode = RepairOff })
	plain, flushed, deaf := n.startPod("plain/web"), n.enrolledPod("flushed"), n.enrolledPod("deaf")
	check := func(p *testPod) error { return n.server.Handlers.Check(t.Context(), p.call) }
	expect.NoError(t, errors.Join(check(plain), check(flushed), check(deaf)))

	flushRules(t, flushed.ns)
	n.proxy.served()[deaf.uid].close()
	for p, want := range map[*testPod]string{flushed: "no capture rules", deaf: "does not listen"} {
		if err := check(p); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: got %v, want %q", p.name, err, want)
		}
	}
}

// CRI-O recreates a pod whose CHECK fails, which would not bring a proxy back.
func TestCheckPassesWithoutAProxy(t *testing.T) {
	n := newNode(t)
	n.start()
	p := n.createPod("mesh/web").newNetns()
	wantTryAgain(t, p.addBriefly())
	expect.NoError(t, n.server.Handlers.Check(t.Context(), p.call))
}
