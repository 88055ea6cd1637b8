//go:build e2e

package interop

import (
	"encoding/json"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"github.com/ambientd/ambientd/e2e/lab"
	"github.com/ambientd/ambientd/e2e/sandbox/harness"
	"github.com/ambientd/ambientd/internal/sandbox"
	"github.com/ambientd/ambientd/internal/testkit/expect"
)

// container runs install-cni in a root of its own, since it has fixed paths under
// /host and /var/run. It can write only to that root and to the directory $1.
const container = `
mkdir "$1/root"; mount -t tmpfs tmpfs "$1/root"; cd "$1/root"
mkdir -p istio host/proc host/opt/cni/bin opt/cni/bin run tmp var/run/secrets/kubernetes.io/serviceaccount ".$1"
for dir in bin sbin lib lib64 usr etc dev proc; do
	if [ -L /$dir ]; then cp -P /$dir .; elif [ -d /$dir ]; then mkdir $dir; mount --rbind /$dir $dir; fi
done
mount -o remount,bind,ro usr; mount -o remount,bind,ro etc
mount --bind /proc host/proc; mount --bind -o ro "$2" istio; mount --bind "$1" ".$1"
cp "$1/token" "$1/ca.crt" var/run/secrets/kubernetes.io/serviceaccount
exec chroot . /istio/install-cni --ctrlz_port 0
`

// istioCNI is Istio's agent on one node of the sandbox.
type istioCNI struct {
	node, dir string
	// plugin is the entry that it has added to the node's CNI configuration.
	plugin map[string]any
}

func (a *istioCNI) proxySocket() string { return filepath.Join(a.dir, "ztunnel.sock") }

func startIstioCNI(t *testing.T, b *bed) map[string]*istioCNI {
	ctx := t.Context()
	expect.NoError(t, b.EnsureNamespace(ctx, system, "istio-cni"))
	_, err := b.Kubectl(ctx, "create", "clusterrolebinding", "istio-cni", "--clusterrole=cluster-admin", "--serviceaccount="+system+":istio-cni")
	expect.NoError(t, err)
	token, err := b.Kubectl(ctx, "create", "token", "istio-cni", "-n", system)
	expect.NoError(t, err)

	agents := map[string]*istioCNI{}
	for _, node := range nodes {
		// The lab outlasts the proxies, which put a lost socket back.
		dir := filepath.Join(b.Dir, "istio-cni-"+node)
		expect.NoError(t, os.Mkdir(dir, 0o700))
		a := &istioCNI{node: node, dir: dir}
		agents[node] = a
		expect.NoError(t, errors.Join(
			os.Mkdir(filepath.Join(dir, "net.d"), 0o700),
			os.WriteFile(a.conflist(), []byte(`{"cniVersion": "1.0.0", "name": "sandbox", "plugins": [{"type": "ptp"}]}`), 0o600),
			os.WriteFile(filepath.Join(dir, "token"), []byte(token), 0o600),
			os.WriteFile(filepath.Join(dir, "ca.crt"), b.Config.CAData, 0o600),
		))
		log, err := os.Create(filepath.Join(b.mesh.Sandbox.StateDir(), "logs", "istio-cni-"+node+".log"))
		expect.NoError(t, err)
		agent, err := b.mesh.Sandbox.Start(ctx, "node/"+node, sandbox.Command{
			Args: []string{"unshare", "--mount", "sh", "-ec", container, "sh", dir, lab.Peer(t, "ISTIO_CNI_DIR")}, Stdout: log, Stderr: log,
			Env: []string{
				"KUBECONFIG=", "HTTPS_PROXY=", "https_proxy=", "KUBERNETES_SERVICE_HOST=" + lab.FabricIP, "KUBERNETES_SERVICE_PORT=6443",
				"NODE_NAME=" + node, "POD_NAMESPACE=" + system, "SYSTEM_NAMESPACE=" + system, "REPAIR_ENABLED=false",
				"CNI_AGENT_RUN_DIR=" + dir, "MOUNTED_CNI_NET_DIR=" + filepath.Dir(a.conflist()), "ZTUNNEL_UDS_ADDRESS=" + a.proxySocket(),
				"AMBIENT_ENABLED=true", "AMBIENT_DNS_CAPTURE=true", "AMBIENT_IPV6=true",
				"AMBIENT_ENABLEMENT_SELECTOR=[{podSelector: {matchLabels: {istio.io/dataplane-mode: ambient}}}]",
			},
		})
		expect.NoError(t, errors.Join(err, log.Close()))
		t.Cleanup(func() { _, _ = agent.Wait() })
	}
	for _, a := range agents {
		expect.Soon(t, "istio-cni on "+a.node, func() error {
			var list struct{ Plugins []map[string]any }
			text, err := os.ReadFile(a.conflist())
			if err := errors.Join(err, json.Unmarshal(text, &list)); err != nil || len(list.Plugins) < 2 {
				return errors.Join(err, errors.New("it has not installed its plugin"))
			}
			a.plugin = list.Plugins[1]
			return nil
		})
	}
	return agents
}

