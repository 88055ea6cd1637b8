package translate

import (
	"maps"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/ambientd/ambientd/internal/agent/podcapture"
)

// Trimmed pods share these, and are read-only.
var (
	redirectedAnnotations = map[string]string{annotationRedirection: "enabled"}
	readyConditions       = []corev1.PodCondition{{Type: corev1.PodReady, Status: corev1.ConditionTrue}}
)

// Trim drops what translation does not read. Pods, and the objects that grow
// with them, are nearly all of a control plane's memory.
func Trim(o metav1.Object) {
	switch o := o.(type) {
	case *corev1.Pod:
		trimPod(o)
	case *corev1.Node:
		o.Annotations, o.Spec, o.Status = nil, corev1.NodeSpec{}, corev1.NodeStatus{}
	case *discoveryv1.EndpointSlice:
		o.Annotations, o.OwnerReferences = nil, nil
		for i, endpoint := range o.Endpoints {
			if isPod(endpoint) && !isHandWritten(o) {
				o.Endpoints[i] = discoveryv1.Endpoint{TargetRef: endpoint.TargetRef, Hints: endpoint.Hints}
			}
		}
	}
}

func trimPod(pod *corev1.Pod) {
	pod.Finalizers = nil
	if pod.Annotations[annotationRedirection] != "enabled" {
		pod.Annotations = nil
	} else if all, excluded := podcapture.InboundGaps(pod.Annotations); !all && len(excluded) == 0 && !isShaped(pod) {
		pod.Annotations = redirectedAnnotations
	} else {
		maps.DeleteFunc(pod.Annotations, func(key, _ string) bool { return !strings.HasPrefix(key, "ambient.istio.io/") && !limitsRate(key) })
	}
	if owner := metav1.GetControllerOfNoCopy(pod); owner != nil {
		pod.OwnerReferences = []metav1.OwnerReference{{Kind: owner.Kind, Name: owner.Name, Controller: owner.Controller}}
	}
	ports := listedPorts(pod)
	pod.Spec = corev1.PodSpec{NodeName: pod.Spec.NodeName, ServiceAccountName: pod.Spec.ServiceAccountName, HostNetwork: pod.Spec.HostNetwork}
	if len(ports) > 0 {
		pod.Spec.Containers = []corev1.Container{{Ports: ports}}
	}
	ready := slices.ContainsFunc(pod.Status.Conditions, isReady)
	pod.Status = corev1.PodStatus{Phase: pod.Status.Phase, PodIP: pod.Status.PodIP, PodIPs: pod.Status.PodIPs, HostIP: pod.Status.HostIP, HostIPs: pod.Status.HostIPs}
	if ready {
		pod.Status.Conditions = readyConditions
	}
}
