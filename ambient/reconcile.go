package ambient

// A pod is reconciled in four steps, all under its lock:
//
//  1. decide whether it belongs in the mesh (handlers.go);
//  2. locate its network namespace (sandbox.go);
//  3. enrol it (enroll.go) or un-enrol it, by what the namespace really holds;
//  4. store the outcome, which publish.go then writes to the API.

import (
	"context"
	"errors"
	"fmt"
	"strings"

	corev1 "k8s.io/api/core/v1"

	"github.com/ambientd/ambientd/ambient/membership"
	"github.com/ambientd/ambientd/ambient/status"
)

const needsRestart = "legacy iptables rules from istio-cni keep the pod in the mesh until it is restarted"

// reconcile brings one pod to what it should be. An error asks for a retry.
func (h *K8sHandlers) reconcile(ctx context.Context, p *podRecord, found *searchResult) error {
	if h.isGone(p) {
		h.release(ctx, p.uid)
		h.dropSandbox(p)
		h.forget(p)
		return nil
	}

	if p.sandbox != nil {
		p.sandbox.beginCheck()
	}
	before := p.last()
	after, err := h.converge(ctx, p, found)
	if errors.Is(err, errNeedsSearch) {
		return err
	}
	if err != nil {
		after.problem = strings.ReplaceAll(err.Error(), "\n", "; ")
	}
	if p.sandbox != nil {
		after.plaintext = p.sandbox.plaintext
	}
	p.outcome.Store(&after)
	if h.needsPublishing(p.object.Load(), after) {
		h.unpublished.Add(p.uid)
	}
	// Work that was cut short by the agent's exit says nothing about the pod.
	if !errors.Is(err, context.Canceled) {
		h.announceOutcome(p, before, after)
	}
	return err
}

// isGone reports whether the record has outlived its pod. The API is the
// authority, except on a static pod, whose mirror can be deleted under it, and
// on a pod that the watch has yet to show.
func (h *K8sHandlers) isGone(p *podRecord) bool {
	running := func() bool { return p.sandbox != nil && p.sandbox.isMounted() }
	if p.deleted.Load() {
		return !isMirror(p.object.Load()) || !running()
	}
	return !p.watched.Load() && !running()
}

func (h *K8sHandlers) converge(ctx context.Context, p *podRecord, found *searchResult) (outcome, error) {
	pod := p.object.Load()
	unchanged := func(state status.State) outcome { return outcome{state: state, annotation: p.last().annotation} }
	if !h.decide(p) {
		return unchanged(status.StateWaiting), fmt.Errorf("namespace %s is not known yet", pod.Namespace)
	}
	if pod.Spec.HostNetwork || pod.Status.Phase == corev1.PodSucceeded || pod.Status.Phase == corev1.PodFailed {
		if p.last().state != status.StateOutside || p.sandbox != nil {
			h.release(ctx, p.uid)
			h.dropSandbox(p)
		}
		p.captured = false
		return outcome{state: status.StateOutside}, nil
	}
	now := survey{fmt.Sprint(statusIPs(pod)), h.abandoned.Load()}
	if !p.decision.Member && h.isSettledOutside(p, now) {
		return outcome{state: status.StateOutside}, nil
	}

	if err := h.locate(ctx, p, found); err != nil {
		return unchanged(status.StateFailed), err
	}
	if p.sandbox != nil {
		if p.decision.Member {
			return h.enroll(ctx, p)
		}
		return h.unenroll(ctx, p)
	}

	// A pod that has an address but no namespace to be found may be running
	// with rules that the agent cannot see, so it keeps its proxy and annotation.
	hidden := len(statusIPs(pod)) > 0 && !p.hadSandbox && pod.DeletionTimestamp == nil
	switch {
	case hidden && (p.decision.Member || p.captured):
		return unchanged(status.StateFailed), errNotFound
	case p.decision.Member:
		p.awaitsAdd = p.awaitsAdd || !p.captured
		if p.hadSandbox && pod.DeletionTimestamp == nil {
			// The next sandbox must not inherit this one's annotation.
			return outcome{state: status.StateWaiting}, nil
		}
		return unchanged(status.StateWaiting), nil
	}
	if p.last().state != status.StateOutside {
		h.release(ctx, p.uid)
	}
	p.captured, p.awaitsAdd = false, false
	p.surveyed = now
	return outcome{state: status.StateOutside}, nil
}

// survey is what a search for a non-member's namespace depended on. A member's
// stale address can lead the agent to capture a namespace that is not its own,
// and the real owner must then look again, or it keeps rules with no proxy.
type survey struct {
	ips       string
	abandoned uint64
}

// isSettledOutside reports whether a non-member is known to hold no rules,
// which spares the sweep from entering or searching for its namespace.
func (h *K8sHandlers) isSettledOutside(p *podRecord, now survey) bool {
	if p.captured || p.last().state != status.StateOutside {
		return false
	}
	if p.sandbox == nil {
		return p.surveyed == now
	}
	if !p.sandbox.clean {
		return false
	}
	if !p.sandbox.isMounted() {
		h.dropSandbox(p)
		p.surveyed = now
	}
	return true
}

// unenroll leaves a non-member's namespace with no capture rules.
func (h *K8sHandlers) unenroll(ctx context.Context, p *podRecord) (outcome, error) {
	failed := outcome{state: status.StateFailed, annotation: p.last().annotation}
	held, err := h.dataplane.rules.Inspect(p.sandbox.ns)
	if err != nil {
		return failed, fmt.Errorf("read the pod's rules: %w", err)
	}
	if held.IstioLegacy {
		h.announce(p, corev1.EventTypeWarning, "RestartRequired", "Cannot leave the mesh: "+needsRestart)
		return h.enroll(ctx, p)
	}
	// A removal that failed half-way has left routes but no rules.
	if held.Backend != "" || held.Istio || p.captured && p.decision.Reason != membership.Sidecar {
		// From here on, rules that are missing or incomplete are not drift.
		p.sandbox.applied = nil
		p.sandbox.removeWire()
		if err := h.dataplane.removePod(ctx, p.uid, p.sandbox.ns); err != nil {
			return failed, err
		}
		if held.Backend != "" || held.Istio {
			h.metrics.unenrollments.Inc()
			h.event(p, corev1.EventTypeNormal, "Unenrolled", "Removed from the mesh: "+p.decision.Detail)
		}
	} else {
		h.release(ctx, p.uid)
	}
	p.sandbox.removeWire()
	*p.sandbox = sandbox{ns: p.sandbox.ns, path: p.sandbox.path, cni: p.sandbox.cni, ips: p.sandbox.ips, clean: true}
	p.captured, p.awaitsAdd, p.announced = false, false, nil
	return outcome{state: status.StateOutside}, nil
}

func (h *K8sHandlers) announceOutcome(p *podRecord, before, after outcome) {
	reason := ""
	switch {
	case after.state == status.StatePending:
		reason = "EnrollmentPending"
	case after.state == status.StateFailed && p.decision.Member:
		reason = "EnrollmentFailed"
	case after.state == status.StateFailed:
		reason = "UnenrollmentFailed"
	case before.state != after.state:
		delete(p.announced, "EnrollmentPending")
		delete(p.announced, "EnrollmentFailed")
		delete(p.announced, "UnenrollmentFailed")
	}
	if reason != "" {
		h.metrics.failures.WithLabelValues(reason).Inc()
		h.announce(p, corev1.EventTypeWarning, reason, after.problem)
	}
}
