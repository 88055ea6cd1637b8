package ambient

import (
	"maps"
	"reflect"
	"slices"
	"strconv"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/client-go/util/workqueue"

	"github.com/ambientd/ambientd/ambient/membership"
	"github.com/ambientd/ambientd/internal/kube"
	"github.com/ambientd/ambientd/internal/kube/resource"
)

// parallelPods exceeds the cores of most nodes because a rule transaction
// spends its time waiting for the kernel, not computing.
const parallelPods = 16

// podTable keeps a record of each of the node's pods, from the watches and from the CNI plugin's calls.
type podTable struct {
	args    *AmbientArgs
	metrics *metrics

	client     *kube.Client
	objects    *kube.Informer[*corev1.Pod]
	namespaces *kube.Informer[*corev1.Namespace]
	// dirty holds the pods to reconcile.
	dirty workqueue.TypedRateLimitingInterface[string]
	// uninstall, once it has begun, makes every pod a non-member.
	uninstall atomic.Int32

	// mu guards records. It is taken after a pod's lock, never before.
	mu      sync.Mutex
	records map[string]*podRecord
}

func newPodTable(args *AmbientArgs, client *kube.Client) *podTable {
	t := &podTable{
		args:       args,
		client:     client,
		objects:    kube.Watch(client, resource.Pods, resource.Filter{Node: args.NodeName}),
		namespaces: kube.Watch(client, resource.Namespaces, resource.Filter{}),
		dirty:      newQueue(),
		records:    map[string]*podRecord{},
	}
	t.objects.Trim(trimPod)
	t.objects.OnChange(t.podChanged)
	t.namespaces.Trim(trimNamespace)
	t.namespaces.OnChange(t.namespaceChanged)
	return t
}

func newQueue() workqueue.TypedRateLimitingInterface[string] {
	return workqueue.NewTypedRateLimitingQueue(
		workqueue.NewTypedItemExponentialFailureRateLimiter[string](50*time.Millisecond, 5*time.Second))
}

func (t *podTable) podChanged(before, after *corev1.Pod) {
	switch {
	case before == nil:
		t.metrics.events.WithLabelValues("add").Inc()
	case after == nil:
		t.metrics.events.WithLabelValues("delete").Inc()
	default:
		t.metrics.events.WithLabelValues("update").Inc()
	}

	t.mu.Lock()
	defer t.mu.Unlock()
	if before != nil && t.claimsAnotherLocked(before) {
		before = nil
	}
	if after != nil && t.claimsAnotherLocked(after) {
		after = nil
	}
	if before != nil && (after == nil || runtimeUID(before) != runtimeUID(after)) {
		if p := t.records[runtimeUID(before)]; p != nil {
			p.presence.Store(deleted)
			t.dirty.Add(p.uid)
		}
	}
	if after != nil {
		p := t.recordLocked(after)
		p.object.Store(after)
		p.presence.Store(watched)
		if before == nil || differs(*before, *after) {
			t.dirty.Add(p.uid)
		}
	}
}

// claimsAnotherLocked reports whether pod is a mirror whose hash is the UID of another pod.
// Anyone who can create a pod can write that annotation.
func (t *podTable) claimsAnotherLocked(pod *corev1.Pod) bool {
	p := t.records[runtimeUID(pod)]
	return isMirror(pod) && p != nil && p.name() != pod.Namespace+"/"+pod.Name
}

// differs compares two trimmed pods. Most of a kubelet's updates change nothing that is left in them.
func differs(a, b corev1.Pod) bool {
	a.ResourceVersion = b.ResourceVersion
	return !reflect.DeepEqual(a, b)
}

// namespaceChanged ignores deletions: the namespace's pods keep their last
// decision until their own deletions arrive.
func (t *podTable) namespaceChanged(before, after *corev1.Namespace) {
	if after == nil || before != nil && maps.Equal(before.Labels, after.Labels) {
		return
	}
	t.markDirty(func(p *podRecord) bool { return p.object.Load().Namespace == after.Name })
}

