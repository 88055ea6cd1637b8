package ambient

import (
	"context"
	"fmt"
	"log/slog"
	"slices"
	"sync/atomic"
	"time"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/util/intstr"
	"k8s.io/component-helpers/scheduling/corev1/nodeaffinity"

	"github.com/ambientd/ambientd/internal/kube"
	"github.com/ambientd/ambientd/internal/kube/resource"
	"github.com/ambientd/ambientd/internal/sys/pace"
)

// nodeWatch follows the agent's own Node and DaemonSet. The watches stand from
// the start because an uninstall may take the agent's permissions before it
// stops the agent, and a watch that is open stays open.
type nodeWatch struct {
	args   *AmbientArgs
	log    *slog.Logger
	client *kube.Client

	nodes *kube.Informer[*corev1.Node]
	// daemonSet is the last version seen; deleted says that it has gone since.
	daemonSet atomic.Pointer[appsv1.DaemonSet]
	deleted   atomic.Bool

	nodeChanged pace.Signal
}

func newNodeWatch(args *AmbientArgs, client *kube.Client) *nodeWatch {
	w := &nodeWatch{args: args, log: args.Logger, client: client, nodeChanged: pace.NewSignal()}
	if args.Taint != "" || args.DaemonSet != "" {
		w.nodes = kube.Watch(client, resource.Nodes, resource.Filter{Name: args.NodeName})
		w.nodes.Trim(func(node *corev1.Node) {
			node.ObjectMeta, node.Status = trimMeta(node.ObjectMeta), corev1.NodeStatus{}
		})
		w.nodes.OnChange(func(_, _ *corev1.Node) { w.nodeChanged.Raise() })
	}
	if args.DaemonSet != "" {
		daemonSets := kube.Watch(client, resource.DaemonSets, resource.Filter{Namespace: args.Namespace, Name: args.DaemonSet})
		daemonSets.OnChange(func(_, after *appsv1.DaemonSet) {
			if after != nil {
				w.daemonSet.Store(after)
			}
			w.deleted.Store(after == nil)
		})
	}
	return w
}

// keepTaintLifted removes the not-ready taint whenever the node has it and canEnroll passes.
func (w *nodeWatch) keepTaintLifted(ctx context.Context, canEnroll func() error) {
	for w.args.Taint != "" && ctx.Err() == nil {
		if pause := w.liftTaint(ctx, canEnroll); pause > 0 {
			pace.Sleep(ctx, pause)
			continue
		}
		select {
		case <-ctx.Done():
		case <-w.nodeChanged:
		}
	}
}

// liftTaint returns when to look again, or 0 if the node has no taint.
func (w *nodeWatch) liftTaint(ctx context.Context, canEnroll func() error) time.Duration {
	const lookAgain, tryAgain = 500 * time.Millisecond, 5 * time.Second
	node, ok := w.nodes.Get("", w.args.NodeName)
	if !ok {
		return 0
	}
	i := slices.IndexFunc(node.Spec.Taints, func(taint corev1.Taint) bool { return taint.Key == w.args.Taint })
	if i < 0 {
		return 0
	}
	if canEnroll() != nil {
		return lookAgain
	}
	ctx, cancel := context.WithTimeout(ctx, apiTimeout)
	defer cancel()
	if err := w.client.SetNodeTaint(ctx, node.Name, node.Spec.Taints[i], false); err != nil {
		w.log.Warn("cannot lift the node's taint", "taint", w.args.Taint, "error", err)
		return tryAgain
	}
	w.log.Info("lifted the node's taint", "taint", w.args.Taint)
	w.client.Event(node, corev1.EventTypeNormal, "TaintLifted", "The node can enrol pods, so taint "+w.args.Taint+" is lifted")
	return lookAgain
}

// rolloutMayGoOn returns an error while as many nodes lack a working agent as may change at a time. In a surge
// Kubernetes does not count those, so an agent that fails only after taking over would spread to every node.
func (w *nodeWatch) rolloutMayGoOn() error {
	daemonSet := w.daemonSet.Load()
	if daemonSet == nil || daemonSet.Spec.UpdateStrategy.RollingUpdate == nil {
		return nil
	}
	budget, _ := intstr.GetScaledValueFromIntOrPercent(daemonSet.Spec.UpdateStrategy.RollingUpdate.MaxSurge, int(daemonSet.Status.DesiredNumberScheduled), true)
	if down := int(daemonSet.Status.NumberUnavailable); down >= max(budget, 1) {
		return fmt.Errorf("the old agent stays, because %d of the nodes have no working agent; mend those, or raise maxSurge", down)
	}
	return nil
}

// removed returns why the agent has no successor on this node, or "" unless
// that is certain. An error from the API is never a reason.
func (w *nodeWatch) removed(ctx context.Context) string {
	daemonSet := w.daemonSet.Load()
	if daemonSet == nil {
		// A DaemonSet that was never seen may be a mistyped name.
		return ""
	}
	deleted := w.deleted.Load()
	node, _ := w.nodes.Get("", w.args.NodeName)

	// The signal to stop can overtake a watch event, so ask once more.
	ctx, cancel := context.WithTimeout(ctx, 2*time.Second)
	defer cancel()
	if live, err := kube.Get(ctx, w.client, resource.DaemonSets, daemonSet.Namespace, daemonSet.Name); err == nil {
		daemonSet, deleted = live, false
	} else if apierrors.IsNotFound(err) {
		deleted = true
	}
	if deleted || daemonSet.DeletionTimestamp != nil {
		return "its DaemonSet was deleted"
	}
	if live, err := kube.Get(ctx, w.client, resource.Nodes, "", w.args.NodeName); err == nil {
		node = live
	}
	if node != nil && !selectsNode(&daemonSet.Spec.Template.Spec, node) {
		return "its DaemonSet no longer selects this node"
	}
	return ""
}

// selectsNode reports whether a pod template's node selector and required node affinity admit node. Taints
// are left out, since one that is passing is no uninstall. Nor is a term that cannot be read.
func selectsNode(spec *corev1.PodSpec, node *corev1.Node) bool {
	selected, err := nodeaffinity.NewRequiredNodeAffinity(spec.NodeSelector, spec.Affinity).Match(node)
	return selected || err != nil
}
