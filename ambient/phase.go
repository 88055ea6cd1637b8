package ambient

import (
	"errors"
	"strings"
	"time"

	"github.com/ambientd/ambientd/ambient/status"
)

// phase is where a reconciliation leaves a pod.
type phase string

const (
	phaseNew          phase = ""             // not reconciled yet
	phaseUndecided    phase = "Undecided"    // its Kubernetes namespace is not known
	phaseSearching    phase = "Searching"    // its netns must be searched for first
	phaseOutside      phase = "Outside"      // not a member, and not captured
	phaseNoNetns      phase = "NoNetns"      // a member whose netns is still to come, or that is ending
	phaseBetweenNetns phase = "BetweenNetns" // a member whose netns has ended, and that will get another
	phaseEnrolled     phase = "Enrolled"     // captured, and accepted by a proxy
	phasePending      phase = "Pending"      // captured, and accepted by no proxy
	phaseFailed       phase = "Failed"       // a read or a change failed; the pod may be captured
	phaseUncaptured   phase = "Uncaptured"   // a member that could not be captured
	phaseMaybeBroken  phase = "MaybeBroken"  // its rules were seen to be wrong once
	phaseBroken       phase = "Broken"       // its rules are wrong, and are not repaired in place
	phaseMaybeDeaf    phase = "MaybeDeaf"    // the proxy's listeners were seen to be missing once
	phaseDeaf         phase = "Deaf"         // the proxy's listeners are missing
	phaseLeaving      phase = "Leaving"      // not a member, and captured only for its open connections
	phaseDelivering   phase = "Delivering"   // it has ended, and the proxy still has bytes of it to pass on
	phaseGone         phase = "Gone"         // the pod no longer exists
)

// show returns what users see of a phase. Where the agent cannot tell whether the pod is captured, the
// annotation stays as it was: its removal would make peers send plaintext.
func (p phase) show(last outcome) (state status.State, annotation string) {
	switch p {
	case phaseOutside:
		return status.StateOutside, ""
	case phaseEnrolled:
		return status.StateEnrolled, status.Enabled
	case phasePending:
		return status.StatePending, status.Pending
	case phaseFailed:
		return status.StateFailed, last.annotation
	case phaseUncaptured:
		return status.StateFailed, ""
	case phaseBetweenNetns, phaseMaybeBroken:
		return status.StateWaiting, ""
	case phaseBroken:
		return status.StateBroken, ""
	case phaseLeaving:
		return status.StateLeaving, ""
	case phaseMaybeDeaf, phaseDelivering:
		return last.state, last.annotation
	case phaseDeaf:
		return status.StateBroken, last.annotation
	}
	return status.StateWaiting, last.annotation
}

// outcome is the result of a pod's last reconciliation. It is never modified,
// so the publisher and the metrics read it without waiting for the pod.
type outcome struct {
	phase      phase
	state      status.State
	annotation string
	fault      status.Fault
	// drift is set in phaseBroken and phaseDeaf.
	drift     *drift
	plaintext int
	// optedOut says that the pod is outside at its own wish, and that this has been announced.
	optedOut bool
}

// drift is a difference between an enrolled pod and what it should be.
type drift struct {
	cause  cause
	detail string
	since  time.Time
}

type cause string

const (
	causeNamespace     cause = "namespace"
	causeRules         cause = "rules"
	causeListeners     cause = "listeners"
	causePluginSkipped cause = "plugin-skipped"
	causeHost          cause = "host"
)

// codedError gives an error the code under which a pod's status reports it.
type codedError struct {
	code status.Code
	error
}

func (e codedError) Unwrap() error { return e.error }

// faultOf describes err for a pod's status. An error with no code is that of a change to the kernel.
func faultOf(err error) status.Fault {
	if err == nil {
		return status.Fault{}
	}
	fault := status.Fault{Code: status.Unwritable, Message: strings.ReplaceAll(err.Error(), "\n", "; ")}
	if coded, ok := errors.AsType[codedError](err); ok {
		fault.Code = coded.code
	}
	return fault
}
