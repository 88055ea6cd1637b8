package explain

import (
	"cmp"
	"net/netip"
	"slices"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/intstr"

	"github.com/ambientd/ambientd/ambient/membership"
	"github.com/ambientd/ambientd/ambient/status"
	"github.com/ambientd/ambientd/internal/control/translate"
	"github.com/ambientd/ambientd/internal/kube/crd"
	"github.com/ambientd/ambientd/internal/sys/wellknown"
)

const gatewayLabel = "gateway.networking.k8s.io/gateway-name"

// assumedRange holds the addresses that Assume makes up. It is reserved for benchmarks, so no cluster uses it.
func assumedRange() netip.Prefix { return netip.MustParsePrefix("198.18.0.0/15") }

// Assume changes manifests into what a cluster would make of them: each pod is
// ready, has an address unless it names one, and is enrolled if its labels say
// so. ServiceEntries get their addresses, and Istio's waypoints are deployed.
func Assume(options translate.Options, objects []metav1.Object) []metav1.Object {
	last := assumedRange().Addr()
	address := func() string { last = last.Next(); return last.String() }
	namespaces := map[string]*corev1.Namespace{}
	hostIPs := map[string][]corev1.HostIP{}
	var entries []*crd.ServiceEntry
	for _, o := range objects {
		switch o := o.(type) {
		case *corev1.Namespace:
			namespaces[o.Name] = o
		case *corev1.Node:
			for _, a := range o.Status.Addresses {
				if a.Type == corev1.NodeInternalIP {
					hostIPs[o.Name] = append(hostIPs[o.Name], corev1.HostIP{IP: a.Address})
				}
			}
		case *crd.ServiceEntry:
			entries = append(entries, o)
		case *crd.Gateway:
			if o.Spec.GatewayClassName == "istio-waypoint" && len(o.Status.Addresses) == 0 {
				objects = append(slices.Clip(objects), deployWaypoint(o, address())...)
			}
		}
	}
	for _, allocation := range translate.Allocate(options, entries) {
		allocation.Entry.Status.Addresses = allocation.Addresses
	}
	for _, o := range objects {
		pod, ok := o.(*corev1.Pod)
		if !ok {
			continue
		}
		if pod.Status.PodIP == "" && len(pod.Status.PodIPs) == 0 {
			pod.Status.PodIP = address()
		}
		if len(pod.Status.HostIPs) == 0 {
			pod.Status.HostIPs = hostIPs[pod.Spec.NodeName]
		}
		if len(pod.Status.Conditions) == 0 {
			pod.Status.Conditions = []corev1.PodCondition{{Type: corev1.PodReady, Status: corev1.ConditionTrue}}
		}
		delete(pod.Annotations, status.Annotation)
		if membership.Default().Decide(pod, cmp.Or(namespaces[pod.Namespace], &corev1.Namespace{})).Member {
			metav1.SetMetaDataAnnotation(&pod.ObjectMeta, status.Annotation, status.Enabled)
		}
	}
	return objects
}

// deployWaypoint returns the Service and the pod that istiod makes for a Gateway, all named after it.
func deployWaypoint(gateway *crd.Gateway, clusterIP string) []metav1.Object {
	gateway.Status.Addresses = []crd.GatewayAddress{{Value: clusterIP}}
	meta := metav1.ObjectMeta{Namespace: gateway.Namespace, Name: gateway.Name, Labels: map[string]string{
		gatewayLabel: gateway.Name, membership.ModeLabel: membership.ModeNone, "gateway.istio.io/managed": "istio.io-mesh-controller",
	}}
	return []metav1.Object{
		&corev1.Pod{ObjectMeta: meta, Spec: corev1.PodSpec{ServiceAccountName: gateway.Name}},
		&corev1.Service{ObjectMeta: meta, Spec: corev1.ServiceSpec{
			Type: corev1.ServiceTypeClusterIP, ClusterIP: clusterIP, ClusterIPs: []string{clusterIP}, Selector: map[string]string{gatewayLabel: gateway.Name},
			Ports: []corev1.ServicePort{{Name: "mesh", Protocol: corev1.ProtocolTCP, Port: wellknown.HBONEPort, TargetPort: intstr.FromInt32(wellknown.HBONEPort)}},
		}},
	}
}
