package survey

import (
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	networkingv1 "k8s.io/api/networking/v1"
	"sigs.k8s.io/yaml"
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
		if err := yaml.UnmarshalStrict([]byte("spec: {"+spec+"}"), &policy); err != nil {
			t.Fatal(err)
		}
		breaks := Blocked(&pod, []*networkingv1.NetworkPolicy{&policy})
		if len(breaks) != min(len(want), 1) || !strings.Contains(strings.Join(breaks, ""), want) {
			t.Errorf("%s: got %q, want %q", spec, breaks, want)
		}
	}
}
