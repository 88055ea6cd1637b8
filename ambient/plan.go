package ambient

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/ambientd/ambientd/ambient/membership"
	"github.com/ambientd/ambientd/ambient/status"
	"github.com/ambientd/ambientd/ztunnelapi"
)

// action is one step of a plan.
type action string

const (
	switchNetns        action = "switchNetns"        // let go of the netns in hand, and hold the observed one if there is one
	release            action = "release"            // take the pod from the proxy and from the host's rules
	forget             action = "forget"             // drop the pod's record
	capture            action = "capture"            // serve the pod, then write its rules whatever the proxy answers
	captureRunning     action = "captureRunning"     // the same, unless the proxy refuses the pod
	serve              action = "serve"              // give the pod to the proxy and to the host's rules
	reopen             action = "reopen"             // make the proxy start afresh in the pod
	leave              action = "leave"              // capture nothing new, and keep the pod with the proxy
	free               action = "free"               // remove the pod's rules, then release it
	sharePorts         action = "sharePorts"         // tell eBPF capture of the listeners, which may be a new proxy's
	countConnections   action = "countConnections"   // count those that predate the rules
	resetConnections   action = "resetConnections"   // end them
	condemnConnections action = "condemnConnections" // have them ended, whatever the setting, once the pod is annotated
	markChecked        action = "markChecked"        // let sweeps pass over the pod until something changes in it
	lookAgain          action = "lookAgain"          // reconcile the pod again after the plan's wait
)

// podPlan is what to do about one observation.
type podPlan struct {
	// phase is the pod's once the actions have succeeded. onFailure, if set, replaces it when one fails.
	phase, onFailure phase
	actions          []action
	wait             time.Duration
	// fault is what is wrong with the pod even if every action succeeds.
	fault error
	// drift is what the actions repair or, in a phase of drift, what they leave as it is.
	drift *drift
	// event is announced once the actions have taken effect. Warnings are announced in any case, and once.
	event    event
	warnings []event
}

const (
	// confirmAfter separates the two sightings of a drift whose repair is
	// disruptive. A proxy that is exiting, or a netns whose ADD is on its
	// way, looks like drift for a moment.
	confirmAfter = time.Second

	// A pod that leaves is looked at again after this long at first, and then ever more rarely.
	firstLeaveLook, lastLeaveLook = 100 * time.Millisecond, 10 * time.Second

	needsRestart = "legacy iptables rules from istio-cni keep the pod in the mesh until it is restarted"
)

var (
	errNotFound     = codedError{status.NotLocated, errors.New("no network namespace on this node has the pod's address")}
	errNotListening = codedError{status.Drifted, errors.New("the proxy accepted the pod but does not listen in it")}
)

// plan decides what to do about a pod. It reads nothing but o, and changes nothing.
func plan(o observation) podPlan {
	var p podPlan
	switch {
	case o.delivering:
		return podPlan{phase: phaseDelivering, actions: []action{lookAgain}, wait: firstLeaveLook}
	case o.gone:
		p = podPlan{phase: phaseGone, actions: []action{release, forget}}
	case o.decision.Reason == "":
		p = podPlan{phase: phaseUndecided, fault: codedError{status.NotLocated, fmt.Errorf("namespace %s is not known yet", o.pod.Namespace)}}
	case o.netns == netnsUnsearched:
		p = podPlan{phase: phaseSearching}
	case o.netns == netnsUnknown:
		p = podPlan{phase: phaseFailed, fault: o.err}
	case o.netns == netnsIrrelevant:
		p = planOutside(o)
	case o.netns == netnsNone:
		p = planWithoutNetns(o)
	case !o.decision.Member && !o.legacy:
		p = planLeave(o)
	default:
		p = planMember(o)
		p.warnings = warningsFor(o)
	}
	if o.decision.Reason == membership.OwnKernel && p.phase == phaseOutside && o.last.phase != phaseOutside {
		p.warnings = []event{{corev1.EventTypeWarning, "CannotEnroll", "Not in the mesh: " + o.decision.Detail}}
	}
	if o.decision.OptOut != "" && p.phase == phaseOutside && !o.last.optedOut {
		p.warnings = []event{{corev1.EventTypeWarning, "OptedOut", "Without mutual TLS and policy: " + o.decision.OptOut}}
	}
	if o.netnsChanged {
		p.actions = slices.Insert(p.actions, 0, switchNetns)
	}
	return p
}

func planOutside(o observation) podPlan {
	if o.last.phase == phaseOutside {
		return podPlan{phase: phaseOutside}
	}
	return podPlan{phase: phaseOutside, actions: []action{release}}
}

