package health

import (
	"cmp"
	"fmt"
	"maps"
	"path"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"

	"github.com/ambientd/ambientd/ambient/membership"
	"github.com/ambientd/ambientd/ambient/status"
	"github.com/ambientd/ambientd/internal/control/translate"
	"github.com/ambientd/ambientd/internal/ctl/live"
	"github.com/ambientd/ambientd/internal/mesh/dump"
)

// Report is the state of a mesh.
type Report struct {
	// Healthy is true if no finding is a Problem.
	Healthy  bool            `json:"healthy"`
	Controls []live.Instance `json:"controls"`
	Nodes    []Node          `json:"nodes"`
	Pods     []Pod           `json:"pods"`
	Findings []Finding       `json:"findings"`
}

// Node is the state of one node's agent and proxy.
type Node struct {
	Name string `json:"name"`
	// Agent and Proxy are nil if the node has none.
	Agent        *live.Instance `json:"agent"`
	Proxy        *live.Instance `json:"proxy"`
	AgentVersion string         `json:"agentVersion,omitempty"`
	ProxyVersion string         `json:"proxyVersion,omitempty"`
	Backend      string         `json:"backend,omitempty"`
	// TellsKubelet is as the agent reports it.
	TellsKubelet bool `json:"tellsKubelet,omitempty"`
	// Served counts the pods in which the proxy listens.
	Served int `json:"served"`

	// reported and held are nil if the agent or the proxy did not answer.
	reported []status.Pod
	held     *dump.Local
}

func (r *Report) find(severity Severity, code Code, subject, cause, remedy string) {
	r.Findings = append(r.Findings, Finding{severity, code, subject, cause, remedy})
	r.Healthy = r.Healthy && severity != Problem
}

// Judge compares what the mesh should be with what its parts report.
func (f *Facts) Judge() *Report {
	r := &Report{Healthy: true, Controls: append([]live.Instance{}, f.Parts.Controls...), Nodes: []Node{}, Pods: []Pod{}, Findings: []Finding{}}
	nodes := f.nodes()
	for _, name := range slices.Sorted(maps.Keys(nodes)) {
		r.Nodes = append(r.Nodes, nodes[name])
	}
	r.judgeNodes(f)
	r.judgeControl(f)
	for _, object := range f.Pods {
		// If the namespaces could not be listed, nobody can tell which pods belong.
		if node := nodes[object.Spec.NodeName]; isActive(object) && len(f.Namespaces) > 0 {
			r.judgePod(f.describe(object, node), node, object.Status.PodIP != "" || len(object.Status.PodIPs) > 0)
		}
	}
	for _, problem := range f.Manifests {
		r.find(Problem, ManifestBroken, "manifests", problem.Error(), "Correct the file. Its last good content applies meanwhile.")
	}
	return r
}

func isActive(pod *corev1.Pod) bool {
	return pod.DeletionTimestamp == nil && pod.Spec.NodeName != "" && !membership.HasFinished(pod)
}

// AddReports adds a finding for each object in scope that has less effect than it asks for.
func (r *Report) AddReports(reports []translate.Report, scope Scope) {
	for _, report := range reports {
		if o := report.Object; report.Problem != "" && (scope.Namespace == "" || scope.Namespace == cmp.Or(o.GetNamespace(), o.GetName())) {
			r.find(Warning, NotAsWritten, report.Kind+" "+path.Join(o.GetNamespace(), o.GetName()), report.Problem,
				`Change the object. "ambientctl explain" shows its effect on a connection.`)
		}
	}
}

// nodes pairs the agent and the proxy that serve each node.
func (f *Facts) nodes() map[string]Node {
	nodes := map[string]Node{}
	for _, a := range live.Serving(f.Agents) {
		node := Node{Name: a.Node, Agent: &a.Instance}
		if a.Err == nil {
			node.AgentVersion, node.Backend, node.reported = a.Value.Version, a.Value.Backend, a.Value.Pods
			node.TellsKubelet = a.Value.TellsKubelet
		}
		nodes[a.Node] = node
	}
	for _, p := range live.Serving(f.Proxies) {
		node := nodes[p.Node]
		node.Name, node.Proxy = p.Node, &p.Instance
		if p.Err == nil {
			node.ProxyVersion, node.Served, node.held = p.Value.Version.Version, len(p.Value.Pods), &p.Value
		}
		nodes[p.Node] = node
	}
	return nodes
}

