package netpol

import (
	"net/netip"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	networkingv1 "k8s.io/api/networking/v1"
	"sigs.k8s.io/yaml"

	"github.com/ambientd/ambientd/internal/agent/podcapture"
	"github.com/ambientd/ambientd/internal/mesh/xds/workload"
)

func TestNetworkPoliciesThatWouldBreakAPod(t *testing.T) {
	var pod corev1.Pod
	if err := yaml.Unmarshal([]byte(`{metadata: {labels: {app: db}}, spec: {containers: [
		{ports: [{name: health, containerPort: 8081}], readinessProbe: {httpGet: {port: health}}}]}}`), &pod); err != nil {
		t.Fatal(err)
	}
	const probes = "{from: [{ipBlock: {cidr: 169.254.7.127/32}}], ports: [{port: 8081}]}"
	for spec, want := range map[string]string{
		"podSelector: {matchLabels: {app: web}}": "",
		"ingress: [{}]":                          "",
		"ingress: []":                            "probes",
		"ingress: [{from: [{podSelector: {}}]}]": "probes",
		"ingress: [{ports: [{port: health}]}]":   "ingress rules",
		"ingress: [{from: [{ipBlock: {cidr: 0.0.0.0/0, except: [169.254.0.0/16]}}]}]":    "probes",
		"ingress: [{ports: [{port: 15000, endPort: 15010}]}, " + probes + "]":            "",
		"ingress: [{ports: [{port: 80}, {port: 15008, protocol: UDP}]}, " + probes + "]": "ingress rules",
		"policyTypes: [Egress], egress: [{ports: [{port: 80}]}]":                         "egress rules",
		"policyTypes: [Egress], egress: [{ports: [{port: 53}]}]":                         "",
	} {
		var policy networkingv1.NetworkPolicy
		if err := yaml.UnmarshalStrict([]byte("{metadata: {name: p}, spec: {"+spec+"}}"), &policy); err != nil {
			t.Fatal(err)
		}
		policies := []*networkingv1.NetworkPolicy{&policy}
		breaks := append(PortBreaks(policies, &pod), ProbeBreaks(policies, &pod, podcapture.ProbePorts(&pod))...)
		if len(breaks) != min(len(want), 1) || !strings.Contains(strings.Join(breaks, ""), want) {
			t.Errorf("%s: got %q, want %q", spec, breaks, want)
		}
	}
}

func TestConnectionsThatPoliciesRefuse(t *testing.T) {
	end := func(namespace, app, address string) End {
		pod := &corev1.Pod{Spec: corev1.PodSpec{Containers: []corev1.Container{{Ports: []corev1.ContainerPort{{Name: "sql", ContainerPort: 5432}}}}}}
		pod.Namespace, pod.Name, pod.Labels = namespace, app, map[string]string{"app": app}
		return End{pod, map[string]string{"team": namespace}, netip.MustParseAddr(address)}
	}
	web, db := end("front", "web", "10.0.1.1"), end("back", "db", "10.0.2.1")
	for policy, want := range map[string]string{
		"other: ingress: []":                                                       "",
		"back: podSelector: {matchLabels: {app: cache}}":                           "",
		"back: ingress: []":                                                        "ingress",
		"back: ingress: [{from: [{podSelector: {}}]}]":                             "ingress",
		"back: ingress: [{from: [{namespaceSelector: {}}], ports: [{port: sql}]}]": "",
		"back: ingress: [{from: [{namespaceSelector: {}}], ports: [{port: 80}]}, {from: [{podSelector: {}}]}]":                 "ingress",
		"back: ingress: [{from: [{namespaceSelector: {matchLabels: {team: front}}, podSelector: {matchLabels: {app: web}}}]}]": "",
		"back: ingress: [{from: [{namespaceSelector: {matchLabels: {team: front}}, podSelector: {matchLabels: {app: ads}}}]}]": "ingress",
		"back: ingress: [{from: [{ipBlock: {cidr: 10.0.0.0/8, except: [10.0.2.0/24]}}]}]":                                      "",
		"back: policyTypes: [Egress]": "",
		"front: ingress: []":          "",
		"front: egress: [{to: [{ipBlock: {cidr: 10.0.0.0/8, except: [10.0.2.0/24]}}]}]":                                   "egress",
		"front: egress: [{ports: [{port: 5432, protocol: UDP}]}]":                                                         "egress",
		"front: egress: [{to: [{namespaceSelector: {matchLabels: {team: back}}}], ports: [{port: 5000, endPort: 6000}]}]": "",
	} {
		var p networkingv1.NetworkPolicy
		namespace, spec, _ := strings.Cut(policy, ": ")
		if err := yaml.UnmarshalStrict([]byte("{metadata: {name: p, namespace: "+namespace+"}, spec: {"+spec+"}}"), &p); err != nil {
			t.Fatal(err)
		}
		if got := Refusal([]*networkingv1.NetworkPolicy{&p}, web, db, 5432); (got == "") != (want == "") || !strings.Contains(got, want) {
			t.Errorf("%s: got %q, want %q", policy, got, want)
		}
	}
}

func TestWhichPortTheCNIMustSee(t *testing.T) {
	const none, alike, byPort, hbone = workload.PortRules_NO_POLICY, workload.PortRules_ALL_ALIKE, workload.PortRules_BY_PORT, workload.PortRules_HBONE_PORT
	for spec, want := range map[string][2]workload.PortRules{
		"podSelector: {matchLabels: {app: other}}":                                               {none, none},
		"policyTypes: [Ingress, Egress]":                                                         {alike, alike},
		"ingress: [{from: [{podSelector: {}}]}]":                                                 {alike, none},
		"ingress: [{ports: [{port: 81, protocol: UDP}]}]":                                        {alike, none},
		"ingress: [{ports: [{port: 81}]}]":                                                       {byPort, none},
		"ingress: [{ports: [{port: http}]}]":                                                     {byPort, none},
		"ingress: [{ports: [{port: 15000, endPort: 15010}]}]":                                    {byPort, none},
		"ingress: [{ports: [{port: 81}]}, {ports: [{port: 15008}]}]":                             {byPort, none},
		"ingress: [{from: [{podSelector: {}}]}, {ports: [{port: 15008}]}]":                       {byPort, none},
		"ingress: [{from: [{ipBlock: {cidr: 10.0.0.0/8}}], ports: [{port: 81}, {port: 15008}]}]": {byPort, none},
		"ingress: [{from: [{ipBlock: {cidr: 169.254.7.127/32}}]}, {ports: [{port: 15008}]}]":     {hbone, none},
		"ingress: [{ports: [{port: 15008}]}]":                                                    {hbone, none},
		"policyTypes: [Egress], egress: [{ports: [{port: 53}, {port: 15008}]}, {to: [{ipBlock: {cidr: 192.0.2.0/24}}], ports: [{port: 443}]}]": {none, hbone},
	} {
		var policy networkingv1.NetworkPolicy
		if err := yaml.UnmarshalStrict([]byte("{metadata: {name: p}, spec: {"+spec+"}}"), &policy); err != nil {
			t.Fatal(err)
		}
		if in, out := PortRules([]*networkingv1.NetworkPolicy{&policy}, &corev1.Pod{}); [2]workload.PortRules{in, out} != want {
			t.Errorf("%s: got %v and %v, want %v", spec, in, out, want)
		}
	}
}
