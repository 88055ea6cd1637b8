//go:build e2e

package e2e

import (
	"fmt"
	"math/rand/v2"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

// The server would accept plaintext, and each pod calls it as its first act.
func TestNoNewPodSendsPlaintextWhileTheAgentIsKilledAtRandom(t *testing.T) {
	const total, inFlight = 200, 24
	a := useMesh(t).newMeshApp()
	nodes := []string{a.node1, a.node2}
	random := rand.New(rand.NewPCG(1, 2))
	stopSniff := a.sniff()

	created, kills, nextKill := 0, 0, 1
	for done := 0; done < total; {
		for ; created < min(total, done+inFlight); created++ {
			a.create(fmt.Sprint("job-", created), nodes[created%2], "reach", address(a.server))
		}
		if done >= nextKill && a.killAgent(nodes[random.IntN(2)]) {
			kills++
			nextKill = done + 5 + random.IntN(20)
		}
		a.await("another pod to finish", func() error {
			finished, err := a.Client.CoreV1().Pods(a.namespace).List(a.ctx, metav1.ListOptions{FieldSelector: "status.phase=Succeeded"})
			if err != nil {
				return err
			}
			if len(finished.Items) <= done {
				return fmt.Errorf("%d of %d have", done, created)
			}
			done = len(finished.Items)
			return nil
		})
	}
	a.must(stopSniff().encrypted())
	if kills == 0 {
		t.Fatal("no agent was killed")
	}
	t.Logf("%d pods called the server while agents were killed %d times", total, kills)
}

// killAgent sends SIGKILL to a node's agent, if it is running.
func (c *cluster) killAgent(node string) (killed bool) {
	c.t.Helper()
	pods, err := c.pods(system, agentPods)
	c.must(err)
	for _, pod := range pods {
		if pod.Spec.NodeName != node || pod.DeletionTimestamp != nil || pod.Status.Phase != corev1.PodRunning {
			continue
		}
		status := pod.Status.ContainerStatuses[0]
		_, id, _ := strings.Cut(status.ContainerID, "://")
		if _, err := c.exec(c.observer(node), "kill", id); err != nil {
			continue // the status was out of date
		}
		killed = true
		// The kubelet restarts a container at once only the first time. After that a new pod is quicker.
		if status.RestartCount > 0 {
			c.must(c.Client.CoreV1().Pods(system).Delete(c.ctx, pod.Name, metav1.DeleteOptions{}))
		}
	}
	return killed
}
