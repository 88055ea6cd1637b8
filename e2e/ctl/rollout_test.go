//go:build e2e

package ctl_test

import (
	"context"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/ambientd/ambientd/e2e/lab"
	"github.com/ambientd/ambientd/e2e/sandbox/harness"
	"github.com/ambientd/ambientd/internal/sys/pace"
)

// playKubelet stands in for node a and the scheduler. An image's tag decides what
// becomes of a pod. A write that fails is made again in the next round.
func playKubelet(ctx context.Context, c *lab.Cluster) {
	pods := c.Client.CoreV1().Pods("istio-system")
	for pace.Sleep(ctx, 200*time.Millisecond) {
		list, err := pods.List(ctx, metav1.ListOptions{})
		if err != nil {
			continue
		}
		for _, pod := range list.Items {
			container := corev1.ContainerStatus{Name: pod.Spec.Containers[0].Name, Image: pod.Spec.Containers[0].Image}
			switch _, tag, _ := strings.Cut(container.Image, ":"); {
			case pod.DeletionTimestamp != nil:
				_ = pods.Delete(ctx, pod.Name, *metav1.NewDeleteOptions(0))
				continue
			case pod.Spec.NodeName == "":
				_ = pods.Bind(ctx, &corev1.Binding{ObjectMeta: metav1.ObjectMeta{Name: pod.Name}, Target: corev1.ObjectReference{Name: "a"}}, metav1.CreateOptions{})
				continue
			case pod.Status.Phase == corev1.PodRunning:
				continue
			case tag == "typo":
				container.State.Waiting = &corev1.ContainerStateWaiting{Reason: "ImagePullBackOff"}
			case tag == "crash" && container.Name == "control":
				container.State.Waiting, container.RestartCount = &corev1.ContainerStateWaiting{Reason: "CrashLoopBackOff"}, 1
				container.LastTerminationState.Terminated = &corev1.ContainerStateTerminated{Reason: "Error", ExitCode: 1, Message: "unknown flag"}
			case tag == "slow" && time.Since(pod.CreationTimestamp.Time) < 2*time.Second:
				container.State.Waiting = &corev1.ContainerStateWaiting{Reason: "ContainerCreating"}
			default:
				container.State.Running, pod.Status.Phase = &corev1.ContainerStateRunning{}, corev1.PodRunning
				pod.Status.Conditions = []corev1.PodCondition{{Type: corev1.PodReady, Status: corev1.ConditionTrue, LastTransitionTime: metav1.Now()}}
			}
			pod.Status.ContainerStatuses = []corev1.ContainerStatus{container}
			_, _ = pods.UpdateStatus(ctx, &pod, metav1.UpdateOptions{})
		}
	}
}

// heartbeat keeps the controller manager from marking node a's pods as unready.
func heartbeat(ctx context.Context, c *lab.Cluster) {
	for pace.Sleep(ctx, time.Second) {
		if node, err := c.Client.CoreV1().Nodes().Get(ctx, "a", metav1.GetOptions{}); err == nil {
			node.Status.Conditions = []corev1.NodeCondition{{Type: corev1.NodeReady, Status: corev1.ConditionTrue, LastHeartbeatTime: metav1.Now()}}
			_, _ = c.Client.CoreV1().Nodes().UpdateStatus(ctx, node, metav1.UpdateOptions{})
		}
	}
}

func TestAChangeNamesWhatStopsItsPodsAndWaitsForSlowOnes(t *testing.T) {
	t.Parallel()
	program := filepath.Join(harness.Binaries(t), "ambientctl")
	c := lab.New(t, lab.Options{APIOnly: true, Controllers: true})
	if err := c.Apply(t.Context(), `
apiVersion: v1
kind: Node
metadata: {name: a, labels: {kubernetes.io/os: linux}}
---
{apiVersion: v1, kind: Node, metadata: {name: fargate, labels: {kubernetes.io/os: linux, eks.amazonaws.com/compute-type: fargate}}}
---
{apiVersion: v1, kind: Namespace, metadata: {name: istio-system, labels: {pod-security.kubernetes.io/enforce: baseline}}}`); err != nil {
		t.Fatal(err)
	}
	var node sync.WaitGroup
	t.Cleanup(node.Wait)
	node.Go(func() { playKubelet(t.Context(), c) })
	node.Go(func() { heartbeat(t.Context(), c) })
	expect := func(status int, want string, command ...string) {
		t.Helper()
		got := harness.Run(t, c.Command(t.Context(), command[0], command[1:]...))
		if said := got.Stdout + got.Stderr; got.Status != status || !strings.Contains(said, want) || strings.Contains(said, "gave up") {
			t.Fatalf("%v: want status %d and %q, got %+v", command, status, want, got)
		}
	}

	expect(2, `violates PodSecurity "baseline`, program, "install", "--set", "control.replicas=1,crds=never")
	expect(0, "", "kubectl", "label", "--overwrite", "namespace", "istio-system", "pod-security.kubernetes.io/enforce=privileged")
	expect(0, "is deployed", program, "upgrade", "--set", "image.tag=good")
	expect(2, "cannot get the image localhost/ambientd:typo", program, "upgrade", "--set", "image.tag=typo")
	expect(0, "cannot get the image", "helm", "status", "ambientd", "-n", "istio-system")
	expect(2, "keeps crashing (Error, status 1): unknown flag", program, "upgrade", "--set", "image.tag=crash")
	expect(0, "is deployed", program, "upgrade", "--set", "image.tag=slow")
	images, err := c.Kubectl(t.Context(), "get", "pods", "-n", "istio-system", "-l", "app.kubernetes.io/component!=control", "-o", "jsonpath={..spec..image}")
	if images != "localhost/ambientd:slow localhost/ambientd:slow" {
		t.Errorf("once deployed, the node has %q (%v)", images, err)
	}
}
