package ambient

import (
	"strings"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/intstr"

	"github.com/ambientd/ambientd/ambient/membership"
	"github.com/ambientd/ambientd/internal/agent/podcapture"
)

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
		RuntimeClassName:   pod.Spec.RuntimeClassName,
		DNSPolicy:          pod.Spec.DNSPolicy,
		HostNetwork:        pod.Spec.HostNetwork,
		ServiceAccountName: pod.Spec.ServiceAccountName,
		Containers:         probedOn(podcapture.ProbePorts(pod)),
	}
	pod.Status = corev1.PodStatus{Phase: pod.Status.Phase, PodIP: pod.Status.PodIP, PodIPs: pod.Status.PodIPs}
}

// probedOn returns the least that has these ProbePorts.
func probedOn(ports []uint16) (containers []corev1.Container) {
	for _, port := range ports {
		dial := corev1.ProbeHandler{TCPSocket: &corev1.TCPSocketAction{Port: intstr.FromInt32(int32(port))}}
		containers = append(containers, corev1.Container{ReadinessProbe: &corev1.Probe{ProbeHandler: dial}})
	}
	return containers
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
