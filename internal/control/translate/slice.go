package translate

import (
	discoveryv1 "k8s.io/api/discovery/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/ambientd/ambientd/internal/mesh/xds/workload"
)

// sliceClaim says that an EndpointSlice lists a pod with this UID for a Service.
type sliceClaim struct {
	service ref
	uid     types.UID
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

func podClaims(slice *discoveryv1.EndpointSlice) sets.Set[podClaim] {
	service, ok := sliceService(slice)
	if !ok {
		return nil
	}
	claims := sets.New[podClaim]()
	for _, endpoint := range slice.Endpoints {
		if target := endpoint.TargetRef; isPod(endpoint) {
			claims.Insert(podClaim{ref{target.Namespace, target.Name}, sliceClaim{service, target.UID}})
		}
	}
	return claims
}

// sliceWorkloads returns a workload for each endpoint that is not a pod.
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
		if isPod(endpoint) || addresses == nil || seen.Has(endpoint.Addresses[0]) {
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
			Extensions:  zoneHints(s.key, endpoint.Hints),
		}
		if ready := endpoint.Conditions.Ready; ready != nil && !*ready {
			w.Status = workload.WorkloadStatus_UNHEALTHY
		}
		out = append(out, w)
	}
	return out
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

func zoneHints(serviceKey string, hints *discoveryv1.EndpointHints) []*workload.Extension {
	if hints == nil || len(hints.ForZones) == 0 {
		return nil
	}
	hint := &workload.ZoneHints_Hint{Service: serviceKey}
	for _, zone := range hints.ForZones {
		hint.Zones = append(hint.Zones, zone.Name)
	}
	extension, err := (&workload.ZoneHints{Hints: []*workload.ZoneHints_Hint{hint}}).Extension()
	if err != nil {
		return nil // A zone's name is not UTF-8. Without hints, every endpoint is used.
	}
	return []*workload.Extension{extension}
}
