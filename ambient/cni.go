package ambient

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/ambientd/ambientd/cniserver"
	"github.com/ambientd/ambientd/ztunnelapi"
)

// proxyWait is how long ADD waits for a proxy to connect.
const proxyWait = 5 * time.Second

// Add answers CNI ADD. It returns nil only when the sandbox is captured and
// served, or the pod is known not to belong in the mesh.
func (h *K8sHandlers) Add(ctx context.Context, call cniserver.Sandbox) error {
	if h.ignores(call) {
		return nil
	}
	err := h.add(ctx, call)
	if errors.Is(err, ztunnelapi.ErrNoProxy) {
		waitCtx, cancel := context.WithTimeout(ctx, proxyWait)
		defer cancel()
		if h.dataplane.waitForProxy(waitCtx) == nil {
			err = h.add(ctx, call)
		}
	}
	if errors.Is(err, errPending) || err != nil && errors.Is(err, ctx.Err()) {
		return fmt.Errorf("%w: %w", cniserver.ErrTryAgain, err)
	}
	return err
}

func (h *K8sHandlers) ignores(call cniserver.Sandbox) bool {
	return call.PodName == "" || slices.Contains(h.args.Membership.ExcludeNamespaces, call.PodNamespace)
}

func (h *K8sHandlers) add(ctx context.Context, call cniserver.Sandbox) error {
	select {
	case <-h.started:
	case <-ctx.Done():
		return fmt.Errorf("%w: %w", cniserver.ErrTryAgain, errStarting)
	}
	p, err := h.pods.lockNewPod(ctx, call)
	if err != nil {
		return err
	}
	defer p.unlock()

	ns, err := h.dataplane.open(call)
	if err != nil {
		if p.decision.Member {
			return err
		}
		h.log.Debug("a pod outside the mesh starts unseen", "pod", p.name(), "error", err)
		return nil
	}
	h.adoptAnnounced(ctx, p, ns)
	if h.pods.holds(p) {
		err = h.visit(ctx, p, trigger{starting: true})
	} else {
		h.claims.drop(p)
	}
	switch {
	case p.netns != ns && p.decision.Member:
		return fmt.Errorf("%w: pod %s is gone", cniserver.ErrTryAgain, p.name())
	case p.decision.Member:
		return err
	}
	return nil
}

// Del answers CNI DEL, once the proxy has passed on what it has acknowledged in the sandbox. It ignores
// the late DEL of a sandbox that has been replaced.
func (h *K8sHandlers) Del(ctx context.Context, call cniserver.Sandbox) error {
	pods := slices.DeleteFunc(h.pods.all(), func(p *podRecord) bool {
		if call.PodUID != "" {
			return p.uid != call.PodUID
		}
		return call.PodName != "" && p.name() != call.PodNamespace+"/"+call.PodName
	})
	named, err := h.dataplane.open(call)
	if err == nil {
		defer named.close()
		// No pod's lock is held, or a pass over the node would wait too.
		if !h.dataplane.awaitDelivery(ctx, named) {
			h.log.Warn("a pod's network goes before its peer has taken all that it sent", "pod", call.PodNamespace+"/"+call.PodName, "waited", deliveryLimit.String())
		}
	}
	h.deleteNetns(ctx, pods, func(ns *podNetns) bool {
		if ns.cni != nil {
			return ns.cni.ContainerID == call.ContainerID && ns.cni.IfName == call.IfName
		}
		return err == nil && ns.ID() == named.ID()
	})
	return nil
}

// GC answers CNI GC: it releases the network's sandboxes that are not in valid.
// Those that an earlier agent was told of are left to the sweep.
func (h *K8sHandlers) GC(ctx context.Context, network string, valid []cniserver.Attachment) error {
	h.deleteNetns(ctx, h.pods.all(), func(ns *podNetns) bool {
		return ns.cni != nil && ns.cni.Network == network &&
			!slices.Contains(valid, cniserver.Attachment{ContainerID: ns.cni.ContainerID, IfName: ns.cni.IfName})
	})
	return nil
}

func (h *K8sHandlers) deleteNetns(ctx context.Context, pods []*podRecord, ended func(*podNetns) bool) {
	h.pods.each(pods, func(p *podRecord) {
		if p.netns != nil && ended(p.netns) {
			p.ended, p.expect = &endedNetns{p.netns.ID(), p.netns.path, time.Now()}, expectAdd
			h.endNetns(ctx, p)
			h.pods.dirty.Add(p.uid)
		}
	})
}

// Check answers CNI CHECK from the kernel and the proxy. It repairs nothing
// itself, but a failure brings the pod's next reconciliation forward. A runtime
// may recreate a pod that fails, so all pass until the agent and a proxy are up.
func (h *K8sHandlers) Check(ctx context.Context, call cniserver.Sandbox) error {
	if h.ignores(call) || !h.hasStarted() || !h.dataplane.hasProxy() {
		return nil
	}
	p, err := h.pods.lockPod(ctx, call, nil)
	if err != nil {
		return err
	}
	defer p.unlock()
	if !p.decision.Member {
		return nil
	}
	if err := h.check(p, call); err != nil {
		h.pods.dirty.Add(p.uid)
		return fmt.Errorf("pod %s is not properly in the mesh: %w", p.name(), err)
	}
	return nil
}

func (h *K8sHandlers) check(p *podRecord, call cniserver.Sandbox) error {
	named, err := h.dataplane.open(call)
	if err != nil {
		return err
	}
	defer named.close()
	pod, _ := describe(h.args, p, named)
	err = h.dataplane.check(pod)
	if err == nil && (p.netns == nil || p.netns.ID() != named.ID()) {
		return errors.New("the proxy was not given this sandbox")
	}
	return err
}

// Status answers CNI STATUS. It does not depend on a proxy, whose own pod could
// not start on a node that STATUS has made unready.
func (h *K8sHandlers) Status(context.Context) error {
	if !h.hasStarted() {
		return errStarting
	}
	return h.healthy(time.Now())
}
