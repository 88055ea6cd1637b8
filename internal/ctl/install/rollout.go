package install

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/ambientd/ambientd/internal/ctl/live"
	"github.com/ambientd/ambientd/internal/kube"
	"github.com/ambientd/ambientd/internal/kube/resource"
)

// patience is how long a doubtful obstacle may last. A new quota refuses pods
// for a moment, and an autoscaler looks for unschedulable ones every ten seconds.
const patience = 15 * time.Second

// outlook says whether an obstacle will pass by itself.
type outlook int

const (
	passing outlook = iota + 1
	doubtful
	hopeless
)

// obstacle is what keeps a rollout from its end. The zero value is none.
type obstacle struct {
	outlook outlook
	text    string
}

// workload is the present version of a DaemonSet or a Deployment.
type workload struct {
	name string
	// owner creates the pods. Those of this version have the value version in versionLabel.
	owner                 metav1.Object
	versionLabel, version string
	updated, wanted       int32
	done                  bool
}

// Rollout follows the pods of a release whose objects have just been written.
type Rollout struct {
	Mesh    *live.Mesh
	Request *Request

	last obstacle
	// since is when last was first seen.
	since time.Time
}

// WaitingFor names the worst obstacle, or returns "" once only ready pods of the
// new version are left. If waiting will not help, the error is live.Hopeless.
func (r *Rollout) WaitingFor(ctx context.Context) (string, error) {
	workloads, err := r.workloads(ctx)
	if err != nil {
		return "", err
	}
	pods, err := kube.List(ctx, r.Mesh.Cluster, resource.Pods, resource.Filter{Namespace: r.Request.Namespace, Labels: ourLabel})
	if err != nil {
		return "", err
	}
	events, _ := kube.List(ctx, r.Mesh.Cluster, resource.Events, resource.Filter{Namespace: r.Request.Namespace}) // They only add causes.
	return r.judge(worstObstacle(workloads, pods, events), time.Now())
}

func (r *Rollout) judge(found obstacle, now time.Time) (string, error) {
	if found.outlook != r.last.outlook {
		r.since = now
	}
	r.last = found
	if found.outlook == hopeless || found.outlook == doubtful && now.Sub(r.since) >= patience {
		return "", live.Hopeless{Err: errors.New(found.text)}
	}
	return found.text, nil
}

func (r *Rollout) workloads(ctx context.Context) (all []workload, err error) {
	daemonSets, err := r.Request.daemonSets(ctx, r.Mesh)
	if err != nil {
		return nil, err
	}
	for _, set := range daemonSets {
		// Of a node's pods the status counts the oldest, even while it terminates.
		s := set.Status
		all = append(all, workload{
			name: "DaemonSet " + set.Name, owner: set, updated: s.UpdatedNumberScheduled, wanted: s.DesiredNumberScheduled,
			versionLabel: "pod-template-generation", version: set.Annotations[appsv1.DeprecatedTemplateGeneration],
			done: s.ObservedGeneration == set.Generation && min(s.UpdatedNumberScheduled, s.NumberAvailable) >= s.DesiredNumberScheduled,
		})
	}
	path := "apps/v1/namespaces/" + r.Request.Namespace
	deployments, err := live.Foreign[*appsv1.Deployment](ctx, r.Mesh, path+"/deployments")
	if err != nil {
		return nil, err
	}
	replicaSets, err := live.Foreign[*appsv1.ReplicaSet](ctx, r.Mesh, path+"/replicasets")
	for _, deployment := range deployments {
		if deployment.Labels[releaseLabel] == r.Request.Release {
			all = append(all, deploymentWorkload(deployment, replicaSets))
		}
	}
	return all, err
}

func deploymentWorkload(d *appsv1.Deployment, replicaSets []*appsv1.ReplicaSet) workload {
	const revision = "deployment.kubernetes.io/revision"
	w := workload{name: "Deployment " + d.Name, owner: d, updated: d.Status.UpdatedReplicas, wanted: *d.Spec.Replicas}
	if d.Status.ObservedGeneration != d.Generation {
		return w // Its annotation still names the old ReplicaSet.
	}
	w.done = w.updated == d.Status.Replicas && d.Status.AvailableReplicas >= w.wanted
	for _, set := range replicaSets {
		if metav1.IsControlledBy(set, d) && set.Annotations[revision] == d.Annotations[revision] {
			w.owner, w.versionLabel = set, appsv1.DefaultDeploymentUniqueLabelKey
			w.version = set.Labels[w.versionLabel]
		}
	}
	return w
}

