package ambient

import (
	"cmp"
	"net/netip"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/ambientd/ambientd/ambient/membership"
	"github.com/ambientd/ambientd/ambient/status"
	"github.com/ambientd/ambientd/internal/agent/podcapture"
)

const configHashAnnotation = "kubernetes.io/config.hash"

// podRecord is what the agent remembers of one pod. Nothing in it outlives the
// process: a new agent learns it all again from the API and the kernel.
type podRecord struct {
	uid string

	object  atomic.Pointer[corev1.Pod]
	watched atomic.Bool // the watch has shown the pod; otherwise ADD read it directly
	deleted atomic.Bool
	outcome atomic.Pointer[outcome]
	// handled is the drift for which the pod was last labelled or evicted.
	handled atomic.Pointer[drift]
	// lockedAt is when mu was taken, in Unix nanoseconds, or 0. Liveness reads it.
	lockedAt atomic.Int64

	// mu is held for a whole reconciliation, and guards everything below.
	mu        sync.Mutex
	forgotten bool
	namespace *corev1.Namespace // read directly by ADD, and so perhaps ahead of the watch
	decision  membership.Decision
	sandbox   *sandbox
	// hadSandbox says that an earlier sandbox was seen to end.
	hadSandbox bool
	retired    retirement
	// captured says that rules should be found in the pod: this process wrote
	// them, or the pod was annotated when the process started.
	captured bool
	// awaitsAdd says that the pod's next sandbox should come through the plugin.
	awaitsAdd bool
	// surveyed spares a non-member with no sandbox in hand a further search, while it is current.
	surveyed survey
	// announced holds the last message of each kind of Event, so that none repeats.
	announced map[string]string
}

// outcome is the result of a pod's last reconciliation. It is never modified,
// so the API writer and the metrics read it without waiting for the pod.
type outcome struct {
	state      status.State
	annotation string
	problem    string
	// drift is set in StateBroken.
	drift     *drift
	plaintext int
}

func newPodRecord(pod *corev1.Pod) *podRecord {
	p := &podRecord{uid: sandboxUID(pod)}
	p.object.Store(pod)
	return p
}

func (p *podRecord) lock() {
	p.mu.Lock()
	p.lockedAt.Store(time.Now().UnixNano())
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

// sandboxUID returns the UID by which the runtime and the cgroups know a pod.
// For a static pod that is not the UID of its mirror in the API.
func sandboxUID(pod *corev1.Pod) string {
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

// trimPod drops all that the agent never reads, which is most of a pod.
func trimPod(pod *corev1.Pod) {
	var annotations map[string]string
	for key, value := range pod.Annotations {
		switch {
		case key == membership.SidecarAnnotation:
			value = ""
		case strings.HasPrefix(key, "ambient.istio.io/"), key == podcapture.VirtualInterfacesAnnotation,
			key == configHashAnnotation, key == corev1.MirrorPodAnnotationKey:
		default:
			continue
		}
		if annotations == nil {
			annotations = map[string]string{}
		}
		annotations[key] = value
	}
	pod.ObjectMeta = trimMeta(pod.ObjectMeta)
	pod.Annotations = annotations
	pod.Spec = corev1.PodSpec{
		NodeName:           pod.Spec.NodeName,
		HostNetwork:        pod.Spec.HostNetwork,
		ServiceAccountName: pod.Spec.ServiceAccountName,
	}
	pod.Status = corev1.PodStatus{Phase: pod.Status.Phase, PodIP: pod.Status.PodIP, PodIPs: pod.Status.PodIPs}
}

func trimNamespace(namespace *corev1.Namespace) {
	*namespace = corev1.Namespace{TypeMeta: namespace.TypeMeta, ObjectMeta: trimMeta(namespace.ObjectMeta)}
}

func trimMeta(meta metav1.ObjectMeta) metav1.ObjectMeta {
	return metav1.ObjectMeta{
		Namespace:         meta.Namespace,
		Name:              meta.Name,
		UID:               meta.UID,
		ResourceVersion:   meta.ResourceVersion,
		DeletionTimestamp: meta.DeletionTimestamp,
		Labels:            meta.Labels,
	}
}
