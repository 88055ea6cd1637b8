package manifests

import (
	"encoding/json"
	"maps"
	"slices"
	"strconv"
	"strings"

	"go.yaml.in/yaml/v3"

	"github.com/ambientd/ambientd/internal/kube/resource"
)

// applying is how kubectl and the controllers would take a manifest.
type applying struct {
	// namespace is that of objects that name none.
	namespace string
	// paths are directories and files. An object replaces an earlier one of its name.
	paths []string
}

// LoadApplied reads manifest directories and files as a cluster would hold them
// after "kubectl apply -n namespace". A StatefulSet has its pods, such as "db-0". Each Deployment,
// DaemonSet, ReplicaSet, ReplicationController, Job and CronJob stands for one pod, such as "web-deployment".
func LoadApplied(namespace string, paths ...string) (Snapshot, error) {
	return load(manifestFiles{applying: &applying{namespace, paths}})
}

func bearsOnTraffic(r *resource.Type) bool {
	return r.Custom || slices.Contains([]*resource.Type{
		resource.Pods.Type, resource.Namespaces.Type, resource.Nodes.Type, resource.Services.Type, resource.EndpointSlices.Type, resource.NetworkPolicies.Type,
	}, r)
}

// templatePath says where a controller keeps its pod template, or is nil for another kind.
func templatePath(apiVersion, kind string) []string {
	group, _, _ := strings.Cut(apiVersion, "/")
	switch group + "/" + kind {
	case "apps/Deployment", "apps/StatefulSet", "apps/DaemonSet", "apps/ReplicaSet", "v1/ReplicationController", "batch/Job", "argoproj.io/Rollout":
		return []string{"spec", "template"}
	case "batch/CronJob":
		return []string{"spec", "jobTemplate", "spec", "template"}
	}
	return nil
}

// addController adds the pod that a controller would make.
func (p *manifestParser) addController(apiVersion, kind string, controller map[string]any, n *yaml.Node) error {
	meta, _ := controller["metadata"].(map[string]any)
	name, _ := meta["name"].(string)
	template, at := controller, n
	for _, step := range templatePath(apiVersion, kind) {
		template, _ = template[step].(map[string]any)
		at = descend(at, step)
	}
	switch {
	case name == "" && meta["generateName"] != nil, template == nil && kind == "Rollout":
		return nil // Nobody can name the first, and the second borrows a Deployment's template.
	case name == "":
		return p.errorf(n.Line, "%s: metadata.name is missing", kind)
	case template == nil:
		return p.errorf(n.Line, "%s %s: %s is missing", kind, name, strings.Join(templatePath(apiVersion, kind), "."))
	}
	data, _ := json.Marshal(controller) // It was read as JSON's types.
	pods := podsOf(kind, name, data)
	if p.values.room -= (len(pods) - 1) * len(data); p.values.room < 0 {
		return p.errorf(n.Line, "%s %s: its replicas make the file over %d times as large", kind, name, maxExpansion)
	}
	for podName, added := range pods {
		podMeta, labels := map[string]any{}, map[string]any{}
		if own, ok := template["metadata"].(map[string]any); ok {
			maps.Copy(podMeta, own)
		}
		if own, ok := podMeta["labels"].(map[string]any); ok || podMeta["labels"] == nil {
			maps.Copy(labels, own)
			for key, value := range added {
				labels[key] = value
			}
			podMeta["labels"] = labels
		}
		podMeta["namespace"], podMeta["name"], podMeta["generateName"] = meta["namespace"], podName, name+"-"
		podMeta["ownerReferences"] = []any{map[string]any{"apiVersion": apiVersion, "kind": kind, "name": name, "controller": true}}
		pod := maps.Clone(template)
		pod["apiVersion"], pod["kind"], pod["metadata"] = "v1", "Pod", podMeta
		if err := p.addObject(resource.Pods.Type, pod, at); err != nil {
			return err
		}
	}
	return nil
}

// maxReplicas is how many of a StatefulSet's pods are made.
const maxReplicas = 32

// podsOf returns the names of a controller's pods, each with the labels that the controller adds and that can be foreseen.
func podsOf(kind, name string, controller []byte) map[string]map[string]string {
	switch kind {
	case "StatefulSet":
		var set struct {
			Spec struct {
				Replicas int
				Ordinals struct{ Start int }
			}
		}
		_ = json.Unmarshal(controller, &set) // A count that is no number is taken as none.
		pods := map[string]map[string]string{}
		for i := range min(max(set.Spec.Replicas, 1), maxReplicas) {
			index := strconv.Itoa(max(set.Spec.Ordinals.Start, 0) + i)
			pods[name+"-"+index] = map[string]string{"statefulset.kubernetes.io/pod-name": name + "-" + index, "apps.kubernetes.io/pod-index": index}
		}
		return pods
	case "Job":
		return map[string]map[string]string{name + "-job": {"job-name": name, "batch.kubernetes.io/job-name": name}}
	}
	return map[string]map[string]string{name + "-" + strings.ToLower(kind): nil}
}
