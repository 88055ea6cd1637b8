package ambient

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"sync"
	"sync/atomic"
	"time"

	"github.com/ambientd/ambientd/ambient/status"
	"github.com/ambientd/ambientd/internal/agent/podcapture"
	"github.com/ambientd/ambientd/internal/kube"
	"github.com/ambientd/ambientd/internal/sys/pace"
	"github.com/ambientd/ambientd/netns"
)

const (
	// podTimeout bounds one reconciliation's wait for the proxy.
	podTimeout = 15 * time.Second
	// stuckAfter is how long work on one pod, or a pass, may stand still before liveness fails.
	stuckAfter = 2 * time.Minute
)

var errStarting = errors.New("the node's pods and the namespaces have not been read from the API yet")

// K8sHandlers follows the node's pods, through the API and through the CNI
// plugin, and drives the [MeshDataplane] until each pod is as it should be.
// It is the plugin's [cniserver.Handler].
type K8sHandlers struct {
	args      *AmbientArgs
	log       *slog.Logger
	metrics   *metrics
	dataplane *MeshDataplane
	pods      *podTable
	claims    claims
	publisher *publisher

	// started is closed once every pod that was there at the start has been reconciled.
	started chan struct{}
	// passMoved is when the running pass last made progress, in Unix nanoseconds, or 0.
	passMoved atomic.Int64
}

func newK8sHandlers(args *AmbientArgs, client *kube.Client, dataplane *MeshDataplane) *K8sHandlers {
	pods := newPodTable(args, client)
	pods.metrics = newMetrics(args, pods, dataplane)
	return &K8sHandlers{
		args: args, log: args.Logger, metrics: pods.metrics, dataplane: dataplane, pods: pods,
		publisher: &publisher{args: args, log: args.Logger, metrics: pods.metrics, client: client, pods: pods, queue: newQueue()},
		started:   make(chan struct{}),
	}
}

// start reconciles the pods that are already on the node. It touches nothing
// until the watches have listed, so that what the previous agent left keeps
// working however slow the API server is.
func (h *K8sHandlers) start(ctx context.Context) error {
	for !h.pods.isComplete() {
		if !pace.Sleep(ctx, 10*time.Millisecond) {
			return ctx.Err()
		}
	}
	pods := h.pods.all()
	h.pods.each(pods, func(p *podRecord) {
		pod, decision := p.object.Load(), h.pods.decide(p)
		if isAnnotated(pod) && !pod.Spec.HostNetwork {
			p.expect = expectRules
			p.outcome.Store(&outcome{state: status.StateWaiting, annotation: pod.Annotations[status.Annotation]})
		}
		// An agent that died before it could annotate has captured members too.
		if !p.isGone() && (p.expect == expectRules || decision.Member) {
			h.dataplane.keep(p.uid, statusIPs(pod), podcapture.ProbePorts(pod))
		}
	})
	_, _ = h.dataplane.syncHost() // Readiness reports a failure, and each sweep tries again.
	h.pass(ctx, pods)
	close(h.started)
	return ctx.Err()
}

// run reconciles pods as they become dirty.
func (h *K8sHandlers) run(ctx context.Context) {
	defer context.AfterFunc(ctx, h.pods.dirty.ShutDown)()
	for ctx.Err() == nil {
		h.pass(ctx, h.pods.takeDirty())
	}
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
	h.pods.each(pods, func(p *podRecord) {
		defer moved()
		if err := h.visit(ctx, p, trigger{}); errors.Is(err, errNeedsSearch) {
			mu.Lock()
			defer mu.Unlock()
			lost = append(lost, p)
			wanted = append(wanted, netns.Pod{UID: p.uid, IPs: searchIPs(p)})
		}
	})
	if len(lost) == 0 {
		return
	}
	result := h.dataplane.search(wanted)
	defer result.close()
	h.pods.each(lost, func(p *podRecord) {
		defer moved()
		_ = h.visit(ctx, p, trigger{found: result})
	})
}

// visit reconciles a pod, whose lock the caller holds, and schedules a retry if that fails.
func (h *K8sHandlers) visit(ctx context.Context, p *podRecord, t trigger) error {
	if ctx.Err() != nil {
		return ctx.Err()
	}
	ctx, cancel := context.WithTimeout(ctx, podTimeout)
	defer cancel()
	err := h.reconcile(ctx, p, t)
	switch {
	case err == nil:
		h.pods.dirty.Forget(p.uid)
	case !errors.Is(err, errNeedsSearch):
		h.pods.dirty.AddRateLimited(p.uid)
	}
	return err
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
	return h.dataplane.hostFault()
}

// healthy returns an error when work has stopped moving. An unreachable API
// server or proxy does not count, because a restart would not bring it back.
func (h *K8sHandlers) healthy(now time.Time) error {
	stuck := func(since int64) bool { return since != 0 && now.Sub(time.Unix(0, since)) > stuckAfter }
	for _, p := range h.pods.all() {
		if stuck(p.lockedAt.Load()) {
			return fmt.Errorf("work on pod %s has been stuck for over %s", p.name(), stuckAfter)
		}
	}
	if stuck(h.passMoved.Load()) {
		return fmt.Errorf("a pass over the node's pods has been stuck for over %s", stuckAfter)
	}
	return nil
}
