package ambient

import (
	"cmp"
	"net/netip"
	"sync"
	"sync/atomic"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/ambientd/ambientd/ambient/membership"
	"github.com/ambientd/ambientd/ambient/status"
)

const configHashAnnotation = "kubernetes.io/config.hash"

// podRecord is what the agent remembers of one pod. Nothing in it outlives the
// process: a new agent learns it all again from the API and the kernel.
type podRecord struct {
	uid string

	object   atomic.Pointer[corev1.Pod]
	presence atomic.Int32
	outcome  atomic.Pointer[outcome]
	// handled is the drift for which the pod was last labelled or evicted.
	handled atomic.Pointer[drift]
	// lockedAt is when mu was taken, in Unix nanoseconds, or 0. Liveness reads it.
	lockedAt atomic.Int64

	// mu is held for a whole reconciliation, and guards everything below.
	mu        sync.Mutex
	namespace *corev1.Namespace // read directly by ADD, and so perhaps ahead of the watch
	decision  membership.Decision
	// bypassed says that the pod's runtime was seen to take over its interface.
	bypassed bool
	expect   expectation
	netns    *podNetns
	memory   netnsMemory
	// ended is nil until a netns of the pod has been seen to end.
	ended *endedNetns
	// lastSearch is what the last failed search was based on. For a non-member, it is not repeated until that changes.
	lastSearch searchBasis
	// announced holds the last message of each kind of Event, so that none repeats.
	announced map[string]string
}

// The values of podRecord.presence.
const (
	fetched int32 = iota // ADD read the pod directly, and the watch has yet to show it
	watched
	deleted
)

// expectation is what a pod's history says about the next look into its netns.
type expectation int

const (
	expectNothing expectation = iota
	expectAdd                 // the netns should come through the CNI plugin
	expectRules               // this process wrote rules, or the pod was annotated when it started
)

// netnsMemory is what reconciliations remember of one netns.
type netnsMemory struct {
	// suspect is drift that has been seen and not repaired.
	suspect *drift
	// reopens counts attempts in a row to get listeners. The next is due at reopenDue.
	reopens   int
	reopenDue time.Time
	// plaintext counts the connections that predate the rules, or is uncounted.
	plaintext int
	// condemned says that those are to be reset.
	condemned bool
	// leaving says that the pod has been seen to leave. withdrawnAt is when its annotation was first seen to be gone.
	leaving     bool
	withdrawnAt time.Time
	// endedAt is when the pod was first seen to have ended with bytes undelivered.
	endedAt time.Time
}

const uncounted = -1

func newPodRecord(pod *corev1.Pod) *podRecord {
	p := &podRecord{uid: runtimeUID(pod)}
	p.object.Store(pod)
	return p
}

func (p *podRecord) lock() {
	p.mu.Lock()
	p.lockedAt.Store(time.Now().UnixNano())
}

func (p *podRecord) tryLock() bool {
	if !p.mu.TryLock() {
		return false
	}
	p.lockedAt.Store(time.Now().UnixNano())
	return true
}

func (p *podRecord) unlock() {
	p.lockedAt.Store(0)
	p.mu.Unlock()
}

func (p *podRecord) name() string {
	pod := p.object.Load()
	return pod.Namespace + "/" + pod.Name
}

// last returns the latest outcome, or an empty one before the first.
func (p *podRecord) last() outcome {
	if last := p.outcome.Load(); last != nil {
		return *last
	}
	return outcome{state: status.StateWaiting}
}

// runtimeUID returns the UID by which the runtime and the cgroups know a pod.
// For a static pod that is not the UID of its mirror in the API.
func runtimeUID(pod *corev1.Pod) string {
	if isMirror(pod) {
		return cmp.Or(pod.Annotations[configHashAnnotation], string(pod.UID))
	}
	return string(pod.UID)
}

func isMirror(pod *corev1.Pod) bool {
	_, mirror := pod.Annotations[corev1.MirrorPodAnnotationKey]
	return mirror
}

func isAnnotated(pod *corev1.Pod) bool {
	value := pod.Annotations[status.Annotation]
	return value == status.Enabled || value == status.Pending
}

func statusIPs(pod *corev1.Pod) []netip.Addr {
	listed := pod.Status.PodIPs
	if len(listed) == 0 {
		listed = []corev1.PodIP{{IP: pod.Status.PodIP}}
	}
	var ips []netip.Addr
	for _, entry := range listed {
		if ip, err := netip.ParseAddr(entry.IP); err == nil {
			ips = append(ips, ip.Unmap())
		}
	}
	return ips
}
