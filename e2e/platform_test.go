//go:build e2e

package e2e

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"github.com/ambientd/ambientd/e2e/lab"
)

// Each platform gets a lab of its own, and the chart's defaults through plain Helm.
func TestPlatformFromInstallToUninstall(t *testing.T) {
	for _, platform := range []lab.Platform{"containerd2", "flannel", "flannel+multus-thick", "flannel+multus-thin", "crio", "calico", "kube-router"} {
		t.Run(string(platform), func(t *testing.T) {
			c := startPlatform(t, platform)
			a := c.newApp()
			t.Log("without the mesh")
			a.checkPlaintext()
			checkNoRestart := a.keepRunning(a.namespace, "app=server")

			t.Log("install")
			c.install()
			c.awaitRollout()

			t.Log("enrol")
			a.label(true)
			a.awaitEnrolled(true)
			a.awaitTunnel()

			t.Log("traffic and probes")
			checkMeshTraffic(a)
			a.ctlSays("status", "Mesh healthy")

			t.Log("upgrade")
			a.checkUpgrade()

			t.Log("reboot")
			a.must(a.reboot().encrypted())

			t.Log("uninstall")
			c.uninstall()
			a.awaitEnrolled(false)
			a.checkNodesClean()
			a.checkPlaintext()
			a.checkPodsSurviveTheRuntime()
			a.checkPodsStartAndStop()
			checkNoRestart()
		})
	}
}

// Multus takes the first file that it finds as the pods' network, and that is then our copy.
func TestMultusThatArrivesAfterTheMesh(t *testing.T) {
	for _, platform := range []lab.Platform{"flannel+multus-thick", "flannel+multus-thin"} {
		t.Run(string(platform), func(t *testing.T) {
			c := startPlatform(t, platform)
			nodes := []string{c.node1, c.node2}
			awaitFile := func(node, pattern string) {
				c.await(pattern+" on "+node, func() error {
					_, err := c.InNode(c.ctx, node, "bash", "-c", "ls /etc/cni/net.d/"+pattern)
					return err
				})
			}
			for _, node := range nodes {
				awaitFile(node, "00-multus.conf")
				c.must(c.StopDaemon(c.ctx, node, "multus"))
				c.inNode(node, "rm /etc/cni/net.d/00-multus.conf; mv /opt/cni/bin/multus* /tmp")
			}
			c.install()
			c.awaitRollout()
			a := c.newMeshApp()

			for _, node := range nodes {
				awaitFile(node, "00-ambientd.conflist")
				c.must(c.StartDaemon(c.ctx, node, "multus"))
				c.inNode(node, "mv /tmp/multus* /opt/cni/bin")
				awaitFile(node, "00-multus.conf*")
			}
			started := 0
			c.await("a pod that Multus has set up", func() error {
				started++
				stopSniff := a.sniff()
				a.client = a.newCaller(fmt.Sprint("caller-", started), a.node2)
				a.must(stopSniff().encrypted())
				if a.client.Annotations["k8s.v1.cni.cncf.io/network-status"] == "" {
					return errors.New("the runtime did not call it")
				}
				return nil
			})

			c.uninstall()
			a.awaitEnrolled(false)
			a.checkPlaintext()
			a.checkPodsStartAndStop()
		})
	}
}

func startPlatform(t *testing.T, platform lab.Platform) *cluster {
	t.Helper()
	platform.SkipIfAbsent(t)
	l := lab.New(t, lab.Options{Platform: platform, ProxyMode: os.Getenv("AMBIENTD_E2E_PROXY_MODE")})
	c := &cluster{l, t, context.WithoutCancel(t.Context()), "node1", "node2"}
	t.Cleanup(func() {
		if t.Failed() {
			t.Log(c.inNode(c.node2, "tail -n 15 /var/log/*.log | cut -c -400; find /etc/cni/net.d -maxdepth 1 -type f -exec tail -v -n +1 {} +"))
		}
	})
	c.must(errors.Join(loadAmbientd(c.ctx, l), l.Apply(c.ctx, observers)))
	t.Log(c.kubectl("get", "nodes", "-o", "wide"))
	return c
}

// checkUpgrade replaces every part under traffic, and starts a pod meanwhile.
func (a *app) checkUpgrade() {
	a.t.Helper()
	before := a.instances(system, ourPods)
	a.underTraffic(func() {
		a.upgrade("image.tag=" + shared.tag + "-next")
		a.newCaller("during-upgrade", a.node2)
		a.awaitRollout()
	})
	a.checkReplaced(ourPods, before)
	a.checkNoProbeFailed()
}

// reboot waits until the client's node is back with its pods in the mesh, and returns what crossed the wire meanwhile.
func (a *app) reboot() wire {
	a.t.Helper()
	pods := []*corev1.Pod{a.newCaller("caller", a.node2), a.client}
	stopSniff := a.sniff()
	a.must(a.Reboot(a.ctx, a.node2))
	a.awaitRestarted(pods)
	a.awaitRollout()
	a.awaitEnrolled(true)
	for _, pod := range pods {
		a.client = pod
		a.awaitTunnel()
	}
	return stopSniff()
}

// checkPodsSurviveTheRuntime restarts the runtime of the client's node. At its
// start CRI-O checks each pod with the plugins that set it up.
func (a *app) checkPodsSurviveTheRuntime() {
	a.t.Helper()
	checkNoRestart := a.keepRunning(a.namespace, "app in (client,caller)")
	a.must(a.StopDaemon(a.ctx, a.node2, "runtime"))
	a.must(a.StartDaemon(a.ctx, a.node2, "runtime"))
	a.newCaller("after-runtime", a.node2)
	a.must(a.call(a.client, "server:80"))
	checkNoRestart()
}

// checkPodsStartAndStop starts a pod on each node and deletes it, along with one
// that our plugin set up. The primary CNI must get their addresses back.
func (a *app) checkPodsStartAndStop() {
	a.t.Helper()
	for _, pod := range []*corev1.Pod{a.newCaller("new-1", a.node1), a.newCaller("new-2", a.node2), a.client} {
		if !a.holdsAddress(pod) {
			a.fatalf("found no record of the address of %s", pod.Name)
		}
		a.kubectl("delete", "pod", pod.Name, "-n", a.namespace, "--timeout=2m")
		a.await("the address of "+pod.Name+" to be released", func() error {
			if a.holdsAddress(pod) {
				return fmt.Errorf("%s is still taken", pod.Status.PodIP)
			}
			return nil
		})
	}
}

// holdsAddress looks for the pod in the records of Calico's IPAM, or else of host-local.
func (a *app) holdsAddress(pod *corev1.Pod) bool {
	a.t.Helper()
	if a.kubectl("get", "crd", "ipamblocks.crd.projectcalico.org", "--ignore-not-found") != "" {
		return strings.Contains(a.kubectl("get", "ipamblocks", "-o", "json"), fmt.Sprintf(`"pod": %q`, pod.Name))
	}
	records, err := filepath.Glob(a.NodePath(pod.Spec.NodeName, "/var/lib/cni/networks/*/"+pod.Status.PodIP))
	a.must(err)
	return len(records) > 0
}
