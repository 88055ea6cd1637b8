package enroll

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/ambientd/ambientd/ambient/membership"
	"github.com/ambientd/ambientd/ambient/status"
	"github.com/ambientd/ambientd/internal/agent/podcapture"
	"github.com/ambientd/ambientd/internal/ctl/explain"
	"github.com/ambientd/ambientd/internal/ctl/health"
	"github.com/ambientd/ambientd/internal/ctl/live"
	"github.com/ambientd/ambientd/internal/kube"
	"github.com/ambientd/ambientd/internal/kube/resource"
	"github.com/ambientd/ambientd/internal/mesh"
	"github.com/ambientd/ambientd/internal/mesh/netpol"
)

// Plan finds the pods that joining or leaving would move, and what it would break. It changes nothing.
func Plan(ctx context.Context, v *explain.View, scope health.Scope, join bool) (_ *Change, err error) {
	c := &Change{Moving: []string{}, view: v, scope: scope, join: join}
	if c.namespace, err = kube.Get(ctx, v.Mesh.Cluster, resource.Namespaces, "", scope.Namespace); err != nil {
		return nil, err
	}
	if c.pods, err = kube.List(ctx, v.Mesh.Cluster, resource.Pods, resource.Filter{Namespace: scope.Namespace, Name: scope.Pod}); err != nil {
		return nil, err
	}
	if scope.Pod != "" && len(c.pods) == 0 {
		return nil, fmt.Errorf("there is no pod %s/%s", scope.Namespace, scope.Pod)
	}
	c.askMemberships(ctx)
	if err := c.planMoves(); err != nil {
		return nil, err
	}
	c.planPolicies()
	if join {
		err = c.planJoin(ctx)
	}
	return c, err
}

func nodesOf(pods []*corev1.Pod) map[string]bool {
	nodes := map[string]bool{}
	for _, pod := range pods {
		nodes[pod.Spec.NodeName] = true
	}
	return nodes
}

// askMemberships asks the agents of the pods' nodes, and one more, ready if possible, since there may be no pod yet.
func (c *Change) askMemberships(ctx context.Context) {
	agents, nodes := live.Serving(c.view.Parts.Agents), nodesOf(c.pods)
	ours := slices.DeleteFunc(slices.Clone(agents), func(in live.Instance) bool { return in.Istio })
	if len(ours) > 0 {
		ready := slices.IndexFunc(ours, func(in live.Instance) bool { return in.Ready })
		nodes[ours[max(ready, 0)].Node] = true
	}
	answers := live.Ask(ctx, live.OnNodes(agents, nodes), c.view.Mesh.AgentStatus)
	c.view.Memberships = live.MembershipsOf(answers)
	if i := slices.IndexFunc(answers, live.Answer[*status.Node].Silent); i >= 0 {
		c.Notes = append(c.Notes, fmt.Sprintf("an agent's selectors and excluded namespaces were not checked: %v", answers[i].Err))
	}
}

// planMoves decides each pod's membership as its agent would with the new label.
func (c *Change) planMoves() error {
	for _, pod := range c.pods {
		after, namespace := pod.DeepCopy(), c.namespace.DeepCopy()
		labelled := &namespace.ObjectMeta
		if c.scope.Pod != "" {
			labelled = &after.ObjectMeta
		}
		delete(labelled.Labels, membership.ModeLabel)
		if mode := c.mode(); mode != nil {
			metav1.SetMetaDataLabel(labelled, membership.ModeLabel, *mode)
		}
		switch decision := c.view.Memberships.Decide(after, namespace); {
		case decision.Reason == membership.Finished || pod.DeletionTimestamp != nil:
		case decision.Member != c.join && c.scope.Pod != "" && c.join:
			return fmt.Errorf("pod %s/%s cannot be enrolled: %s", pod.Namespace, pod.Name, decision.Detail)
		case decision.Member != c.join && c.scope.Pod != "":
			return fmt.Errorf("pod %s/%s would stay in the mesh: %s", pod.Namespace, pod.Name, decision.Detail)
		case decision.Member != c.join:
			c.Notes = append(c.Notes, fmt.Sprintf("pod %s stays as it is: %s", pod.Name, decision.Detail))
		case (pod.Annotations[status.Annotation] != "") != c.join:
			c.moving, c.Moving = append(c.moving, pod), append(c.Moving, pod.Namespace+"/"+pod.Name)
		}
	}
	if c.join && c.moving == nil && slices.Contains(c.view.Memberships.On("").ExcludeNamespaces, c.scope.Namespace) {
		return fmt.Errorf("namespace %s is excluded from the mesh", c.scope.Namespace)
	}
	if c.scope.Pod != "" && len(c.pods[0].OwnerReferences) > 0 {
		c.Notes = append(c.Notes, "the pod that replaces this one will not have the label; put it in the pod template too")
	}
	return nil
}

