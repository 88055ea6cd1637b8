//go:build e2e

package interop

import (
	"encoding/json"
	"fmt"
	"io"
	"net"
	"slices"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/ambientd/ambientd/e2e/lab"
	"github.com/ambientd/ambientd/e2e/sandbox/harness"
	"github.com/ambientd/ambientd/e2e/sandbox/scenario"
	"github.com/ambientd/ambientd/internal/sandbox"
	"github.com/ambientd/ambientd/internal/testkit/expect"
)

const system = "istio-system"

var nodes = []string{scenario.ClientNode, scenario.ServerNode, scenario.TunedNode}

func TestMain(m *testing.M) { harness.Main(m) }

func TestScenariosUnderIstiod(t *testing.T) { runScenarios(t, scenario.Istiod) }

func TestScenariosUnderIstiodAndIstioCNI(t *testing.T) {
	lab.Peer(t, "ISTIO_CNI_DIR")
	runScenarios(t, scenario.Istiod|scenario.IstioCNI)
}

// bed is a sandbox and the cluster that Istio's parts read.
type bed struct {
	*lab.Cluster
	mesh *harness.Mesh
	api  *mirror
	// agents are istio-cni's, by node. With none, the sandbox's own enrol the pods.
	agents map[string]*istioCNI
}

func runScenarios(t *testing.T, peers scenario.Peers) {
	program, charts := lab.Peer(t, "ISTIOD_BIN"), lab.Peer(t, "ISTIO_CHARTS_DIR")
	ctx := t.Context()
	b := &bed{Cluster: lab.New(t, lab.Options{APIOnly: true})}
	expect.NoError(t, b.InstallIstioCRDs(ctx, charts))
	expect.NoError(t, b.DefineGateways(ctx))
	expect.NoError(t, b.EnsureNamespace(ctx, system, "ztunnel"))
	b.api = newMirror(t, b.Cluster)

	options := harness.Options{Manifests: scenario.Manifests()}
	if peers&scenario.IstioCNI != 0 {
		options.Agent.Args = []string{"--selectors", "[{podSelector: {matchLabels: {matches: nothing}}}]"}
	}
	b.mesh = harness.Up(t, options)
	expect.NoError(t, b.mesh.Stop(ctx, sandbox.Proxy, ""))
	expect.NoError(t, b.mesh.Stop(ctx, sandbox.Control, ""))
	b.mesh.Ctl("sandbox", "exec", "control", "--", "ip", "address", "add", lab.FabricIP, "dev", "lo")
	b.forward(t, 6443)
	b.forward(t, 15012)

	// With everything but the pods' states there first, istiod starts complete.
	pods := b.api.replace(t, "mesh.yaml", options.Manifests)
	root, cacerts := scenario.NewRoot(t)
	istiod, err := b.StartIstiod(ctx, program, "ROOT_CA_DIR="+cacerts, "REVISION=default", "AMBIENT_ENABLE_DRY_RUN_AUTHORIZATION_POLICY=true")
	expect.NoError(t, err)
	t.Cleanup(istiod.Stop)
	controlEnv := func(t *testing.T, name string) []string {
		namespace, name, _ := strings.Cut(name, "/")
		pod, err := b.Client.CoreV1().Pods(namespace).Get(ctx, name, metav1.GetOptions{})
		expect.NoError(t, err)
		token, err := b.PodToken(ctx, pod, "istio-ca")
		expect.NoError(t, err)
		return scenario.ControlEnv(lab.IstiodTLS, root, token)
	}

	if peers&scenario.IstioCNI != 0 {
		b.agents = startIstioCNI(t, b)
	}
	for _, node := range nodes {
		_, err := b.Client.CoreV1().Pods(system).Create(ctx, &corev1.Pod{
			ObjectMeta: metav1.ObjectMeta{Name: "proxy-" + node},
			Spec:       corev1.PodSpec{NodeName: node, ServiceAccountName: "ztunnel", Containers: []corev1.Container{{Name: "proxy", Image: "none"}}},
		}, metav1.CreateOptions{})
		expect.NoError(t, err)
		env := controlEnv(t, system+"/proxy-"+node)
		if node == scenario.TunedNode {
			env = append(env, scenario.TunedEnv()...)
		}
		if agent := b.agents[node]; agent != nil {
			env = append(env, "INPOD_UDS="+agent.proxySocket())
		}
		b.mesh.Restart(sandbox.Proxy, sandbox.RestartOptions{Node: node, Program: &sandbox.Program{Env: env}})
	}
	b.start(t, pods)

	scenario.Run(t, scenario.Mesh{Mesh: b.mesh, Peers: peers, Root: root, ControlEnv: controlEnv, Replace: b.replace})
}

// forward joins a port of the sandbox's hub to the same one beside the API server.
func (b *bed) forward(t *testing.T, port uint16) {
	b.mesh.Serve("control", port, func(near *net.TCPConn) {
		far, err := b.DialContext(t.Context(), "tcp", fmt.Sprintf("%s:%d", lab.FabricIP, port))
		if err != nil {
			return
		}
		go func() {
			defer far.Close()
			_, _ = io.Copy(far, near)
		}()
		_, _ = io.Copy(near, far)
	})
}

func (b *bed) replace(t *testing.T, file, manifests string) {
	m, old := b.mesh.For(t), b.api.pods(file)
	pods := b.api.replace(t, file, manifests)
	m.Write(file, manifests)
	m.Eventually("the sandbox's pods", func() error {
		info := m.Info()
		for _, pod := range slices.Concat(old, pods) {
			if got, found := info.Pod(podName(pod)); found != slices.Contains(pods, pod) || got.Waiting != "" {
				return fmt.Errorf("%s is there: %t: %s", podName(pod), found, got.Waiting)
			}
		}
		return nil
	})
	b.start(t, pods)
}

// start does a kubelet's part for pods whose namespaces the sandbox has made, and
// waits until every proxy knows them.
func (b *bed) start(t *testing.T, pods []*corev1.Pod) {
	for _, pod := range pods {
		if agent := b.agents[pod.Spec.NodeName]; agent != nil && ambient(pod) {
			agent.add(t, b.mesh.For(t), pod)
		}
		b.api.setRunning(t, pod, ambient(pod) && b.agents == nil)
	}
	for _, node := range nodes {
		expect.Soon(t, "the proxy of "+node, func() error {
			var dump struct {
				Workloads []struct{ UID, Protocol string }
			}
			expect.NoError(t, json.Unmarshal([]byte(b.mesh.For(t).Get("proxy/"+node, sandbox.ProxyAdminURL+"/config_dump")), &dump))
			protocols := map[string]string{}
			for _, w := range dump.Workloads {
				protocols[w.UID] = w.Protocol
			}
			for _, pod := range pods {
				if got := protocols["Kubernetes//Pod/"+podName(pod)]; got == "" || ambient(pod) && got != "HBONE" {
					return fmt.Errorf("%s has the protocol %q", podName(pod), got)
				}
			}
			return nil
		})
	}
}

func podName(pod *corev1.Pod) string { return pod.Namespace + "/" + pod.Name }
func ambient(pod *corev1.Pod) bool   { return pod.Labels["istio.io/dataplane-mode"] == "ambient" }
