package ambient

import (
	"context"
	"errors"
	"fmt"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/ambientd/ambientd/ambient/membership"
	"github.com/ambientd/ambientd/cniserver"
	"github.com/ambientd/ambientd/internal/kube"
	"github.com/ambientd/ambientd/internal/kube/resource"
	"github.com/ambientd/ambientd/internal/sys/pace"
)

const (
	// lookupLimit is how long ADD tries to learn of a pod that the watch has not shown.
	lookupLimit = 10 * time.Second
	// fetchLimit bounds one attempt to read past the watches.
	fetchLimit = 2 * time.Second
)

// lockNewPod is lockPod for a pod that is about to start. The watch may not have
// shown a label that its namespace has just been given, so "not in the mesh" is
// confirmed with the API server. If that gives no answer the watch is believed:
// otherwise its outage would stop every pod outside the mesh, perhaps its own cure.
func (t *podTable) lockNewPod(ctx context.Context, call cniserver.Sandbox) (*podRecord, error) {
	p, err := t.lockPod(ctx, call, nil)
	if err != nil || !labelsCouldAdmit(p.decision) {
		return p, err
	}
	// A pass over the node's pods would wait for this lock.
	p.unlock()
	namespace, err := t.fetchNamespace(ctx, call.PodNamespace)
	if ctx.Err() != nil {
		return nil, ctx.Err()
	}
	if err != nil {
		t.metrics.failures.WithLabelValues("NamespaceUnconfirmed").Inc()
		t.args.Logger.Warn("cannot read a new pod's namespace; going by its last known labels", "pod", p.name(), "error", err)
	}
	return t.lockPod(ctx, call, namespace)
}

// labelsCouldAdmit reports whether other labels on its namespace could bring a pod into the mesh.
func labelsCouldAdmit(d membership.Decision) bool {
	return d.Reason == membership.NotSelected || d.Reason == membership.OptedOut || d.Reason == membership.OtherRevision
}

// lockPod returns the locked record of the pod that call is about, with a decision.
// namespace, unless it is nil, has just been read from the API.
func (t *podTable) lockPod(ctx context.Context, call cniserver.Sandbox, namespace *corev1.Namespace) (*podRecord, error) {
	ctx, cancel := context.WithTimeout(ctx, lookupLimit)
	defer cancel()

	var p *podRecord
	err := errors.New("the pod is not known")
	if call.PodUID != "" {
		p = t.record(call.PodUID)
	}
	backoff := pace.Backoff{First: 10 * time.Millisecond, Max: 500 * time.Millisecond}
	for pause := time.Duration(0); ; pause = backoff.Next() {
		if p != nil {
			p.lock()
			if namespace != nil {
				p.namespace = namespace
			}
			decision := t.decide(p)
			if t.holds(p) && decision.Reason != "" {
				return p, nil
			}
			p.unlock()
		}
		if !pace.Sleep(ctx, pause) {
			return nil, fmt.Errorf("%w: cannot tell whether pod %s/%s belongs in the mesh: %w",
				cniserver.ErrTryAgain, call.PodNamespace, call.PodName, err)
		}
		var fetchErr error
		p, namespace, fetchErr = t.fetch(ctx, call)
		if fetchErr != nil {
			p, err = t.cached(call, fetchErr), fetchErr
		}
	}
}

// fetch reads a pod past the watch. A watch that lags on the pod may lag on its
// namespace's label too, so that is read as well.
func (t *podTable) fetch(ctx context.Context, call cniserver.Sandbox) (*podRecord, *corev1.Namespace, error) {
	ctx, cancel := context.WithTimeout(ctx, fetchLimit)
	defer cancel()
	pod, err := kube.Get(ctx, t.client, resource.Pods, call.PodNamespace, call.PodName)
	if err != nil {
		return nil, nil, err
	}
	if call.PodUID != "" && runtimeUID(pod) != call.PodUID {
		return nil, nil, fmt.Errorf("the sandbox is for UID %s, and the pod of that name has UID %s", call.PodUID, runtimeUID(pod))
	}
	namespace, err := t.fetchNamespace(ctx, call.PodNamespace)
	if err != nil {
		return nil, nil, err
	}
	pod = pod.DeepCopy()
	trimPod(pod)
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.recordLocked(pod), namespace, nil
}

func (t *podTable) fetchNamespace(ctx context.Context, name string) (*corev1.Namespace, error) {
	ctx, cancel := context.WithTimeout(ctx, fetchLimit)
	defer cancel()
	namespace, err := kube.Get(ctx, t.client, resource.Namespaces, "", name)
	if err != nil {
		return nil, err
	}
	namespace = namespace.DeepCopy()
	trimNamespace(namespace)
	return namespace, nil
}

// cached returns what the watch has for a pod that could not be fetched. A name
// may belong to an earlier pod, so it is trusted only when the API gave no answer.
func (t *podTable) cached(call cniserver.Sandbox, fetchErr error) *podRecord {
	if call.PodUID != "" {
		return t.record(call.PodUID)
	}
	if pod, ok := t.objects.Get(call.PodNamespace, call.PodName); ok && !apierrors.IsNotFound(fetchErr) {
		return t.record(runtimeUID(pod))
	}
	return nil
}
