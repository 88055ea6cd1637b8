package ambient

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/ambientd/ambientd/ambient/membership"
	"github.com/ambientd/ambientd/ambient/status"
	"github.com/ambientd/ambientd/internal/testkit/expect"
	"github.com/ambientd/ambientd/ztunnelapi"
)

// given is one way in which an observation differs from that of a healthy, enrolled pod.
type given func(*observation)

func observed(differences ...given) observation {
	o := observation{
		now: time.Unix(1e9, 0), repairMode: RepairInPlace, withdrawalDelay: 5 * time.Second,
		pod: &corev1.Pod{
			ObjectMeta: metav1.ObjectMeta{Namespace: "shop", Annotations: map[string]string{status.Annotation: status.Enabled}},
			Status:     corev1.PodStatus{PodIP: "10.0.0.2"},
		},
		decision: membership.Decision{Member: true, Reason: membership.Selected},
		last:     outcome{phase: phaseEnrolled, state: status.StateEnrolled, annotation: status.Enabled},
		expect:   expectRules,
		netns:    netnsHeld,
		reading:  reading{rules: rulesCorrect, served: true, listening: true},
	}
	for _, differ := range differences {
		differ(&o)
	}
	return o
}

func isGone(o *observation)        { o.gone = true }
func isUndecided(o *observation)   { o.decision = membership.Decision{} }
func isNonMember(o *observation)   { o.decision = membership.Decision{Reason: membership.NotSelected} }
func hasSidecar(o *observation)    { o.decision = membership.Decision{Reason: membership.Sidecar} }
func isStarting(o *observation)    { o.starting, o.expect = true, expectNothing }
func isTerminating(o *observation) { o.pod.DeletionTimestamp = &metav1.Time{} }
func hasNoAddress(o *observation)  { o.pod.Status.PodIP = "" }
func isUnannotated(o *observation) { o.pod.Annotations = nil }
func changedNetns(o *observation)  { o.netnsChanged, o.hadNetns = true, true }
func hasLegacy(o *observation)     { o.legacy = true }
func isUnserved(o *observation)    { o.served, o.listening = false, false }
func isDeaf(o *observation)        { o.listening = false }
func hasOwnKernel(o *observation)  { o.decision = membership.Decision{Reason: membership.OwnKernel} }
func isCarried(o *observation)     { o.carrying = true }
func takesAPort(o *observation)    { o.takenPort = 15006 }
func isUnreadable(o *observation)  { o.err = unreadable("read", errors.New("no memory")) }

func wasOutside(o *observation) {
	o.last, o.expect = outcome{phase: phaseOutside, state: status.StateOutside}, expectNothing
}

func withNetns(state netnsState) given {
	return func(o *observation) { o.netns, o.reading = state, reading{} }
}
func withRules(state rulesState) given { return func(o *observation) { o.rules = state } }
func expecting(e expectation) given    { return func(o *observation) { o.expect = e } }
func repairBy(mode RepairMode) given   { return func(o *observation) { o.repairMode = mode } }
func withPlaintext(n int) given        { return func(o *observation) { o.memory.plaintext = n } }

func uninstalling(stage uninstallStage) given { return func(o *observation) { o.uninstall = stage } }

func withdrawn(ago time.Duration) given {
	return func(o *observation) {
		o.pod.Annotations, o.memory = nil, netnsMemory{leaving: true, withdrawnAt: o.now.Add(-ago)}
	}
}

func suspected(c cause, ago time.Duration) given {
	return func(o *observation) { o.memory.suspect = &drift{c, "seen before", o.now.Add(-ago)} }
}