const unprotected = "pod %s would no longer be protected by %s"

func policiesOf(v *explain.View, pod *corev1.Pod) []string {
	if w := v.Workload(pod); w != nil {
		return v.PoliciesOf(w)
	}
	return nil
}

// UninstallBreaks names each policy that protects a pod of the mesh. It changes nothing.
func UninstallBreaks(ctx context.Context, m *live.Mesh) (breaks []string, err error) {
	v, err := explain.Observe(ctx, m)
	if err != nil {
		return nil, err
	}
	protected, enrolled := map[string][]string{}, false
	for w := range v.Snapshot.Workloads() {
		if pod := v.Pod(w.String()); pod != nil && pod.Annotations[status.Annotation] != "" {
			enrolled = true
			for _, policy := range policiesOf(v, pod) {
				protected[policy] = append(protected[policy], w.String())
			}
		}
	}
	if enrolled && len(protected) == 0 && v.Guessed != nil {
		return nil, fmt.Errorf("control's root namespace, and so the mesh-wide policies, are not known: %w", v.Guessed)
	}
	for _, policy := range slices.Sorted(maps.Keys(protected)) {
		slices.Sort(protected[policy])
		breaks = append(breaks, fmt.Sprintf(unprotected, explain.FirstOf(protected[policy]), policy))
	}
	return breaks, nil
}

func (c *Change) planPolicies() {
	for _, pod := range c.moving {
		if policies := strings.Join(policiesOf(c.view, pod), ", "); policies != "" && c.join {
			c.Notes = append(c.Notes, fmt.Sprintf("pod %s will be subject to %s", pod.Name, policies))
		} else if policies != "" {
			c.Breaks = append(c.Breaks, fmt.Sprintf(unprotected, pod.Name, policies))
		}
	}
	if c.join || len(c.moving) == 0 {
		return
	}
	var closed []string
	for w := range c.view.Snapshot.Workloads() {
		if w.HBONE && !slices.Contains(c.Moving, w.String()) && c.view.RefusesPlaintext(w) {
			closed = append(closed, w.String())
		}
	}
	slices.Sort(closed)
	if closed != nil {
		c.Notes = append(c.Notes, "with no identity, these pods may be refused by "+explain.FirstOf(closed))
	}
}

