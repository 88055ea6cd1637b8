package membership

import (
	"encoding/json"
	"errors"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

func objects(podMode, namespaceMode string) (*corev1.Pod, *corev1.Namespace) {
	mode := func(value string) map[string]string {
		if value == "" {
			return map[string]string{}
		}
		return map[string]string{ModeLabel: value}
	}
	return &corev1.Pod{ObjectMeta: metav1.ObjectMeta{Namespace: "shop", Name: "web", Labels: mode(podMode)}},
		&corev1.Namespace{ObjectMeta: metav1.ObjectMeta{Name: "shop", Labels: mode(namespaceMode)}}
}

func TestThePodsLabelOutranksItsNamespaces(t *testing.T) {
	for _, c := range []struct {
		pod, namespace   string
		plain, byDefault Reason
	}{
		{"ambient", "ambient", Selected, Selected},
		{"ambient", "", Selected, Selected},
		{"ambient", "none", Selected, Selected},
		{"none", "ambient", OptedOut, OptedOut},
		{"none", "", OptedOut, OptedOut},
		{"", "ambient", Selected, Selected},
		{"other", "ambient", Selected, Selected},
		{"", "none", OptedOut, OptedOut},
		{"", "", NotSelected, EnrolledByDefault},
		{"other", "other", NotSelected, EnrolledByDefault},
	} {
		for byDefault, want := range map[bool]Reason{false: c.plain, true: c.byDefault} {
			policy := Default()
			policy.EnrollByDefault = byDefault
			got := policy.Decide(objects(c.pod, c.namespace))
			if got.Reason != want || got.Member != (want == Selected || want == EnrolledByDefault) || got.Detail == "" {
				t.Errorf("pod %q, namespace %q, by default %v: got %+v, want %s", c.pod, c.namespace, byDefault, got, want)
			}
		}
	}
}

func TestSomePodsStayOutWhateverTheirLabels(t *testing.T) {
	for name, c := range map[string]struct {
		change func(*corev1.Pod)
		want   Reason
	}{
		"host network":      {func(p *corev1.Pod) { p.Spec.HostNetwork = true }, HostNetwork},
		"empty sidecar":     {func(p *corev1.Pod) { p.Annotations = map[string]string{SidecarAnnotation: ""} }, Sidecar},
		"excluded":          {func(p *corev1.Pod) { p.Namespace = "kube-system" }, ExcludedNamespace},
		"succeeded":         {func(p *corev1.Pod) { p.Status.Phase = corev1.PodSucceeded }, Finished},
		"failed":            {func(p *corev1.Pod) { p.Status.Phase = corev1.PodFailed }, Finished},
		"ztunnel":           {func(p *corev1.Pod) { p.Namespace, p.Labels["app"] = "istio-system", "ztunnel" }, NodeProxy},
		"ztunnel elsewhere": {func(p *corev1.Pod) { p.Labels["app"] = "ztunnel" }, Selected},
		"terminating":       {func(p *corev1.Pod) { p.DeletionTimestamp = &metav1.Time{} }, Selected},
	} {
		pod, namespace := objects("ambient", "ambient")
		c.change(pod)
		policy := Default()
		policy.ExcludeNamespaces = []string{"kube-system"}
		if got := policy.Decide(pod, namespace); got.Reason != c.want || got.Member != (c.want == Selected) {
			t.Errorf("%s: got %+v, want %s", name, got, c.want)
		}
	}
}

func TestARevisionServesOnlyItsOwnPods(t *testing.T) {
	for _, c := range []struct {
		agent, pod, namespace string
		want                  bool
	}{
		{"", "canary", "stable", true},
		{"default", "", "", true},
		{"default", "", "canary", false},
		{"canary", "", "", false},
		{"canary", "", "canary", true},
		{"canary", "canary", "stable", true},
		{"stable", "canary", "stable", false},
	} {
		pod, namespace := objects("", "ambient")
		pod.Labels[RevisionLabel], namespace.Labels[RevisionLabel] = c.pod, c.namespace
		policy := Default()
		policy.Revision = c.agent
		if got := policy.Decide(pod, namespace); got.Member != c.want {
			t.Errorf("%+v: got %+v", c, got)
		}
	}
}

func TestCustomSelectors(t *testing.T) {
	for text, want := range map[string]bool{
		`[]`:   false,
		`[{}]`: true,
		`[{namespaceSelector: {matchLabels: {team: a}}}]`:                                           true,
		`[{namespaceSelector: {matchLabels: {team: b}}}]`:                                           false,
		`[{namespaceSelector: {matchLabels: {team: a}}, podSelector: {matchLabels: {tier: db}}}]`:   false,
		`[{podSelector: {matchLabels: {tier: db}}}, {namespaceSelector: {matchLabels: {team: a}}}]`: true,
	} {
		selectors, err := ParseSelectors(text)
		if err != nil {
			t.Fatalf("%s: %v", text, err)
		}
		pod, namespace := objects("", "")
		namespace.Labels["team"] = "a"
		if got := (Policy{Selectors: selectors}).Decide(pod, namespace); got.Member != want {
			t.Errorf("%s: got %+v", text, got)
		}
	}
}

func TestBadSelectorsAreRefusedWithTheirCause(t *testing.T) {
	for text, want := range map[string]string{
		`[{podSelektor: {}}]`: "podSelektor",
		`podSelector: {}`:     "want a list",
		"- {}\n-\n":           "entry 2 is blank",
		`[{podSelector: {matchExpressions: [{key: a, operator: Near}]}}]`: "entry 1: podSelector",
		`[{}, {namespaceSelector: {matchLabels: {"a b": c}}}]`:            "entry 2: namespaceSelector",
	} {
		if _, err := ParseSelectors(text); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: got %v, want an error with %q", text, err, want)
		}
	}
}

