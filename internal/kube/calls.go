package kube

import (
	"context"
	"encoding/json"
	"slices"

	certificatesv1 "k8s.io/api/certificates/v1"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/meta"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"

	"github.com/ambientd/ambientd/internal/kube/resource"
)

// Get reads one object, past any cache.
func Get[T resource.Object](ctx context.Context, c *Client, kind resource.Kind[T], namespace, name string) (T, error) {
	return typed[T](c.backend.Get(ctx, resource.Key{Type: kind.Type, Namespace: namespace, Name: name}))
}

// List reads the objects that pass f, past any cache.
func List[T resource.Object](ctx context.Context, c *Client, kind resource.Kind[T], f resource.Filter) ([]T, error) {
	list, err := c.backend.List(ctx, kind.Type, f)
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
func Create[T resource.Object](ctx context.Context, c *Client, kind resource.Kind[T], o T) (T, error) {
	return typed[T](c.backend.Create(ctx, kind.Type, o))
}

// Update replaces an object, unless it has changed since o was read.
func Update[T resource.Object](ctx context.Context, c *Client, kind resource.Kind[T], o T) (T, error) {
	return typed[T](c.backend.Update(ctx, kind.Type, o))
}

// Delete removes an object.
func Delete[T resource.Object](ctx context.Context, c *Client, kind resource.Kind[T], namespace, name string) error {
	return c.backend.Delete(ctx, resource.Key{Type: kind.Type, Namespace: namespace, Name: name})
}

func typed[T resource.Object](o resource.Instance, err error) (T, error) {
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

func (c *Client) patch(ctx context.Context, k resource.Key, subresource string, p mergePatch) error {
	data, err := json.Marshal(p)
	if err != nil {
		return err
	}
	return c.backend.Patch(ctx, k, subresource, data)
}

// PatchMetadata changes the labels and annotations of o. It fails with a
// conflict if another object has taken o's name.
func PatchMetadata[T resource.Object](ctx context.Context, c *Client, kind resource.Kind[T], o T, change Metadata) error {
	return c.patch(ctx, resource.KeyOf(kind.Type, o), "", mergePatch{Metadata: patchMetadata{UID: o.GetUID(), Metadata: change}})
}

// PatchSpec merges spec, as JSON, into the spec of o. It fails with a conflict
// if another object has taken o's name.
func PatchSpec[T resource.Object](ctx context.Context, c *Client, kind resource.Kind[T], o T, spec any) error {
	return c.patch(ctx, resource.KeyOf(kind.Type, o), "", mergePatch{Metadata: patchMetadata{UID: o.GetUID()}, Spec: spec})
}

// PatchStatus merges status, as JSON, into the status of o. It fails with a
// conflict if another object has taken o's name.
func PatchStatus[T resource.Object](ctx context.Context, c *Client, kind resource.Kind[T], o T, status any) error {
	return c.patch(ctx, resource.KeyOf(kind.Type, o), "status", mergePatch{Metadata: patchMetadata{UID: o.GetUID()}, Status: status})
}

// PatchStatusIfUnchanged is PatchStatus that fails with a conflict after any change to o.
func PatchStatusIfUnchanged[T resource.Object](ctx context.Context, c *Client, kind resource.Kind[T], o T, status any) error {
	precondition := patchMetadata{UID: o.GetUID(), ResourceVersion: o.GetResourceVersion()}
	return c.patch(ctx, resource.KeyOf(kind.Type, o), "status", mergePatch{Metadata: precondition, Status: status})
}

// PatchPod changes a pod's labels and annotations, or fails with a conflict if
// the pod has another UID. It goes through the status subresource, so that the
// caller needs no right to change what a pod runs.
func (c *Client) PatchPod(ctx context.Context, namespace, name string, uid types.UID, change Metadata) error {
	return c.patch(ctx, resource.Key{Type: resource.Pods.Type, Namespace: namespace, Name: name}, "status", mergePatch{Metadata: patchMetadata{UID: uid, Metadata: change}})
}

// Approve marks a CertificateSigningRequest as approved.
func (c *Client) Approve(ctx context.Context, request *certificatesv1.CertificateSigningRequest, reason, message string) error {
	approved := certificatesv1.CertificateSigningRequestCondition{
		Type: certificatesv1.CertificateApproved, Status: corev1.ConditionTrue, Reason: reason, Message: message,
	}
	return c.patch(ctx, resource.KeyOf(resource.CertificateSigningRequests.Type, request), "approval", mergePatch{
		Status: certificatesv1.CertificateSigningRequestStatus{Conditions: []certificatesv1.CertificateSigningRequestCondition{approved}},
	})
}

// Evict asks for a pod's eviction. apierrors.IsTooManyRequests means that a
// disruption budget forbids it for now. In manifest mode the pod comes back at
// once with a new UID, as if a controller had replaced it.
func (c *Client) Evict(ctx context.Context, pod *corev1.Pod) error {
	return c.backend.Evict(ctx, resource.KeyOf(resource.Pods.Type, pod), pod.UID)
}

// SetNodeTaint adds a taint, or removes those with its key. Other taints stay,
// also when someone else changes them meanwhile.
func (c *Client) SetNodeTaint(ctx context.Context, name string, taint corev1.Taint, present bool) error {
	const attempts = 10
	sameKey := func(t corev1.Taint) bool { return t.Key == taint.Key }
	for attempt := 1; ; attempt++ {
		node, err := Get(ctx, c, resource.Nodes, "", name)
		if err != nil || slices.ContainsFunc(node.Spec.Taints, sameKey) == present {
			return err
		}
		taints := slices.DeleteFunc(node.Spec.Taints, sameKey)
		if present {
			taints = append(taints, taint)
		}
		err = c.patch(ctx, resource.KeyOf(resource.Nodes.Type, node), "", mergePatch{
			Metadata: patchMetadata{ResourceVersion: node.ResourceVersion},
			Spec:     map[string][]corev1.Taint{"taints": taints},
		})
		if !apierrors.IsConflict(err) || attempt == attempts {
			return err
		}
	}
}
