package survey

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	networkingv1 "k8s.io/api/networking/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/util/intstr"

	"github.com/ambientd/ambientd/netns/redirect"
)

// Blocked says how a namespace's NetworkPolicies would break a pod once it is
// enrolled. In the mesh, a pod's peers reach it on port 15008, it reaches them
// on theirs, and the kubelet's probes come from a link-local address.
func Blocked(pod *corev1.Pod, policies []*networkingv1.NetworkPolicy) (breaks []string) {
	var ingress, egress direction
	probesPass := false
	for _, policy := range policies {
		selector, err := metav1.LabelSelectorAsSelector(&policy.Spec.PodSelector)
		if err != nil || !selector.Matches(labels.Set(pod.Labels)) {
			continue
		}
		types := policy.Spec.PolicyTypes
		if len(types) == 0 || slices.Contains(types, networkingv1.PolicyTypeIngress) {
			ingress.policies = append(ingress.policies, policy.Name)
			for _, rule := range policy.Spec.Ingress {
				ingress.admit(rule.From, rule.Ports)
				probesPass = probesPass || admitsProbes(pod, rule)
			}
		}
		if len(types) == 0 && len(policy.Spec.Egress) > 0 || slices.Contains(types, networkingv1.PolicyTypeEgress) {
			egress.policies = append(egress.policies, policy.Name)
			for _, rule := range policy.Spec.Egress {
				egress.admit(rule.To, rule.Ports)
			}
		}
	}
	for i, d := range []direction{ingress, egress} {
		if d.tcp && !d.tunnel {
			breaks = append(breaks, fmt.Sprintf("NetworkPolicy %s blocks port %d, which carries all mesh traffic; add it to the %s rules",
				strings.Join(d.policies, ", "), redirect.HBONEPort, []string{"ingress", "egress"}[i]))
		}
	}
	if len(ingress.policies) > 0 && len(probePorts(pod)) > 0 && !probesPass {
		breaks = append(breaks, fmt.Sprintf("NetworkPolicy %s blocks the kubelet's probes; allow ingress from %s",
			strings.Join(ingress.policies, ", "), probeSource(pod)))
	}
	return breaks
}

// direction is what a pod's policies let through in one direction, to or from pods.
type direction struct {
	policies    []string
	tcp, tunnel bool
}

func (d *direction) admit(peers []networkingv1.NetworkPolicyPeer, ports []networkingv1.NetworkPolicyPort) {
	if len(peers) > 0 && !slices.ContainsFunc(peers, func(p networkingv1.NetworkPolicyPeer) bool { return p.IPBlock == nil }) {
		return
	}
	d.tunnel = d.tunnel || admitsPort(nil, ports, redirect.HBONEPort)
	d.tcp = d.tcp || len(ports) == 0 || slices.ContainsFunc(ports, func(p networkingv1.NetworkPolicyPort) bool {
		return isTCP(p) && (p.Port == nil || p.Port.IntVal != 53)
	})
}

func isTCP(p networkingv1.NetworkPolicyPort) bool {
	return p.Protocol == nil || *p.Protocol == corev1.ProtocolTCP
}

func admitsPort(pod *corev1.Pod, ports []networkingv1.NetworkPolicyPort, port int32) bool {
	return len(ports) == 0 || slices.ContainsFunc(ports, func(p networkingv1.NetworkPolicyPort) bool {
		return isTCP(p) && (p.Port == nil || number(pod, *p.Port) == port || p.EndPort != nil && p.Port.IntVal <= port && port <= *p.EndPort)
	})
}

// number looks a named port up in pod, which may be nil.
func number(pod *corev1.Pod, port intstr.IntOrString) int32 {
	if port.Type == intstr.String && pod != nil {
		for _, container := range slices.Concat(pod.Spec.Containers, pod.Spec.InitContainers) {
			if i := slices.IndexFunc(container.Ports, func(p corev1.ContainerPort) bool { return p.Name == port.StrVal }); i >= 0 {
				return container.Ports[i].ContainerPort
			}
		}
	}
	return port.IntVal
}

func probeSource(pod *corev1.Pod) netip.Addr {
	if strings.Contains(pod.Status.PodIP, ":") {
		return redirect.DefaultProbeIPv6
	}
	return redirect.DefaultProbeIPv4
}

func admitsProbes(pod *corev1.Pod, rule networkingv1.NetworkPolicyIngressRule) bool {
	holds := func(cidr string) bool {
		prefix, err := netip.ParsePrefix(cidr)
		return err == nil && prefix.Contains(probeSource(pod))
	}
	fromProbes := len(rule.From) == 0 || slices.ContainsFunc(rule.From, func(p networkingv1.NetworkPolicyPeer) bool {
		return p.IPBlock != nil && holds(p.IPBlock.CIDR) && !slices.ContainsFunc(p.IPBlock.Except, holds)
	})
	return fromProbes && !slices.ContainsFunc(probePorts(pod), func(port int32) bool { return !admitsPort(pod, rule.Ports, port) })
}

func probePorts(pod *corev1.Pod) (ports []int32) {
	for _, c := range slices.Concat(pod.Spec.Containers, pod.Spec.InitContainers) {
		for _, p := range []*corev1.Probe{c.ReadinessProbe, c.LivenessProbe, c.StartupProbe} {
			switch {
			case p == nil:
			case p.HTTPGet != nil:
				ports = append(ports, number(pod, p.HTTPGet.Port))
			case p.TCPSocket != nil:
				ports = append(ports, number(pod, p.TCPSocket.Port))
			case p.GRPC != nil:
				ports = append(ports, p.GRPC.Port)
			}
		}
	}
	return ports
}