func FuzzParseSelectors(f *testing.F) {
	for _, seed := range []string{defaultSelectors, "", "[{}]", "[null]", "- podSelector: 3"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, text string) {
		selectors, err := ParseSelectors(text)
		got := Policy{Selectors: selectors}.Decide(objects("ambient", "ambient"))
		if err != nil && got.Member {
			t.Fatal("refused selectors matched a pod")
		}
	})
}

func TestAPolicyDecidesAlikeAfterATripThroughJSON(t *testing.T) {
	custom, err := ParseSelectors("- podSelector:\n    matchLabels: {app: web}")
	if err != nil {
		t.Fatal(err)
	}
	for _, sent := range []Policy{
		{}, Default(), {Selectors: custom}, {EnrollByDefault: true, ExcludeNamespaces: []string{"vault"}, SystemNamespace: "shop"}, {Revision: "canary"},
	} {
		var received Policy
		text, err := json.Marshal(sent)
		if err := errors.Join(err, json.Unmarshal(text, &received)); err != nil {
			t.Fatal(err)
		}
		for _, meta := range []metav1.ObjectMeta{
			{Namespace: "vault"}, {Labels: map[string]string{"app": "web"}}, {Labels: map[string]string{ModeLabel: ModeAmbient}},
			{Namespace: "shop", Labels: map[string]string{"app": "ztunnel"}},
		} {
			pod, namespace := &corev1.Pod{ObjectMeta: meta}, &corev1.Namespace{}
			if got, want := received.Decide(pod, namespace), sent.Decide(pod, namespace); got != want {
				t.Errorf("%s: got %+v, want %+v", text, got, want)
			}
		}
	}
}

func TestClusterDNSIsEnrolledOnlyByName(t *testing.T) {
	policy := Default()
	policy.EnrollByDefault = true
	for _, label := range []string{"k8s-app=kube-dns", "k8s-app=coredns", "dns.operator.openshift.io/daemonset-dns=default"} {
		for mode, want := range map[string]Reason{"": NotSelected, ModeAmbient: Selected} {
			pod, namespace := objects(mode, "")
			key, value, _ := strings.Cut(label, "=")
			pod.Labels[key] = value
			if got := policy.Decide(pod, namespace); !got.Member {
				t.Errorf("an application's own name server with %s: got %+v", label, got)
			}
			pod.Spec.DNSPolicy = corev1.DNSDefault
			if got := policy.Decide(pod, namespace); got.Reason != want {
				t.Errorf("%s with the mode %q: got %+v, want %s", label, mode, got, want)
			}
		}
	}
}

func TestOnlyTheNamespaceCanExemptAPodWhereOptOutsAreForbidden(t *testing.T) {
	for label, exempt := range map[string]bool{
		"": false, "istio.io/use-waypoint=way": true, ExemptLabelPrefix + "way=allow": true,
		"istio.io/use-waypoint=other": false, ExemptLabelPrefix + "other=allow": false, ExemptLabelPrefix + "way=forbid": false,
	} {
		pod, namespace := objects(ModeNone, ModeAmbient)
		pod.Spec.ServiceAccountName, pod.Labels["gateway.istio.io/managed"] = "way", "istio.io-mesh-controller"
		key, value, _ := strings.Cut(label, "=")
		namespace.Labels[ExclusionsLabel], namespace.Labels[key] = ExclusionsForbid, value
		if got := Default().Decide(pod, namespace); got.Member == exempt || got.ExclusionsForbidden == exempt || (got.OptOut == "") != exempt {
			t.Errorf("with the label %q: %+v", label, got)
		}
	}
}
