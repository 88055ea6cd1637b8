package control

import (
	"context"
	"encoding/json"
	"log/slog"
	"slices"
	"strconv"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/ambientd/ambientd/internal/control/translate"
	"github.com/ambientd/ambientd/internal/kube"
	"github.com/ambientd/ambientd/internal/kube/crd"
	"github.com/ambientd/ambientd/internal/kube/resource"
)

const (
	// conditionAccepted is the condition that istiod writes on an AuthorizationPolicy.
	conditionAccepted = "ZtunnelAccepted"
	maxMessageLength  = 1024
)

// statusWriter tells users how the mesh took their objects.
type statusWriter struct {
	cluster *kube.Client
	feed    *feed
	mesh    translate.Options
	metrics *metrics
	log     *slog.Logger
}

// problems remembers the last problem of each object, so that each is announced once.
type problems map[types.UID]string

func (p *problems) announce(reports []translate.Report, tell func(translate.Report)) {
	now := problems{}
	for _, r := range reports {
		if r.Problem == "" {
			continue
		}
		now[r.Object.GetUID()] = r.Problem
		if (*p)[r.Object.GetUID()] != r.Problem {
			tell(r)
		}
	}
	*p = now
}

// observe keeps the log and the metrics up to date, on every replica.
func (w *statusWriter) observe(ctx context.Context) {
	var told problems
	reconcile(ctx, w.feed.observeReports, func(context.Context) bool {
		if reports, ok := w.feed.reports(); ok {
			told.announce(reports, func(r translate.Report) {
				w.log.Warn("an object does not have the effect that it asks for",
					"kind", r.Kind, "object", r.Object.GetNamespace()+"/"+r.Object.GetName(), "problem", message(r))
			})
			w.metrics.problems.Set(float64(len(told)))
		}
		return true
	})
}

// write allocates addresses, and writes conditions and events, on the leader.
func (w *statusWriter) write(ctx context.Context) {
	var told problems
	reconcile(ctx, w.feed.writeReports, func(ctx context.Context) bool {
		ok := true
		try := func(what string, o metav1.Object, write func(context.Context) error) {
			if ctx.Err() != nil {
				return
			}
			call, cancel := context.WithTimeout(ctx, writeTimeout)
			defer cancel()
			if err := write(call); err != nil && !overtaken(err) && ctx.Err() == nil {
				// NotFound is retried too: it also means a definition with no status subresource.
				if ok && !apierrors.IsNotFound(err) {
					w.log.Warn("cannot write status; retrying", "field", what, "object", o.GetNamespace()+"/"+o.GetName(), "error", err)
				}
				w.metrics.writeErrors.WithLabelValues(what).Inc()
				ok = false
			}
		}
		for _, a := range translate.Allocate(w.mesh, cached(w.feed, resource.ServiceEntries)) {
			try("addresses", a.Entry, func(ctx context.Context) error {
				return kube.PatchStatusIfUnchanged(ctx, w.cluster, resource.ServiceEntries, a.Entry, map[string][]crd.HostAddress{"addresses": a.Addresses})
			})
		}
		if reports, current := w.feed.reports(); current {
			told.announce(reports, func(r translate.Report) { w.cluster.Event(r.Object, corev1.EventTypeWarning, reason(r), message(r)) })
			for _, r := range reports {
				try("conditions", r.Object, func(ctx context.Context) error { return w.writeCondition(ctx, r) })
			}
		}
		return ok
	})
}

// writeCondition writes on Istio's objects only.
func (w *statusWriter) writeCondition(ctx context.Context, r translate.Report) error {
	o, ok := r.Object.(interface {
		resource.Instance
		Conditions() []crd.Condition
	})
	if !ok {
		return nil
	}
	want := crd.Condition{
		Type:               conditionAccepted,
		Status:             string(metav1.ConditionFalse),
		Reason:             reason(r),
		Message:            message(r),
		ObservedGeneration: json.Number(strconv.FormatInt(o.GetGeneration(), 10)),
		LastTransitionTime: metav1.Now(),
	}
	if r.Accepted {
		want.Status = string(metav1.ConditionTrue)
	}
	conditions := slices.Clone(o.Conditions())
	i := slices.IndexFunc(conditions, func(c crd.Condition) bool { return c.Type == conditionAccepted })
	switch {
	case i >= 0 && r.LeftToWaypoints():
		conditions = slices.Delete(conditions, i, i+1)
	case r.LeftToWaypoints():
		return nil
	case i >= 0:
		if conditions[i].Status == want.Status {
			want.LastTransitionTime = conditions[i].LastTransitionTime
		}
		if conditions[i] == want {
			return nil
		}
		conditions[i] = want
	case r.Problem == "" && r.Kind == resource.WorkloadEntries.String():
		return nil // These come and go with machines, and a good one is not worth a write.
	default:
		conditions = append(conditions, want)
	}
	return kube.PatchStatusIfUnchanged[resource.Instance](ctx, w.cluster, resource.TypeOf(o).Untyped(), o, map[string][]crd.Condition{"conditions": conditions})
}

func reason(r translate.Report) string {
	switch {
	case r.Problem == "":
		return "Accepted"
	case r.Accepted:
		return "UnsupportedValue"
	}
	return "Invalid"
}

func message(r translate.Report) string {
	if text := []rune(r.Problem); len(text) > maxMessageLength {
		return string(text[:maxMessageLength-1]) + "…"
	}
	return r.Problem
}