// summary is a plan and its outcome in one line: "PHASE [ACTIONS] STATE/ANNOTATION", and then
// any fault's code, the events, "drift:" with the cause to be published, and "retry".
func summary(o observation, actionErr error) string {
	p := plan(o)
	result, err := conclude(o, p, actionErr)
	words := []string{string(result.phase), fmt.Sprint(p.actions), string(result.state) + "/" + result.annotation, string(result.fault.Code)}
	for _, e := range p.warnings {
		words = append(words, e.reason)
	}
	if actionErr == nil && p.fault == nil {
		words = append(words, p.event.reason)
	}
	if result.drift != nil {
		words = append(words, "drift:"+string(result.drift.cause))
	}
	if err != nil {
		words = append(words, "retry")
	}
	return strings.Join(strings.Fields(strings.Join(words, " ")), " ")
}

var (
	errKernelRefuses = errors.New("operation not permitted")
	errNoProxy       = fmt.Errorf("%w: %w", errPending, ztunnelapi.ErrNoProxy)
	errProxyIsSlow   = fmt.Errorf("%w: %w", errPending, errors.New("deadline exceeded"))
	errProxyRefuses  = fmt.Errorf("%w: %w", errPending, &ztunnelapi.RefusedError{})

	bare, ours, damaged = withRules(rulesAbsent), withRules(rulesOutdated), withRules(rulesDamaged)
)

