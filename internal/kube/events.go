package kube

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/tools/record"

	"github.com/ambientd/ambientd/internal/kube/resource"
)

const (
	eventQueueLength = 256
	eventTimeout     = 10 * time.Second
	// A state directory has nothing that expires events, so each writer keeps its last few.
	eventsKept = 500
)

// Event records a Kubernetes Event on o, which must be of a known kind. It never
// blocks. Repeats are counted on one Event, and a flood is dropped.
func (c *Client) Event(o metav1.Object, eventType, reason, message string) {
	r := resource.TypeOf(o)
	if r == nil {
		c.log.Error("event on an object of unknown kind", "type", fmt.Sprintf("%T", o), "reason", reason)
		return
	}
	now := metav1.Now()
	stem := strings.TrimRight(o.GetName()[:min(len(o.GetName()), 200)], ".-")
	event := &corev1.Event{
		ObjectMeta: metav1.ObjectMeta{
			Namespace: cmp.Or(o.GetNamespace(), metav1.NamespaceDefault),
			Name:      fmt.Sprintf("%s.%x", stem, now.UnixNano()),
		},
		InvolvedObject: corev1.ObjectReference{
			APIVersion: r.GVK.GroupVersion().String(), Kind: r.GVK.Kind,
			Namespace: o.GetNamespace(), Name: o.GetName(), UID: o.GetUID(),
		},
		Type: eventType, Reason: reason, Message: message,
		Source:         corev1.EventSource{Component: c.writer},
		FirstTimestamp: now, LastTimestamp: now, Count: 1,
	}
	select {
	case c.events <- event:
	default:
		c.log.Debug("event queue is full; dropping an event", "reason", reason, "object", o.GetName())
	}
}

func (c *Client) sendEvents(ctx context.Context) {
	correlator := record.NewEventCorrelatorWithOptions(record.CorrelatorOptions{LRUCacheSize: 512})
	var kept []resource.Key
	for {
		var event *corev1.Event
		select {
		case <-ctx.Done():
			return
		case event = <-c.events:
		}
		result, err := correlator.EventCorrelate(event)
		if err != nil || result.Skip {
			continue
		}
		event = result.Event
		if err := c.sendEvent(ctx, event); err != nil {
			if ctx.Err() == nil {
				c.log.Warn("cannot record an event", "reason", event.Reason, "object", event.InvolvedObject.Name, "error", err)
			}
			continue
		}
		if c.Manifests() && event.Count == 1 {
			kept = append(kept, resource.KeyOf(resource.Events.Type, event))
			if len(kept) > eventsKept {
				_ = c.backend.Delete(ctx, kept[0]) // One stale file does no harm.
				kept = kept[1:]
			}
		}
	}
}

func (c *Client) sendEvent(ctx context.Context, event *corev1.Event) error {
	ctx, cancel := context.WithTimeout(ctx, eventTimeout)
	defer cancel()
	if event.Count > 1 {
		patch, err := json.Marshal(map[string]any{"count": event.Count, "lastTimestamp": event.LastTimestamp, "message": event.Message})
		if err != nil {
			return err
		}
		if err := c.backend.Patch(ctx, resource.KeyOf(resource.Events.Type, event), "", patch); !apierrors.IsNotFound(err) {
			return err
		}
	}
	_, err := Create(ctx, c, resource.Events, event)
	return err
}
