package ambient

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"time"

	"github.com/ambientd/ambientd/internal/sys/pace"
)

// maxRepairWait limits the back-off on a repair that keeps failing.
const maxRepairWait = 5 * time.Minute

// trigger is what a reconciliation brings with it. The zero value brings nothing.
type trigger struct {
	// starting says that CNI ADD has just announced the pod's netns.
	starting bool
	// found answers an earlier errNeedsSearch.
	found *searchResult
}

var errNeedsSearch = errors.New("the pod's network namespace must be searched for")

// reconcile brings one pod, whose lock the caller holds, to what it should be. An error asks for a retry.
func (h *K8sHandlers) reconcile(ctx context.Context, p *podRecord, t trigger) error {
	o, pod := h.observe(p, t)
	steps := plan(o)
	if steps.phase == phaseSearching {
		return errNeedsSearch
	}
	for _, warning := range steps.warnings {
		h.publisher.announceOnce(p, warning)
	}
	var err error
	for _, a := range steps.actions {
		err = h.apply(ctx, a, p, pod, o, steps.wait)
		if err != nil {
			break
		}
	}
	if steps.phase == phaseGone {
		return nil
	}
	h.announceEffect(p, steps, cmp.Or(err, steps.fault))

	after, err := conclude(o, steps, err)
	p.remember(o, steps, after)
	h.publisher.enqueue(p)
	// Work that was cut short by the agent's exit says nothing about the pod.
	if !errors.Is(err, context.Canceled) {
		h.publisher.announceOutcome(p, o.last, after)
	}
	return err
}

func (h *K8sHandlers) apply(ctx context.Context, a action, p *podRecord, pod meshPod, o observation, wait time.Duration) error {
	switch a {
	case switchNetns:
		h.endNetns(ctx, p)
		p.netns = pod.netns
	case release:
		h.dataplane.release(ctx, p.uid)
	case forget:
		h.pods.forget(p)
	case capture, captureRunning:
		err := h.dataplane.capture(ctx, pod, a == captureRunning)
		if err == nil || errors.Is(err, errPending) {
			h.recordCapture(p, a, o.starting)
		}
		return err
	case serve:
		return h.dataplane.serve(ctx, pod)
	case reopen:
		p.memory.reopenDue = o.now.Add(pace.Backoff{First: h.args.RepairInterval, Max: maxRepairWait}.Nth(p.memory.reopens))
		p.memory.reopens++
		return h.dataplane.reopen(ctx, pod)
	case leave:
		return h.dataplane.leave(ctx, pod)
	case free:
		return h.dataplane.free(ctx, pod)
	case sharePorts:
		return h.dataplane.sharePorts(pod)
	case countConnections, resetConnections:
		return h.handleOldConnections(ctx, p, pod, a == resetConnections)
	case condemnConnections:
		p.memory.condemned = true
	case markChecked:
		p.memory.reopens = 0
		p.memory.condemned = p.memory.condemned && p.memory.plaintext != 0
		h.dataplane.endCheck(pod)
	case lookAgain:
		h.pods.dirty.AddAfter(p.uid, wait)
	}
	return nil
}

func (h *K8sHandlers) recordCapture(p *podRecord, a action, starting bool) {
	p.expect = expectRules
	if !starting {
		p.memory.plaintext = uncounted
	}
	if starting || a == captureRunning {
		h.metrics.countEnrollment(starting)
		h.log.Info("captured a pod", "pod", p.name(), "netns", p.netns)
	}
}

// announceEffect counts and announces what the actions did, given the error that they ended with.
func (h *K8sHandlers) announceEffect(p *podRecord, steps podPlan, err error) {
	// Rules take effect whatever the proxy answers. Reopened listeners do not.
	if errors.Is(err, errPending) && !slices.Contains(steps.actions, reopen) {
		err = nil
	}
	if steps.event.reason == reasonRepaired {
		h.metrics.countRepair(RepairInPlace, steps.drift.cause, err)
	}
	if err != nil || steps.event.reason == "" {
		return
	}
	if steps.event.reason == reasonUnenrolled {
		h.metrics.unenrollments.Inc()
	}
	h.publisher.announce(p, steps.event)
}

// remember stores the outcome, and what it means for the pod's next reconciliation.
func (p *podRecord) remember(o observation, steps podPlan, after outcome) {
	switch after.phase {
	case phaseOutside:
		p.expect, p.memory, p.announced = expectNothing, netnsMemory{}, nil
		if p.netns != nil {
			p.netns.forgetRules()
		} else {
			p.lastSearch = o.searchBasis
		}
	case phaseNoNetns, phaseBetweenNetns:
		if p.expect != expectRules {
			p.expect = expectAdd
		}
	case phaseMaybeBroken, phaseBroken, phaseMaybeDeaf, phaseDeaf:
		p.memory.suspect = steps.drift
	case phaseEnrolled, phasePending:
		p.memory.suspect, p.memory.leaving, p.memory.withdrawnAt = nil, false, time.Time{}
	case phaseLeaving:
		p.expect, p.memory = expectRules, netnsMemory{leaving: true, withdrawnAt: p.memory.withdrawnAt}
		if p.memory.withdrawnAt.IsZero() && !isAnnotated(o.pod) {
			p.memory.withdrawnAt = o.now
		}
	case phaseDelivering:
		p.memory.endedAt = cmp.Or(p.memory.endedAt, o.now)
	}
	after.plaintext = p.memory.plaintext
	if after.plaintext == uncounted {
		after.plaintext = o.last.plaintext
	}
	p.outcome.Store(&after)
}
