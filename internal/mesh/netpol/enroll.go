package netpol

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	networkingv1 "k8s.io/api/networking/v1"

	"github.com/ambientd/ambientd/internal/sys/wellknown"
)

// PortBreaks says how policies would break an enrolled pod whose tunnels all go to port 15008.
func PortBreaks(policies []*networkingv1.NetworkPolicy, pod *corev1.Pod) (breaks []string) {
	for _, direction := range []networkingv1.PolicyType{ingress, egress} {
		names, rules := applying(policies, pod, direction)
		rules = slices.DeleteFunc(rules, func(r rule) bool { return !r.carriesMeshTraffic() })
		if len(rules) > 0 && !slices.ContainsFunc(rules, func(r rule) bool { return r.admitsPort(nil, wellknown.HBONEPort) }) {
			breaks = append(breaks, fmt.Sprintf("NetworkPolicy %s blocks port %d, which carries all mesh traffic; add it to the %s rules",
				names, wellknown.HBONEPort, strings.ToLower(string(direction))))
		}
	}
	return breaks
}

// ProbeBreaks says whether policies would block the kubelet's probes and hooks on these ports, which in the mesh come from a link-local address.
func ProbeBreaks(policies []*networkingv1.NetworkPolicy, pod *corev1.Pod, ports []uint16) (breaks []string) {
	names, rules := applying(policies, pod, ingress)
	kubelet := End{Address: probeSource(pod)}
	if names != "" && slices.ContainsFunc(ports, func(port uint16) bool {
		return !slices.ContainsFunc(rules, func(r rule) bool { return r.admitsPeer(pod.Namespace, kubelet) && r.admitsPort(pod, int32(port)) })
	}) {
		breaks = append(breaks, fmt.Sprintf("NetworkPolicy %s blocks the kubelet's probes; allow ingress from %s", names, kubelet.Address))
	}
	return breaks
}

// PeerBreaks says how the policies of a pod that is in the mesh would cut it off from pods that
// join: a rule selects one of them for other ports, and none admits it on port 15008.
func PeerBreaks(policies []*networkingv1.NetworkPolicy, peer *corev1.Pod, joining []End) (breaks []string) {
	for _, direction := range []networkingv1.PolicyType{ingress, egress} {
		names, rules := applying(policies, peer, direction)
		cutOff := func(end End) (selected bool) {
			for _, r := range rules {
				if !r.admitsPeer(peer.Namespace, end) {
					continue
				}
				if r.admitsPort(nil, wellknown.HBONEPort) {
					return false
				}
				// A rule for anyone does not show that these two talk.
				selected = selected || len(r.peers) > 0 && r.carriesMeshTraffic()
			}
			return selected
		}
		if i := slices.IndexFunc(joining, cutOff); i >= 0 {
			breaks = append(breaks, fmt.Sprintf("pod %s: NetworkPolicy %s/%s of an enrolled peer admits it, but not on port %d; add that to the %s rules",
				joining[i].Pod.Name, peer.Namespace, names, wellknown.HBONEPort, strings.ToLower(string(direction))))
		}
	}
	return breaks
}

// carriesMeshTraffic reports whether a rule admits TCP, other than DNS, between pods.
func (r rule) carriesMeshTraffic() bool {
	pods := len(r.peers) == 0 || slices.ContainsFunc(r.peers, func(p networkingv1.NetworkPolicyPeer) bool { return p.IPBlock == nil })
	return pods && (len(r.ports) == 0 || slices.ContainsFunc(r.ports, func(p networkingv1.NetworkPolicyPort) bool {
		return isTCP(p) && (p.Port == nil || p.Port.IntVal != 53)
	}))
}

func probeSource(pod *corev1.Pod) netip.Addr {
	if strings.Contains(pod.Status.PodIP, ":") {
		return wellknown.ProbeIPv6
	}
	return wellknown.ProbeIPv4
}
