package ambient

import (
	"context"
	"fmt"
	"log/slog"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/client-go/util/workqueue"

	"github.com/ambientd/ambientd/ambient/status"
	"github.com/ambientd/ambientd/internal/kube"
)

const (
	parallelWrites = 8
	apiTimeout     = 10 * time.Second
)

// publisher writes pods' outcomes to the API.
type publisher struct {
	args    *AmbientArgs
	log     *slog.Logger
	metrics *metrics
	client  *kube.Client
	pods    *podTable
	// queue holds the pods whose API object lags their outcome.
	queue workqueue.TypedRateLimitingInterface[string]
}

func (w *publisher) run(ctx context.Context) {
	defer context.AfterFunc(ctx, w.queue.ShutDown)()
	var writers sync.WaitGroup
	for range parallelWrites {
		writers.Go(func() {
			for w.publishNext(ctx) {
			}
		})
	}
	writers.Wait()
}

func (w *publisher) publishNext(ctx context.Context) bool {
	uid, shutDown := w.queue.Get()
	if shutDown {
		return false
	}
	defer w.queue.Done(uid)
	if p := w.pods.record(uid); p != nil {
		if err := w.publish(ctx, p); err != nil && ctx.Err() == nil {
			w.metrics.failures.WithLabelValues("APIWriteFailed").Inc()
			if w.queue.NumRequeues(uid) == 0 {
				w.log.Warn("a write to the API failed and will be retried", "pod", p.name(), "error", err)
			}
			w.queue.AddRateLimited(uid)
			return true
		}
	}
	w.queue.Forget(uid)
	return ctx.Err() == nil
}

func (w *publisher) enqueue(p *podRecord) {
	pod, want := p.object.Load(), p.last()
	if patch := w.patchFor(pod, want); patch.Annotations != nil || patch.Labels != nil || w.shouldEvict(pod, want) {
		w.queue.Add(p.uid)
	}
}

func (w *publisher) patchFor(pod *corev1.Pod, want outcome) kube.Metadata {
	var patch kube.Metadata
	if have, present := pod.Annotations[status.Annotation]; want.annotation == "" && present {
		patch.Annotations = map[string]*string{status.Annotation: nil}
	} else if have != want.annotation {
		patch.Annotations = map[string]*string{status.Annotation: &want.annotation}
	}
	if w.args.RepairMode == RepairByLabeling {
		key, value := w.args.RepairLabelKey, w.args.RepairLabelValue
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

func (w *publisher) shouldEvict(pod *corev1.Pod, want outcome) bool {
	return w.args.RepairMode == RepairByDeleting && want.drift != nil && pod.DeletionTimestamp == nil
}

// publish makes a pod's API object agree with its outcome. Every write names
// the pod's UID, so none can land on a later pod of the same name.
func (w *publisher) publish(ctx context.Context, p *podRecord) error {
	ctx, cancel := context.WithTimeout(ctx, apiTimeout)
	defer cancel()
	pod, want := p.object.Load(), p.last()

	if patch := w.patchFor(pod, want); patch.Annotations != nil || patch.Labels != nil {
		err := w.client.PatchPod(ctx, pod.Namespace, pod.Name, pod.UID, patch)
		if isPodGone(err) {
			return nil
		}
		if patch.Labels != nil && want.drift != nil && (err != nil || p.handled.Load() != want.drift) {
			w.metrics.countRepair(RepairByLabeling, want.drift.cause, err)
			if err == nil {
				p.handled.Store(want.drift)
				w.announce(p, event{corev1.EventTypeWarning, "LabelBrokenPod", "Labelled the pod: " + want.drift.detail})
			}
		}
		if err != nil {
			return fmt.Errorf("annotate the pod: %w", err)
		}
	}

	if w.shouldEvict(pod, want) && p.handled.Load() != want.drift {
		err := w.client.Evict(ctx, pod)
		if isPodGone(err) {
			return nil
		}
		w.metrics.countRepair(RepairByDeleting, want.drift.cause, err)
		if err != nil {
			if w.queue.NumRequeues(p.uid) == 0 {
				w.announce(p, event{corev1.EventTypeWarning, "EvictionRefused", "Cannot evict the broken pod yet: " + err.Error()})
			}
			return fmt.Errorf("evict the pod: %w", err)
		}
		p.handled.Store(want.drift)
		w.announce(p, event{corev1.EventTypeWarning, "DeleteBrokenPod", "Evicted the pod: " + want.drift.detail})
	}
	return nil
}

func isPodGone(err error) bool {
	return apierrors.IsNotFound(err) || apierrors.IsConflict(err)
}
