//go:build e2e

package e2e

import (
	"errors"
	"fmt"
	"testing"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

// The first two settings need permissions that the chart grants only with them.
// The third tries eBPF under the chart's capabilities and seccomp profile.
func TestAgentLiftsTheTaintAndEvictsAPodThatLostItsRules(t *testing.T) {
	c := useLab(t)
	const taint = "cni.istio.io/not-ready"
	c.kubectl("taint", "node", c.node2, taint+":NoSchedule")
	t.Cleanup(func() { _, _ = c.Kubectl(c.ctx, "taint", "node", c.node2, taint+"-") }) // it should be gone
	c.install("agent.taint="+taint, "agent.repairMode=delete", "agent.backend=auto")
	c.awaitRollout()
	c.await("the taint to be lifted", func() error {
		node, err := c.Client.CoreV1().Nodes().Get(c.ctx, c.node2, metav1.GetOptions{})
		if err == nil && len(node.Spec.Taints) > 0 {
			err = fmt.Errorf("the node has %v", node.Spec.Taints)
		}
		return err
	})

	a := c.newMeshApp()
	checkServerStays := c.keepRunning(a.namespace, "app=server")
	c.inNode(c.node2, fmt.Sprintf(`for ns in /run/netns/*; do
		if nsenter --net=$ns ip -o address | grep -qF ' %s/'; then nsenter --net=$ns nft flush ruleset; fi
	done`, a.client.Status.PodIP))
	c.await("the client to be evicted", func() error {
		_, err := c.Client.CoreV1().Pods(a.namespace).Get(c.ctx, "client", metav1.GetOptions{})
		if apierrors.IsNotFound(err) {
			return nil
		}
		return errors.Join(err, errors.New("it is still there"))
	})
	checkServerStays()
	c.checkPermissions()
}
