package health

import (
	"errors"
	"fmt"
	"regexp"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	networkingv1 "k8s.io/api/networking/v1"
	"sigs.k8s.io/yaml"

	"github.com/ambientd/ambientd/ambient/status"
	"github.com/ambientd/ambientd/internal/ctl/live"
	"github.com/ambientd/ambientd/internal/mesh/dump"
	"github.com/ambientd/ambientd/internal/sys/promtext"
)

func parse[T any](t *testing.T, text string) (objects []T) {
	t.Helper()
	if err := yaml.UnmarshalStrict([]byte("["+text+"]"), &objects); err != nil {
		t.Fatal(err)
	}
	return objects
}

func mark(advice Advice) string {
	if advice.Fault {
		return "FAULT"
	}
	return "warn"
}

// wantLines matches all of a check's lines: its findings with their remedies, and then what it saw.
func wantLines(t *testing.T, check func(*Check, *Facts), f Facts, want ...string) {
	t.Helper()
	var c Check
	check(&c, &f)
	var lines []string
	for _, finding := range c.Findings {
		lines = append(lines, fmt.Sprintf("%s %s | %s", mark(finding), finding.Problem, finding.Remedy))
	}
	if got := strings.Join(append(lines, c.Seen...), "\n"); !regexp.MustCompile("^" + strings.Join(want, ".*\n") + ".*$").MatchString(got) {
		t.Errorf("got:\n%s\nwant:\n%s", got, strings.Join(want, "\n"))
	}
}

func TestCiliumTraps(t *testing.T) {
	cilium := func(data string) Facts {
		return Facts{doctorFacts: doctorFacts{Cilium: parse[*corev1.ConfigMap](t, "{data: {"+data+"}}")}}
	}
	wantLines(t, checkCNI, Facts{}, "not Cilium")
	wantLines(t, checkCNI, cilium(`cni-exclusive: "false", kube-proxy-replacement: "true", bpf-lb-sock-hostns-only: "true"`), "Cilium")
	wantLines(t, checkCNI, cilium(`cni-exclusive: "true", enable-bpf-masquerade: "true"`), "FAULT.*cni.exclusive=false", "FAULT.*bpf.masquerade=false", "Cilium")
	for _, data := range []string{`bpf-lb-sock: "true"`, `kube-proxy-replacement: "true"`, `kube-proxy-replacement: strict`} {
		wantLines(t, checkCNI, cilium(data), "FAULT.*hostNamespaceOnly=true", "Cilium")
	}
	f := cilium("")
	f.NetworkPolicies = parse[*networkingv1.NetworkPolicy](t, "{spec: {policyTypes: [Egress]}}, {metadata: {namespace: shop, name: closed}}")
	wantLines(t, checkCNI, f, "warn.*shop/closed.*169.254.7.127/32", "Cilium")
	f.CiliumPolicies = `"fromCIDR":["169.254.7.127/32"]`
	wantLines(t, checkCNI, f, "Cilium")
}

func daemon(t *testing.T, app string, variables ...string) []*corev1.Pod {
	pods := parse[*corev1.Pod](t, "{metadata: {labels: {k8s-app: "+app+"}}, spec: {nodeName: a, initContainers: [{name: init}]}}")
	for _, setting := range variables {
		name, value, _ := strings.Cut(setting, "=")
		pods[0].Spec.InitContainers[0].Env = append(pods[0].Spec.InitContainers[0].Env, corev1.EnvVar{Name: name, Value: value})
	}
	return append(pods, pods[0]) // Every node has one, and a finding is made once.
}

func TestCalicoBalancesInsidePodsUnlessToldNotTo(t *testing.T) {
	const on, off = "{metadata: {name: default}, spec: {bpfEnabled: true}}", "{metadata: {name: default}, spec: {bpfEnabled: true, bpfConnectTimeLoadBalancing: Disabled}}"
	for _, c := range []struct {
		felix, variable string
		fault           bool
	}{
		{"", "", false},
		{"{metadata: {name: default}, spec: {bpfConnectTimeLoadBalancing: TCP}}", "", false},
		{"", "FELIX_BPFENABLED=true", true},
		{on, "", true},
		{off, "FELIX_BPFENABLED=true", false},
		{off, "FELIX_BPFConnectTimeLoadBalancing=TCP", true},
		{off + ", {metadata: {name: node.a}, spec: {bpfConnectTimeLoadBalancing: TCP}}", "", true},
		{off + ", {metadata: {name: node.b}, spec: {bpfConnectTimeLoadBalancing: TCP}}", "", false},
		{"{metadata: {name: default}, spec: {bpfEnabled: true, bpfConnectTimeLoadBalancingEnabled: false}}", "", false},
	} {
		want := []string{"Calico"}
		if c.fault {
			want = []string{"FAULT.*bpfConnectTimeLoadBalancing=Disabled", "Calico"}
		}
		wantLines(t, checkCNI, Facts{doctorFacts: doctorFacts{Felix: parse[felixConfiguration](t, c.felix)}, Pods: daemon(t, "calico-node", c.variable)}, want...)
	}
}

