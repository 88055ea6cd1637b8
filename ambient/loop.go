package ambient

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/ambientd/ambientd/ambient/status"
	"github.com/ambientd/ambientd/netns"
)

const (
	// parallelPods exceeds the cores of most nodes because a rule transaction
	// spends its time waiting for the kernel, not computing.
	parallelPods = 16
	// podTimeout bounds one reconciliation's wait for the proxy.
	podTimeout = 15 * time.Second
	// stuckAfter is how long work on one pod, or a pass, may stand still before liveness fails.
	stuckAfter = 2 * time.Minute
)

var errStarting = errors.New("the node's pods and the namespaces have not been read from the API yet")

// start reconciles the pods that are already on the node. It touches nothing
// until the watches have listed, so that what the previous agent left keeps
// working however slow the API server is.
func (h *K8sHandlers) start(ctx context.Context) error {
	err := wait.PollUntilContextCancel(ctx, 10*time.Millisecond, true, func(context.Context) (bool, error) {
		unrecorded := func(pod *corev1.Pod) bool { return h.record(sandboxUID(pod)) == nil }
		return h.pods.HasSynced() && h.namespaces.HasSynced() && !slices.ContainsFunc(h.pods.List(), unrecorded), nil
	})
	if err != nil {
		return err
	}
	pods := h.all()
	for _, p := range pods {
		pod := p.object.Load()
		p.lock()
		if p.captured = isAnnotated(pod) && !pod.Spec.HostNetwork; p.captured {
			p.outcome.Store(&outcome{state: status.StateWaiting, annotation: pod.Annotations[status.Annotation]})
		}
		// A snapshot stops the proxy in every pod that it leaves out. An agent
		// that died before it could annotate has captured members too.
		if h.decide(p); p.captured || p.decision.Member {
			h.dataplane.zds.Keep(p.uid)
			h.dataplane.probes.seed(p.uid, statusIPs(pod))
		}
		p.unlock()
	}
	if _, err := h.syncHost(); err == nil {
		if err := h.dataplane.probes.rules.RemoveIstio(); err != nil {
			h.log.Warn("istio-cni's host rules stay in place", "error", err)
		}
	}
	h.pass(ctx, pods)
	close(h.started)
	return ctx.Err()
}

// run reconciles pods as they become dirty.
func (h *K8sHandlers) run(ctx context.Context) {
	defer context.AfterFunc(ctx, h.dirty.ShutDown)()
	for ctx.Err() == nil {
		h.pass(ctx, h.takeDirty())
	}
}

// takeDirty waits for a dirty pod, and returns all that are dirty by then.
func (h *K8sHandlers) takeDirty() []*podRecord {
	var pods []*podRecord
	for more := true; more; more = h.dirty.Len() > 0 {
		uid, shutDown := h.dirty.Get()
		if shutDown {
			break
		}
		// Until Done, a pod that turns dirty again stays out of this batch.
		defer h.dirty.Done(uid)
		if p := h.record(uid); p != nil {
			pods = append(pods, p)
		}
	}
	return pods
}

// pass reconciles pods. Those whose network namespace must be searched for
// share one scan of the node, which is what makes enrolling many pods quick.
func (h *K8sHandlers) pass(ctx context.Context, pods []*podRecord) {
	moved := func() { h.passMoved.Store(time.Now().UnixNano()) }
	moved()
	defer h.passMoved.Store(0)

	var mu sync.Mutex
	var lost []*podRecord
	var wanted []netns.Pod
	eachPod(pods, func(p *podRecord) {
		defer moved()
		if errors.Is(h.visit(ctx, p, nil), errNeedsSearch) {
			mu.Lock()
			defer mu.Unlock()
			lost = append(lost, p)
			wanted = append(wanted, netns.Pod{UID: p.uid, IPs: searchIPs(p)})
		}
	})
	if len(lost) == 0 {
		return
	}
	result := search(h.args, wanted)
	defer result.close()
	eachPod(lost, func(p *podRecord) {
		defer moved()
		_ = h.visit(ctx, p, result)
	})
}

// visit reconciles a pod, whose lock the caller holds, and schedules a retry if that fails.
func (h *K8sHandlers) visit(ctx context.Context, p *podRecord, found *searchResult) error {
	if ctx.Err() != nil {
		return ctx.Err()
	}
	ctx, cancel := context.WithTimeout(ctx, podTimeout)
	defer cancel()
	err := h.reconcile(ctx, p, found)
	switch {
	case err == nil:
		h.dirty.Forget(p.uid)
	case !errors.Is(err, errNeedsSearch):
		h.dirty.AddRateLimited(p.uid)
	}
	return err
}

// eachPod calls f for several pods at a time, with the pod's lock held.
func eachPod(pods []*podRecord, f func(*podRecord)) {
	var group errgroup.Group
	group.SetLimit(parallelPods)
	for _, p := range pods {
		group.Go(func() error {
			p.lock()
			defer p.unlock()
			if !p.forgotten {
				f(p)
			}
			return nil
		})
	}
	_ = group.Wait()
}

func (h *K8sHandlers) hasStarted() bool {
	select {
	case <-h.started:
		return true
	default:
		return false
	}
}

// ready returns nil when the handlers can enrol a pod.
func (h *K8sHandlers) ready() error {
	if !h.hasStarted() {
		return errStarting
	}
	if fault := h.hostFault.Load(); fault != nil {
		return *fault
	}
	return nil
}

// healthy returns an error when work has stopped moving. An unreachable API
// server or proxy does not count, because a restart would not bring it back.
func (h *K8sHandlers) healthy(now time.Time) error {
	stuck := func(since int64) bool { return since != 0 && now.Sub(time.Unix(0, since)) > stuckAfter }
	for _, p := range h.all() {
		if stuck(p.lockedAt.Load()) {
			return fmt.Errorf("work on pod %s has been stuck for over %s", p.name(), stuckAfter)
		}
	}
	if stuck(h.passMoved.Load()) {
		return fmt.Errorf("a pass over the node's pods has been stuck for over %s", stuckAfter)
	}
	return nil
}
