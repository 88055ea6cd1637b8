package translate

import (
	"maps"
	"slices"

	"google.golang.org/protobuf/proto"
	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	networkingv1 "k8s.io/api/networking/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/ambientd/ambientd/internal/kube/crd"
	"github.com/ambientd/ambientd/internal/kube/resource"
)

// Kinds lists the kinds that a Translator reads. It ignores objects of any other.
var Kinds = []*resource.Type{
	resource.Namespaces.Type, resource.Nodes.Type, resource.Pods.Type, resource.Services.Type, resource.EndpointSlices.Type,
	resource.ServiceEntries.Type, resource.WorkloadEntries.Type, resource.AuthorizationPolicies.Type,
	resource.PeerAuthentications.Type, resource.Gateways.Type, resource.GatewayClasses.Type, resource.NetworkPolicies.Type,
}

// Set adds an object, or replaces the one of its kind and name.
func (t *Translator) Set(o metav1.Object) { t.change(o, true) }

// Remove takes away the object of o's kind and name.
func (t *Translator) Remove(o metav1.Object) { t.change(o, false) }

func (t *Translator) change(o metav1.Object, present bool) {
	r := refOf(o)
	owned := present && t.options.Owns(o)
	switch o := o.(type) {
	case *corev1.Pod:
		before, after := t.pods.swap(r, o, present)
		t.podChanged(r, before, after)
	case *corev1.Node:
		t.nodeChanged(o, present)
	case *corev1.Namespace:
		t.namespaceChanged(o, present)
	case *corev1.Service:
		before, after := t.services.swap(r, o, present)
		t.countNodeUser(hasNodePort(before), hasNodePort(after))
		hostname := t.serviceHostname(r)
		if (before != nil) != present {
			t.claimants.update(hostname, source{fromService, r}, present)
		}
		t.staleHosts.Insert(hostname)
	case *discoveryv1.EndpointSlice:
		before, after := t.slices.swap(r, o, present)
		t.sliceChanged(r, before, after)
	case *networkingv1.NetworkPolicy:
		if before, after := t.networkPolicies.swap(r, o, present); before != nil || after != nil {
			t.networkPolicyChanged(before, after)
		}
	case *crd.ServiceEntry:
		before, after := t.serviceEntries.swap(r, o, owned)
		t.claimHosts(before, false)
		t.claimHosts(after, true)
		t.stale.Insert(source{fromServiceEntry, r})
	case *crd.WorkloadEntry:
		t.workloadEntries.swap(r, o, owned)
		t.stale.Insert(source{fromWorkloadEntry, r})
	case *crd.AuthorizationPolicy:
		before, after := t.policies.swap(r, o, owned)
		t.policyChanged(r, before, after)
	case *crd.PeerAuthentication:
		before, after := t.peerAuths.swap(r, o, owned)
		t.peerAuthChanged(r, before, after)
	case *crd.Gateway:
		t.gateways.swap(r, o, present)
		t.staleGateways = true
	case *crd.GatewayClass:
		t.classes.swap(ref{name: o.Name}, o, present)
		t.staleGateways = true
	}
}

func (t *Translator) podChanged(r ref, before, after *corev1.Pod) {
	t.indexPod(after, true)
	t.indexPod(before, false)
	t.stale.Insert(source{fromPod, r})
	for _, slice := range t.slicesNaming[r] {
		t.stale.Insert(source{fromSlice, slice})
	}
}

func (t *Translator) indexPod(pod *corev1.Pod, add bool) {
	if pod == nil {
		return
	}
	if add {
		t.countHostIPs(pod, 1)
	} else {
		t.countHostIPs(pod, -1)
	}
	if node := pod.Spec.NodeName; t.isOtherProxy(pod) {
		had := len(t.otherProxies[node]) > 0
		t.otherProxies.update(node, pod, add)
		if had != (len(t.otherProxies[node]) > 0) {
			t.markPodsOn(node)
		}
	}
	if pod.Spec.NodeName != "" {
		t.podsOnNode.update(pod.Spec.NodeName, pod, add)
	}
	if gateway := pod.Labels[labelGatewayName]; gateway != "" && t.options.AutoAllowWaypoints && pod.Status.Phase != corev1.PodFailed {
		t.accountsOf.update(ref{pod.Namespace, gateway}, pod.Spec.ServiceAccountName, add)
		t.staleGateways = true
	}
}

// RunsOn reports whether a node has a pod of an account that has not failed. A
// node's proxy may have the certificates of those accounts and no others.
func (t *Translator) RunsOn(node, namespace, account string) bool {
	return slices.ContainsFunc(t.podsOnNode[node], func(pod *corev1.Pod) bool {
		return pod.Namespace == namespace && pod.Spec.ServiceAccountName == account && pod.Status.Phase != corev1.PodFailed
	})
}

func (t *Translator) nodeChanged(node *corev1.Node, present bool) {
	before := t.localities[node.Name]
	delete(t.localities, node.Name)
	if l := nodeLocality(node); present && l != nil {
		t.localities[node.Name] = l
	}
	if !proto.Equal(before, t.localities[node.Name]) {
		t.markPodsOn(node.Name)
	}
}

func (t *Translator) markPodsOn(node string) {
	for _, pod := range t.podsOnNode[node] {
		t.stale.Insert(source{fromPod, refOf(pod)})
	}
}

func (t *Translator) countNodeUser(had, has bool) {
	switch {
	case had == has:
		return
	case has:
		t.nodeUsers++
	default:
		t.nodeUsers--
	}
	if t.nodeUsers <= 1 {
		t.markHostIPs()
	}
}

