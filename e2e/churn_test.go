//go:build e2e

package e2e

import (
	"fmt"
	"math/rand/v2"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/client-go/tools/cache"
	watchtools "k8s.io/client-go/tools/watch"
)

// The server would accept plaintext, and each pod calls it as its first act.
func TestNoNewPodSendsPlaintextWhileTheAgentIsKilledAtRandom(t *testing.T) {
	const total, inFlight = 200, 24
	a := useMesh(t).newMeshApp()
	nodes := []string{a.node1, a.node2}
	random := rand.New(rand.NewPCG(1, 2))
	stopSniff := a.sniff()

	finished, err := watchtools.NewRetryWatcherWithContext(t.Context(), a.client.ResourceVersion, cache.NewListWatchFromClient(
		a.Client.CoreV1().RESTClient(), "pods", a.namespace, fields.OneTermEqualSelector("status.phase", "Succeeded")))
	a.must(err)
	defer finished.Stop()

	created, kills, nextKill, done := 0, 0, 1, map[string]bool{}
	for len(done) < total {
		for ; created < min(total, len(done)+inFlight); created++ {
			a.create(fmt.Sprint("job-", created), nodes[created%2], "reach", address(a.server))
		}
		if len(done) >= nextKill && a.killAgent(nodes[random.IntN(2)]) {
			kills++
			nextKill = len(done) + 5 + random.IntN(20)
		}
		select {
		case event := <-finished.ResultChan():
			pod, ok := event.Object.(*corev1.Pod)
			if !ok {
				a.fatalf("the watch of the pods ended: %+v", event.Object)
			}
			done[pod.Name] = true
		case <-time.After(5 * time.Minute):
			a.fatalf("only %d of %d pods have finished", len(done), created)
		}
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
