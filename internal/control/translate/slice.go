package translate

import (
	"bytes"
	"cmp"
	"maps"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/utils/ptr"

	"github.com/ambientd/ambientd/internal/mesh/xds/workload"
)

// sliceClaim says that an EndpointSlice lists a pod with this UID for a Service.
type sliceClaim struct {
	service ref
	uid     types.UID
	zones   string // that its hints name
}

type podClaim struct {
	pod ref
	sliceClaim
}

// sliceService returns the Service that a slice gives addresses to.
func sliceService(slice *discoveryv1.EndpointSlice) (ref, bool) {
	if slice == nil || slice.AddressType == discoveryv1.AddressTypeFQDN {
		return ref{}, false
	}
	name, ok := slice.Labels[discoveryv1.LabelServiceName]
	return ref{slice.Namespace, name}, ok
}

func isPod(endpoint discoveryv1.Endpoint) bool {
	return endpoint.TargetRef != nil && endpoint.TargetRef.Kind == "Pod"
}

// isHandWritten is false for a slice that only repeats what a Service's selector and its pods say.
func isHandWritten(slice *discoveryv1.EndpointSlice) bool {
	return slice.Labels[discoveryv1.LabelManagedBy] != "endpointslice-controller.k8s.io"
}

func targetOf(slice *discoveryv1.EndpointSlice, endpoint discoveryv1.Endpoint) ref {
	return ref{cmp.Or(endpoint.TargetRef.Namespace, slice.Namespace), endpoint.TargetRef.Name}
}

// namedPods returns the pods that a hand-written slice's endpoints say they are.
func namedPods(slice *discoveryv1.EndpointSlice) (pods []ref) {
	if slice == nil || !isHandWritten(slice) {
		return nil
	}
	for _, endpoint := range slice.Endpoints {
		if isPod(endpoint) {
			pods = append(pods, targetOf(slice, endpoint))
		}
	}
	return pods
}

func podClaims(slice *discoveryv1.EndpointSlice) sets.Set[podClaim] {
	service, ok := sliceService(slice)
	if !ok || isHandWritten(slice) {
		return nil
	}
	claims := sets.New[podClaim]()
	for _, endpoint := range slice.Endpoints {
		if target := endpoint.TargetRef; isPod(endpoint) {
			claims.Insert(podClaim{ref{target.Namespace, target.Name}, sliceClaim{service, target.UID, hintedZones(endpoint)}})
		}
	}
	return claims
}

// sliceWorkloads returns a workload for each endpoint that is not a pod of the Service. As for kube-proxy, such an
// endpoint is its address, with the slice's own ports and conditions.
func (t *Translator) sliceWorkloads(slice *discoveryv1.EndpointSlice) (out []*workload.Workload) {
	name, ok := sliceService(slice)
	s := t.kubernetesService(name)
	if !ok || s == nil {
		return nil
	}
	services := map[string]*workload.PortList{s.key: slicePorts(slice, s)}
	seen := sets.New[string]()
	for _, endpoint := range slice.Endpoints {
		addresses := parseAddresses(endpoint.Addresses)
		if isPod(endpoint) && !isHandWritten(slice) || addresses == nil || seen.Has(endpoint.Addresses[0]) {
			continue
		}
		seen.Insert(endpoint.Addresses[0])
		w := &workload.Workload{
			Uid:         t.options.ClusterID + "/discovery.k8s.io/EndpointSlice/" + refOf(slice).String() + "/" + endpoint.Addresses[0],
			Name:        slice.Name,
			Namespace:   slice.Namespace,
			Addresses:   addresses,
			Network:     t.network,
			TrustDomain: t.trustDomain(),
			ClusterId:   t.options.ClusterID,
			Services:    services,
			// Anyone may write any address here, so it must not identify a workload.
			NetworkMode: workload.NetworkMode_HOST_NETWORK,
			Extensions:  withZoneHints(nil, map[string]string{s.key: hintedZones(endpoint)}),
		}
		if c := endpoint.Conditions; !ptr.Deref(c.Ready, true) {
			w.Status = workload.WorkloadStatus_UNHEALTHY
			extras := &workload.WorkloadExtras{StillServing: ptr.Deref(c.Serving, true) && ptr.Deref(c.Terminating, false)}
			w.Extensions = workload.Extend(w.Extensions, workload.WorkloadExtension, extras)
		}
		w.Node = ptr.Deref(endpoint.NodeName, "")
		if isPod(endpoint) {
			t.takeIdentity(w, t.pods.get(targetOf(slice, endpoint)))
		}
		out = append(out, w)
	}
	return out
}

// takeIdentity lets ztunnel reach an enrolled pod through a hand-written endpoint. Our proxy goes by the address alone.
func (t *Translator) takeIdentity(w *workload.Workload, pod *corev1.Pod) {
	if pod == nil || !isEnrolled(&pod.ObjectMeta) || !t.discovered(pod.Namespace) {
		return
	}
	own := t.podWorkload(pod)
	if own != nil && slices.ContainsFunc(own.Addresses, func(a []byte) bool { return bytes.Equal(a, w.Addresses[0]) }) {
		w.TunnelProtocol, w.Namespace, w.ServiceAccount = own.TunnelProtocol, own.Namespace, own.ServiceAccount
		w.WorkloadName, w.CanonicalName, w.CanonicalRevision = own.WorkloadName, own.CanonicalName, own.CanonicalRevision
	}
}

func slicePorts(slice *discoveryv1.EndpointSlice, s *service) *workload.PortList {
	list := &workload.PortList{}
	for _, port := range slice.Ports {
		if port.Name == nil || port.Port == nil || port.Protocol == nil || !isTCP(*port.Protocol) || !validPort(uint32(*port.Port)) {
			continue
		}
		for _, p := range s.ports {
			if p.name == *port.Name {
				list.Ports = append(list.Ports, &workload.Port{ServicePort: p.number, TargetPort: uint32(*port.Port)})
				break
			}
		}
	}
	return list
}

// hintedZones joins their names by commas, which no label's value has.
func hintedZones(endpoint discoveryv1.Endpoint) string {
	var zones []string
	for _, zone := range ptr.Deref(endpoint.Hints, discoveryv1.EndpointHints{}).ForZones {
		zones = append(zones, zone.Name)
	}
	return strings.Join(zones, ",")
}

// withZoneHints takes the hintedZones for each service's key.
func withZoneHints(extensions []*workload.Extension, zones map[string]string) []*workload.Extension {
	var hints []*workload.ZoneHints_Hint
	for _, key := range slices.Sorted(maps.Keys(zones)) {
		if zones[key] != "" {
			hints = append(hints, &workload.ZoneHints_Hint{Service: key, Zones: strings.Split(zones[key], ",")})
		}
	}
	return workload.Extend(extensions, workload.ZoneHintsExtension, &workload.ZoneHints{Hints: hints})
}