var transitions = []struct {
	name      string
	given     []given
	actionErr error
	want      string
}{
	{"deleted", []given{isGone, changedNetns}, nil, "Gone [switchNetns release forget] Waiting/enabled"},
	{"deleted with bytes undelivered", []given{isGone, changedNetns, func(o *observation) { o.delivering = true }}, nil, "Delivering [lookAgain] Enrolled/enabled"},
	{"namespace unknown", []given{isUndecided}, nil, "Undecided [] Waiting/enabled NotLocated retry"},
	{"netns not at hand", []given{withNetns(netnsUnsearched)}, nil, "Searching [] Waiting/enabled"},
	{"search failed", []given{withNetns(netnsUnknown), isUnreadable}, nil, "Failed [] Failed/enabled Unreadable retry"},
	{"finished", []given{isNonMember, withNetns(netnsIrrelevant), changedNetns}, nil, "Outside [switchNetns release] Outside/"},
	{"settled outside", []given{isNonMember, wasOutside, withNetns(netnsIrrelevant)}, nil, "Outside [] Outside/"},

	{"new member", []given{wasOutside, withNetns(netnsNone), hasNoAddress}, nil, "NoNetns [] Waiting/"},
	{"member's netns hidden", []given{withNetns(netnsNone)}, nil, "Failed [] Failed/enabled NotLocated retry"},
	{"leaver's netns hidden", []given{isNonMember, withNetns(netnsNone)}, nil, "Failed [] Failed/enabled NotLocated retry"},
	{"outsider's netns hidden", []given{isNonMember, expecting(expectNothing), withNetns(netnsNone)}, nil, "Outside [release] Outside/"},
	{"netns ended", []given{withNetns(netnsNone), changedNetns}, nil, "BetweenNetns [switchNetns] Waiting/"},
	{"netns ended with its pod", []given{withNetns(netnsNone), changedNetns, isTerminating}, nil, "NoNetns [switchNetns] Waiting/enabled"},

	{"ADD", []given{wasOutside, isStarting, withRules(rulesUnread)}, nil, "Enrolled [capture] Enrolled/enabled"},
	{"ADD with no proxy", []given{isStarting}, errNoProxy, "Pending [capture] Pending/pending NotServed retry"},
	{"ADD fails", []given{isStarting}, errKernelRefuses, "Uncaptured [capture] Failed/ Unwritable retry"},
	{"ADD of an outsider", []given{isNonMember, wasOutside, isStarting, bare}, nil, "Outside [] Outside/"},

	{"labelled", []given{wasOutside, bare}, nil, "Enrolled [captureRunning] Enrolled/enabled Enrolled"},
	{"labelled and found", []given{wasOutside, bare, changedNetns}, nil, "Enrolled [switchNetns captureRunning] Enrolled/enabled Enrolled"},
	{"labelled with no proxy", []given{wasOutside, bare}, errNoProxy, "Pending [captureRunning] Pending/pending NotServed retry"},
	{"labelled, write fails", []given{wasOutside, bare}, errKernelRefuses, "Uncaptured [captureRunning] Failed/ Unwritable retry"},
	{"labelled, port taken", []given{wasOutside, bare, takesAPort}, nil, "Uncaptured [release] Failed/ PortTaken retry"},
	{"labelled, ports unreadable", []given{wasOutside, bare, isUnreadable}, nil, "Uncaptured [] Failed/ Unreadable retry"},
	{"plugin skipped", []given{bare, expecting(expectAdd), repairBy(RepairByDeleting)}, nil, "Enrolled [condemnConnections captureRunning] Enrolled/enabled CaptureRepaired"},
	{"has its own kernel", []given{bare, expecting(expectNothing), hasOwnKernel}, nil, "Outside [release] Outside/ CannotEnroll"},
	{"found to have its own kernel", []given{withRules(rulesOutdated), hasOwnKernel}, nil, "Outside [free] Outside/ CannotEnroll Unenrolled"},
	{"annotated, with its own kernel", []given{withNetns(netnsNone), hasOwnKernel}, nil, "Outside [release] Outside/ CannotEnroll"},
	{"from istio-cni", []given{withRules(rulesIstio)}, nil, "Enrolled [capture] Enrolled/enabled Migrated"},
	{"from legacy iptables", []given{withRules(rulesIstio), hasLegacy}, nil, "Enrolled [capture] Enrolled/enabled Migrated"},
	{"new settings", []given{withRules(rulesOutdated), repairBy(RepairByDeleting)}, nil, "Enrolled [capture] Enrolled/enabled"},
	{"new settings, write fails", []given{withRules(rulesOutdated)}, errKernelRefuses, "Failed [capture] Failed/enabled Unwritable retry"},
	{"rules unreadable", []given{withRules(rulesUnread), isUnreadable, repairBy(RepairByDeleting)}, nil, "Failed [] Failed/enabled Unreadable retry"},

	{"all well", nil, nil, "Enrolled [serve sharePorts markChecked] Enrolled/enabled"},
	{"an exclusion", []given{func(o *observation) { o.exclusions = []string{"port 80"} }}, nil, "Enrolled [serve sharePorts markChecked] Enrolled/enabled TrafficExcluded"},
	{"bad annotation", []given{func(o *observation) { o.ignored = []string{"port x"} }}, nil, "Enrolled [serve sharePorts markChecked] Enrolled/enabled IncompleteCapture"},
	{"just joined", []given{withPlaintext(uncounted), isUnannotated}, nil, "Enrolled [serve sharePorts markChecked] Enrolled/enabled"},
	{"joined and annotated", []given{withPlaintext(uncounted)}, nil, "Enrolled [serve sharePorts countConnections markChecked] Enrolled/enabled"},
	{"old connections to reset", []given{withPlaintext(2), func(o *observation) { o.resetExisting = true }}, nil, "Enrolled [serve sharePorts resetConnections markChecked] Enrolled/enabled"},
	{"condemned connections", []given{withPlaintext(2), func(o *observation) { o.memory.condemned = true }}, nil, "Enrolled [serve sharePorts resetConnections markChecked] Enrolled/enabled"},
	{"counting fails", []given{withPlaintext(2)}, unreadable("list", errKernelRefuses), "Enrolled [serve sharePorts countConnections markChecked] Enrolled/enabled Unreadable retry"},

	{"new proxy", []given{isUnserved}, nil, "Enrolled [serve lookAgain] Enrolled/enabled"},
	{"proxy away", []given{isUnserved, repairBy(RepairByDeleting)}, errNoProxy, "Enrolled [serve lookAgain] Enrolled/enabled"},
	{"proxy slow", []given{isUnserved}, errProxyIsSlow, "Enrolled [serve lookAgain] Enrolled/enabled NotServed retry"},
	{"proxy refuses", []given{isUnserved}, errProxyRefuses, "Pending [serve lookAgain] Pending/pending NotServed retry"},

	{"rules damaged", []given{damaged}, nil, "Enrolled [capture] Enrolled/enabled CaptureRepaired"},
	{"rules damaged as the pod ends", []given{damaged, func(o *observation) { o.pod.DeletionTimestamp = &metav1.Time{} }}, nil, "Enrolled [capture] Enrolled/enabled"},
	{"repair fails", []given{damaged}, errKernelRefuses, "Uncaptured [capture] Failed/ Unwritable retry"},
	{"damage seen once", []given{damaged, repairBy(RepairOff)}, nil, "MaybeBroken [lookAgain] Waiting/ Drifted"},
	{"damage seen too soon", []given{damaged, repairBy(RepairByLabeling), suspected(causeRules, confirmAfter/2)}, nil, "MaybeBroken [lookAgain] Waiting/ Drifted"},
	{"damage after other drift", []given{damaged, repairBy(RepairByLabeling), suspected(causeListeners, time.Hour)}, nil, "MaybeBroken [lookAgain] Waiting/ Drifted"},
	{"damage confirmed", []given{damaged, repairBy(RepairByLabeling), suspected(causeRules, confirmAfter)}, nil, "Broken [] Broken/ Drifted drift:rules"},
	{"netns replaced", []given{bare, changedNetns}, nil, "Enrolled [switchNetns condemnConnections captureRunning] Enrolled/enabled CaptureRepaired"},
	{"netns replaced, repair off", []given{bare, repairBy(RepairOff)}, nil, "Enrolled [condemnConnections captureRunning] Enrolled/enabled CaptureRepaired"},
	{"netns replaced, to evict", []given{bare, repairBy(RepairByDeleting), suspected(causeNamespace, confirmAfter)}, nil, "Broken [] Broken/ Drifted drift:namespace"},
	{"listeners missing once", []given{isDeaf}, nil, "MaybeDeaf [serve lookAgain] Enrolled/enabled"},
	{"listeners missing twice", []given{isDeaf, suspected(causeListeners, confirmAfter)}, nil, "Enrolled [reopen] Enrolled/enabled CaptureRepaired"},
	{"reopening brings none", []given{isDeaf, suspected(causeListeners, confirmAfter)}, errNotListening, "Deaf [reopen] Broken/enabled Drifted drift:listeners"},
	{"reopening is not due", []given{isDeaf, suspected(causeListeners, time.Minute), func(o *observation) { o.memory.reopenDue = o.now.Add(1) }}, nil, "Deaf [serve] Broken/enabled Drifted drift:listeners"},
	{"no listeners, to evict", []given{isDeaf, suspected(causeListeners, confirmAfter), repairBy(RepairByDeleting)}, nil, "Deaf [serve] Broken/enabled Drifted drift:listeners"},

	{"unlabelled", []given{isNonMember, ours}, nil, "Leaving [leave lookAgain] Leaving/ Unenrolled"},
	{"unlabelled with no proxy", []given{isNonMember, ours, isDeaf}, nil, "Outside [free] Outside/ Unenrolled"},
	{"leaving fails", []given{isNonMember, ours}, errKernelRefuses, "Failed [leave lookAgain] Failed/enabled Unwritable retry"},
	{"peers may not have heard", []given{isNonMember, ours, withdrawn(time.Second)}, nil, "Leaving [leave lookAgain] Leaving/"},
	{"connections are open", []given{isNonMember, ours, withdrawn(time.Hour), isCarried}, nil, "Leaving [leave lookAgain] Leaving/"},
	{"connections have finished", []given{isNonMember, ours, withdrawn(time.Hour)}, nil, "Outside [free] Outside/"},
	{"labelled while leaving", []given{withRules(rulesLeaving), withdrawn(time.Hour)}, nil, "Enrolled [captureRunning] Enrolled/enabled Enrolled"},
	{"given a sidecar", []given{hasSidecar, ours, isCarried}, nil, "Outside [free] Outside/ Unenrolled"},
	{"uninstall, idle", []given{isNonMember, ours, uninstalling(finishingConnections)}, nil, "Outside [free] Outside/ Unenrolled"},
	{"uninstall, busy", []given{isNonMember, ours, isCarried, uninstalling(finishingConnections)}, nil, "Leaving [leave lookAgain] Leaving/ Unenrolled"},
	{"uninstall, time up", []given{isNonMember, ours, isCarried, withdrawn(0), uninstalling(resettingConnections)}, nil, "Outside [free] Outside/"},
	{"removal fails", []given{isNonMember, withRules(rulesIstio)}, errKernelRefuses, "Failed [free] Failed/enabled Unwritable retry"},
	{"removal half done", []given{isNonMember, bare}, nil, "Outside [free] Outside/"},
	{"leaver unreadable", []given{isNonMember, withRules(rulesUnread), isUnreadable}, nil, "Failed [] Failed/enabled Unreadable retry"},
	{"annotated sidecar", []given{hasSidecar, bare}, nil, "Outside [release] Outside/"},
	{"held by legacy rules", []given{isNonMember, hasLegacy}, nil, "Enrolled [serve sharePorts markChecked] Enrolled/enabled RestartRequired"},
}

