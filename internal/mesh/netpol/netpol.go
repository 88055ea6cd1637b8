// Package netpol works out what NetworkPolicies do to a mesh's traffic, on a CNI that enforces them.
package netpol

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
)

const (
	ingress = networkingv1.PolicyTypeIngress
	egress  = networkingv1.PolicyTypeEgress
)

// End is one end of a connection.
type End struct {
	// Pod is nil for anything else, and NamespaceLabels are then empty.
	Pod             *corev1.Pod
	NamespaceLabels map[string]string
	// An Address that is not valid is unknown, and taken to be in every block.
	Address netip.Addr
}

// Refusal says which policies stop a TCP connection, or is empty if none does.
func Refusal(policies []*networkingv1.NetworkPolicy, from, to End, port uint16) string {
	if from.Pod != nil && to.Pod != nil && from.Pod.Spec.HostNetwork && from.Pod.Spec.NodeName == to.Pod.Spec.NodeName {
		return "" // A pod's own node always reaches it.
	}
	for _, side := range []struct {
		direction  networkingv1.PolicyType
		own, other End
	}{{egress, from, to}, {ingress, to, from}} {
		pod := side.own.Pod
		names, rules := applying(policies, pod, side.direction)
		if names != "" && !slices.ContainsFunc(rules, func(r rule) bool {
			return r.admitsPeer(pod.Namespace, side.other) && r.admitsPort(to.Pod, int32(port))
		}) {
			return fmt.Sprintf("no %s rule of NetworkPolicy %s/%s admits it on port %d", strings.ToLower(string(side.direction)), pod.Namespace, names, port)
		}
	}
	return ""
}

// Isolates reports whether a policy restricts ingress to the pods that it selects.
func Isolates(policy *networkingv1.NetworkPolicy) bool {
	return len(policy.Spec.PolicyTypes) == 0 || slices.Contains(policy.Spec.PolicyTypes, ingress)
}

// rule is an ingress or an egress rule.
type rule struct {
	peers []networkingv1.NetworkPolicyPeer
	ports []networkingv1.NetworkPolicyPort
}

// applying returns the names of the policies that isolate a pod in one direction, and all their rules.
func applying(policies []*networkingv1.NetworkPolicy, pod *corev1.Pod, direction networkingv1.PolicyType) (names string, rules []rule) {
	var found []string
	for _, policy := range policies {
		spec := policy.Spec
		switch {
		case pod == nil || !Selects(policy, pod):
		case direction == ingress && Isolates(policy):
			found = append(found, policy.Name)
			for _, r := range spec.Ingress {
				rules = append(rules, rule{r.From, r.Ports})
			}
		case direction == egress && (slices.Contains(spec.PolicyTypes, egress) || len(spec.PolicyTypes) == 0 && len(spec.Egress) > 0):
			found = append(found, policy.Name)
			for _, r := range spec.Egress {
				rules = append(rules, rule{r.To, r.Ports})
			}
		}
	}
	return strings.Join(found, ", "), rules
}

func selects(selector *metav1.LabelSelector, set labels.Set) bool {
	s, err := metav1.LabelSelectorAsSelector(selector)
	return err == nil && s.Matches(set)
}

// admitsPeer judges a rule of a policy in the given namespace.
func (r rule) admitsPeer(namespace string, peer End) bool {
	holds := func(cidr string) bool {
		prefix, err := netip.ParsePrefix(cidr)
		return err == nil && prefix.Contains(peer.Address)
	}
	return len(r.peers) == 0 || slices.ContainsFunc(r.peers, func(p networkingv1.NetworkPolicyPeer) bool {
		switch {
		case p.IPBlock != nil:
			return !peer.Address.IsValid() || holds(p.IPBlock.CIDR) && !slices.ContainsFunc(p.IPBlock.Except, holds)
		case peer.Pod == nil || p.PodSelector != nil && !selects(p.PodSelector, peer.Pod.Labels):
			return false
		case p.NamespaceSelector != nil:
			return selects(p.NamespaceSelector, peer.NamespaceLabels)
		}
		return peer.Pod.Namespace == namespace
	})
}

// admitsPort looks named ports up in server, which may be nil.
func (r rule) admitsPort(server *corev1.Pod, port int32) bool {
	return len(r.ports) == 0 || slices.ContainsFunc(r.ports, func(p networkingv1.NetworkPolicyPort) bool {
		return isTCP(p) && (p.Port == nil || number(server, *p.Port) == port || p.EndPort != nil && p.Port.IntVal <= port && port <= *p.EndPort)
	})
}

func isTCP(p networkingv1.NetworkPolicyPort) bool {
	return p.Protocol == nil || *p.Protocol == corev1.ProtocolTCP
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
