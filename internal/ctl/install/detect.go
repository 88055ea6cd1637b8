package install

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"

	"github.com/ambientd/ambientd/internal/ctl/health"
	"github.com/ambientd/ambientd/internal/ctl/live"
	"github.com/ambientd/ambientd/internal/kube"
	"github.com/ambientd/ambientd/internal/kube/resource"
)

// Choose adds a preset and a revision to the values, unless they are empty and nil.
// For an install it sets Defaults from the cluster. A preset settles any doubt about those.
func (r *Request) Choose(ctx context.Context, mesh *live.Mesh, preset string, revision *string) error {
	if preset != "" {
		r.SetString = append(r.SetString, "preset="+preset)
	}
	if revision != nil {
		r.SetString = append(r.SetString, "revision="+*revision)
	}
	if r.Action != Install {
		return nil
	}
	nodes, err := kube.List(ctx, mesh.Cluster, resource.Nodes, resource.Filter{})
	if err != nil {
		return fmt.Errorf("listing the nodes: %w", err)
	}
	parts, err := mesh.Parts(ctx)
	if err != nil {
		return err
	}
	r.Defaults, err = Detect(nodes, parts, *cmp.Or(revision, new("")))
	if preset != "" {
		return nil
	}
	for _, node := range nodes {
		if why := health.Unfit(node); why != "" {
			return fmt.Errorf("%s: to install on other nodes, give --preset, agent.nodeSelector and proxy.nodeSelector", why)
		}
	}
	return err
}

// Platform returns the chart's platform for a cluster's nodes.
func Platform(nodes []*corev1.Node) string {
	// k3s has directories of its own only for its built-in flannel. Its servers list their arguments.
	if slices.ContainsFunc(nodes, func(node *corev1.Node) bool {
		return strings.Contains(node.Annotations["k3s.io/node-args"], `"--flannel-backend","none"`)
	}) {
		return "default"
	}
	for _, node := range nodes {
		has := func(label string) bool { _, ok := node.Labels[label]; return ok }
		kubelet := node.Status.NodeInfo.KubeletVersion
		switch {
		case has("node.openshift.io/os_id"):
			return "openshift"
		case has("cloud.google.com/gke-nodepool") || strings.Contains(kubelet, "-gke."):
			return "gke"
		case has("microk8s.io/cluster"):
			return "microk8s"
		case has("minikube.k8s.io/name") && strings.HasPrefix(node.Status.NodeInfo.ContainerRuntimeVersion, "docker:"):
			// Only Docker keeps namespaces elsewhere.
			return "minikube"
		case strings.Contains(kubelet, "+k3s") && strings.HasPrefix(node.Name, "k3d-"):
			return "k3d"
		case strings.Contains(kubelet, "+k3s"):
			return "k3s"
		}
	}
	return "default"
}

// Detect returns the values, as KEY=VALUE, that suit a cluster's nodes and the
// parts of Istio in it. revision chooses among several istiods.
func Detect(nodes []*corev1.Node, parts live.Parts, revision string) ([]string, error) {
	values := []string{"platform=" + Platform(nodes)}
	istio := func(in live.Instance) bool { return in.Istio }
	var revisions []string
	for _, control := range parts.Controls {
		if !control.Istio {
			continue
		}
		found := cmp.Or(control.Pod.Labels["istio.io/rev"], "default")
		if found != cmp.Or(revision, "default") {
			revisions = append(revisions, found)
			continue
		}
		preset := "dataplane"
		if slices.ContainsFunc(parts.Proxies, istio) {
			preset = "agent"
		}
		return append(values, "preset="+preset, "istioNamespace="+control.Namespace), nil
	}
	switch {
	case len(revisions) > 0:
		slices.Sort(revisions)
		return values, fmt.Errorf("no istiod has the revision %q: pass --revision with one of %s, or choose with --preset",
			cmp.Or(revision, "default"), strings.Join(slices.Compact(revisions), ", "))
	case slices.ContainsFunc(parts.Proxies, istio):
		return values, errors.New("ztunnel runs here and istiod does not: choose the parts with --preset")
	}
	return append(values, "preset=full"), nil
}
