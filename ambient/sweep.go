package ambient

import (
	"context"
	"time"

	corev1 "k8s.io/api/core/v1"
)

// glanceInterval is how soon an announced change is acted on. It also
// bounds what a pod that changes its network all the time can cost.
const glanceInterval = 500 * time.Millisecond

// runSweeps marks every pod that may have drifted.
func (h *K8sHandlers) runSweeps(ctx context.Context) {
	sweeps, glances := time.NewTicker(h.args.RepairInterval), time.NewTicker(glanceInterval)
	defer sweeps.Stop()
	defer glances.Stop()
	for {
		select {
		case <-ctx.Done():
			return
		case <-glances.C:
			h.pods.markDirty(hasTripped)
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
	if !p.mu.TryLock() {
		return false
	}
	defer p.mu.Unlock()
	return p.netns != nil && p.netns.hasTripped()
}

// isUndisturbed reports whether an enrolled pod is sure to be as its last full check found it.
func (h *K8sHandlers) isUndisturbed(p *podRecord) bool {
	if !p.mu.TryLock() {
		return false
	}
	defer p.mu.Unlock()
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