func TestStrictSecurityGroupsNeedEarlyDemuxOff(t *testing.T) {
	aws := func(variables ...string) Facts { return Facts{Pods: daemon(t, "aws-node", variables...)} }
	wantLines(t, checkCNI, aws("ENABLE_POD_ENI=true"), "warn.*DISABLE_TCP_EARLY_DEMUX=true", "the AWS")
	wantLines(t, checkCNI, aws("ENABLE_POD_ENI=false"), "the AWS")
	wantLines(t, checkCNI, aws("ENABLE_POD_ENI=true", "DISABLE_TCP_EARLY_DEMUX=true"), "the AWS")
	wantLines(t, checkCNI, aws("ENABLE_POD_ENI=true", "POD_SECURITY_GROUP_ENFORCING_MODE=standard"), "the AWS")
}

func agent(node string, value status.Node) live.Answer[*status.Node] {
	return live.Answer[*status.Node]{Instance: live.Instance{Part: live.Agent, Node: node}, Value: &value}
}

func TestAKernelIsJudgedByItsVersionOnlyUntilItIsTried(t *testing.T) {
	var f Facts
	f.Nodes = parse[*corev1.Node](t, `
		{metadata: {name: a}, status: {nodeInfo: {kubeletVersion: v1.29.9-eks-1, kernelVersion: 6.8.0-1-aws}}},
		{metadata: {name: b}, status: {nodeInfo: {kubeletVersion: v1.34.0+k3s1, kernelVersion: 4.18.0-553.el8_10.x86_64}}},
		{metadata: {name: c}, status: {nodeInfo: {operatingSystem: windows}}}`)
	wantLines(t, checkNodes, f, "FAULT a runs Kubernetes v1.29", "warn b runs Linux 4.18.*--image", "warn c runs windows", "only the kernel's version is known on 2 of 3")

	f.Nodes = f.Nodes[1:2]
	tried := func(kernel live.Kernel, err error) Facts {
		return Facts{doctorFacts: doctorFacts{Nodes: f.Nodes, Kernels: []live.Answer[live.Kernel]{{Instance: live.Instance{Name: kernelOf(f.Nodes[0]), Node: "b"}, Value: kernel, Err: err}}}}
	}
	wantLines(t, checkNodes, tried(live.Kernel{"nftables": "", "ebpf": "no"}, nil), "nftables works on the kernel of b")
	wantLines(t, checkNodes, tried(live.Kernel{"nftables": "no NAT", "ebpf": ""}, nil), "warn.*agent.backend=ebpf")
	wantLines(t, checkNodes, tried(live.Kernel{"nftables": "no NAT", "ebpf": "no"}, nil), "FAULT.*cannot capture: no NAT")
	wantLines(t, checkNodes, tried(nil, errors.New("no image")), "FAULT.*could not be tried: no image", "warn b runs Linux", "only the kernel's version")

	f.Agents = append(f.Agents, agent("b", status.Node{Backend: "nftables", Problems: []string{"no primary CNI"}}))
	wantLines(t, checkNodes, f, "FAULT the agent on b: no primary CNI", "the agent has tried the kernel on 1 of 1")
}

