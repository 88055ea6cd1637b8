//go:build e2e

package e2e

import (
	"crypto/rand"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"github.com/ambientd/ambientd/tools/image"
)

// awaitStuck waits until a new agent and a new proxy each wait for one of the reasons.
func (c *cluster) awaitStuck(tag string, reasons ...string) {
	c.t.Helper()
	stuck := func(pod corev1.Pod) bool {
		return strings.HasSuffix(pod.Spec.Containers[0].Image, ":"+tag) && slices.ContainsFunc(pod.Status.ContainerStatuses, func(s corev1.ContainerStatus) bool {
			return s.State.Waiting != nil && slices.Contains(reasons, s.State.Waiting.Reason) || s.RestartCount > 0 && slices.Contains(reasons, "CrashLoopBackOff")
		})
	}
	for _, selector := range []string{agentPods, proxyPods} {
		c.await(fmt.Sprint(selector, " to be in ", reasons), func() error {
			pods, err := c.pods(system, selector)
			if err == nil && !slices.ContainsFunc(pods, stuck) {
				err = fmt.Errorf("none of %d pods is", len(pods))
			}
			return err
		})
	}
}

// checkServing fails unless the containers in before still run, and a pod starts on each node at its first attempt.
func (a *app) checkServing(before string) {
	a.t.Helper()
	for _, node := range []string{a.node1, a.node2} {
		a.newCaller("caller-"+strings.ToLower(rand.Text()[:6]), node)
	}
	now := a.instances(system, ourPods)
	for line := range strings.Lines(before) {
		if !strings.Contains(now, line) {
			a.fatalf("no longer runs: %s", line)
		}
	}
	a.checkNoSandboxFailed()
}

func (a *app) checkNoSandboxFailed() {
	a.t.Helper()
	if failed := a.kubectl("get", "events", "-n", a.namespace, "--field-selector=reason=FailedCreatePodSandBox"); failed != "" {
		a.fatalf("a sandbox failed:\n%s", failed)
	}
}

// upgradeToLateImage upgrades to a tag that no node has, checks that nothing suffers, and then
// lets the image arrive. To the mesh that is first a mistyped tag, and then a slow pull.
func (a *app) upgradeToLateImage(before string) {
	a.t.Helper()
	late := "late-" + strings.ToLower(rand.Text())
	a.upgrade("image.tag=" + late)
	a.awaitStuck(late, "ErrImagePull", "ImagePullBackOff")
	a.checkServing(before)
	a.must(a.LoadImage(a.ctx, image.Ambientd("../bin", "", "e2e"), "localhost/ambientd:"+late))
	a.awaitRollout()
	a.checkReplaced(ourPods, before)
	a.checkServing("")
}

func TestACrashingMissingOrLateImageCostsNoRequestAndHoldsUpNoPod(t *testing.T) {
	c := useLab(t)
	c.installFull()
	a := c.newMeshApp()
	// The plugin stands in for every program. It exits at once when no runtime has called it.
	crashing := image.Ambientd("../bin", "", "e2e")
	for path := range crashing.Files {
		crashing.Files[path] = "../bin/ambient-cni"
	}
	a.must(a.LoadImage(a.ctx, crashing, "localhost/ambientd:crashing"))

	before := a.instances(system, ourPods)
	a.underTraffic(func() {
		a.upgrade("image.tag=crashing")
		a.awaitStuck("crashing", "CrashLoopBackOff")
		a.checkServing(before)
		a.upgradeToLateImage(before)
	})
	a.checkNoProbeFailed()
}

// The last release's proxy turns unready without its agent, and Kubernetes then deletes it.
func TestTheLastReleaseUpgradesAndRollsBackWithNoConnectionLost(t *testing.T) {
	released := os.Getenv("RELEASED_DIR")
	if released == "" {
		t.Skip("RELEASED_DIR is not set")
	}
	c := useLab(t)
	c.uninstall()
	t.Cleanup(c.uninstall)
	c.must(c.LoadImage(c.ctx, image.Ambientd(filepath.Join(released, "bin"), "", "released"), "localhost/ambientd:released"))
	c.helmInstall(release, filepath.Join(released, "charts/ambientd"), "image.tag=released")
	c.awaitRollout()

	a := c.newMeshApp()
	a.underTraffic(func() {
		a.upgradeToLateImage(a.instances(system, ourPods))

		before := a.instances(system, ourPods)
		_, err := a.Helm(a.ctx, "rollback", release, "-n", system)
		a.must(err)
		a.awaitRollout()
		a.checkReplaced(ourPods, before)
		a.checkServing("")
	})
	a.checkNoProbeFailed()
}
