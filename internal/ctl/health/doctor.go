package health

import (
	"context"
	"encoding/json"
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"
	networkingv1 "k8s.io/api/networking/v1"

	"github.com/ambientd/ambientd/internal/control/ca"
	"github.com/ambientd/ambientd/internal/ctl/live"
	"github.com/ambientd/ambientd/internal/kube/resource"
	"github.com/ambientd/ambientd/internal/sys/promtext"
)

// doctorFacts are the Facts that only Gather collects.
type doctorFacts struct {
	// Version is that of the program that asks.
	Version  string
	Nodes    []*corev1.Node
	Controls []live.Answer[promtext.Metrics]
	// RootLost is true if a replica of control refuses to replace a root that has gone.
	RootLost bool
	// Kernels is empty until TryKernels. Each answer's Name is that of the kernel.
	Kernels []live.Answer[live.Kernel]

	// Cilium is its ConfigMap, and CiliumPolicies the text of its cluster-wide policies.
	Cilium          []*corev1.ConfigMap
	CiliumPolicies  string
	NetworkPolicies []*networkingv1.NetworkPolicy
	Felix           []felixConfiguration

	// report is what status would say. Examine sets it.
	report *Report
}

// Gather collects the facts for Examine, before or after an install. It changes nothing.
// The proxies' dumps go into the bundle, unless that is nil.
func Gather(ctx context.Context, mesh *live.Mesh, version string, bundle *Bundle) (*Facts, error) {
	f, err := readObjects(ctx, mesh, Scope{})
	if err != nil {
		return nil, err
	}
	f.Version = version
	f.Nodes = list(ctx, f, mesh, resource.Nodes, resource.Filter{})
	f.Cilium = list(ctx, f, mesh, resource.ConfigMaps, resource.Filter{Name: "cilium-config"})
	if f.Cilium != nil {
		f.NetworkPolicies = list(ctx, f, mesh, resource.NetworkPolicies, resource.Filter{})
		f.CiliumPolicies = fmt.Sprintf("%s", listForeign[json.RawMessage](ctx, f, mesh, "cilium.io/v2/ciliumclusterwidenetworkpolicies"))
	}
	if slices.ContainsFunc(f.Pods, func(pod *corev1.Pod) bool { return pod.Labels["k8s-app"] == "calico-node" }) {
		f.Felix = listForeign[felixConfiguration](ctx, f, mesh, "crd.projectcalico.org/v1/felixconfigurations")
	}
	f.Ask(ctx, mesh, f.Parts, bundle.addDump)
	controls := slices.DeleteFunc(slices.Clone(f.Parts.Controls), func(in live.Instance) bool { return in.Istio || !in.Running })
	f.Controls = live.Ask(ctx, controls, mesh.Metrics)
	f.RootLost = slices.ContainsFunc(live.Ask(ctx, controls, mesh.CAStatus), func(a live.Answer[ca.Status]) bool { return a.Value.RootLost })
	return f, ctx.Err()
}

func listForeign[T any](ctx context.Context, f *Facts, mesh *live.Mesh, path string) []T {
	objects, err := live.Foreign[T](ctx, mesh, path)
	if err != nil {
		f.Unread = append(f.Unread, err)
	}
	return objects
}

// Advice is one thing to put right. Unless it is a fault, it is a warning.
type Advice struct {
	Fault   bool   `json:"fault"`
	Problem string `json:"problem"`
	Remedy  string `json:"remedy"`
}

// Check is the outcome of one kind of check.
type Check struct {
	Name string `json:"name"`
	// Seen says what the outcome rests on, and what could not be known.
	Seen     []string `json:"seen,omitempty"`
	Findings []Advice `json:"findings"`
}

// HasFault reports whether any finding is more than a warning.
func (c Check) HasFault() bool {
	return slices.ContainsFunc(c.Findings, func(f Advice) bool { return f.Fault })
}

func (c *Check) fault(remedy, layout string, args ...any) {
	c.Findings = appendNew(c.Findings, Advice{true, fmt.Sprintf(layout, args...), remedy})
}

func (c *Check) warn(remedy, layout string, args ...any) {
	c.Findings = appendNew(c.Findings, Advice{false, fmt.Sprintf(layout, args...), remedy})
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
	f.report = f.Judge()
	for _, each := range []struct {
		name string
		run  func(*Check, *Facts)
	}{
		{"access", checkAccess}, {"nodes", checkNodes}, {"primary CNI", checkCNI}, {"sidecars", checkSidecars},
		{"parts", checkParts}, {"mesh", checkMesh}, {"certificates", checkCertificates}, {"versions", checkVersions},
	} {
		c := Check{Name: each.name, Findings: []Advice{}}
		each.run(&c, f)
		checks = append(checks, c)
	}
	return checks
}
