package ambient

import (
	"context"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/ambientd/ambientd/internal/sys/pace"
)

// A glance at the wires comes this long after an announced change, which leaves a change of
// several steps time to finish. The pause after it bounds what a pod that changes all the time can cost.
const beforeGlance, afterGlance = 200 * time.Millisecond, 300 * time.Millisecond

// runGlances marks the pods whose wires have tripped. A wire stays tripped until its pod has been looked at.
func (h *K8sHandlers) runGlances(ctx context.Context) {
	for h.dataplane.waitForChange(ctx) && pace.Sleep(ctx, beforeGlance) {
		h.pods.markDirty(hasTripped)
		pace.Sleep(ctx, afterGlance)
	}
}

// runSweeps marks every pod that may have drifted.
func (h *K8sHandlers) runSweeps(ctx context.Context) {
	sweeps := time.NewTicker(h.args.RepairInterval)
	defer sweeps.Stop()
	for {
		select {
		case <-ctx.Done():
			return
		case <-sweeps.C:
			h.sweep()
		}
	}
}

func (h *K8sHandlers) sweep() {
	h.pods.markDirty(func(p *podRecord) bool { return !h.isUndisturbed(p) })
	h.repairHost()
}

func hasTripped(p *podRecord) bool {
	if !p.tryLock() {
		return false
	}
	defer p.unlock()
	return p.netns != nil && p.netns.hasTripped()
}

// isUndisturbed reports whether an enrolled pod is sure to be as its last full check found it.
func (h *K8sHandlers) isUndisturbed(p *podRecord) bool {
	if !p.tryLock() {
		return false
	}
	defer p.unlock()
	return p.netns != nil && p.memory.plaintext <= 0 && h.dataplane.isUndisturbed(p.uid, p.netns)
}

// repairHost repairs in place whatever the mode, since no one pod is at fault.
func (h *K8sHandlers) repairHost() {
	repaired, err := h.dataplane.syncHost()
	if err != nil || repaired {
		h.metrics.countRepair(RepairInPlace, causeHost, err)
	}
	if repaired {
		const message = "Restored the host's rules for kubelet probes"
		h.log.Warn(message)
		node := &corev1.Node{}
		node.Name = h.args.NodeName
		h.publisher.client.Event(node, corev1.EventTypeWarning, "HostRulesRepaired", message)
	}
}
