package ambient

import (
	"log/slog"
	"maps"
	"reflect"
	"slices"
	"strconv"
	"sync"
	"sync/atomic"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/client-go/util/workqueue"

	"github.com/ambientd/ambientd/ambient/membership"
	"github.com/ambientd/ambientd/internal/kube"
	"github.com/ambientd/ambientd/internal/kube/resource"
	"github.com/ambientd/ambientd/netns"
)

// K8sHandlers follows the node's pods, through the API and through the CNI
// plugin, and drives the [MeshDataplane] until each pod is as it should be.
// It is the plugin's [cniserver.Handler].
type K8sHandlers struct {
	args      *AmbientArgs
	log       *slog.Logger
	metrics   *metrics
	dataplane *MeshDataplane

	client     *kube.Client
	pods       *kube.Informer[*corev1.Pod]
	namespaces *kube.Informer[*corev1.Namespace]

	// dirty holds pods to reconcile, and unpublished those whose API object lags their outcome.
	dirty, unpublished workqueue.TypedRateLimitingInterface[string]

	created time.Time
	// started is closed once every pod that was there at the start has been reconciled.
	started chan struct{}
	// passMoved is when the running pass last made progress, in Unix nanoseconds, or 0.
	passMoved atomic.Int64
	hostFault atomic.Pointer[error]
	// uninstalling makes every pod a non-member.
	uninstalling atomic.Bool
	// abandoned counts the namespaces that a search found, and that were captured and then let go.
	abandoned atomic.Uint64

	// mu guards the two maps. It is taken after a pod's lock, never before.
	mu      sync.Mutex
	records map[string]*podRecord
	// owners says which pod each held namespace belongs to.
	owners map[netns.ID]string
}

func newK8sHandlers(args *AmbientArgs, client *kube.Client) *K8sHandlers {
	h := &K8sHandlers{
		args:        args,
		log:         args.Logger,
		client:      client,
		pods:        kube.Watch(client, resource.Pods, resource.Filter{Node: args.NodeName}),
		namespaces:  kube.Watch(client, resource.Namespaces, resource.Filter{}),
		dirty:       newQueue(),
		unpublished: newQueue(),
		created:     time.Now(),
		started:     make(chan struct{}),
		records:     map[string]*podRecord{},
		owners:      map[netns.ID]string{},
	}
	h.pods.Trim(trimPod)
	h.pods.OnChange(h.podChanged)
	h.namespaces.Trim(trimNamespace)
	h.namespaces.OnChange(h.namespaceChanged)
	return h
}

func newQueue() workqueue.TypedRateLimitingInterface[string] {
	return workqueue.NewTypedRateLimitingQueue(
		workqueue.NewTypedItemExponentialFailureRateLimiter[string](50*time.Millisecond, 5*time.Second))
}

func (h *K8sHandlers) podChanged(before, after *corev1.Pod) {
	switch {
	case before == nil:
		h.metrics.events.WithLabelValues("add").Inc()
	case after == nil:
		h.metrics.events.WithLabelValues("delete").Inc()
	default:
		h.metrics.events.WithLabelValues("update").Inc()
	}

	h.mu.Lock()
	defer h.mu.Unlock()
	if before != nil && h.claimsAnotherLocked(before) {
		before = nil
	}
	if after != nil && h.claimsAnotherLocked(after) {
		after = nil
	}
	if before != nil && (after == nil || sandboxUID(before) != sandboxUID(after)) {
		if p := h.records[sandboxUID(before)]; p != nil {
			p.deleted.Store(true)
			h.dirty.Add(p.uid)
		}
	}
	if after != nil {
		p := h.recordLocked(after)
		p.object.Store(after)
		p.watched.Store(true)
		p.deleted.Store(false)
		if before == nil || differs(*before, *after) {
			h.dirty.Add(p.uid)
		}
	}
}

// claimsAnotherLocked reports whether pod is a mirror whose hash is the UID of another pod.
// Anyone who can create a pod can write that annotation.
func (h *K8sHandlers) claimsAnotherLocked(pod *corev1.Pod) bool {
	p := h.records[sandboxUID(pod)]
	return isMirror(pod) && p != nil && p.name() != pod.Namespace+"/"+pod.Name
}

// differs compares two trimmed pods. Most of a kubelet's updates change nothing that is left in them.
func differs(a, b corev1.Pod) bool {
	a.ResourceVersion = b.ResourceVersion
	return !reflect.DeepEqual(a, b)
}

// namespaceChanged ignores deletions: the namespace's pods keep their last
// decision until their own deletions arrive.
func (h *K8sHandlers) namespaceChanged(before, after *corev1.Namespace) {
	if after == nil || before != nil && maps.Equal(before.Labels, after.Labels) {
		return
	}
	h.markDirty(func(p *podRecord) bool { return p.object.Load().Namespace == after.Name })
}

func (h *K8sHandlers) recordLocked(pod *corev1.Pod) *podRecord {
	p := h.records[sandboxUID(pod)]
	if p == nil {
		p = newPodRecord(pod)
		h.records[p.uid] = p
	}
	return p
}

func (h *K8sHandlers) record(uid string) *podRecord {
	h.mu.Lock()
	defer h.mu.Unlock()
	return h.records[uid]
}

func (h *K8sHandlers) all() []*podRecord {
	h.mu.Lock()
	defer h.mu.Unlock()
	return slices.Collect(maps.Values(h.records))
}

func (h *K8sHandlers) markDirty(which func(*podRecord) bool) {
	for _, p := range h.all() {
		if which(p) {
			h.dirty.Add(p.uid)
		}
	}
}

// forget drops the record of a pod that is gone, unless the watch has just brought it back.
func (h *K8sHandlers) forget(p *podRecord) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if p.deleted.Load() || !p.watched.Load() {
		p.forgotten = true
		delete(h.records, p.uid)
	}
}

// decide refreshes p.decision, and reports whether there is one. An unknown
// namespace is never taken for an unlabelled one.
func (h *K8sHandlers) decide(p *podRecord) bool {
	pod := p.object.Load()
	namespace, known := h.namespaces.Get("", pod.Namespace)
	if p.namespace != nil && (!known || isNewer(p.namespace.ResourceVersion, namespace.ResourceVersion)) {
		namespace, known = p.namespace, true
	} else {
		p.namespace = nil
	}
	if known {
		p.decision = h.args.Membership.Decide(pod, namespace)
	}
	if h.uninstalling.Load() && (p.decision.Member || p.decision.Reason == "") {
		p.decision = membership.Decision{Reason: membership.NotSelected, Detail: "the agent is being uninstalled"}
	}
	return p.decision.Reason != ""
}

func isNewer(version, than string) bool {
	a, errA := strconv.ParseUint(version, 10, 64)
	b, errB := strconv.ParseUint(than, 10, 64)
	return errA == nil && errB == nil && a > b
}

// announce gives a log line and an Event, unless the last one of this reason said the same.
func (h *K8sHandlers) announce(p *podRecord, eventType, reason, message string) {
	if p.announced[reason] == message {
		return
	}
	if p.announced == nil {
		p.announced = map[string]string{}
	}
	p.announced[reason] = message
	h.event(p, eventType, reason, message)
}

func (h *K8sHandlers) event(p *podRecord, eventType, reason, message string) {
	log := h.log.Info
	if eventType == corev1.EventTypeWarning {
		log = h.log.Warn
	}
	log(message, "pod", p.name(), "reason", reason)
	h.client.Event(p.object.Load(), eventType, reason, message)
}
