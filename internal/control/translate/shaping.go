package translate

import (
	"strings"

	corev1 "k8s.io/api/core/v1"
)

// limitsRate knows the annotations of Kubernetes' bandwidth plugin, which most CNIs share, and those of Calico and Kube-OVN.
func limitsRate(annotation string) bool {
	switch annotation {
	case "kubernetes.io/ingress-bandwidth", "kubernetes.io/egress-bandwidth", "ovn.kubernetes.io/ingress_rate", "ovn.kubernetes.io/egress_rate":
		return true
	}
	return strings.HasPrefix(annotation, "qos.projectcalico.org/")
}

func isShaped(pod *corev1.Pod) bool {
	for key := range pod.Annotations {
		if limitsRate(key) {
			return true
		}
	}
	return false
}