func (t *podTable) recordLocked(pod *corev1.Pod) *podRecord {
	p := t.records[runtimeUID(pod)]
	if p == nil {
		p = newPodRecord(pod)
		t.records[p.uid] = p
	}
	return p
}

func (t *podTable) record(uid string) *podRecord {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.records[uid]
}

func (t *podTable) all() []*podRecord {
	t.mu.Lock()
	defer t.mu.Unlock()
	return slices.Collect(maps.Values(t.records))
}

func (t *podTable) markDirty(which func(*podRecord) bool) {
	for _, p := range t.all() {
		if which(p) {
			t.dirty.Add(p.uid)
		}
	}
}

// isComplete reports whether the watches have listed, and every listed pod has its record.
func (t *podTable) isComplete() bool {
	unrecorded := func(pod *corev1.Pod) bool { return t.record(runtimeUID(pod)) == nil }
	return t.objects.HasSynced() && t.namespaces.HasSynced() && !slices.ContainsFunc(t.objects.List(), unrecorded)
}

// takeDirty waits for a dirty pod, and returns all that are dirty by then.
func (t *podTable) takeDirty() []*podRecord {
	var pods []*podRecord
	for more := true; more; more = t.dirty.Len() > 0 {
		uid, shutDown := t.dirty.Get()
		if shutDown {
			break
		}
		// Until Done, a pod that turns dirty again stays out of this batch.
		defer t.dirty.Done(uid)
		if p := t.record(uid); p != nil {
			pods = append(pods, p)
		}
	}
	return pods
}

// each calls f for several pods at a time, with the pod's lock held. It skips those that have been forgotten.
func (t *podTable) each(pods []*podRecord, f func(*podRecord)) {
	var group errgroup.Group
	group.SetLimit(parallelPods)
	for _, p := range pods {
		group.Go(func() error {
			p.lock()
			defer p.unlock()
			if t.holds(p) {
				f(p)
			}
			return nil
		})
	}
	_ = group.Wait()
}

func (t *podTable) holds(p *podRecord) bool { return t.record(p.uid) == p }

// forget drops the record of a pod that is gone, unless the watch has just brought it back.
func (t *podTable) forget(p *podRecord) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if p.presence.Load() != watched {
		delete(t.records, p.uid)
	}
}

// decide refreshes and returns p.decision, which has no reason until the pod's namespace
// is known. An unknown namespace is never taken for an unlabelled one.
func (t *podTable) decide(p *podRecord) membership.Decision {
	pod := p.object.Load()
	namespace, known := t.namespaces.Get("", pod.Namespace)
	if p.namespace != nil && (!known || isNewer(p.namespace.ResourceVersion, namespace.ResourceVersion)) {
		namespace, known = p.namespace, true
	} else {
		p.namespace = nil
	}
	if known {
		p.decision = t.args.Membership.Decide(pod, namespace)
	}
	if p.bypassed && p.decision.Member {
		p.decision = membership.Decision{Reason: membership.OwnKernel, Detail: "its runtime has a network stack of its own, whose traffic the mesh cannot see"}
	}
	if t.uninstall.Load() != notUninstalling && (p.decision.Member || p.decision.Reason == "") {
		p.decision = membership.Decision{Reason: membership.NotSelected, Detail: "the agent is being uninstalled"}
	}
	return p.decision
}

func isNewer(version, than string) bool {
	a, errA := strconv.ParseUint(version, 10, 64)
	b, errB := strconv.ParseUint(than, 10, 64)
	return errA == nil && errB == nil && a > b
}

// asksForReset reports whether a label has the connections that predate a pod's enrolment ended.
func (t *podTable) asksForReset(p *podRecord) bool {
	pod := p.object.Load()
	namespace, known := t.namespaces.Get("", pod.Namespace)
	return pod.Labels[membership.ResetLabel] == "true" || known && namespace.Labels[membership.ResetLabel] == "true"
}
