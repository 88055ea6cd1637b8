package doctor

import (
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/version"

	"github.com/ambientd/ambientd/internal/live"
)

func checkNodes(c *Check, f *Facts) {
	older := func(found, least string) bool {
		v, err := version.ParseGeneric(found)
		return err == nil && v.LessThan(version.MustParseGeneric(least))
	}
	for _, node := range f.Nodes {
		info := node.Status.NodeInfo
		if info.OperatingSystem != "" && info.OperatingSystem != "linux" {
			c.warn("Run the mesh's pods on Linux nodes.", "%s runs %s, so its pods cannot be enrolled", node.Name, info.OperatingSystem)
			continue
		}
		if older(info.KubeletVersion, "1.30") {
			c.fault("Upgrade it to Kubernetes 1.30 or later.", "%s runs Kubernetes %s", node.Name, info.KubeletVersion)
		}
		// Distributions backport features, so only the agent's own attempt is proof.
		if older(info.KernelVersion, "5.2") {
			c.warn("Use Linux 5.2 or later, or install and run doctor again: the agent tries the kernel.",
				"%s runs Linux %s, which may lack NAT in nftables' inet family", node.Name, info.KernelVersion)
		}
	}
	for _, agent := range f.Agents {
		if agent.Err != nil {
			continue
		}
		for _, problem := range agent.Value.Problems {
			report := c.warn
			if !agent.Value.Ready {
				report = c.fault
			}
			report("Put that right on the node. The agent keeps trying, and its log has the details.", "%s: %s", agent.Instance, problem)
		}
	}
}

func checkCNI(c *Check, f *Facts) {
	for _, config := range f.ConfigMaps {
		is := func(key string) bool { return config.Data[key] == "true" }
		if is("cni-exclusive") {
			c.fault("Set cni.exclusive=false in Cilium's chart.", "Cilium removes other plugins' configuration, so new pods can start uncaptured")
		}
		if (is("kube-proxy-replacement") || is("bpf-lb-sock")) && !is("bpf-lb-sock-hostns-only") {
			c.fault("Set socketLB.hostNamespaceOnly=true in Cilium's chart.", "Cilium rewrites service addresses inside pods, before the proxy sees them")
		}
		if is("enable-bpf-masquerade") {
			c.warn("Set bpf.masquerade=false in Cilium's chart.", "Cilium's BPF masquerading can break kubelet probes of enrolled pods")
		}
	}
	for _, trap := range []struct{ app, variable, value, otherwise, problem, remedy string }{
		{"aws-node", "ENABLE_POD_ENI", "true", "POD_SECURITY_GROUP_ENFORCING_MODE=standard",
			"strict security groups for pods make kubelet probes of enrolled pods fail", "Set POD_SECURITY_GROUP_ENFORCING_MODE=standard on aws-node."},
		{"calico-node", "FELIX_BPFENABLED", "true", "FELIX_BPFCONNECTTIMELOADBALANCING=Disabled",
			"Calico's eBPF mode may rewrite service addresses inside pods", "Set bpfConnectTimeLoadBalancing to Disabled in the FelixConfiguration."},
	} {
		if slices.ContainsFunc(f.Pods, func(pod *corev1.Pod) bool {
			return pod.Labels["k8s-app"] == trap.app && hasVariable(pod, trap.variable+"="+trap.value) && !hasVariable(pod, trap.otherwise)
		}) {
			c.warn(trap.remedy, "%s", trap.problem)
		}
	}
}

func hasVariable(pod *corev1.Pod, setting string) bool {
	return slices.ContainsFunc(pod.Spec.Containers, func(c corev1.Container) bool {
		return slices.ContainsFunc(c.Env, func(v corev1.EnvVar) bool { return strings.EqualFold(v.Name+"="+v.Value, setting) })
	})
}

// A sidecar pod has istio-validation in place of istio-init when istio-cni writes its rules.
func checkSidecars(c *Check, f *Facts) {
	var names []string
	for _, pod := range f.Pods {
		if slices.ContainsFunc(pod.Spec.InitContainers, func(c corev1.Container) bool { return c.Name == "istio-validation" }) {
			names = append(names, pod.Namespace+"/"+pod.Name)
		}
	}
	switch {
	case len(names) == 0:
	case slices.ContainsFunc(f.Parts.Agents, func(in live.Instance) bool { return in.Istio }):
		c.warn("Keep istio-cni for them, and turn only its ambient mode off.", "sidecar pods rely on istio-cni: %d, such as %s", len(names), names[0])
	default:
		c.fault("Install istio-cni with ambient mode off, or remove their sidecars.",
			"sidecar pods rely on istio-cni, which does not run: %d, such as %s", len(names), names[0])
	}
}
