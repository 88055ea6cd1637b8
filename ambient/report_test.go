package ambient

import (
	"strings"
	"testing"

	"github.com/ambientd/ambientd/ambient/status"
	"github.com/ambientd/ambientd/internal/agent/podcapture"
	"github.com/ambientd/ambientd/internal/testkit/expect"
	"github.com/ambientd/ambientd/internal/testkit/nstest"
	"github.com/ambientd/ambientd/netns"
)

func TestAPodWhoseRulesCannotBeReadIsNotReportedAsBroken(t *testing.T) {
	n := runningNode(t, withoutSweep)
	p, h := n.enrolledPod("web"), n.server.Handlers
	closed, err := netns.Open(p.call.Netns)
	expect.NoError(t, err)
	expect.NoError(t, closed.Close())

	var report status.Pod
	h.pods.each([]*podRecord{h.pods.record(p.uid)}, func(record *podRecord) {
		open := record.netns.NS
		record.netns.NS = closed
		report = h.report(record)
		record.netns.NS = open
	})
	expect.Equal(t, "state", report.State, status.StateEnrolled)
	expect.Equal(t, "rules", report.Rules, status.RulesUnknown)
	expect.Equal(t, "faults", codes(report), "Unreadable")
}

func TestEachFaultOfAPodHasItsCode(t *testing.T) {
	n := runningNode(t, inMode(RepairOff))
	await := func(p *testPod, want string) {
		t.Helper()
		expect.Eventually(t, p.name+" has the faults "+want, func() bool { return codes(p.report()) == want })
	}
	await(n.enrolledPod("typo", annotated(podcapture.DNSCaptureAnnotation, "maybe")), "IncompleteCapture")

	flushed := n.enrolledPod("flushed")
	flushRules(t, flushed.ns)
	await(flushed, "Drifted")

	hidden := n.createPod("mesh/hidden").newNetns()
	hidden.unmount()
	await(hidden.reportRunning(), "NotLocated")

	running, blocked := n.startPod("plain/running"), n.startPod("plain/blocked")
	n.settle()
	nstest.Listen(t, running.ns, ":15006")
	blockRules(t, blocked.ns)
	n.label("plain", true)
	await(running, "PortTaken")
	await(blocked, "Unwritable Drifted")

	// At ADD the clash is the proxy's to find, and it reports it in words of its own.
	starting := n.createPod("mesh/starting").newNetns()
	nstest.Listen(t, starting.ns, ":15001")
	expect.Error(t, starting.add(), "not in service")
	await(starting, "NotServed PortTaken")
}

func codes(report status.Pod) string {
	var codes []string
	for _, fault := range report.Faults {
		codes = append(codes, string(fault.Code))
	}
	return strings.Join(codes, " ")
}
