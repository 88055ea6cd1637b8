package cli

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/ambientd/ambientd/ambient/membership"
	"github.com/ambientd/ambientd/ambient/status"
	"github.com/ambientd/ambientd/internal/agent/podcapture"
	"github.com/ambientd/ambientd/internal/ctl/live"
	"github.com/ambientd/ambientd/internal/kube"
	"github.com/ambientd/ambientd/internal/kube/resource"
	"github.com/ambientd/ambientd/internal/mesh/netpol"
)

// plan finds the pods that the change moves, and what it would break.
func (e *enrollment) plan(ctx context.Context) (err error) {
	if e.namespace, err = kube.Get(ctx, e.Cluster, resource.Namespaces, "", e.scope.Namespace); err != nil {
		return err
	}
	if e.pods, err = kube.List(ctx, e.Cluster, resource.Pods, resource.Filter{Namespace: e.scope.Namespace, Name: e.scope.Pod}); err != nil {
		return err
	} else if e.scope.Pod != "" && len(e.pods) == 0 {
		return fmt.Errorf("there is no pod %s/%s", e.scope.Namespace, e.scope.Pod)
	}
	policy := membership.Default()
	if e.join && slices.Contains(policy.ExcludeNamespaces, e.scope.Namespace) {
		return fmt.Errorf("namespace %s is excluded from the mesh", e.scope.Namespace)
	}
	for _, pod := range e.pods {
		after, namespace := pod.DeepCopy(), e.namespace.DeepCopy()
		labelled := &namespace.ObjectMeta
		if e.scope.Pod != "" {
			labelled = &after.ObjectMeta
		}
		if delete(labelled.Labels, membership.ModeLabel); e.mode() != nil {
			metav1.SetMetaDataLabel(labelled, membership.ModeLabel, *e.mode())
		}
		switch decision := policy.Decide(after, namespace); {
		case decision.Reason == membership.Finished || pod.DeletionTimestamp != nil:
		case decision.Member != e.join && e.scope.Pod != "":
			return fmt.Errorf("pod %s/%s cannot be enrolled: %s", pod.Namespace, pod.Name, decision.Detail)
		case decision.Member != e.join:
			e.notes = append(e.notes, fmt.Sprintf("pod %s stays as it is: %s", pod.Name, decision.Detail))
		case (pod.Annotations[status.Annotation] != "") != e.join:
			e.moving = append(e.moving, pod)
		}
	}
	if e.scope.Pod != "" && len(e.pods[0].OwnerReferences) > 0 {
		e.notes = append(e.notes, "the pod that replaces this one will not have the label; put it in the pod template too")
	}
	e.planPolicies()
	if e.join {
		return e.planJoin(ctx)
	}
	return nil
}

func (e *enrollment) planPolicies() {
	for _, pod := range e.moving {
		w := e.Workload(pod)
		if w == nil {
			continue
		}
		if policies := strings.Join(e.PoliciesOf(w), ", "); policies != "" && e.join {
			e.notes = append(e.notes, fmt.Sprintf("pod %s will be subject to %s", pod.Name, policies))
		} else if policies != "" {
			e.breaks = append(e.breaks, fmt.Sprintf("pod %s would no longer be protected by %s", pod.Name, policies))
		}
	}
	if e.join || len(e.moving) == 0 {
		return
	}
	var closed []string
	for w := range e.Snapshot.Workloads() {
		leaves := w.Namespace == e.scope.Namespace && slices.ContainsFunc(e.moving, func(p *corev1.Pod) bool { return p.Name == w.Name() })
		if w.HBONE && !leaves && e.RefusesPlaintext(w) {
			closed = append(closed, w.String())
		}
	}
	if slices.Sort(closed); closed != nil {
		e.notes = append(e.notes, "with no identity, these pods may be refused by "+firstOf(closed))
	}
}

func (e *enrollment) planJoin(ctx context.Context) error {
	if len(e.parts.Agents) == 0 {
		return errors.New(`no agent runs in this cluster; see "ambientctl install"`)
	}
	policies, err := kube.List(ctx, e.Cluster, resource.NetworkPolicies, resource.Filter{Namespace: e.scope.Namespace})
	if err != nil {
		return fmt.Errorf("listing NetworkPolicies: %w", err)
	}
	agents := slices.DeleteFunc(live.Serving(e.parts.Agents), func(in live.Instance) bool {
		return !slices.ContainsFunc(e.moving, func(p *corev1.Pod) bool { return p.Spec.NodeName == in.Node })
	})
	listening := map[string][]uint16{}
	for _, answer := range live.Ask(ctx, agents, func(ctx context.Context, in live.Instance) (map[string][]uint16, error) {
		return e.Clashes(ctx, in, e.scope.Namespace)
	}) {
		if answer.Err != nil {
			e.notes = append(e.notes, fmt.Sprintf("on %s only declared ports were checked: %v", answer.Node, answer.Err))
		}
		for pod, ports := range answer.Value {
			listening[pod] = ports
		}
	}
	for _, pod := range e.moving {
		breaks := netpol.Breaks(policies, pod)
		for _, port := range podcapture.ProxyPorts() {
			declares := func(c corev1.Container) bool {
				return slices.ContainsFunc(c.Ports, func(p corev1.ContainerPort) bool { return p.ContainerPort == int32(port) })
			}
			if slices.Contains(listening[pod.Name], port) || slices.ContainsFunc(slices.Concat(pod.Spec.Containers, pod.Spec.InitContainers), declares) {
				breaks = append(breaks, fmt.Sprintf("it uses port %d, which the proxy needs; move it to another", port))
			}
		}
		if proxy, _ := live.OnNode(e.parts.Proxies, pod.Spec.NodeName); !proxy.Ready && pod.Spec.NodeName != "" {
			breaks = append(breaks, fmt.Sprintf("node %s has no ready proxy, so its connections would fail", pod.Spec.NodeName))
		}
		for _, text := range breaks {
			e.breaks = append(e.breaks, "pod "+pod.Name+": "+text)
		}
	}
	e.planPeers(ctx)
	return nil
}

// planPeers checks the NetworkPolicies of enrolled pods, whose traffic with the new ones moves to port 15008 too.
func (e *enrollment) planPeers(ctx context.Context) {
	policies, err := kube.List(ctx, e.Cluster, resource.NetworkPolicies, resource.Filter{})
	if err != nil {
		e.notes = append(e.notes, fmt.Sprintf("the NetworkPolicies of other namespaces were not checked: %v", err))
	}
	var joining []netpol.End
	for _, pod := range e.moving {
		address, _ := netip.ParseAddr(pod.Status.PodIP) // It may have none yet.
		joining = append(joining, netpol.End{Pod: pod, NamespaceLabels: e.namespace.Labels, Address: address})
	}
	var breaks []string
	checked := map[string]bool{}
	for w := range e.Snapshot.Workloads() {
		peer := e.Pod(w.String())
		if peer == nil || !w.HBONE {
			continue
		}
		// Policies treat replicas alike.
		if kind := fmt.Sprint(peer.Namespace, peer.Labels); !checked[kind] {
			checked[kind], breaks = true, append(breaks, netpol.PeerBreaks(policies, peer, joining)...)
		}
	}
	slices.Sort(breaks)
	e.breaks = append(e.breaks, slices.Compact(breaks)...)
}
