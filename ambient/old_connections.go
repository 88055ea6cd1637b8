package ambient

import (
	"context"
	"fmt"
	"net/netip"

	corev1 "k8s.io/api/core/v1"

	"github.com/ambientd/ambientd/netns/redirect"
	"github.com/ambientd/ambientd/ztunnelapi"
)

// handleOldConnections counts the connections that predate the rules, and resets all of them or those that policy denies.
func (h *K8sHandlers) handleOldConnections(ctx context.Context, p *podRecord, pod meshPod, resetAll bool) error {
	open, err := h.dataplane.oldConnections(pod)
	if err != nil {
		return err
	}
	first := p.memory.plaintext == uncounted
	p.memory.plaintext = len(open)
	// The proxy hears of them even if they are to be reset, since they show who needs the pod.
	denied := h.dataplane.deniedAmong(ctx, pod, open)
	if resetAll && len(open) > 0 {
		err := h.resetOldConnections(p, pod, open, "Connections that predated enrolment were reset")
		if err == nil {
			h.dataplane.deniedAmong(ctx, pod, nil)
		}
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

func (h *K8sHandlers) resetOldConnections(p *podRecord, pod meshPod, connections []redirect.OldConnection, what string) error {
	for _, c := range connections {
		if err := h.dataplane.resetConnection(pod, c.Socket); err != nil {
			// Some kernels cannot reset. Unless the settings ask for it, the connections are then only counted.
			p.memory.condemned = false
			h.publisher.announceOnce(p, event{corev1.EventTypeWarning, "PlaintextConnections", err.Error()})
			return err
		}
		p.memory.plaintext--
		h.metrics.resets.Inc()
	}
	h.publisher.announce(p, event{corev1.EventTypeNormal, "ConnectionsReset", fmt.Sprintf("%s: %d", what, len(connections))})
	return nil
}

// deniedAmong tells the proxy of all a pod's old connections, and returns those that it denies. Any that it gives no
// verdict on wait for the next sweep.
func (d *MeshDataplane) deniedAmong(ctx context.Context, pod meshPod, old []redirect.OldConnection) (denied []redirect.OldConnection) {
	// No policy reads a client's port.
	type route struct {
		from netip.Addr
		to   netip.AddrPort
	}
	routes := map[route][]redirect.OldConnection{}
	for _, c := range old {
		if c.Direction != redirect.Nested {
			client, server := c.Ends()
			routes[route{client.Addr(), server}] = append(routes[route{client.Addr(), server}], c)
		}
	}
	var list []ztunnelapi.OldConnections
	for _, alike := range routes {
		client, server := alike[0].Ends()
		list = append(list, ztunnelapi.OldConnections{Source: client, Destination: server, Outbound: alike[0].Direction == redirect.Outbound, Count: len(alike)})
	}
	verdicts, _ := d.zds.Denied(ctx, pod.UID, list)
	for _, v := range verdicts {
		denied = append(denied, routes[route{v.Source.Addr(), v.Destination}]...)
	}
	return denied
}
