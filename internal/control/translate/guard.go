package translate

import (
	"fmt"
	"hash/fnv"
	"maps"
	"slices"

	corev1 "k8s.io/api/core/v1"
	networkingv1 "k8s.io/api/networking/v1"

	"github.com/ambientd/ambientd/ambient/membership"
	"github.com/ambientd/ambientd/internal/agent/podcapture"
	"github.com/ambientd/ambientd/internal/mesh/netpol"
	"github.com/ambientd/ambientd/internal/mesh/xds/workload"
)

// The CNI enforces NetworkPolicies. Control only tells the proxies which port the CNI must see, and when to ask it again.

// AppPortTunnels says when tunnels go to an application's own port.
type AppPortTunnels string

// The settings. The zero value is ForPolicies.
const (
	ForPolicies AppPortTunnels = "policy"
	Always      AppPortTunnels = "always"
	Never       AppPortTunnels = "never"
)

// LabelAppPortTunnels is on the pods of a proxy that takes such tunnels.
const LabelAppPortTunnels = "ambientd.io/app-port-tunnels"

// labelKey is a label of pods or of namespaces that a policy's rule reads.
type labelKey struct {
	ofNamespace bool
	key         string
}

func (t *Translator) networkPolicyChanged(before, after *networkingv1.NetworkPolicy) {
	if before != nil && after != nil && before.Spec.String() == after.Spec.String() {
		return
	}
	first, last := before == nil && len(t.networkPolicies) == 1 && len(t.networkPolicies[after.Namespace]) == 1, len(t.networkPolicies) == 0
	t.allStale = t.allStale || first || last
	// The new keys are counted first, so that one that stays is never seen to be gone.
	t.countKeys(after, 1)
	t.countKeys(before, -1)
	for _, policy := range []*networkingv1.NetworkPolicy{before, after} {
		if policy == nil || t.allStale {
			continue
		}
		for _, pod := range t.pods[policy.Namespace] {
			if netpol.Selects(policy, pod) {
				t.stale.Insert(source{fromPod, refOf(pod)})
			}
		}
	}
}

func (t *Translator) countKeys(policy *networkingv1.NetworkPolicy, by int) {
	if policy == nil {
		return
	}
	ofPods, ofNamespaces := netpol.PeerLabels(policy)
	for i, keys := range [][]string{ofPods, ofNamespaces} {
		for _, key := range keys {
			k := labelKey{i == 1, key}
			t.allStale = t.allStale || t.peerLabels[k] == 0 || t.peerLabels[k]+by == 0
			if t.peerLabels[k] += by; t.peerLabels[k] == 0 {
				delete(t.peerLabels, k)
			}
		}
	}
}

// isOtherProxy reports whether a pod is ztunnel, or a proxy of ours that takes tunnels only on port 15008.
func (t *Translator) isOtherProxy(pod *corev1.Pod) bool {
	trusted := pod.Namespace == t.options.SystemNamespace || pod.Namespace == "kube-system"
	return trusted && pod.Labels["app"] == "ztunnel" && pod.Labels[LabelAppPortTunnels] != "true" && !membership.HasFinished(pod)
}

// guard fills in what NetworkPolicies mean for an enrolled pod.
func (t *Translator) guard(pod *corev1.Pod, extras *workload.WorkloadExtras) {
	setting := t.options.AppPortTunnels
	if len(t.networkPolicies) == 0 && setting != Always {
		return
	}
	var policies []*networkingv1.NetworkPolicy
	inNamespace := t.networkPolicies[pod.Namespace]
	for _, name := range slices.Sorted(maps.Keys(inNamespace)) {
		if netpol.Selects(inNamespace[name], pod) {
			policies = append(policies, inNamespace[name])
		}
	}
	extras.Ingress, extras.Egress = netpol.PortRules(policies, pod)
	if setting == Always && extras.Ingress != workload.PortRules_HBONE_PORT {
		extras.Ingress = workload.PortRules_BY_PORT
	}
	extras.NetworkStamp = t.stamp(pod, policies)

	all, ports := podcapture.InboundGaps(pod.Annotations)
	extras.OnlyHbonePort = all || setting == Never || len(t.otherProxies[pod.Spec.NodeName]) > 0
	for _, port := range ports {
		extras.UncapturedPorts = append(extras.UncapturedPorts, uint32(port))
	}
}

// stamp leaves out the labels that no rule reads, so that replicas still share one record in a proxy.
func (t *Translator) stamp(pod *corev1.Pod, policies []*networkingv1.NetworkPolicy) uint64 {
	h := fnv.New64a()
	for _, policy := range policies {
		fmt.Fprintln(h, policy.Spec.String())
	}
	for i, labels := range []map[string]string{pod.Labels, t.namespace(pod.Namespace).Labels} {
		for _, key := range slices.Sorted(maps.Keys(labels)) {
			if t.peerLabels[labelKey{i == 1, key}] > 0 {
				fmt.Fprintln(h, i, key, labels[key])
			}
		}
	}
	return h.Sum64()
}