func planWithoutNetns(o observation) podPlan {
	terminating := o.pod.DeletionTimestamp != nil
	// A pod that has an address but no netns to be found may be running with
	// rules that the agent cannot see, so it keeps its proxy and annotation.
	hidden := len(statusIPs(o.pod)) > 0 && !o.hadNetns && !terminating
	switch {
	case o.decision.Reason == membership.OwnKernel:
		// gVisor's netns has no address to be found by, and any rules in it see no traffic.
		return planOutside(o)
	case hidden && o.mayBeCaptured():
		return podPlan{phase: phaseFailed, fault: errNotFound}
	case !o.decision.Member:
		return planOutside(o)
	case o.hadNetns && !terminating:
		return podPlan{phase: phaseBetweenNetns}
	}
	return podPlan{phase: phaseNoNetns}
}

// planLeave leaves a non-member's netns with no capture rules, once nothing depends on them.
func planLeave(o observation) podPlan {
	p := podPlan{phase: phaseOutside, onFailure: o.failure(), actions: []action{free}}
	switch {
	case o.err != nil:
		return podPlan{phase: o.failure(), fault: o.err}
	case o.rules == rulesAbsent && o.expect == expectRules && o.decision.Reason != membership.Sidecar:
		// A removal that failed half-way has left routes but no rules. A sidecar's routes are its own.
		return p
	case o.rules == rulesAbsent:
		return planOutside(o)
	case o.stillNeedsProxy():
		p.phase, p.actions = phaseLeaving, []action{leave, lookAgain}
		p.wait = min(max(o.withdrawnFor()/4, firstLeaveLook), lastLeaveLook)
		if isAnnotated(o.pod) {
			p.wait = lastLeaveLook // Its removal brings the next look.
		}
	}
	if !o.memory.leaving {
		p.event = event{corev1.EventTypeNormal, reasonUnenrolled, "Removed from the mesh: " + o.decision.Detail}
	}
	return p
}

// stillNeedsProxy reports whether a pod that leaves has connections through the proxy, or has
// peers that may not have heard yet, and would open a tunnel to it.
func (o observation) stillNeedsProxy() bool {
	switch {
	case o.rules != rulesOutdated, o.decision.Reason == membership.Sidecar, o.decision.Reason == membership.OwnKernel:
		return false
	case o.uninstall != notUninstalling:
		return o.carrying && o.uninstall == finishingConnections
	}
	return o.carrying || o.listening && o.withdrawnFor() < o.withdrawalDelay
}

func (o observation) withdrawnFor() time.Duration {
	if o.memory.withdrawnAt.IsZero() {
		return 0
	}
	return o.now.Sub(o.memory.withdrawnAt)
}

// planMember makes a netns captured and served, or keeps it so.
func planMember(o observation) podPlan {
	write := podPlan{phase: phaseEnrolled, onFailure: o.failure(), actions: []action{capture}}
	switch {
	case o.starting:
		return write
	case o.rules == rulesAbsent && o.expect == expectRules:
		return planRepair(o, causeNamespace, "the pod runs in a network namespace that was never captured")
	case o.rules == rulesAbsent && o.expect == expectAdd:
		// Whatever the mode, this is repaired in place: a replacement would skip the plugin too.
		return repairing(planJoin(o), &drift{causePluginSkipped, "the runtime started the pod without calling the CNI plugin", o.now})
	case o.rules == rulesAbsent:
		return planJoin(o)
	case o.err != nil:
		return podPlan{phase: phaseFailed, fault: o.err}
	case o.rules == rulesOutdated:
		return write
	case o.rules == rulesLeaving:
		write.actions, write.event = []action{captureRunning}, enrolledEvent(o)
		return write
	case o.rules == rulesIstio && o.legacy:
		write.event = event{corev1.EventTypeWarning, "Migrated", "Taken over from istio-cni; " + needsRestart}
		return write
	case o.rules == rulesIstio:
		write.event = event{corev1.EventTypeNormal, "Migrated", "Taken over from istio-cni"}
		return write
	case o.rules == rulesDamaged && o.pod.DeletionTimestamp != nil:
		// The runtime takes lo down, and with it a route of ours, before its DEL reaches us.
		return write
	case o.rules == rulesDamaged:
		return planRepair(o, causeRules, o.damage)
	case !o.served:
		return podPlan{phase: phaseEnrolled, actions: []action{serve, lookAgain}}
	case !o.listening:
		return planRepair(o, causeListeners, errNotListening.Error())
	}
	return planUpkeep(o)
}

