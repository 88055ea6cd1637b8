package manifests

import (
	"maps"
	"slices"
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
// after "kubectl apply -n namespace". Each Deployment, StatefulSet, DaemonSet,
// ReplicaSet, ReplicationController, Job and CronJob stands for one pod, such as "web-deployment".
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
	podMeta := map[string]any{}
	if own, ok := template["metadata"].(map[string]any); ok {
		maps.Copy(podMeta, own)
	}
	podMeta["namespace"], podMeta["name"], podMeta["generateName"] = meta["namespace"], name+"-"+strings.ToLower(kind), name+"-"
	podMeta["ownerReferences"] = []any{map[string]any{"apiVersion": apiVersion, "kind": kind, "name": name, "controller": true}}
	pod := maps.Clone(template)
	pod["apiVersion"], pod["kind"], pod["metadata"] = "v1", "Pod", podMeta
	return p.addObject(resource.Pods.Type, pod, at)
}