func (t *Translator) namespaceChanged(o *corev1.Namespace, present bool) {
	name := o.Name
	before := t.namespace(name)
	t.namespaces.swap(ref{name: name}, o, present)
	after := t.namespace(name)
	t.countNodeUser(limitsEgress(before), limitsEgress(after))
	if t.allStale || maps.Equal(before.Labels, after.Labels) && maps.Equal(before.Annotations, after.Annotations) {
		return
	}
	if t.options.Discovers(before) != t.options.Discovers(after) {
		t.stale.Insert(source{kind: fromStrictDefault})
		for pod := range t.pods[name] {
			for _, slice := range t.slicesNaming[ref{name, pod}] {
				t.stale.Insert(source{fromSlice, slice})
			}
		}
		markIn(t, fromPolicy, t.policies, name)
		markIn(t, fromPeerAuth, t.peerAuths, name)
	}
	t.staleGateways = true
	t.markWorkloadsIn(name)
	for service := range t.services[name] {
		t.staleHosts.Insert(t.serviceHostname(ref{name, service}))
	}
	for _, entry := range t.serviceEntries[name] {
		t.staleHosts.Insert(entry.Spec.GetHosts()...)
	}
}

func (t *Translator) claimHosts(entry *crd.ServiceEntry, add bool) {
	if entry == nil {
		return
	}
	for hostname := range sets.New(entry.Spec.GetHosts()...) {
		t.claimants.update(hostname, source{fromServiceEntry, refOf(entry)}, add)
		t.staleHosts.Insert(hostname)
	}
}

func (t *Translator) sliceChanged(r ref, before, after *discoveryv1.EndpointSlice) {
	t.stale.Insert(source{fromSlice, r})
	if service, ok := sliceService(before); ok {
		t.slicesOf.update(service, before, false)
	}
	if service, ok := sliceService(after); ok {
		t.slicesOf.update(service, after, true)
	}
	for _, pod := range namedPods(before) {
		t.slicesNaming.update(pod, r, false)
	}
	for _, pod := range namedPods(after) {
		t.slicesNaming.update(pod, r, true)
	}
	old, now := podClaims(before), podClaims(after)
	for claim := range old.SymmetricDifference(now) {
		t.sliceClaims.update(claim.pod, claim.sliceClaim, now.Has(claim))
		t.stale.Insert(source{fromPod, claim.pod})
	}
}

func (t *Translator) policyChanged(r ref, before, after *crd.AuthorizationPolicy) {
	t.stale.Insert(source{fromPolicy, r})
	t.indexTargets(before, false)
	t.indexTargets(after, true)
	old, now := t.attachedBy(before), t.attachedBy(after)
	if maps.Equal(old, now) {
		return
	}
	t.policyMatcher.remove(r)
	t.policyMatcher.add(r, r.namespace, now)
	if r.namespace == t.options.RootNamespace {
		t.allStale = true
		return
	}
	t.markSelected(r.namespace, old, now)
}

func (t *Translator) peerAuthChanged(r ref, before, after *crd.PeerAuthentication) {
	t.stale.Insert(source{fromPeerAuth, r}, source{kind: fromStrictDefault})
	t.peerMatcher.remove(before)
	t.widePeerAuths.update(r.namespace, before, false)
	if after != nil && hasSelector(after) {
		t.peerMatcher.add(after, r.namespace, after.Spec.GetSelector().GetMatchLabels())
	} else if after != nil {
		t.widePeerAuths.update(r.namespace, after, true)
	}
	if r.namespace == t.options.RootNamespace {
		t.allStale = true
	}
	if !t.allStale {
		markIn(t, fromPeerAuth, t.peerAuths, r.namespace)
		t.markWorkloadsIn(r.namespace)
	}
}

func (t *Translator) markWorkloadsIn(namespace string) {
	markIn(t, fromPod, t.pods, namespace)
	markIn(t, fromWorkloadEntry, t.workloadEntries, namespace)
	markIn(t, fromServiceEntry, t.serviceEntries, namespace)
}

// markSelected marks the workloads in a namespace that either selector matches.
func (t *Translator) markSelected(namespace string, a, b map[string]string) {
	if t.allStale || len(a)+len(b) == 0 {
		return
	}
	mark := func(kind sourceKind, name string, labels map[string]string) {
		if selects(a, labels) || selects(b, labels) {
			t.stale.Insert(source{kind, ref{namespace, name}})
		}
	}
	for name, pod := range t.pods[namespace] {
		mark(fromPod, name, pod.Labels)
	}
	for name, entry := range t.workloadEntries[namespace] {
		mark(fromWorkloadEntry, name, entryLabels(entry))
	}
	for name, entry := range t.serviceEntries[namespace] {
		mark(fromServiceEntry, name, entry.Labels)
	}
}

// markMembers marks the workloads that are, or may become, endpoints of s.
func (t *Translator) markMembers(s *service) {
	if s == nil || t.allStale {
		return
	}
	t.markSelected(s.source.namespace, s.selector, nil)
	if s.source.kind == fromServiceEntry {
		t.stale.Insert(s.source)
		return
	}
	for _, slice := range t.slicesOf[s.source.ref] {
		t.stale.Insert(source{fromSlice, refOf(slice)})
		for claim := range podClaims(slice) {
			t.stale.Insert(source{fromPod, claim.pod})
		}
	}
}