func worstObstacle(workloads []workload, pods []*corev1.Pod, events []*corev1.Event) obstacle {
	found := []obstacle{{}}
	for _, w := range workloads {
		if !w.done {
			found = append(found, w.obstacles(pods, events)...)
		}
	}
	return slices.MaxFunc(found, func(a, b obstacle) int { return cmp.Compare(a.outlook, b.outlook) })
}

// obstacles does not judge the pods of other versions, whose faults this change may be mending.
func (w workload) obstacles(pods []*corev1.Pod, events []*corev1.Event) (found []obstacle) {
	progress := fmt.Sprintf("%s (%d of %d updated)", w.name, w.updated, w.wanted)
	var lastCreated time.Time
	for _, pod := range pods {
		if !metav1.IsControlledBy(pod, w.owner) {
			continue
		}
		if pod.CreationTimestamp.After(lastCreated) {
			lastCreated = pod.CreationTimestamp.Time
		}
		subject := fmt.Sprintf("%s: pod %s on %s", progress, pod.Name, cmp.Or(pod.Spec.NodeName, "no node"))
		if pod.DeletionTimestamp != nil {
			found = append(found, obstacle{passing, subject + " is stopping"})
		} else if pod.Labels[w.versionLabel] == w.version && !live.IsReady(pod) {
			outlook, cause := whyUnready(pod, lastEvent(events, pod))
			found = append(found, obstacle{outlook, subject + " " + cause})
		}
	}
	if found != nil {
		return found
	}
	if e := lastEvent(events, w.owner); e.Reason == "FailedCreate" && !e.LastTimestamp.Time.Before(lastCreated) {
		return []obstacle{{doubtful, progress + ": its pods are refused: " + e.Message}}
	}
	return []obstacle{{passing, progress}}
}

func whyUnready(pod *corev1.Pod, last *corev1.Event) (outlook, string) {
	if pod.Status.Phase == corev1.PodFailed {
		return doubtful, "is refused by its node: " + pod.Status.Message
	}
	roomIsComing := pod.Status.NominatedNodeName != "" || last.Reason == "TriggeredScaleUp" || last.Reason == "Nominated"
	for _, c := range pod.Status.Conditions {
		if c.Reason == corev1.PodReasonUnschedulable && !roomIsComing {
			return doubtful, "cannot be scheduled: " + c.Message
		}
	}
	for _, c := range pod.Status.ContainerStatuses {
		if ended := c.LastTerminationState.Terminated; ended != nil && c.State.Running == nil && c.RestartCount > 0 {
			lines := strings.Split(strings.TrimSpace(ended.Message), "\n")
			return hopeless, fmt.Sprintf("keeps crashing (%s, status %d): %.300s", ended.Reason, ended.ExitCode, lines[len(lines)-1])
		}
		if c.State.Waiting == nil {
			continue
		}
		switch c.State.Waiting.Reason {
		case "ImagePullBackOff", "InvalidImageName", "ErrImageNeverPull":
			return hopeless, "cannot get the image " + c.Image + live.WhyWaiting(pod)
		case "ErrImagePull", "CreateContainerConfigError", "CreateContainerError":
			return doubtful, "cannot start" + live.WhyWaiting(pod)
		}
	}
	return passing, strings.TrimSuffix("is not ready: "+last.Message, ": ")
}

// lastEvent returns an object's newest event, or an empty one. The scheduler's are
// left out, since they repeat a pod's condition and would hide an autoscaler's answer.
func lastEvent(events []*corev1.Event, of metav1.Object) *corev1.Event {
	last := &corev1.Event{}
	for _, e := range events {
		if e.InvolvedObject.UID == of.GetUID() && e.Reason != "FailedScheduling" && !e.LastTimestamp.Before(&last.LastTimestamp) {
			last = e
		}
	}
	return last
}
