package ambient

import (
	"context"
	"fmt"
	"net/netip"

	corev1 "k8s.io/api/core/v1"

	"github.com/ambientd/ambientd/netns"
	"github.com/ambientd/ambientd/netns/redirect"
)

// handleOldConnections counts the connections that predate the rules, and resets all of them or those that policy denies.
func (h *K8sHandlers) handleOldConnections(ctx context.Context, p *podRecord, pod meshPod, resetAll bool) error {
	open, err := h.dataplane.oldConnections(pod)
	if err != nil {
		return err
	}
	first := p.memory.plaintext == uncounted
	p.memory.plaintext = len(open)
	if len(open) == 0 {
		return nil
	}
	if resetAll {
		return h.resetOldConnections(p, pod, open, "Connections that predated enrolment were reset")
	}

	denied, err := h.dataplane.deniedAmong(ctx, pod, open)
	if err != nil {
		return err
	}
	if len(denied) > 0 {
		// The Event tells of a kernel that cannot reset. The pod is in order otherwise, and the next sweep tries again.
		_ = h.resetOldConnections(p, pod, denied, "Connections that predated enrolment, and that policy denies, were reset")
	}
	if first && p.memory.plaintext > 0 {
		h.publisher.announceOnce(p, event{corev1.EventTypeWarning, "PlaintextConnections", fmt.Sprintf(
			"Connections that predate enrolment stay in plaintext until they close: %d", p.memory.plaintext)})
	}
	return nil
}

func (h *K8sHandlers) resetOldConnections(p *podRecord, pod meshPod, sockets []netns.Socket, what string) error {
	for _, socket := range sockets {
		if err := h.dataplane.resetConnection(pod, socket); err != nil {
			// Some kernels cannot reset. Unless the settings ask for it, the connections are then only counted.
			p.memory.condemned = false
			h.publisher.announceOnce(p, event{corev1.EventTypeWarning, "PlaintextConnections", err.Error()})
			return err
		}
		p.memory.plaintext--
		h.metrics.resets.Inc()
	}
	h.publisher.announce(p, event{corev1.EventTypeNormal, "ConnectionsReset", fmt.Sprintf("%s: %d", what, len(sockets))})
	return nil
}

// deniedAmong has the proxy judge a pod's old connections. Those that it gives no verdict on wait for the next sweep.
func (d *MeshDataplane) deniedAmong(ctx context.Context, pod meshPod, old []netns.Socket) (denied []netns.Socket, err error) {
	inbound, err := redirect.Inbound(pod.netns.NS, pod.capture, old)
	if err != nil {
		return nil, unreadable("list the pod's listeners", err)
	}
	// No policy reads a client's port.
	type route struct {
		from netip.Addr
		to   netip.AddrPort
	}
	verdicts := map[route]bool{}
	for _, socket := range inbound {
		r := route{socket.Remote.Addr(), socket.Local}
		if _, asked := verdicts[r]; !asked {
			denies, unanswered := d.zds.Denies(ctx, pod.UID, socket.Remote, socket.Local)
			if unanswered != nil {
				break
			}
			verdicts[r] = denies
		}
		if verdicts[r] {
			denied = append(denied, socket)
		}
	}
	return denied, nil
}
