package cluster

import (
	"context"
	"encoding/json"
	"slices"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/meta"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
)

// Get reads one object, past any cache.
func Get[T Object](ctx context.Context, c *Client, kind Kind[T], namespace, name string) (T, error) {
	return typed[T](c.backend.get(ctx, key{kind.resource, namespace, name}))
}

// List reads the objects that pass f, past any cache.
func List[T Object](ctx context.Context, c *Client, kind Kind[T], f Filter) ([]T, error) {
	list, err := c.backend.list(ctx, kind.resource, f)
	if err != nil {
		return nil, err
	}
	var out []T
	err = meta.EachListItem(list, func(o runtime.Object) error {
		out = append(out, o.(T))
		return nil
	})
	return out, err
}

// Create stores a new object and returns it as stored.
func Create[T Object](ctx context.Context, c *Client, kind Kind[T], o T) (T, error) {
	return typed[T](c.backend.create(ctx, kind.resource, o))
}

// Update replaces an object, unless it has changed since o was read.
func Update[T Object](ctx context.Context, c *Client, kind Kind[T], o T) (T, error) {
	return typed[T](c.backend.update(ctx, kind.resource, o))
}

// Delete removes an object.
func Delete[T Object](ctx context.Context, c *Client, kind Kind[T], namespace, name string) error {
	return c.backend.delete(ctx, key{kind.resource, namespace, name})
}

func typed[T Object](o object, err error) (T, error) {
	if err != nil {
		var none T
		return none, err
	}
	return o.(T), nil
}

// mergePatch is a JSON merge patch, with preconditions in its metadata.
type mergePatch struct {
	Metadata patchMetadata `json:"metadata"`
	Spec     any           `json:"spec,omitempty"`
	Status   any           `json:"status,omitempty"`
}

type patchMetadata struct {
	UID             types.UID `json:"uid,omitempty"`
	ResourceVersion string    `json:"resourceVersion,omitempty"`
	Metadata
}

// Metadata is a change to labels and annotations. A nil value removes its key.
type Metadata struct {
	Labels      map[string]*string `json:"labels,omitempty"`
	Annotations map[string]*string `json:"annotations,omitempty"`
}

func (c *Client) patch(ctx context.Context, k key, subresource string, p mergePatch) error {
	data, err := json.Marshal(p)
	if err != nil {
		return err
	}
	return c.backend.patch(ctx, k, subresource, data)
}

// PatchMetadata changes the labels and annotations of o. It fails with a
// conflict if another object has taken o's name.
func PatchMetadata[T Object](ctx context.Context, c *Client, kind Kind[T], o T, change Metadata) error {
	return c.patch(ctx, keyOf(kind.resource, o), "", mergePatch{Metadata: patchMetadata{UID: o.GetUID(), Metadata: change}})
}

// PatchSpec merges spec, as JSON, into the spec of o. It fails with a conflict
// if another object has taken o's name.
func PatchSpec[T Object](ctx context.Context, c *Client, kind Kind[T], o T, spec any) error {
	return c.patch(ctx, keyOf(kind.resource, o), "", mergePatch{Metadata: patchMetadata{UID: o.GetUID()}, Spec: spec})
}

// PatchStatus merges status, as JSON, into the status of o. It fails with a
// conflict if another object has taken o's name.
func PatchStatus[T Object](ctx context.Context, c *Client, kind Kind[T], o T, status any) error {
	return c.patch(ctx, keyOf(kind.resource, o), "status", mergePatch{Metadata: patchMetadata{UID: o.GetUID()}, Status: status})
}

// PatchStatusIfUnchanged is PatchStatus that fails with a conflict after any change to o.
func PatchStatusIfUnchanged[T Object](ctx context.Context, c *Client, kind Kind[T], o T, status any) error {
	precondition := patchMetadata{UID: o.GetUID(), ResourceVersion: o.GetResourceVersion()}
	return c.patch(ctx, keyOf(kind.resource, o), "status", mergePatch{Metadata: precondition, Status: status})
}

// PatchPod changes a pod's labels and annotations, or fails with a conflict if
// the pod has another UID. It goes through the status subresource, so that the
// caller needs no right to change what a pod runs.
func (c *Client) PatchPod(ctx context.Context, namespace, name string, uid types.UID, change Metadata) error {
	return c.patch(ctx, key{Pods.resource, namespace, name}, "status", mergePatch{Metadata: patchMetadata{UID: uid, Metadata: change}})
}

// SetPodStatus writes the fields that are set in status.
func (c *Client) SetPodStatus(ctx context.Context, pod *corev1.Pod, status corev1.PodStatus) error {
	return PatchStatus(ctx, c, Pods, pod, status)
}

// Evict asks for a pod's eviction. apierrors.IsTooManyRequests means that a
// disruption budget forbids it for now. In manifest mode the pod comes back at
// once with a new UID, as if a controller had replaced it.
func (c *Client) Evict(ctx context.Context, pod *corev1.Pod) error {
	return c.backend.evict(ctx, keyOf(Pods.resource, pod), pod.UID)
}

// SetNodeTaint adds a taint, or removes those with its key. Other taints stay,
// also when someone else changes them meanwhile.
func (c *Client) SetNodeTaint(ctx context.Context, name string, taint corev1.Taint, present bool) error {
	const attempts = 10
	sameKey := func(t corev1.Taint) bool { return t.Key == taint.Key }
	for attempt := 1; ; attempt++ {
		node, err := Get(ctx, c, Nodes, "", name)
		if err != nil || slices.ContainsFunc(node.Spec.Taints, sameKey) == present {
			return err
		}
		taints := slices.DeleteFunc(node.Spec.Taints, sameKey)
		if present {
			taints = append(taints, taint)
		}
		err = c.patch(ctx, keyOf(Nodes.resource, node), "", mergePatch{
			Metadata: patchMetadata{ResourceVersion: node.ResourceVersion},
			Spec:     map[string][]corev1.Taint{"taints": taints},
		})
		if !apierrors.IsConflict(err) || attempt == attempts {
			return err
		}
	}
}
