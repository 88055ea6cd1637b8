package explain

import (
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"

	"github.com/ambientd/ambientd/ambient/membership"
	"github.com/ambientd/ambientd/ambient/status"
	"github.com/ambientd/ambientd/internal/mesh"
)

// What other commands ask of a World.

// Reviving returns a World of other objects with the same settings, in which finished pods run again. It changes no object.
func (w *World) Reviving(objects []metav1.Object) (*World, error) {
	objects, last := slices.Clone(objects), assumedRange().Addr()
	for i, o := range objects {
		pod, ok := o.(*corev1.Pod)
		if !ok || !membership.HasFinished(pod) {
			continue
		}
		pod, last = pod.DeepCopy(), last.Next()
		pod.Status = corev1.PodStatus{PodIP: last.String()}
		delete(pod.Annotations, status.Annotation)
		if w.Enrolls(pod) {
			metav1.SetMetaDataAnnotation(&pod.ObjectMeta, status.Annotation, status.Enabled)
		}
		objects[i] = pod
	}
	revived, err := NewWorld(w.options, objects)
	if err == nil {
		revived.Memberships = w.Memberships
	}
	return revived, err
}

// Namespace returns nil for one that does not exist.
func (w *World) Namespace(name string) *corev1.Namespace { return w.namespaces[name] }

// Enrolls reports whether the agents would enrol a pod.
func (w *World) Enrolls(pod *corev1.Pod) bool {
	return w.Memberships.Decide(pod, w.namespaces[pod.Namespace]).Member
}

// Client stands in for any pod with an identity, as far as egress goes.
func (w *World) Client(namespace, identity string) *mesh.Workload {
	return &mesh.Workload{
		Profile:   &mesh.Profile{Namespace: namespace, Identity: identity, EgressMode: w.translator.EgressMode(namespace)},
		Placement: &mesh.Placement{Network: w.network()},
	}
}

// ExcludesOutbound reports whether a workload's annotations keep a destination from its proxy.
func (w *World) ExcludesOutbound(client *mesh.Workload, to netip.AddrPort) bool {
	config := w.captureOf(client)
	return excluded(config.ExcludeOutboundPorts, config.ExcludeOutboundCIDRs, to.Port(), to.Addr())
}

// ServicesOf returns the Services that select a pod.
func (w *World) ServicesOf(pod *corev1.Pod) (services []*corev1.Service) {
	for _, svc := range w.services[pod.Namespace] {
		if len(svc.Spec.Selector) > 0 && labels.SelectorFromValidatedSet(svc.Spec.Selector).Matches(labels.Set(pod.Labels)) {
			services = append(services, svc)
		}
	}
	return services
}

// PlaintextPorts says on which ports, and from where, a workload's policies admit a client with no identity. It is empty if on none.
func (w *World) PlaintextPorts(server *mesh.Workload) string {
	// Only the ports and addresses that policies name can differ from the others.
	ports, sources := w.named(server)
	other := notAmong(ports)
	admits := func(port uint16) (from []string) {
		for _, source := range append(sources, netip.Prefix{}) {
			own := addressOf(slices.Collect(server.Addresses()), source.Addr())
			if !w.Snapshot.Authorize(server, mesh.Connection{Source: source.Addr(), Destination: netip.AddrPortFrom(own, port)}).Allowed {
				continue
			}
			if !source.IsValid() {
				return []string{"any address"}
			}
			from = append(from, source.String())
		}
		return from
	}
	var open []string
	usual := admits(other)
	for _, port := range slices.Sorted(maps.Keys(ports)) {
		if from := admits(port); from != nil && !slices.Equal(from, usual) {
			open = append(open, fmt.Sprintf("port %d from %s", port, strings.Join(from, ", ")))
		}
	}
	if usual != nil {
		open = append(open, "any port that no policy closes, from "+strings.Join(usual, ", "))
	}
	return strings.Join(open, "; ")
}

// AdmitsAnybody reports whether a workload admits an identity that no policy names, on a port that none names.
func (w *World) AdmitsAnybody(server *mesh.Workload) bool {
	ports, _ := w.named(server)
	stranger := "spiffe://" + w.options.TrustDomain + "/ns/no-such-namespace/sa/no-such-account"
	return w.Snapshot.Authorize(server, mesh.Connection{Identity: stranger, Destination: netip.AddrPortFrom(addressOf(slices.Collect(server.Addresses()), netip.Addr{}), notAmong(ports))}).Allowed
}

func notAmong(ports map[uint16]bool) uint16 {
	port := uint16(65535)
	for ports[port] && port > 0 {
		port--
	}
	return port
}

// named returns the ports and the clients' addresses that a workload's policies read.
func (w *World) named(server *mesh.Workload) (ports map[uint16]bool, sources []netip.Prefix) {
	ports = map[uint16]bool{}
	for _, policy := range w.Snapshot.PoliciesFor(server) {
		if policy == nil {
			continue
		}
		for _, m := range slices.Concat(slices.Concat(policy.Rules...)...) {
			for _, port := range slices.Concat(m.DestinationPorts.Any, m.DestinationPorts.Not) {
				ports[port] = true
			}
			sources = slices.Concat(sources, m.SourceIPs.Any, m.SourceIPs.Not)
		}
	}
	slices.SortFunc(sources, netip.Prefix.Compare)
	return ports, slices.Compact(sources)
}
