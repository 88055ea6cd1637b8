package netpol

import (
	"maps"
	"slices"

	corev1 "k8s.io/api/core/v1"
	networkingv1 "k8s.io/api/networking/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/ambientd/ambientd/internal/mesh/xds/workload"
	"github.com/ambientd/ambientd/internal/sys/wellknown"
)

// Selects reports whether a policy applies to a pod.
func Selects(policy *networkingv1.NetworkPolicy, pod *corev1.Pod) bool {
	return !pod.Spec.HostNetwork && policy.Namespace == pod.Namespace && selects(&policy.Spec.PodSelector, pod.Labels)
}

// PortRules says what the policies that apply to a pod make of TCP ports, in each direction.
func PortRules(policies []*networkingv1.NetworkPolicy, pod *corev1.Pod) (in, out workload.PortRules) {
	return portRules(applying(policies, pod, ingress)), portRules(applying(policies, pod, egress))
}

func portRules(names string, rules []rule) workload.PortRules {
	var named, hbone, otherBetweenPods bool
	for _, r := range rules {
		for _, p := range r.ports {
			switch {
			case !isTCP(p) || p.Port == nil:
			case p.Port.IntVal == wellknown.HBONEPort && p.EndPort == nil:
				hbone = true
			default:
				named = true
				otherBetweenPods = otherBetweenPods || rule{r.peers, []networkingv1.NetworkPolicyPort{p}}.carriesMeshTraffic()
			}
		}
	}
	switch {
	case names == "":
		return workload.PortRules_NO_POLICY
	case hbone && !otherBetweenPods:
		return workload.PortRules_HBONE_PORT
	case named:
		return workload.PortRules_BY_PORT
	}
	return workload.PortRules_ALL_ALIKE
}

// PeerLabels lists the keys by which a policy's rules select peers.
func PeerLabels(policy *networkingv1.NetworkPolicy) (ofPods, ofNamespaces []string) {
	var peers []networkingv1.NetworkPolicyPeer
	for _, r := range policy.Spec.Ingress {
		peers = append(peers, r.From...)
	}
	for _, r := range policy.Spec.Egress {
		peers = append(peers, r.To...)
	}
	for _, peer := range peers {
		ofPods, ofNamespaces = appendKeys(ofPods, peer.PodSelector), appendKeys(ofNamespaces, peer.NamespaceSelector)
	}
	return ofPods, ofNamespaces
}

func appendKeys(keys []string, selector *metav1.LabelSelector) []string {
	if selector == nil {
		return keys
	}
	for _, e := range selector.MatchExpressions {
		keys = append(keys, e.Key)
	}
	return slices.AppendSeq(keys, maps.Keys(selector.MatchLabels))
}
