// Package survey compares what a mesh should be with what its parts report, and
// names the cause and the remedy of each difference.
package survey

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"

	corev1 "k8s.io/api/core/v1"

	"github.com/ambientd/ambientd/ambient/status"
	"github.com/ambientd/ambientd/internal/control/translate"
	"github.com/ambientd/ambientd/internal/ctl/live"
	"github.com/ambientd/ambientd/internal/kube"
	"github.com/ambientd/ambientd/internal/kube/resource"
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
	// Served counts the pods in which the proxy listens.
	Served int `json:"served"`

	agent *status.Node
	dump  *dump.Dump
}

// Severity says how bad a finding is.
type Severity string

// A Problem breaks connections or leaves pods outside the mesh. A Warning may be intended.
const (
	Problem Severity = "problem"
	Warning Severity = "warning"
)

// Finding is one thing that is wrong.
type Finding struct {
	Severity Severity `json:"severity"`
	// Code is stable, for scripts.
	Code    string `json:"code"`
	Subject string `json:"subject"`
	Cause   string `json:"cause"`
	Remedy  string `json:"remedy"`
}

func (r *Report) find(severity Severity, code, subject, cause, remedy string) {
	r.Findings = append(r.Findings, Finding{severity, code, subject, cause, remedy})
	r.Healthy = r.Healthy && severity != Problem
}

// Scope limits a survey to a namespace, or to one pod of it. Empty means all.
type Scope struct{ Namespace, Pod string }

// Take surveys the parts, and the pods in scope. For one pod, only its node is asked.
func Take(ctx context.Context, m *live.Mesh, scope Scope) (*Report, error) {
	parts, err := m.Parts(ctx)
	if err != nil {
		return nil, err
	}
	pods, err := kube.List(ctx, m.Cluster, resource.Pods, resource.Filter{Namespace: scope.Namespace, Name: scope.Pod})
	if err != nil {
		return nil, fmt.Errorf("listing pods: %w", err)
	}
	namespaces, err := kube.List(ctx, m.Cluster, resource.Namespaces, resource.Filter{Name: scope.Namespace})
	if err != nil {
		return nil, fmt.Errorf("listing namespaces: %w", err)
	}
	switch {
	case scope.Namespace != "" && len(namespaces) == 0:
		return nil, fmt.Errorf("there is no namespace %s", scope.Namespace)
	case scope.Pod != "" && len(pods) == 0:
		return nil, fmt.Errorf("there is no pod %s/%s", scope.Namespace, scope.Pod)
	case scope.Pod != "":
		elsewhere := func(in live.Instance) bool { return in.Node != pods[0].Spec.NodeName }
		parts.Agents, parts.Proxies = slices.DeleteFunc(parts.Agents, elsewhere), slices.DeleteFunc(parts.Proxies, elsewhere)
	}
	var agents []live.Answer[*status.Node]
	var proxies []live.Answer[*dump.Dump]
	var controls []live.Answer[[]live.Subscriber]
	var asking sync.WaitGroup
	asking.Go(func() { agents = live.Ask(ctx, live.Serving(parts.Agents), m.AgentStatus) })
	asking.Go(func() { controls = live.Ask(ctx, parts.Controls, m.Subscribers) })
	asking.Go(func() {
		proxies = live.Ask(ctx, live.Serving(parts.Proxies), func(ctx context.Context, in live.Instance) (*dump.Dump, error) {
			held, err := m.ConfigDump(ctx, in)
			if err == nil {
				// Every proxy holds the whole mesh, which must not be kept once for each node.
				held.Workloads, held.Services, held.Policies = nil, nil, nil
			}
			return held, err
		})
	})
	asking.Wait()
	if ctx.Err() != nil {
		return nil, context.Cause(ctx)
	}

	r := &Report{Healthy: true, Controls: append([]live.Instance{}, parts.Controls...), Nodes: []Node{}, Pods: []Pod{}, Findings: []Finding{}}
	nodes := r.judgeNodes(agents, proxies)
	if len(controls) == 0 && hasControlService(ctx, m) {
		r.find(Problem, "ControlDown", "control", "it is installed but has no pod, so proxies get no changes and no certificates",
			"Check the replicas and the events of its Deployment.")
	} else {
		r.judgeControl(controls, proxies)
	}
	byName := map[string]*corev1.Namespace{}
	for _, namespace := range namespaces {
		byName[namespace.Name] = namespace
	}
	for _, pod := range pods {
		r.judgePod(pod, byName[pod.Namespace], nodes[pod.Spec.NodeName])
	}
	for _, problem := range m.Cluster.Problems() {
		r.find(Problem, "ManifestBroken", "manifests", problem.Error(), "Mend the file. Its last good version is in force.")
	}
	return r, nil
}

// hasControlService tells a control that has lost its pods from one that runs in another cluster.
func hasControlService(ctx context.Context, m *live.Mesh) bool {
	services, err := kube.List(ctx, m.Cluster, resource.Services, resource.Filter{Labels: live.ControlSelector})
	return err == nil && len(services) > 0
}

