package netpol

import (
	"maps"
	"net/netip"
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
	return portRules(policies, pod, ingress), portRules(policies, pod, egress)
}

func portRules(policies []*networkingv1.NetworkPolicy, pod *corev1.Pod, direction networkingv1.PolicyType) workload.PortRules {
	names, rules := applying(policies, pod, direction)
	isHBONE := func(p networkingv1.NetworkPolicyPort) bool {
		return isTCP(p) && p.Port != nil && p.Port.IntVal == wellknown.HBONEPort && p.EndPort == nil
	}
	var named, hbone, other bool
	for _, r := range rules {
		rest := rule{r.peers, slices.DeleteFunc(slices.Clone(r.ports), isHBONE)}
		namesHBONE := len(rest.ports) < len(r.ports)
		if namesHBONE || direction == ingress && slices.ContainsFunc(r.peers, isRange) {
			rest.peers = nil // Its blocks hold pods. Those of egress rules usually do not.
		}
		hbone = hbone || namesHBONE
		other = other || rest.carriesMeshTraffic() && (len(rest.ports) > 0 || !namesHBONE)
		named = named || slices.ContainsFunc(r.ports, func(p networkingv1.NetworkPolicyPort) bool { return isTCP(p) && p.Port != nil })
	}
	switch {
	case names == "":
		return workload.PortRules_NO_POLICY
	case hbone && !other:
		return workload.PortRules_HBONE_PORT
	case named:
		return workload.PortRules_BY_PORT
	}
	return workload.PortRules_ALL_ALIKE
}

// isRange is false for a block of one address, such as that of the kubelet's probes.
func isRange(peer networkingv1.NetworkPolicyPeer) bool {
	if peer.IPBlock == nil {
		return false
	}
	prefix, err := netip.ParsePrefix(peer.IPBlock.CIDR)
	return err == nil && !prefix.IsSingleIP()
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
