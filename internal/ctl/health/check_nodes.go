package health

import (
	"context"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/version"

	"github.com/ambientd/ambientd/internal/ctl/live"
	"github.com/ambientd/ambientd/netns/redirect"
)

// kernelOf is equal for nodes that can be expected to have the same features.
func kernelOf(node *corev1.Node) string {
	info := node.Status.NodeInfo
	return info.KernelVersion + " " + info.OSImage + " " + info.Architecture
}

func isLinux(node *corev1.Node) bool {
	system := node.Status.NodeInfo.OperatingSystem
	return system == "" || system == "linux"
}

// Unfit says why no agent can work on a node, or returns "".
func Unfit(node *corev1.Node) string {
	talos, isTalos := strings.CutPrefix(node.Status.NodeInfo.OSImage, "Talos (")
	switch {
	case strings.HasPrefix(node.Name, "gk3-"):
		return node.Name + " belongs to GKE Autopilot, which refuses the agent's privileges"
	case isTalos && older(talos, "1.9"):
		return node.Name + " runs Talos before 1.9, whose kernel lacks CONFIG_INET_DIAG"
	}
	return ""
}

// TryKernels runs a pod on one node of each kernel and system image, a ready one if there is one.
func (f *Facts) TryKernels(ctx context.Context, mesh *live.Mesh, trial live.KernelTrial) {
	var chosen []live.Instance
	seen := map[string]bool{}
	for _, wantReady := range []bool{true, false} {
		for _, node := range f.Nodes {
			ready := slices.ContainsFunc(node.Status.Conditions, func(c corev1.NodeCondition) bool {
				return c.Type == corev1.NodeReady && c.Status == corev1.ConditionTrue
			})
			if kernel := kernelOf(node); isLinux(node) && ready == wantReady && !seen[kernel] {
				seen[kernel] = true
				chosen = append(chosen, live.Instance{Name: kernel, Node: node.Name})
			}
		}
	}
	f.Kernels = live.Ask(ctx, chosen, func(ctx context.Context, in live.Instance) (live.Kernel, error) {
		return mesh.TryKernel(ctx, trial, in.Node)
	})
}

func checkNodes(c *Check, f *Facts) {
	byAgent, byPod := judgeAgents(c, f), judgeTrials(c, f)
	untried := 0
	for _, node := range f.Nodes {
		info := node.Status.NodeInfo
		if !isLinux(node) {
			c.warn("Run the mesh's pods on Linux nodes.", "%s runs %s, so its pods cannot be enrolled", node.Name, info.OperatingSystem)
			continue
		}
		if older(info.KubeletVersion, "1.30") {
			c.fault("Upgrade it to Kubernetes 1.30 or later.", "%s runs Kubernetes %s", node.Name, info.KubeletVersion)
		}
		if why := Unfit(node); why != "" {
			c.fault("Run the mesh's pods on other nodes.", "%s", why)
			continue
		}
		if byAgent[node.Name] || byPod[kernelOf(node)] {
			continue
		}
		// Distributions backport features and leave modules out, so a version proves nothing either way.
		untried++
		if older(info.KernelVersion, "5.2") {
			c.warn("Use Linux 5.2 or later, or try this kernel with --image.", "%s runs Linux %s, which may lack NAT in nftables' inet family", node.Name, info.KernelVersion)
		}
	}
	if len(byAgent) > 0 {
		c.saw("the agent has tried the kernel on %d of %d", len(byAgent), len(f.Nodes))
	}
	if untried > 0 {
		c.saw("only the kernel's version is known on %d of %d (--image tries the kernel itself)", untried, len(f.Nodes))
	}
}

func older(found, least string) bool {
	v, err := version.ParseGeneric(found)
	return err == nil && v.LessThan(version.MustParseGeneric(least))
}

// judgeAgents returns the nodes on which an agent has a backend that works.
func judgeAgents(c *Check, f *Facts) map[string]bool {
	tried := map[string]bool{}
	for _, agent := range f.Agents {
		if agent.Err != nil {
			continue
		}
		if agent.Value.Backend != "" {
			tried[agent.Node] = true
		}
		report := c.warn
		if !agent.Value.Ready {
			report = c.fault
		}
		for _, problem := range agent.Value.Problems {
			report("Put that right on the node. The agent keeps trying, and its log has the details.", "%s: %s", agent.Instance, problem)
		}
	}
	return tried
}

// judgeTrials returns the kernels that a pod has tried.
func judgeTrials(c *Check, f *Facts) map[string]bool {
	tried := map[string]bool{}
	for _, trial := range f.Kernels {
		if trial.Err != nil {
			c.fault("Give an image that the node can pull, and with -n a namespace that admits pods with the host's network and CAP_SYS_ADMIN.",
				"the kernel of %s could not be tried: %v", trial.Node, trial.Err)
			continue
		}
		tried[trial.Name] = true
		subject := "the kernel of " + trial.Node
		switch nftables, ebpf := trial.Value[redirect.NFTables], trial.Value[redirect.EBPF]; {
		case nftables == "" && ebpf == "":
			c.saw("nftables and eBPF work on %s", subject)
		case nftables == "":
			c.saw("nftables works on %s, and eBPF does not", subject)
		case ebpf == "":
			c.warn("Install with --set agent.backend=ebpf.", "on %s only eBPF works: %s", subject, nftables)
		default:
			c.fault("Use a kernel that has nftables with NAT and socket diagnostics, and let it load those modules.", "%s cannot capture: %s", subject, nftables)
		}
	}
	return tried
}
