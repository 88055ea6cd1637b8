package ambient

import (
	"context"
	"fmt"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/ambientd/ambientd/ambient/status"
	"github.com/ambientd/ambientd/internal/kube"
)

const (
	parallelWrites = 8
	apiTimeout     = 10 * time.Second
)

// runPublisher writes pods' outcomes to the API until ctx ends.
func (h *K8sHandlers) runPublisher(ctx context.Context) {
	defer context.AfterFunc(ctx, h.unpublished.ShutDown)()
	var writers sync.WaitGroup
	for range parallelWrites {
		writers.Go(func() {
			for h.publishNext(ctx) {
			}
		})
	}
	writers.Wait()
}

func (h *K8sHandlers) publishNext(ctx context.Context) bool {
	uid, shutDown := h.unpublished.Get()
	if shutDown {
		return false
	}
	defer h.unpublished.Done(uid)
	if p := h.record(uid); p != nil {
		if err := h.publish(ctx, p); err != nil && ctx.Err() == nil {
			h.metrics.failures.WithLabelValues("APIWriteFailed").Inc()
			if h.unpublished.NumRequeues(uid) == 0 {
				h.log.Warn("a write to the API failed and will be retried", "pod", p.name(), "error", err)
			}
			h.unpublished.AddRateLimited(uid)
			return true
		}
	}
	h.unpublished.Forget(uid)
	return ctx.Err() == nil
}

func (h *K8sHandlers) needsPublishing(pod *corev1.Pod, want outcome) bool {
	patch := h.patchFor(pod, want)
	return patch.Annotations != nil || patch.Labels != nil || h.shouldEvict(pod, want)
}

func (h *K8sHandlers) patchFor(pod *corev1.Pod, want outcome) kube.Metadata {
	var patch kube.Metadata
	if have, present := pod.Annotations[status.Annotation]; want.annotation == "" && present {
		patch.Annotations = map[string]*string{status.Annotation: nil}
	} else if have != want.annotation {
		patch.Annotations = map[string]*string{status.Annotation: &want.annotation}
	}
	if h.args.RepairMode == RepairByLabeling {
		key, value := h.args.RepairLabelKey, h.args.RepairLabelValue
		have, present := pod.Labels[key]
		labelled := present && have == value
		if want.drift != nil && !labelled {
			patch.Labels = map[string]*string{key: &value}
		} else if want.state == status.StateEnrolled && labelled {
			patch.Labels = map[string]*string{key: nil}
		}
	}
	return patch
}

func (h *K8sHandlers) shouldEvict(pod *corev1.Pod, want outcome) bool {
	return h.args.RepairMode == RepairByDeleting && want.drift != nil && pod.DeletionTimestamp == nil
}

// publish makes a pod's API object agree with its outcome. Every write names
// the pod's UID, so none can land on a later pod of the same name.
func (h *K8sHandlers) publish(ctx context.Context, p *podRecord) error {
	ctx, cancel := context.WithTimeout(ctx, apiTimeout)
	defer cancel()
	pod, want := p.object.Load(), p.last()

	if patch := h.patchFor(pod, want); patch.Annotations != nil || patch.Labels != nil {
		err := h.client.PatchPod(ctx, pod.Namespace, pod.Name, pod.UID, patch)
		if isPodGone(err) {
			return nil
		}
		if patch.Labels != nil && want.drift != nil && (err != nil || p.handled.Swap(want.drift) != want.drift) {
			h.metrics.countRepair(RepairByLabeling, want.drift.cause, err)
			if err == nil {
				h.event(p, corev1.EventTypeWarning, "LabelBrokenPod", "Labelled the pod: "+want.drift.detail)
			}
		}
		if err != nil {
			return fmt.Errorf("annotate the pod: %w", err)
		}
	}

	if h.shouldEvict(pod, want) && p.handled.Load() != want.drift {
		err := h.client.Evict(ctx, pod)
		if isPodGone(err) {
			return nil
		}
		h.metrics.countRepair(RepairByDeleting, want.drift.cause, err)
		if err != nil {
			if h.unpublished.NumRequeues(p.uid) == 0 {
				h.event(p, corev1.EventTypeWarning, "EvictionRefused", "Cannot evict the broken pod yet: "+err.Error())
			}
			return fmt.Errorf("evict the pod: %w", err)
		}
		p.handled.Store(want.drift)
		h.event(p, corev1.EventTypeWarning, "DeleteBrokenPod", "Evicted the pod: "+want.drift.detail)
	}
	return nil
}

func isPodGone(err error) bool {
	return apierrors.IsNotFound(err) || apierrors.IsConflict(err)
}
