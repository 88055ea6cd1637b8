//go:build e2e

package monitoring_test

import (
	"cmp"
	"encoding/json"
	"net/netip"
	"os/exec"
	"regexp"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	k8slabels "k8s.io/apimachinery/pkg/labels"
	"sigs.k8s.io/yaml"

	"github.com/ambientd/ambientd/internal/testkit/expect"
)

// A rule leaves out "for", which would make the test wait for an hour.
type rule struct {
	Alert       string `json:"alert"`
	Expr        string `json:"expr"`
	Labels      labels `json:"labels"`
	Annotations labels `json:"annotations"`
}

type panelQuery struct{ Expr, LegendFormat string }

type target struct {
	part, path string
	port       int32
	labels     labels
}

// An object has the fields that matter here, of whichever kind has them.
type object struct {
	Kind string
	Data map[string]string
	Spec struct {
		Template corev1.PodTemplateSpec
		Groups   []struct{ Rules []rule }

		Selector            struct{ MatchLabels labels }
		PodTargetLabels     []string
		PodMetricsEndpoints []struct {
			Port, Path  string
			Relabelings []relabeling
		}
	}
}

func renderChart(t *testing.T) (targets []target, rules []rule, queries []panelQuery) {
	output, err := exec.Command("helm", "template", "ambientd", "../../charts/ambientd", "--no-hooks",
		"--set", "monitoring.podMonitor=true,monitoring.alerts=true,monitoring.dashboard=true").Output()
	expect.NoError(t, err)
	var monitor object
	var pods []corev1.PodTemplateSpec
	var dashboard struct {
		Panels []struct{ Targets []panelQuery }
	}
	for document := range strings.SplitSeq(string(output), "\n---\n") {
		var o object
		expect.NoError(t, yaml.Unmarshal([]byte(document), &o))
		switch o.Kind {
		case "PodMonitor":
			monitor = o
		case "DaemonSet", "Deployment":
			pods = append(pods, o.Spec.Template)
		case "PrometheusRule":
			for _, group := range o.Spec.Groups {
				rules = append(rules, group.Rules...)
			}
		case "ConfigMap":
			if text, ok := o.Data["ambientd.json"]; ok {
				expect.NoError(t, json.Unmarshal([]byte(text), &dashboard))
			}
		}
	}
	for _, panel := range dashboard.Panels {
		queries = append(queries, panel.Targets...)
	}
	for _, pod := range pods {
		targets = append(targets, discover(monitor, pod)...)
	}
	if len(targets) != 3 || len(rules) == 0 || len(queries) == 0 {
		t.Fatalf("got the targets %+v, %d rules and %d panels; want one target for each part", targets, len(rules), len(queries))
	}
	return targets, rules, queries
}

type relabeling struct {
	Action, Regex, TargetLabel, Replacement string
	SourceLabels                            []string
}

// relabel returns the address that Prometheus would scrape, or "" if the rules drop the target.
func relabel(target labels, rules []relabeling) string {
	for _, rule := range rules {
		pattern, value := regexp.MustCompile("^(?:"+rule.Regex+")$"), target[rule.SourceLabels[0]]
		switch matches := pattern.MatchString(value); {
		case rule.Action == "keep" && !matches:
			return ""
		case rule.Action == "replace" && matches:
			target[rule.TargetLabel] = pattern.ReplaceAllString(value, rule.Replacement)
		}
	}
	return target["__address__"]
}

// discover finds a pod's targets as the Prometheus Operator does.
func discover(monitor object, pod corev1.PodTemplateSpec) (targets []target) {
	if !k8slabels.SelectorFromSet(monitor.Spec.Selector.MatchLabels).Matches(k8slabels.Set(pod.Labels)) {
		return nil
	}
	part := pod.Labels["app.kubernetes.io/component"]
	targetLabels := labels{"pod": "ambientd-" + part, "namespace": "istio-system"}
	for _, name := range monitor.Spec.PodTargetLabels {
		targetLabels[regexp.MustCompile(`\W`).ReplaceAllString(name, "_")] = pod.Labels[name]
	}
	for _, endpoint := range monitor.Spec.PodMetricsEndpoints {
		if endpoint.Port == "" {
			address := func(ip string) string {
				return relabel(labels{"__meta_kubernetes_pod_label_app_kubernetes_io_component": part, "__meta_kubernetes_pod_ip": ip}, endpoint.Relabelings)
			}
			v4, err4 := netip.ParseAddrPort(address("10.0.0.1"))
			v6, err6 := netip.ParseAddrPort(address("fd00::1"))
			if err4 == nil && err6 == nil && v4.Port() == v6.Port() {
				targets = append(targets, target{part, cmp.Or(endpoint.Path, "/metrics"), int32(v4.Port()), targetLabels})
			}
		}
		for _, port := range pod.Spec.Containers[0].Ports {
			if port.Name == endpoint.Port {
				targets = append(targets, target{part, cmp.Or(endpoint.Path, "/metrics"), port.ContainerPort, targetLabels})
			}
		}
	}
	return targets
}
