package suggest

import (
	"cmp"
	"maps"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/labels"
)

// preferredLabels come first in a selector, in this order.
var preferredLabels = []string{"app.kubernetes.io/name", "app", "app.kubernetes.io/component", "app.kubernetes.io/instance", "k8s-app", "name"}

// lasts reports whether a workload's next pod, or its next release, will have the same label.
func lasts(key, value string, workloads []string) bool {
	name := key[strings.LastIndexByte(key, '/')+1:]
	switch {
	case name == "job-name": // A CronJob's differs at each run.
		return slices.Contains(workloads, value)
	case strings.Contains(key, "istio.io/"):
		return false
	}
	changing := []string{"hash", "uid", "version", "revision", "generation", "chart", "pod-name", "index", "commit", "sha", "tag", "build"}
	return !slices.ContainsFunc(changing, func(suffix string) bool { return strings.HasSuffix(name, suffix) })
}

// selectorOf returns few lasting labels that all of some workloads' pods have, and that as few other pods as possible
// have. It is empty if there is no such label.
func selectorOf(workloads []string, own, others []*corev1.Pod) labels.Set {
	if len(own) == 0 {
		return nil
	}
	common := maps.Clone(own[0].Labels)
	maps.DeleteFunc(common, func(key, value string) bool {
		return !lasts(key, value, workloads) || slices.ContainsFunc(own, func(pod *corev1.Pod) bool { return !selects(labels.Set{key: value}, pod) })
	})
	rank := func(key string) uint { return uint(slices.Index(preferredLabels, key)) } // -1 comes last.
	selector := labels.Set{}
	for _, key := range slices.SortedFunc(maps.Keys(common), func(a, b string) int { return cmp.Or(cmp.Compare(rank(a), rank(b)), cmp.Compare(a, b)) }) {
		left := slices.DeleteFunc(slices.Clone(others), func(pod *corev1.Pod) bool { return !selects(labels.Set{key: common[key]}, pod) })
		if len(selector) == 0 || len(left) < len(others) {
			selector[key], others = common[key], left
		}
	}
	return selector
}

func selects(selector labels.Set, pod *corev1.Pod) bool {
	return labels.SelectorFromValidatedSet(selector).Matches(labels.Set(pod.Labels))
}
