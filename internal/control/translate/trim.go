package translate

import (
	"slices"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

// The functions here drop what translation does not read. Pods, and the objects
// that grow with them, are nearly all of a control plane's memory.

// Trimmed pods share these, and are read-only.
var (
	redirectedAnnotations = map[string]string{annotationRedirection: "enabled"}
	readyConditions       = []corev1.PodCondition{{Type: corev1.PodReady, Status: corev1.ConditionTrue}}
)

// TrimPod keeps the parts of a pod that make its workload.
func TrimPod(pod *corev1.Pod) {
	redirected := pod.Annotations[annotationRedirection] == "enabled"
	pod.Annotations, pod.Finalizers = nil, nil
	if redirected {
		pod.Annotations = redirectedAnnotations
	}
	if owner := metav1.GetControllerOfNoCopy(pod); owner != nil {
		pod.OwnerReferences = []metav1.OwnerReference{{Kind: owner.Kind, Name: owner.Name, Controller: owner.Controller}}
	}
	ports := namedPorts(pod)
	pod.Spec = corev1.PodSpec{NodeName: pod.Spec.NodeName, ServiceAccountName: pod.Spec.ServiceAccountName, HostNetwork: pod.Spec.HostNetwork}
	if len(ports) > 0 {
		pod.Spec.Containers = []corev1.Container{{Ports: ports}}
	}
	ready := slices.ContainsFunc(pod.Status.Conditions, isReady)
	pod.Status = corev1.PodStatus{Phase: pod.Status.Phase, PodIP: pod.Status.PodIP, PodIPs: pod.Status.PodIPs}
	if ready {
		pod.Status.Conditions = readyConditions
	}
}

// TrimNode keeps a node's labels.
func TrimNode(node *corev1.Node) {
	node.Annotations, node.Spec, node.Status = nil, corev1.NodeSpec{}, corev1.NodeStatus{}
}

// TrimSlice keeps only the reference of an endpoint that is a pod.
func TrimSlice(slice *discoveryv1.EndpointSlice) {
	slice.Annotations, slice.OwnerReferences = nil, nil
	for i, endpoint := range slice.Endpoints {
		if isPod(endpoint) {
			slice.Endpoints[i] = discoveryv1.Endpoint{TargetRef: endpoint.TargetRef}
		}
	}
}
