//go:build e2e

package e2e

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/ambientd/ambientd/e2e/lab"
)

const (
	system  = "istio-system"
	release = "ambientd"
	chart   = "../charts/ambientd"

	ourPods    = "app.kubernetes.io/name=ambientd"
	agentPods  = ourPods + ",app.kubernetes.io/component=agent"
	proxyPods  = ourPods + ",app.kubernetes.io/component=proxy"
	systemPods = "istio.io/dataplane-mode=none"
)

// useMesh returns the cluster with the whole chart installed.
func useMesh(t *testing.T) *cluster {
	t.Helper()
	c := useCluster(t)
	c.installFull()
	return c
}

func (c *cluster) installFull() {
	c.t.Helper()
	if !shared.full {
		c.install()
		shared.full = true
	}
	c.awaitRollout()
}

// install installs or upgrades the release, with no values but these. It does not wait.
func (c *cluster) install(values ...string) {
	c.t.Helper()
	shared.full = false
	backend := cmp.Or(os.Getenv("AMBIENTD_TEST_BACKEND"), "nftables")
	c.helmInstall(release, chart, append([]string{"image.tag=" + shared.tag, "agent.backend=" + backend}, values...)...)
}

func (c *cluster) helmInstall(name, path string, values ...string) {
	c.t.Helper()
	_, err := c.Helm(c.ctx, "upgrade", "--install", name, path, "-n", system, "--create-namespace", "--reset-values",
		"--set", strings.Join(values, ","))
	c.must(err)
}

// upgrade changes some of the release's values. It does not wait.
func (c *cluster) upgrade(values ...string) {
	c.t.Helper()
	_, err := c.Helm(c.ctx, "upgrade", release, chart, "-n", system, "--reuse-values", "--set", strings.Join(values, ","))
	c.must(err)
}

// uninstall removes the release, if it is there, and waits until its pods have ended.
func (c *cluster) uninstall() {
	c.t.Helper()
	shared.full = false
	c.helmUninstall(release, ourPods)
}

func (c *cluster) helmUninstall(name, selector string) {
	c.t.Helper()
	_, err := c.Helm(c.ctx, "uninstall", name, "-n", system, "--ignore-not-found")
	c.must(err)
	c.awaitNoPods(system, selector)
}

func (c *cluster) awaitNoPods(namespace, selector string) {
	c.t.Helper()
	c.await("pods to end", func() error {
		pods, err := c.pods(namespace, selector)
		if len(pods) > 0 {
			return fmt.Errorf("%s/%s is still there", namespace, pods[0].Name)
		}
		return err
	})
}

// awaitRollout waits until every part of the mesh, ours or Istio's, is current
// and ready, and its old pods are gone.
func (c *cluster) awaitRollout() {
	c.t.Helper()
	c.await("the mesh to roll out", func() error {
		daemonSets, err := c.Client.AppsV1().DaemonSets(system).List(c.ctx, metav1.ListOptions{})
		if err != nil {
			return err
		}
		for _, d := range daemonSets.Items {
			s := d.Status
			if s.ObservedGeneration != d.Generation || s.UpdatedNumberScheduled != s.DesiredNumberScheduled || s.NumberReady != s.DesiredNumberScheduled {
				return fmt.Errorf("%s has %d updated and %d ready pods of %d", d.Name, s.UpdatedNumberScheduled, s.NumberReady, s.DesiredNumberScheduled)
			}
		}
		deployments, err := c.Client.AppsV1().Deployments(system).List(c.ctx, metav1.ListOptions{})
		if err != nil {
			return err
		}
		for _, d := range deployments.Items {
			s, want := d.Status, *d.Spec.Replicas
			if s.ObservedGeneration != d.Generation || s.UpdatedReplicas != want || s.Replicas != want || s.ReadyReplicas != want {
				return fmt.Errorf("%s has %d updated and %d ready pods of %d", d.Name, s.UpdatedReplicas, s.ReadyReplicas, want)
			}
		}
		pods, err := c.pods(system, systemPods)
		for _, pod := range pods {
			if !ready(&pod) {
				return fmt.Errorf("%s is not ready, or is ending", pod.Name)
			}
		}
		return err
	})
}

// instances names every running container of some pods, so that two results
// are equal only if nothing was restarted or replaced in between.
func (c *cluster) instances(namespace, selector string) string {
	c.t.Helper()
	pods, err := c.pods(namespace, selector)
	c.must(err)
	var b strings.Builder
	for _, pod := range pods {
		for _, status := range pod.Status.ContainerStatuses {
			fmt.Fprintf(&b, "%s %s\n", pod.Name, status.ContainerID)
		}
	}
	return b.String()
}

// keepRunning returns a check that the pods have not restarted since now.
func (c *cluster) keepRunning(namespace, selector string) (check func()) {
	c.t.Helper()
	before := c.instances(namespace, selector)
	return func() {
		c.t.Helper()
		if after := c.instances(namespace, selector); after != before {
			c.fatalf("containers restarted. Before:\n%sAfter:\n%s", before, after)
		}
	}
}

// apiStarts are the times from a start of the API server until it was ready. It forbids everything until it has read its roles.
var apiStarts [][2]time.Time

func (c *cluster) startAPIServer() {
	c.t.Helper()
	const logDelay = time.Second
	began := time.Now()
	c.must(errors.Join(c.StartDaemon(c.ctx, lab.Fabric, "kube-apiserver"), c.AwaitAPIServer(c.ctx)))
	apiStarts = append(apiStarts, [2]time.Time{began, time.Now().Add(logDelay)})
}

// checkPermissions fails if one of our parts has been refused something by RBAC.
func (c *cluster) checkPermissions() {
	c.t.Helper()
	for line := range strings.Lines(c.kubectl("logs", "-n", system, "-l", ourPods, "--prefix", "--timestamps", "--tail=-1")) {
		if !strings.Contains(line, "is forbidden: User") {
			continue
		}
		at, err := time.Parse(time.RFC3339Nano, strings.Fields(line)[1])
		if err != nil || !slices.ContainsFunc(apiStarts, func(start [2]time.Time) bool { return at.After(start[0]) && at.Before(start[1]) }) {
			c.fatalf("the chart grants too little: %s", line)
		}
	}
}
