package ambient

import (
	corev1 "k8s.io/api/core/v1"

	"github.com/ambientd/ambientd/ambient/status"
)

// event is a Kubernetes Event on a pod, and a line in the log.
type event struct{ severity, reason, message string }

// The reasons of the Events that are also counted.
const (
	reasonRepaired       = "CaptureRepaired"
	reasonUnenrolled     = "Unenrolled"
	reasonPending        = "EnrollmentPending"
	reasonEnrollFailed   = "EnrollmentFailed"
	reasonUnenrollFailed = "UnenrollmentFailed"
)

func (w *publisher) announce(p *podRecord, e event) {
	log := w.log.Info
	if e.severity == corev1.EventTypeWarning {
		log = w.log.Warn
	}
	log(e.message, "pod", p.name(), "reason", e.reason)
	w.client.Event(p.object.Load(), e.severity, e.reason, e.message)
}

// announceOnce is silent if the last event of this reason said the same. It needs the pod's lock.
func (w *publisher) announceOnce(p *podRecord, e event) {
	if p.announced[e.reason] == e.message {
		return
	}
	if p.announced == nil {
		p.announced = map[string]string{}
	}
	p.announced[e.reason] = e.message
	w.announce(p, e)
}

func (w *publisher) announceOutcome(p *podRecord, before, after outcome) {
	failed := func(reason string) {
		w.metrics.failures.WithLabelValues(reason).Inc()
		w.announceOnce(p, event{corev1.EventTypeWarning, reason, after.fault.Message})
	}
	switch {
	case after.phase == phaseMaybeDeaf:
	case after.state == status.StatePending:
		failed(reasonPending)
	case after.state == status.StateFailed && p.decision.Member:
		failed(reasonEnrollFailed)
	case after.state == status.StateFailed:
		failed(reasonUnenrollFailed)
	case before.state != after.state:
		delete(p.announced, reasonPending)
		delete(p.announced, reasonEnrollFailed)
		delete(p.announced, reasonUnenrollFailed)
	}
	if before.drift == nil && after.drift != nil {
		w.announce(p, event{corev1.EventTypeWarning, "CaptureBroken", after.fault.Message})
		if w.args.RepairMode == RepairOff {
			w.metrics.repairs.WithLabelValues(string(RepairOff), string(after.drift.cause), "skip").Inc()
		}
	}
}