func TestEveryTransition(t *testing.T) {
	for _, c := range transitions {
		t.Run(c.name, func(t *testing.T) {
			expect.Equal(t, "the plan", summary(observed(c.given...), c.actionErr), c.want)
		})
	}
}

func TestTheTransitionsCoverEveryPhaseAndAction(t *testing.T) {
	var words []string
	for _, c := range transitions {
		words = append(words, strings.FieldsFunc(c.want, func(r rune) bool { return strings.ContainsRune(" []", r) })...)
	}
	values := slices.Concat(constantsOf(t, "phase"), constantsOf(t, "action"))
	expect.Equal(t, "the constants were found", slices.Contains(values, string(phaseGone)) && slices.Contains(values, string(free)), true)
	for _, value := range values {
		if value != string(phaseNew) && !slices.Contains(words, value) {
			t.Errorf("no transition has %s", value)
		}
	}
}

func TestASecondLookComesWhenTheDriftWouldBeConfirmed(t *testing.T) {
	o := observed(isDeaf, suspected(causeListeners, confirmAfter/4))
	p := plan(o)
	expect.Equal(t, "the wait", p.wait, 3*confirmAfter/4)
	expect.Equal(t, "the drift that is remembered", p.drift, o.memory.suspect)
}

func TestConfirmedDamageIsDescribedAsLastSeen(t *testing.T) {
	o := observed(damaged, repairBy(RepairByLabeling), suspected(causeRules, confirmAfter))
	o.last.phase, o.damage = phaseMaybeBroken, "seen now"
	p := plan(o)
	expect.Equal(t, "the phase", p.phase, phaseBroken)
	expect.Equal(t, "the detail", p.drift.detail, "seen now")
}

func TestWhatAPhaseLeavesForTheNextReconciliation(t *testing.T) {
	suspect := &drift{cause: causeRules}
	for _, c := range []struct {
		phase         phase
		before, after expectation
		suspect       *drift
	}{
		{phaseOutside, expectRules, expectNothing, nil},
		{phaseNoNetns, expectNothing, expectAdd, suspect},
		{phaseBetweenNetns, expectRules, expectRules, suspect},
		{phaseEnrolled, expectRules, expectRules, nil},
		{phasePending, expectRules, expectRules, nil},
		{phaseFailed, expectRules, expectRules, suspect},
		{phaseBroken, expectRules, expectRules, suspect},
	} {
		p := &podRecord{expect: c.before, memory: netnsMemory{suspect: suspect}}
		p.remember(observed(), podPlan{drift: suspect}, outcome{phase: c.phase})
		expect.Equal(t, "the expectation after "+string(c.phase), p.expect, c.after)
		expect.Equal(t, "the suspect after "+string(c.phase), p.memory.suspect, c.suspect)
	}
}
