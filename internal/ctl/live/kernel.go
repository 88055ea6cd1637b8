package live

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/rand"
	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/ambientd/ambientd/ambient/membership"
	"github.com/ambientd/ambientd/internal/kube"
	"github.com/ambientd/ambientd/internal/kube/resource"
	"github.com/ambientd/ambientd/netns/redirect"
)

// Kernel says why each capture backend does not work on a node, or "" if it does.
type Kernel map[redirect.Backend]string

// KernelTrial describes the pod that tries a node's kernel.
type KernelTrial struct {
	Image, Namespace string
	PullSecrets      []string
	Timeout          time.Duration
}

// TryKernel runs the agent's own probe in a pod on a node, and deletes the pod.
func (m *Mesh) TryKernel(ctx context.Context, trial KernelTrial, node string) (kernel Kernel, err error) {
	ctx, cancel := context.WithTimeout(ctx, trial.Timeout)
	defer cancel()
	pod, err := kube.Create(ctx, m.Cluster, resource.Pods, trial.pod(node))
	if err != nil {
		return nil, fmt.Errorf("creating a pod in %s: %w", trial.Namespace, err)
	}
	defer func() {
		ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), callTimeout)
		defer cancel()
		if failure := kube.Delete(ctx, m.Cluster, resource.Pods, pod.Namespace, pod.Name); failure != nil {
			err = errors.Join(err, fmt.Errorf("deleting pod %s/%s: %w", pod.Namespace, pod.Name, failure))
		}
	}()
	var now corev1.PodStatus
	err = wait.PollUntilContextCancel(ctx, 500*time.Millisecond, false, func(ctx context.Context) (bool, error) {
		current, err := kube.Get(ctx, m.Cluster, resource.Pods, pod.Namespace, pod.Name)
		if err != nil {
			return false, err
		}
		now = current.Status
		if reason := waiting(current).Reason; reason == "ImagePullBackOff" || reason == "InvalidImageName" {
			return false, errors.New("its pod cannot start" + WhyWaiting(current))
		}
		return now.Phase == corev1.PodSucceeded || now.Phase == corev1.PodFailed, nil
	})
	if err != nil && errors.Is(ctx.Err(), context.DeadlineExceeded) {
		return nil, fmt.Errorf("its pod did not finish in %s%s", trial.Timeout, WhyWaiting(&corev1.Pod{Status: now}))
	} else if err != nil {
		return nil, err
	}
	if now.Phase == corev1.PodFailed {
		for _, container := range now.ContainerStatuses {
			if ended := container.State.Terminated; ended != nil {
				now.Message = ended.Message
			}
		}
		return nil, fmt.Errorf("its pod failed: %.300s", strings.TrimSpace(now.Message))
	}
	output, err := m.Log(ctx, Instance{Namespace: pod.Namespace, Name: pod.Name, Pod: pod}, false)
	if err == nil {
		err = json.Unmarshal(output, &kernel)
	}
	if err != nil {
		return nil, fmt.Errorf("reading its pod's answer: %w", err)
	}
	return kernel, nil
}

// The pod uses the host's network, so that it starts whatever state the CNI is in.
func (t KernelTrial) pod(node string) *corev1.Pod {
	pod := &corev1.Pod{
		ObjectMeta: metav1.ObjectMeta{
			Namespace: t.Namespace, Name: "ambientd-doctor-" + rand.String(8),
			Labels: map[string]string{nameLabel: "ambientd-doctor", membership.ModeLabel: membership.ModeNone},
		},
		Spec: corev1.PodSpec{
			NodeName: node, HostNetwork: true, RestartPolicy: corev1.RestartPolicyNever, AutomountServiceAccountToken: new(false),
			TerminationGracePeriodSeconds: new(int64(0)), Tolerations: []corev1.Toleration{{Operator: corev1.TolerationOpExists}},
			Containers: []corev1.Container{{
				Name: "kernel", Image: t.Image, ImagePullPolicy: corev1.PullIfNotPresent, Command: []string{agentProgram, "kernel"},
				TerminationMessagePolicy: corev1.TerminationMessageFallbackToLogsOnError,
				SecurityContext: &corev1.SecurityContext{
					RunAsUser: new(int64(0)), ReadOnlyRootFilesystem: new(true), AllowPrivilegeEscalation: new(false),
					Capabilities: &corev1.Capabilities{Drop: []corev1.Capability{"ALL"}, Add: []corev1.Capability{"NET_ADMIN", "NET_RAW", "SYS_ADMIN"}},
				},
			}},
		},
	}
	for _, name := range t.PullSecrets {
		pod.Spec.ImagePullSecrets = append(pod.Spec.ImagePullSecrets, corev1.LocalObjectReference{Name: name})
	}
	return pod
}

// WhyWaiting returns a colon and the reason that a pod's container does not run, or "". The pod may be nil.
func WhyWaiting(pod *corev1.Pod) string {
	if pod == nil || waiting(pod).Reason == "" {
		return ""
	}
	return strings.TrimSpace(": " + waiting(pod).Reason + " " + waiting(pod).Message)
}

func waiting(pod *corev1.Pod) corev1.ContainerStateWaiting {
	for _, container := range pod.Status.ContainerStatuses {
		if container.State.Waiting != nil {
			return *container.State.Waiting
		}
	}
	return corev1.ContainerStateWaiting{}
}