func TestCertificatesNearTheirEnd(t *testing.T) {
	const day = 24 * time.Hour
	now := time.Now()
	control := func(left time.Duration) Facts {
		answer := live.Answer[promtext.Metrics]{Value: promtext.Metrics{{Name: "ambientd_ca_seconds_left", Value: left.Seconds()}}}
		return Facts{doctorFacts: doctorFacts{Controls: []live.Answer[promtext.Metrics]{answer, answer}}}
	}
	wantLines(t, checkCertificates, Facts{}, "no CA to check")
	wantLines(t, checkCertificates, control(31*day), "the CA expires in 31d")
	wantLines(t, checkCertificates, control(29*day), "warn the CA expires in 29d.*Rotate")
	wantLines(t, checkCertificates, control(0), "FAULT the CA has expired")

	ends := func(left ...time.Duration) (out []dump.Certificate) {
		for _, d := range left {
			out = append(out, dump.Certificate{NotBefore: now.Add(d - day), NotAfter: now.Add(d)})
		}
		return out
	}
	proxy := func(cert dump.Identity) Facts {
		return Facts{Now: now, Proxies: []live.Answer[dump.Local]{{Value: dump.Local{Certificates: []dump.Identity{cert}}}}}
	}
	wantLines(t, checkCertificates, proxy(dump.Identity{CertChain: ends(7 * time.Hour), RootCerts: ends(day, 99*day)}), "the CA expires in 99d")
	wantLines(t, checkCertificates, proxy(dump.Identity{CertChain: ends(7*time.Hour, 9*day), RootCerts: ends(99 * day)}), "warn the CA expires in 9d")
	wantLines(t, checkCertificates, proxy(dump.Identity{CertChain: ends(5 * time.Hour)}), "warn.*has not renewed.*5h", "no CA")
	wantLines(t, checkCertificates, proxy(dump.Identity{CertChain: ends(-time.Hour)}), "FAULT.*expired certificate", "no CA")
	wantLines(t, checkCertificates, proxy(dump.Identity{State: "Unavailable: refused"}), "FAULT.*no certificate.*refused", "no CA")
}

func TestVersionSkew(t *testing.T) {
	mesh := func(agentVersion, proxyVersion string) Facts {
		var held dump.Local
		held.Version.Product, held.Version.Version = "ambientd", "ambientd-"+proxyVersion
		return Facts{
			doctorFacts: doctorFacts{Version: "v2"}, Agents: []live.Answer[*status.Node]{agent("a", status.Node{Version: agentVersion})},
			Proxies: []live.Answer[dump.Local]{{Instance: live.Instance{Part: live.Proxy, Node: "a"}, Value: held}},
		}
	}
	wantLines(t, checkVersions, mesh("v2", "v2"), "v2")
	wantLines(t, checkVersions, mesh("v2", "v1"), "warn versions differ: the proxy on a runs v1, the agent on a runs v2")
	wantLines(t, checkVersions, mesh("v1", "v1"), "warn ambientctl is v2")
	f, pods := mesh("v2", "v2"), parse[*corev1.Pod](t, "{spec: {containers: [{image: new}]}}, {spec: {containers: [{image: old}]}}")
	f.Parts = live.Parts{Agents: []live.Instance{{Pod: pods[0]}}, Controls: []live.Instance{{Pod: pods[1]}}}
	wantLines(t, checkVersions, f, "warn the parts run different images: new, old")
	f.Parts.Controls[0].Istio = true
	wantLines(t, checkVersions, f, "v2", "those of Istio's parts are not compared")
}

func TestOVNKubernetesNeedsItsLocalGateway(t *testing.T) {
	ovn := func(mode string) (f Facts) {
		f.Nodes = parse[*corev1.Node](t, `{metadata: {annotations: {k8s.ovn.org/l3-gateway-config:
			'{"default":{"mode":"`+mode+`","bridge-id":"br-ex","ip-addresses":["10.0.0.4/24"],"node-port-enable":"true"}}'}}}`)
		return f
	}
	wantLines(t, checkCNI, ovn("shared"), "FAULT.*probes.*routingViaHost=true", "OVN-Kubernetes")
	wantLines(t, checkCNI, ovn("local"), "OVN-Kubernetes")
}

func TestUnfitNodesAreNamed(t *testing.T) {
	var f Facts
	f.Nodes = parse[*corev1.Node](t, `
		{metadata: {name: gk3-shop-pool-1-5d1c7e0a-x2lq}}, {metadata: {name: gke-shop-pool-1-5d1c7e0a-x2lq}},
		{metadata: {name: old}, status: {nodeInfo: {osImage: Talos (v1.8.4)}}},
		{metadata: {name: new}, status: {nodeInfo: {osImage: Talos (v1.10.0)}}}`)
	wantLines(t, checkNodes, f, "FAULT gk3-.*GKE Autopilot", "FAULT old runs Talos.*CONFIG_INET_DIAG", "only the kernel's version is known on 2 of 4")
}