// planJoin captures a running pod that has no rules, unless that would cut it off.
func planJoin(o observation) podPlan {
	switch {
	case o.err != nil:
		return podPlan{phase: phaseUncaptured, fault: o.err}
	case o.takenPort != 0:
		return podPlan{phase: phaseUncaptured, actions: []action{release}, fault: fmt.Errorf("not captured: %w", portTaken(o.takenPort))}
	}
	actions := []action{captureRunning}
	// The connections of a pod that should have been captured at its start were never meant to be plaintext.
	if o.expect != expectNothing {
		actions = []action{condemnConnections, captureRunning}
	}
	return podPlan{phase: phaseEnrolled, onFailure: phaseUncaptured, actions: actions, event: enrolledEvent(o)}
}

func enrolledEvent(o observation) event {
	return event{corev1.EventTypeNormal, "Enrolled", "Added to the mesh while running: " + o.decision.Detail}
}

// planUpkeep looks after a pod that is as it should be. Older connections wait for
// the annotation, so that a peer that reconnects does so over HBONE.
func planUpkeep(o observation) podPlan {
	actions := []action{serve, sharePorts}
	switch {
	case o.memory.plaintext == 0 || o.pod.Annotations[status.Annotation] != status.Enabled:
	case o.resetExisting || o.memory.condemned:
		actions = append(actions, resetConnections)
	default:
		actions = append(actions, countConnections)
	}
	return podPlan{phase: phaseEnrolled, actions: append(actions, markChecked)}
}

// planRepair deals with drift as the repair mode says.
func planRepair(o observation, cause cause, detail string) podPlan {
	d := o.memory.suspect
	switch {
	case d == nil || d.cause != cause:
		d = &drift{cause, detail, o.now}
	case o.last.phase == phaseMaybeBroken:
		// The first reading can have met a change half way.
		d = &drift{cause, detail, d.since}
	}
	wait := confirmAfter - o.now.Sub(d.since)
	fault := codedError{status.Drifted, errors.New(detail)}
	inPlace := o.repairMode == RepairInPlace
	switch {
	case cause == causeNamespace && (inPlace || o.repairMode == RepairOff):
		return repairing(planJoin(o), d)
	case cause == causeRules && inPlace:
		return repairing(podPlan{phase: phaseEnrolled, onFailure: phaseUncaptured, actions: []action{capture}}, d)
	case cause != causeListeners && wait > 0:
		return podPlan{phase: phaseMaybeBroken, actions: []action{lookAgain}, wait: wait, drift: d, fault: fault}
	case cause != causeListeners:
		return podPlan{phase: phaseBroken, drift: d, fault: fault}
	case wait > 0:
		return podPlan{phase: phaseMaybeDeaf, actions: []action{serve, lookAgain}, wait: wait, drift: d}
	case inPlace && o.now.After(o.memory.reopenDue):
		return repairing(podPlan{phase: phaseEnrolled, onFailure: phaseDeaf, actions: []action{reopen}}, d)
	}
	return podPlan{phase: phaseDeaf, actions: []action{serve}, drift: d, fault: fault}
}

// repairing makes p an attempt to repair d in place.
func repairing(p podPlan, d *drift) podPlan {
	p.drift, p.event = d, event{corev1.EventTypeWarning, reasonRepaired, "Repaired in place: " + d.detail}
	return p
}

func warningsFor(o observation) (warnings []event) {
	if !o.decision.Member {
		warnings = append(warnings, event{corev1.EventTypeWarning, "RestartRequired", "Cannot leave the mesh: " + needsRestart})
	}
	if len(o.ignored) > 0 {
		warnings = append(warnings, event{corev1.EventTypeWarning, "IncompleteCapture", strings.Join(o.ignored, "; ")})
	}
	if len(o.exclusions) > 0 {
		warnings = append(warnings, event{corev1.EventTypeWarning, "TrafficExcluded", "Without mutual TLS and policy: " + strings.Join(o.exclusions, "; ")})
	}
	return warnings
}

// conclude returns the outcome of a plan whose actions ended with err, and an error if the pod should be tried again.
func conclude(o observation, p podPlan, err error) (outcome, error) {
	phase := p.phase
	switch {
	case err == nil:
		err = p.fault
	case !errors.Is(err, errPending):
		phase = cmp.Or(p.onFailure, phase)
	case o.last.annotation != status.Enabled || o.starting || isRefusal(err):
		phase = phasePending
	default:
		// While the proxy is merely away, withdrawing the annotation would tell
		// peers to send plaintext to a pod that is still captured.
		phase = phaseEnrolled
		if errors.Is(err, ztunnelapi.ErrNoProxy) {
			err = nil
		}
	}
	result := outcome{phase: phase, fault: faultOf(err), optedOut: phase == phaseOutside && o.decision.OptOut != ""}
	result.state, result.annotation = phase.show(o.last)
	if phase == phaseBroken || phase == phaseDeaf {
		result.drift = p.drift
	}
	// The sweep comes back to drift, and a quicker retry would change nothing.
	if result.fault.Code == status.Drifted {
		err = nil
	}
	return result, err
}