func (a *istioCNI) conflist() string { return filepath.Join(a.dir, "net.d", "10-sandbox.conflist") }

// add calls istio-cni's plugin as a container runtime does.
func (a *istioCNI) add(t *testing.T, m *harness.Mesh, pod *corev1.Pod) {
	// A process names the pod's namespace to the plugin and the agent.
	pidReader, pidWriter, err := os.Pipe()
	expect.NoError(t, err)
	defer pidReader.Close()
	pause, err := m.Sandbox.Start(t.Context(), podName(pod), sandbox.Command{Args: []string{"sh", "-c", "echo $$; exec sleep infinity"}, Stdout: pidWriter})
	expect.NoError(t, errors.Join(err, pidWriter.Close()))
	t.Cleanup(func() { _, _ = pause.Wait() })
	var pid int
	_, err = fmt.Fscanln(pidReader, &pid)
	expect.NoError(t, err)

	var ips []map[string]string
	for _, ip := range m.Pod(podName(pod)).IPs {
		ips = append(ips, map[string]string{"address": netip.PrefixFrom(ip, ip.BitLen()).String()})
	}
	a.plugin["cniVersion"], a.plugin["name"], a.plugin["prevResult"] = "1.0.0", "sandbox", map[string]any{"cniVersion": "1.0.0", "ips": ips}
	config, output := filepath.Join(a.dir, "add.json"), filepath.Join(a.dir, "add.out")
	expect.NoError(t, os.WriteFile(config, marshal(t, a.plugin), 0o600))

	expect.Soon(t, "the CNI ADD of "+podName(pod), func() error {
		plugin, err := m.Sandbox.Start(t.Context(), "node/"+a.node, sandbox.Command{
			Args: []string{"sh", "-c", `exec "$1" <"$2" >"$3" 2>&1`, "sh", filepath.Join(lab.Peer(t, "ISTIO_CNI_DIR"), "istio-cni"), config, output},
			Env: []string{
				"HTTPS_PROXY=", "https_proxy=",
				"CNI_COMMAND=ADD", "CNI_CONTAINERID=" + string(pod.UID), fmt.Sprintf("CNI_NETNS=/proc/%d/ns/net", pid), "CNI_IFNAME=eth0", "CNI_PATH=" + a.dir,
				fmt.Sprintf("CNI_ARGS=IgnoreUnknown=1;K8S_POD_NAMESPACE=%s;K8S_POD_NAME=%s;K8S_POD_UID=%s", pod.Namespace, pod.Name, pod.UID),
			},
		})
		expect.NoError(t, err)
		if status, err := plugin.Wait(); status != 0 || err != nil {
			text, _ := os.ReadFile(output)
			return errors.Join(err, fmt.Errorf("status %d: %s", status, text))
		}
		return nil
	})
}
