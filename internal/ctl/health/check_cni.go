package health

import (
	"cmp"
	"encoding/json"
	"slices"
	"strconv"
	"strings"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/ambientd/ambientd/internal/ctl/live"
	"github.com/ambientd/ambientd/internal/mesh/netpol"
	"github.com/ambientd/ambientd/netns/redirect"
)

// felixConfiguration is Calico's settings: "default", or "node.NAME" for one node.
type felixConfiguration struct {
	metav1.ObjectMeta `json:"metadata"`
	Spec              struct {
		BPFEnabled                  *bool  `json:"bpfEnabled"`
		BPFConnectTimeLoadBalancing string `json:"bpfConnectTimeLoadBalancing"`
		// This is the setting's form before Calico 3.27.
		BPFConnectTimeLoadBalancingEnabled *bool `json:"bpfConnectTimeLoadBalancingEnabled"`
	} `json:"spec"`
}

func checkCNI(c *Check, f *Facts) {
	for _, config := range f.Cilium {
		c.saw("Cilium")
		checkCilium(c, f, config.Data)
	}
	for _, pod := range f.Pods {
		switch pod.Labels["k8s-app"] {
		case "calico-node":
			c.saw("Calico")
			checkCalico(c, f, pod)
		case "aws-node":
			c.saw("the AWS VPC CNI")
			checkAWS(c, pod)
		}
	}
	for _, node := range f.Nodes {
		if node.Annotations[ovnGateway] != "" {
			c.saw("OVN-Kubernetes")
		}
		if HasSharedGateway(node) {
			c.fault(SharedGatewayRemedy, SharedGatewayProblem)
		}
	}
	if c.Seen == nil {
		c.saw("not Cilium, Calico, OVN-Kubernetes or the AWS VPC CNI, whose traps are known")
	}
}

const ovnGateway = "k8s.ovn.org/l3-gateway-config"

// What to say of a node that HasSharedGateway.
const (
	SharedGatewayProblem = "OVN-Kubernetes' shared gateway mode breaks the kubelet's probes of enrolled pods"
	SharedGatewayRemedy  = "Use its local gateway mode: on OpenShift, set gatewayConfig.routingViaHost=true in the network operator."
)

// HasSharedGateway reports whether OVN-Kubernetes routes a node's pods past the
// host, so that their answers to the probes' link-local address are lost.
func HasSharedGateway(node *corev1.Node) bool {
	var gateways struct{ Default struct{ Mode string } }
	err := json.Unmarshal([]byte(node.Annotations[ovnGateway]), &gateways)
	return err == nil && gateways.Default.Mode == "shared"
}

func checkCilium(c *Check, f *Facts, config map[string]string) {
	is := func(key string) bool { return config[key] == "true" }
	if is("cni-exclusive") {
		c.fault("Set cni.exclusive=false in Cilium's chart.", "Cilium removes other plugins' configuration, so new pods can start uncaptured")
	}
	// Replacing kube-proxy, which was called strict before Cilium 1.14, turns the socket balancer on.
	balancesSockets := is("bpf-lb-sock") || is("kube-proxy-replacement") || config["kube-proxy-replacement"] == "strict"
	if balancesSockets && !is("bpf-lb-sock-hostns-only") {
		c.fault("Set socketLB.hostNamespaceOnly=true in Cilium's chart.", "Cilium rewrites service addresses inside pods, before the proxy sees them")
	}
	if is("enable-bpf-masquerade") {
		c.fault("Set bpf.masquerade=false in Cilium's chart.", "Cilium's BPF masquerading breaks the kubelet's probes of enrolled pods")
	}
	probes := redirect.DefaultProbeIPv4.String()
	isolating := slices.IndexFunc(f.NetworkPolicies, netpol.Isolates)
	if isolating >= 0 && !strings.Contains(f.CiliumPolicies, probes) {
		policy := f.NetworkPolicies[isolating]
		c.warn("Allow ingress from "+probes+"/32 in a CiliumClusterwideNetworkPolicy, with enableDefaultDeny off.",
			"Cilium applies NetworkPolicies, such as %s/%s, to the kubelet's probes of enrolled pods", policy.Namespace, policy.Name)
	}
}

// Felix takes each setting from its environment, then from its node's configuration, then from the default one.
func checkCalico(c *Check, f *Facts, pod *corev1.Pod) {
	text := func(b *bool) string {
		if b == nil {
			return ""
		}
		return strconv.FormatBool(*b)
	}
	bpf, mode, legacy := variable(pod, "FELIX_BPFENABLED"), variable(pod, "FELIX_BPFCONNECTTIMELOADBALANCING"), variable(pod, "FELIX_BPFCONNECTTIMELOADBALANCINGENABLED")
	for _, name := range []string{"node." + pod.Spec.NodeName, "default"} {
		if i := slices.IndexFunc(f.Felix, func(config felixConfiguration) bool { return config.Name == name }); i >= 0 {
			spec := f.Felix[i].Spec
			bpf, mode = cmp.Or(bpf, text(spec.BPFEnabled)), cmp.Or(mode, strings.ToLower(spec.BPFConnectTimeLoadBalancing))
			legacy = cmp.Or(legacy, text(spec.BPFConnectTimeLoadBalancingEnabled))
		}
	}
	if bpf == "true" && (legacy == "true" || legacy == "" && mode != "disabled") {
		c.fault("Set bpfConnectTimeLoadBalancing=Disabled and bpfHostNetworkedNATWithoutCTLB=Enabled in the FelixConfiguration, and remove bpfConnectTimeLoadBalancingEnabled.",
			"Calico's eBPF mode rewrites service addresses inside pods, before the proxy sees them")
	}
}

// The agent routes probes around a strict security group, but only on a node where early demux is off.
func checkAWS(c *Check, pod *corev1.Pod) {
	strict := variable(pod, "ENABLE_POD_ENI") == "true" && variable(pod, "POD_SECURITY_GROUP_ENFORCING_MODE") != "standard"
	if strict && variable(pod, "DISABLE_TCP_EARLY_DEMUX") != "true" {
		c.warn("Set DISABLE_TCP_EARLY_DEMUX=true on aws-node's init container, or POD_SECURITY_GROUP_ENFORCING_MODE=standard on aws-node.",
			"the kubelet's probes fail for enrolled pods that have a security group")
	}
}

// variable returns the value, in lower case, that any of a pod's containers gives a variable.
func variable(pod *corev1.Pod, name string) string {
	for _, container := range slices.Concat(pod.Spec.Containers, pod.Spec.InitContainers) {
		if i := slices.IndexFunc(container.Env, func(v corev1.EnvVar) bool { return strings.EqualFold(v.Name, name) }); i >= 0 {
			return strings.ToLower(container.Env[i].Value)
		}
	}
	return ""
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