func (c *Change) planJoin(ctx context.Context) error {
	if len(c.view.Parts.Agents) == 0 {
		return errors.New(`no agent runs in this cluster; see "ambientctl install"`)
	}
	policies, err := kube.List(ctx, c.view.Mesh.Cluster, resource.NetworkPolicies, resource.Filter{Namespace: c.scope.Namespace})
	if err != nil {
		return fmt.Errorf("listing NetworkPolicies: %w", err)
	}
	agents := live.OnNodes(live.Serving(c.view.Parts.Agents), nodesOf(c.moving))
	listening := map[string][]uint16{}
	for _, answer := range live.Ask(ctx, agents, func(ctx context.Context, in live.Instance) (map[string][]uint16, error) {
		return c.view.Mesh.Clashes(ctx, in, c.scope.Namespace)
	}) {
		if answer.Err != nil {
			c.Notes = append(c.Notes, fmt.Sprintf("on %s only declared ports were checked: %v", answer.Node, answer.Err))
		}
		maps.Copy(listening, answer.Value)
	}
	for _, pod := range c.moving {
		breaks := netpol.ProbeBreaks(policies, pod, podcapture.ProbePorts(pod))
		if obstacle := c.appPortObstacle(pod); obstacle != "" {
			for _, text := range netpol.PortBreaks(policies, pod) {
				breaks = append(breaks, text+", since "+obstacle)
			}
			if in, out := netpol.PortRules(policies, pod); (mesh.Guard{Ingress: in, Egress: out}).ByPort() {
				c.Notes = append(c.Notes, fmt.Sprintf("pod %s: a NetworkPolicy that admits port 15008 opens all ports, since %s", pod.Name, obstacle))
			}
		}
		for _, port := range podcapture.ProxyPorts() {
			declares := func(container corev1.Container) bool {
				return slices.ContainsFunc(container.Ports, func(p corev1.ContainerPort) bool { return p.ContainerPort == int32(port) })
			}
			if slices.Contains(listening[pod.Name], port) || slices.ContainsFunc(slices.Concat(pod.Spec.Containers, pod.Spec.InitContainers), declares) {
				breaks = append(breaks, fmt.Sprintf("it uses port %d, which the proxy needs; move it to another", port))
			}
		}
		hasProxy := slices.ContainsFunc(c.view.Parts.Proxies, func(in live.Instance) bool { return in.Ready && in.Node == pod.Spec.NodeName })
		if !hasProxy && pod.Spec.NodeName != "" {
			breaks = append(breaks, fmt.Sprintf("node %s has no ready proxy, so its connections would fail", pod.Spec.NodeName))
		}
		for _, text := range breaks {
			c.Breaks = append(c.Breaks, "pod "+pod.Name+": "+text)
		}
	}
	c.planPeers()
	nodes, err := kube.List(ctx, c.view.Mesh.Cluster, resource.Nodes, resource.Filter{})
	// A namespace with no pod yet will have some.
	mayMove := len(c.moving) > 0 || len(c.pods) == 0
	if mayMove && slices.ContainsFunc(nodes, health.HasSharedGateway) {
		c.Breaks = append(c.Breaks, health.SharedGatewayProblem+". "+health.SharedGatewayRemedy)
	}
	return err
}

// appPortObstacle says why some of a pod's tunnels would go to port 15008 whatever its NetworkPolicies say, or is empty.
func (c *Change) appPortObstacle(pod *corev1.Pod) string {
	var nodes []string
	for _, proxy := range c.view.Parts.Proxies {
		nodes = append(nodes, proxy.Node)
	}
	if obstacle := c.view.AppPortObstacle(nodes...); obstacle != "" {
		return obstacle
	}
	if all, ports := podcapture.InboundGaps(pod.Annotations); all || len(ports) > 0 {
		return "its annotations limit inbound capture"
	}
	w := c.view.Workload(pod)
	if w != nil && (w.Waypoint != nil || slices.ContainsFunc(w.Services, func(m mesh.Membership) bool {
		svc := c.view.Snapshot.Service(m.Service)
		return svc != nil && svc.Waypoint != nil
	})) {
		return "it is behind a waypoint"
	}
	return ""
}

// planPeers checks the NetworkPolicies of enrolled pods, if their traffic with the new ones moves to port 15008.
func (c *Change) planPeers() {
	policies := c.view.NetworkPolicies
	if c.view.UnreadPolicies != nil {
		c.Notes = append(c.Notes, fmt.Sprintf("the NetworkPolicies of other namespaces were not checked: %v", c.view.UnreadPolicies))
	}
	var joining []netpol.End
	for _, pod := range c.moving {
		address, _ := netip.ParseAddr(pod.Status.PodIP) // It may have none yet.
		joining = append(joining, netpol.End{Pod: pod, NamespaceLabels: c.namespace.Labels, Address: address})
	}
	obstructed := slices.DeleteFunc(slices.Clone(joining), func(end netpol.End) bool { return c.appPortObstacle(end.Pod) == "" })
	var breaks []string
	checked := map[string]bool{}
	for w := range c.view.Snapshot.Workloads() {
		peer := c.view.Pod(w.String())
		if peer == nil || !w.HBONE {
			continue
		}
		// Policies treat replicas alike.
		if kind := fmt.Sprint(peer.Namespace, peer.Labels); !checked[kind] {
			checked[kind] = true
			affected := obstructed
			if c.appPortObstacle(peer) != "" {
				affected = joining
			}
			breaks = append(breaks, netpol.PeerBreaks(policies, peer, affected)...)
		}
	}
	slices.Sort(breaks)
	c.Breaks = append(c.Breaks, slices.Compact(breaks)...)
}
