package explain

import (
	"cmp"
	"net/netip"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"

	"github.com/ambientd/ambientd/ambient/membership"
	"github.com/ambientd/ambientd/ambient/status"
	"github.com/ambientd/ambientd/internal/agent/podcapture"
	"github.com/ambientd/ambientd/internal/ctl/health"
	"github.com/ambientd/ambientd/internal/mesh"
	"github.com/ambientd/ambientd/netns/redirect"
)

func (w *World) peer(of *mesh.Workload, address netip.Addr) Peer {
	if of == nil {
		return Peer{Address: address, Capture: "the mesh does not know this address"}
	}
	p := Peer{Name: of.String(), Address: address, Node: of.Node, Identity: of.Identity}
	pod := w.podOf(of)
	if pod == nil {
		p.Captured, p.Capture = of.HBONE && !of.NativeTunnel, "an entry with no proxy"
		if p.Captured {
			p.Capture = "an entry with a proxy of its own"
		}
		return p
	}
	decision := w.Memberships.Decide(pod, w.namespaces[pod.Namespace])
	p.Captured, p.Capture = pod.Annotations[status.Annotation] != "", decision.Detail
	// That a pod has not opted out goes without saying.
	p.Capture = strings.TrimSuffix(p.Capture, " and the pod matches "+membership.ModeLabel+" notin (none)")
	switch {
	case p.Captured && !decision.Member:
		p.Capture = "its agent has enrolled it"
	case !p.Captured && decision.Member:
		p.Capture = "it is labelled, but no agent has enrolled it"
	}
	return p
}

func (w *World) namespace(name string) *corev1.Namespace {
	return cmp.Or(w.namespaces[name], &corev1.Namespace{})
}

func (w *World) podOf(of *mesh.Workload) *corev1.Pod {
	if of == nil || !strings.Contains(of.UID(), "//Pod/") {
		return nil
	}
	return w.pods[of.String()]
}

func (w *World) annotations(of *mesh.Workload) map[string]string {
	return cmp.Or(w.podOf(of), &corev1.Pod{}).Annotations
}

// passesAsProbe reports whether a connection from a pod's own node skips its proxy, and whether that is certain.
// The client is a hostNetwork pod, or nil for the node itself.
func (w *World) passesAsProbe(client, server *mesh.Workload, port uint16) (passes, certain bool) {
	pod := w.podOf(server)
	tells, asked := w.tellsKubelet[server.Node]
	switch {
	case w.istioCNIs[server.Node]:
		return true, true
	case pod == nil || !slices.Contains(podcapture.ProbePorts(pod), port):
		return false, true
	}
	return client == nil || !tells, client == nil || asked
}

// isFromNodeOf reports whether a client uses the network of a pod's node.
func (w *World) isFromNodeOf(server, client *mesh.Workload, from netip.Addr) bool {
	if client != nil {
		return client.HostNetwork && client.Node == server.Node
	}
	pod := w.podOf(server)
	return pod != nil && (pod.Status.HostIP == from.String() || slices.Contains(pod.Status.HostIPs, corev1.HostIP{IP: from.String()}))
}

// faultOf returns what becomes of a connection at an end that is not in order, or nil.
func (w *World) faultOf(of *mesh.Workload, end string) *Decision {
	pod := w.podOf(of)
	if pod == nil {
		return nil
	}
	switch w.Faults[key(pod)] {
	case health.RulesMissing, health.RulesDiffer:
		return &Decision{Verdict: Depends, Reason: "the " + end + `'s capture rules are gone or changed, so plaintext may pass its proxy by; see "ambientctl status"`}
	case health.NotServed:
		return &Decision{Verdict: Unreachable, Reason: "the " + end + " is captured, but no proxy serves it"}
	}
	return nil
}

func (w *World) hasSidecar(of *mesh.Workload) bool {
	_, ok := w.annotations(of)[membership.SidecarAnnotation]
	return ok && !w.Enrolls(w.podOf(of))
}

func (w *World) captureOf(of *mesh.Workload) (config redirect.Config) {
	if pod := w.podOf(of); pod != nil {
		config, _ = podcapture.Permitted(config, pod.Annotations, w.Memberships.Decide(pod, w.namespaces[pod.Namespace])) // Status reports what is ignored.
	}
	return config
}
