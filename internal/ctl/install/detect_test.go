package install

import (
	"fmt"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"github.com/ambientd/ambientd/internal/ctl/live"
)

func TestPlatformFollowsTheNodes(t *testing.T) {
	for _, c := range []struct{ name, label, kubelet, runtime, want string }{
		{"a", "a", "v1.34.0", "", "default"},
		{"a", "a", "v1.34.0-gke.1", "", "gke"},
		{"a", "a", "v1.34.0+k3s1", "", "k3s"},
		{"k3d-a", "a", "v1.34.0+k3s1", "", "k3d"},
		{"a", "node.openshift.io/os_id", "", "", "openshift"},
		{"a", "microk8s.io/cluster", "", "", "microk8s"},
		{"a", "minikube.k8s.io/name", "", "docker://28", "minikube"},
		{"a", "minikube.k8s.io/name", "", "containerd://2", "default"},
	} {
		node := &corev1.Node{}
		node.Name, node.Labels = c.name, map[string]string{c.label: ""}
		node.Status.NodeInfo = corev1.NodeSystemInfo{KubeletVersion: c.kubelet, ContainerRuntimeVersion: c.runtime}
		if got := Platform([]*corev1.Node{node}); got != c.want {
			t.Errorf("%+v gave %s", c, got)
		}
	}
}

func TestPresetLeavesIstiosPartsTheirWork(t *testing.T) {
	istio := func(revision string) []live.Instance {
		pod := &corev1.Pod{}
		pod.Labels = map[string]string{"istio.io/rev": revision}
		return []live.Instance{{Istio: true, Namespace: "theirs", Pod: pod}}
	}
	for _, c := range []struct {
		parts          live.Parts
		revision, want string
	}{
		{live.Parts{}, "", "preset=full"},
		{live.Parts{Controls: istio("")}, "", "preset=dataplane istioNamespace=theirs"},
		{live.Parts{Controls: istio("default"), Proxies: istio("")}, "", "preset=agent"},
		{live.Parts{Controls: istio("canary")}, "canary", "preset=dataplane"},
		{live.Parts{Controls: istio("canary")}, "", "--revision with one of canary"},
		{live.Parts{Proxies: istio("")}, "", "istiod does not"},
	} {
		if got := fmt.Sprint(Detect(nil, c.parts, c.revision)); !strings.Contains(got, c.want) {
			t.Errorf("got %s, want %s", got, c.want)
		}
	}
}

func TestK3sWithAnotherCNIHasTheUsualDirectories(t *testing.T) {
	for backend, want := range map[string]string{"none": "default", "wireguard-native": "k3s"} {
		var nodes []*corev1.Node
		for _, args := range []string{`["agent"]`, `["server","--flannel-backend","` + backend + `","--disable-network-policy"]`} {
			node := &corev1.Node{}
			node.Annotations, node.Status.NodeInfo.KubeletVersion = map[string]string{"k3s.io/node-args": args}, "v1.34.0+k3s1"
			nodes = append(nodes, node)
		}
		if got := Platform(nodes); got != want {
			t.Errorf("the backend %s gave %s", backend, got)
		}
	}
}
