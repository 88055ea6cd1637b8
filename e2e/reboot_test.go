//go:build e2e

package e2e

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/ambientd/ambientd/e2e/lab"
)

// newRebootApp adds three pods to the second node that call the server whenever they start.
func newRebootApp(t *testing.T) (a *app, callers []*corev1.Pod) {
	t.Helper()
	c := useLab(t)
	c.installFull()
	a = c.newMeshApp()
	for i := range 3 {
		a.create(fmt.Sprint("caller-", i), a.node2, "serve", address(a.server))
	}
	for i := range 3 {
		callers = append(callers, a.awaitPod(fmt.Sprint("caller-", i)))
	}
	a.awaitEnrolled(true)
	return a, callers
}

// awaitRestarted waits until each pod, still the same object, is ready in a new container.
func (a *app) awaitRestarted(pods []*corev1.Pod) {
	a.t.Helper()
	for i, old := range pods {
		a.await(old.Name+" to restart", func() error {
			pods[i] = a.awaitPod(old.Name)
			if pods[i].Status.ContainerStatuses[0].ContainerID == old.Status.ContainerStatuses[0].ContainerID {
				return errors.New("its status is from before the reboot")
			}
			return nil
		})
		if pods[i].UID != old.UID {
			a.fatalf("%s was re-created", old.Name)
		}
	}
}

func TestRebootOpensNoGap(t *testing.T) {
	a, callers := newRebootApp(t)
	stopSniff := a.sniff()
	a.must(a.PowerOff(a.ctx, a.node2))
	// The primary CNI writes its configuration again, as many do at boot.
	primary := a.NodePath(a.node2, "/etc/cni/net.d/10-lab.conflist")
	config, err := os.ReadFile(primary)
	a.must(err)
	a.must(os.WriteFile(primary, append(config, '\n'), 0o644))
	a.must(a.PowerOn(a.ctx, a.node2))

	a.awaitRestarted(callers)
	a.must(stopSniff().encrypted())
	a.awaitEnrolled(true)
}

func TestPodsThatTheRuntimeStartedWithoutThePluginAreCapturedAndReported(t *testing.T) {
	a, callers := newRebootApp(t)
	// The agent cannot start while a file stands where it mounts a directory.
	a.must(a.StopDaemon(a.ctx, a.node2, "kubelet"))
	t.Cleanup(func() { a.must(a.StartDaemon(a.ctx, a.node2, "kubelet")) })
	a.must(a.PowerOff(a.ctx, a.node2))
	a.must(os.Remove(a.NodePath(a.node2, "/etc/cni/net.d/00-ambientd.conflist")))
	a.must(a.PowerOn(a.ctx, a.node2))
	a.inNode(a.node2, "touch /run/ambientd")
	t.Cleanup(func() { a.inNode(a.node2, "[ -d /run/ambientd ] || rm -f /run/ambientd") })
	a.must(a.StartDaemon(a.ctx, a.node2, "kubelet"))
	a.awaitRestarted(callers)
	checkNoRestart := a.keepRunning(a.namespace, "app in (caller-0,caller-1,caller-2)")

	a.inNode(a.node2, "rm /run/ambientd")
	for _, pod := range callers {
		a.client = pod
		a.awaitTunnel()
		a.await("an event about "+pod.Name, func() error {
			events, err := a.Client.CoreV1().Events(a.namespace).List(a.ctx, metav1.ListOptions{FieldSelector: "type=Warning,involvedObject.name=" + pod.Name})
			if err == nil && !slices.ContainsFunc(events.Items, func(e corev1.Event) bool { return e.Source.Component != "kubelet" }) {
				err = errors.New("the agent has written none")
			}
			return err
		})
	}
	checkNoRestart()
}

func TestRebootDuringAnAPIOutageLetsNoPodOutOfTheMesh(t *testing.T) {
	a, callers := newRebootApp(t)
	a.must(a.StopDaemon(a.ctx, lab.Fabric, "kube-apiserver"))
	t.Cleanup(func() { a.must(a.StartDaemon(a.ctx, lab.Fabric, "kube-apiserver")) })
	// The pods' kubelet stays down until the wire is watched again, which takes the API server.
	a.must(a.StopDaemon(a.ctx, a.node2, "kubelet"))
	t.Cleanup(func() { a.must(a.StartDaemon(a.ctx, a.node2, "kubelet")) })
	a.must(a.Reboot(a.ctx, a.node2))

	// A kubelet starts no pod without the API server, so ask the plugin as a runtime would.
	pod := callers[0]
	answer := a.inNode(a.node2, fmt.Sprintf(`ip netns add early; trap 'ip netns del early' EXIT
		echo '{"cniVersion": "1.0.0", "name": "lab", "type": "ambient-cni", "agent_timeout": "1s",
			"prevResult": {"cniVersion": "1.0.0", "ips": [{"address": "%s/24"}]}}' |
		CNI_COMMAND=ADD CNI_CONTAINERID=early CNI_NETNS=/var/run/netns/early CNI_IFNAME=eth0 CNI_PATH=/opt/cni/bin \
		CNI_ARGS='IgnoreUnknown=1;K8S_POD_NAMESPACE=%s;K8S_POD_NAME=%s;K8S_POD_UID=%s' /opt/cni/bin/ambient-cni || :`,
		pod.Status.PodIP, pod.Namespace, pod.Name, pod.UID))
	if !strings.Contains(strings.ReplaceAll(answer, " ", ""), `"code":11`) {
		t.Fatalf("with no agent and no API server, ADD answered %s; want error 11, try again later", answer)
	}

	a.startAPIServer()
	stopSniff := a.sniff()
	a.must(a.StartDaemon(a.ctx, a.node2, "kubelet"))
	a.awaitRestarted(callers)
	a.must(stopSniff().encrypted())
	a.awaitEnrolled(true)
}
