// Package doctor looks for what would keep a mesh from working, before or after
// it is installed, and names a remedy for each finding.
package doctor

import (
	"context"
	"encoding/json"
	"fmt"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	networkingv1 "k8s.io/api/networking/v1"

	"github.com/ambientd/ambientd/ambient/status"
	"github.com/ambientd/ambientd/internal/ctl/live"
	"github.com/ambientd/ambientd/internal/ctl/survey"
	"github.com/ambientd/ambientd/internal/kube"
	"github.com/ambientd/ambientd/internal/kube/resource"
	"github.com/ambientd/ambientd/internal/mesh/dump"
	"github.com/ambientd/ambientd/internal/sys/promtext"
)

// Facts is what the checks read.
type Facts struct {
	Now time.Time
	// Version is that of the program that asks.
	Version  string
	Parts    live.Parts
	Nodes    []*corev1.Node
	Pods     []*corev1.Pod
	Agents   []live.Answer[*status.Node]
	Proxies  []live.Answer[*dump.Dump]
	Controls []live.Answer[promtext.Metrics]
	// Survey is what status finds, or nil.
	Survey *survey.Report
	// RootLost is true if a replica of control refuses to replace a root that has gone.
	RootLost bool
	// Kernels is empty until TryKernels. Each answer's Name is that of the kernel.
	Kernels []live.Answer[live.Kernel]

	// Cilium is its ConfigMap, and CiliumPolicies the text of its cluster-wide policies.
	Cilium          []*corev1.ConfigMap
	CiliumPolicies  string
	NetworkPolicies []*networkingv1.NetworkPolicy
	Felix           []felixConfiguration

	// Unread says what could not be listed, and Manifests what is wrong in the sandbox's files.
	Unread, Manifests []error
}

// Gather collects the facts. It changes nothing.
func Gather(ctx context.Context, mesh *live.Mesh, version string) (*Facts, error) {
	parts, err := mesh.Parts(ctx)
	if err != nil {
		return nil, err
	}
	f := &Facts{Now: time.Now(), Version: version, Parts: parts}
	f.Nodes = list(ctx, f, mesh, resource.Nodes, resource.Filter{})
	f.Pods = list(ctx, f, mesh, resource.Pods, resource.Filter{})
	if f.Cilium = list(ctx, f, mesh, resource.ConfigMaps, resource.Filter{Name: "cilium-config"}); f.Cilium != nil {
		f.NetworkPolicies = list(ctx, f, mesh, resource.NetworkPolicies, resource.Filter{})
		f.CiliumPolicies = fmt.Sprintf("%s", listForeign[json.RawMessage](ctx, f, mesh, "cilium.io/v2/ciliumclusterwidenetworkpolicies"))
	}
	if slices.ContainsFunc(f.Pods, func(pod *corev1.Pod) bool { return pod.Labels["k8s-app"] == "calico-node" }) {
		f.Felix = listForeign[felixConfiguration](ctx, f, mesh, "crd.projectcalico.org/v1/felixconfigurations")
	}
	f.Manifests = mesh.Cluster.Problems()
	askable := func(instances []live.Instance, istioToo bool) []live.Instance {
		return slices.DeleteFunc(slices.Clone(instances), func(in live.Instance) bool { return !in.Running || in.Istio && !istioToo })
	}
	f.Agents = live.Ask(ctx, askable(parts.Agents, false), mesh.AgentStatus)
	f.Proxies = live.Ask(ctx, askable(parts.Proxies, true), mesh.ConfigDump)
	f.Controls = live.Ask(ctx, askable(parts.Controls, false), mesh.Metrics)
	if f.Survey, err = survey.Take(ctx, mesh, survey.Scope{}); err != nil {
		f.Unread = append(f.Unread, err)
	}
	f.RootLost = rootIsLost(ctx, mesh, parts.Controls)
	return f, ctx.Err()
}

func list[T resource.Object](ctx context.Context, f *Facts, mesh *live.Mesh, kind resource.Kind[T], filter resource.Filter) []T {
	objects, err := kube.List(ctx, mesh.Cluster, kind, filter)
	if err != nil {
		f.Unread = append(f.Unread, fmt.Errorf("listing every %s: %w", kind, err))
	}
	return objects
}

func listForeign[T any](ctx context.Context, f *Facts, mesh *live.Mesh, path string) []T {
	objects, err := live.Foreign[T](ctx, mesh, path)
	if err != nil {
		f.Unread = append(f.Unread, err)
	}
	return objects
}

// Finding is one thing to put right. Unless it is a fault, it is a warning.
type Finding struct {
	Fault   bool   `json:"fault"`
	Problem string `json:"problem"`
	Remedy  string `json:"remedy"`
}

// Check is the outcome of one kind of check.
type Check struct {
	Name string `json:"name"`
	// Seen says what the outcome rests on, and what could not be known.
	Seen     []string  `json:"seen,omitempty"`
	Findings []Finding `json:"findings"`
}

// HasFault reports whether any finding is more than a warning.
func (c Check) HasFault() bool {
	return slices.ContainsFunc(c.Findings, func(f Finding) bool { return f.Fault })
}

func (c *Check) fault(remedy, layout string, args ...any) {
	c.Findings = appendNew(c.Findings, Finding{true, fmt.Sprintf(layout, args...), remedy})
}

func (c *Check) warn(remedy, layout string, args ...any) {
	c.Findings = appendNew(c.Findings, Finding{false, fmt.Sprintf(layout, args...), remedy})
}

func (c *Check) saw(layout string, args ...any) {
	c.Seen = appendNew(c.Seen, fmt.Sprintf(layout, args...))
}

// appendNew says once what every node or replica has in common.
func appendNew[T comparable](list []T, item T) []T {
	if slices.Contains(list, item) {
		return list
	}
	return append(list, item)
}

// Examine runs every check.
func Examine(f *Facts) (checks []Check) {
	for _, each := range []struct {
		name string
		run  func(*Check, *Facts)
	}{
		{"access", checkAccess}, {"nodes", checkNodes}, {"primary CNI", checkCNI}, {"sidecars", checkSidecars},
		{"parts", checkParts}, {"mesh", checkMesh}, {"certificates", checkCertificates}, {"versions", checkVersions},
	} {
		c := Check{Name: each.name, Findings: []Finding{}}
		each.run(&c, f)
		checks = append(checks, c)
	}
	return checks
}