// AddReports adds a finding for each object in scope that has less effect than it asks for.
func (r *Report) AddReports(reports []translate.Report, scope Scope) {
	for _, report := range reports {
		if o := report.Object; report.Problem != "" && (scope.Namespace == "" || scope.Namespace == o.GetNamespace()) {
			r.find(Warning, "NotAsWritten", fmt.Sprintf("%s %s/%s", report.Kind, o.GetNamespace(), o.GetName()), report.Problem,
				`Change the object. "ambientctl explain" shows its effect on a connection.`)
		}
	}
}

func (r *Report) judgeNodes(agents []live.Answer[*status.Node], proxies []live.Answer[*dump.Dump]) map[string]Node {
	nodes := map[string]Node{}
	for _, a := range agents {
		node := Node{Name: a.Node, Agent: &a.Instance, agent: a.Value}
		switch {
		case !a.Running:
			r.find(Problem, "AgentDown", "node "+a.Node, "the agent is not running, so new pods cannot start and labels have no effect", logsOf(a.Instance))
		case a.Err != nil && !errors.Is(a.Err, live.ErrIstio):
			r.find(Problem, "AgentSilent", "node "+a.Node, a.Err.Error(), "You need the right to create pods/exec. "+logsOf(a.Instance))
		case a.Err == nil && len(a.Value.Problems) > 0:
			r.find(Problem, "AgentCannotEnroll", "node "+a.Node, strings.Join(a.Value.Problems, "; "), logsOf(a.Instance))
		case !a.Ready:
			r.find(Problem, "AgentNotReady", "node "+a.Node, "the agent is not ready", logsOf(a.Instance))
		}
		if a.Err == nil {
			node.AgentVersion, node.Backend = a.Value.Version, a.Value.Backend
		}
		nodes[a.Node] = node
	}
	for _, p := range proxies {
		node := nodes[p.Node]
		node.Name, node.Proxy, node.dump = p.Node, &p.Instance, p.Value
		switch {
		case !p.Running:
			r.find(Problem, "ProxyDown", "node "+p.Node, "the proxy is not running, so the connections of enrolled pods fail", logsOf(p.Instance))
		case p.Err != nil:
			r.find(Problem, "ProxySilent", "node "+p.Node, p.Err.Error(), "You need the right to create pods/portforward. "+logsOf(p.Instance))
		case !p.Ready:
			r.find(Problem, "ProxyNotReady", "node "+p.Node, "the proxy is not ready: it waits for control or the agent", logsOf(p.Instance))
		}
		if p.Err == nil {
			node.ProxyVersion, node.Served = p.Value.Version.Version, len(p.Value.Pods)
		}
		nodes[p.Node] = node
	}
	for _, node := range nodes {
		r.Nodes = append(r.Nodes, node)
	}
	slices.SortFunc(r.Nodes, func(a, b Node) int { return strings.Compare(a.Name, b.Name) })
	for _, node := range r.Nodes {
		if node.Agent == nil || node.Proxy == nil {
			r.find(Problem, "PartMissing", "node "+node.Name, "it has only one of an agent and a proxy", "Give both DaemonSets the same node selector and tolerations.")
		}
	}
	return nodes
}

func (r *Report) judgeControl(controls []live.Answer[[]live.Subscriber], proxies []live.Answer[*dump.Dump]) {
	switch {
	case len(controls) == 0 && len(r.Nodes) == 0:
		r.find(Problem, "NotInstalled", "cluster", "no agent, proxy or control was found", `Run "ambientctl install".`)
		return
	case len(controls) == 0:
		r.find(Warning, "ControlElsewhere", "control", "no control or istiod runs in this cluster", "Install one, unless the proxies use another cluster's.")
		return
	case !slices.ContainsFunc(r.Controls, func(in live.Instance) bool { return in.Ready }):
		r.find(Problem, "ControlDown", "control", "no replica is ready, so proxies get no changes and no certificates", logsOf(r.Controls[0]))
		return
	}
	complete, connected := true, map[string]bool{}
	for _, c := range controls {
		if !c.Ready {
			r.find(Warning, "ControlNotReady", c.String(), "this replica is not ready", logsOf(c.Instance))
		}
		complete = complete && (c.Err == nil || !c.Running)
		for _, s := range c.Value {
			connected[s.Node] = true
			if refusal := s.Addresses.Refusal + s.Policies.Refusal; refusal != "" {
				r.find(Problem, "ConfigRefused", "proxy "+s.ID, "it refused an update: "+refusal, "Mend that object, or run the same version of control and the proxy.")
			}
		}
	}
	for _, p := range proxies {
		if complete && p.Running && !connected[p.Node] {
			r.find(Problem, "ProxyDisconnected", "node "+p.Node, "the proxy is not connected to control, so it gets no changes", logsOf(p.Instance))
		}
	}
}

func logsOf(in live.Instance) string {
	if in.Pod == nil {
		return fmt.Sprintf(`Read its log in the sandbox's logs/, then run "ambientctl sandbox restart %s".`, in.Part)
	}
	return fmt.Sprintf(`Read "kubectl -n %s logs %s" and its events.`, in.Namespace, in.Name)
}