func (r *Report) judgeNodes(f *Facts) {
	for _, a := range live.Serving(f.Agents) {
		switch subject, logs := "node "+a.Node, logsOf(a.Instance); {
		case !a.Running:
			r.find(Problem, AgentDown, subject, "the agent is not running, so new pods cannot start and labels have no effect", logs)
		case a.Silent():
			r.find(Problem, AgentSilent, subject, a.Err.Error(), "You need the right to create pods/exec. "+logs)
		case a.Err == nil && len(a.Value.Problems) > 0:
			r.find(Problem, AgentCannotEnroll, subject, strings.Join(a.Value.Problems, "; "), logs)
		case !a.Ready:
			r.find(Problem, AgentNotReady, subject, "the agent is not ready", logs)
		}
	}
	for _, p := range live.Serving(f.Proxies) {
		switch subject, logs := "node "+p.Node, logsOf(p.Instance); {
		case !p.Running:
			r.find(Problem, ProxyDown, subject, "the proxy is not running, so the connections of enrolled pods fail", logs)
		case p.Silent():
			r.find(Problem, ProxySilent, subject, p.Err.Error(), "You need the right to create pods/portforward. "+logs)
		case !p.Ready:
			r.find(Problem, ProxyNotReady, subject, "the proxy is not ready: it waits for control or the agent", logs)
		}
	}
	for _, node := range r.Nodes {
		if node.Agent == nil || node.Proxy == nil {
			r.find(Problem, PartMissing, "node "+node.Name, "it has only one of an agent and a proxy", sameNodes)
		} else if node.lacksItsAgent() {
			r.find(Problem, ProxyWithoutAgent, "node "+node.Name, "the proxy is not connected to the agent, so it gets no new pods", logsOf(*node.Proxy))
		}
	}
	r.judgeHolding()
}

// judgeHolding makes one finding of all the nodes, since they usually share the cause.
func (r *Report) judgeHolding() {
	var early []string
	for _, node := range r.Nodes {
		if slices.ContainsFunc(node.reported, func(p status.Pod) bool { return p.EarlyConnect }) {
			early = append(early, node.Name)
		}
	}
	if len(early) == 0 {
		return
	}
	subject := "node " + early[0]
	if len(early) > 1 {
		subject += fmt.Sprintf(" and %d more", len(early)-1)
	}
	r.find(Warning, EarlyConnect, subject, "SYNs are not held, so connect() succeeds before the server is reached, and a failure shows as a reset",
		"Use ambientd's proxy, and a kernel that has nfnetlink_queue with nft_queue or xt_NFQUEUE.")
}

// lacksItsAgent is true if the proxy cannot reach the agent, although both run.
func (n *Node) lacksItsAgent() bool {
	return n.Agent.Running && n.Proxy.Ready && n.held != nil && n.held.Disconnected.Agent
}

const sameNodes = "Give both DaemonSets the same node selector and tolerations."

func (r *Report) judgeControl(f *Facts) {
	switch {
	case live.CountReady(r.Controls) > 0:
		r.judgeSubscribers(f)
	case len(r.Controls) > 0:
		r.find(Problem, ControlDown, "control", "no replica is ready, so proxies get no changes and no certificates", logsOf(r.Controls[0]))
	case f.ControlInstalled:
		r.find(Problem, ControlDown, "control", "it is installed but has no pod, so proxies get no changes and no certificates", "Check the replicas and the events of its Deployment.")
	case len(r.Nodes) > 0:
		r.find(Warning, ControlElsewhere, "control", "no control or istiod runs in this cluster", "Install one, unless the proxies use another cluster's.")
	default:
		r.find(Problem, NotInstalled, "cluster", "no agent, proxy or control was found", `Run "ambientctl install".`)
	}
}

func (r *Report) judgeSubscribers(f *Facts) {
	allAnswered, connected := true, map[string]bool{}
	for _, c := range f.Subscribers {
		if !c.Ready {
			r.find(Warning, ControlNotReady, c.String(), "this replica is not ready", logsOf(c.Instance))
		}
		allAnswered = allAnswered && (c.Err == nil || !c.Running)
		for _, s := range c.Value {
			connected[s.Node] = true
			if refusal := s.Addresses.Refusal + s.Policies.Refusal; refusal != "" {
				r.find(Problem, ConfigRefused, "proxy "+s.ID, "it refused an update: "+refusal, "Mend that object, or run the same version of control and the proxy.")
			}
		}
	}
	for _, p := range live.Serving(f.Proxies) {
		unknownToControl := allAnswered && !connected[p.Node]
		if p.Running && (unknownToControl || p.Value.Disconnected.Control) {
			r.find(Problem, ProxyDisconnected, "node "+p.Node, "the proxy is not connected to control, so it gets no changes", logsOf(p.Instance))
		}
	}
}

func logsOf(in live.Instance) string {
	if in.Pod == nil {
		return fmt.Sprintf(`Read its log in the sandbox's logs/, then run "ambientctl sandbox restart %s".`, in.Part)
	}
	return fmt.Sprintf(`Read "kubectl -n %s logs %s" and its events.`, in.Namespace, in.Name)
}
