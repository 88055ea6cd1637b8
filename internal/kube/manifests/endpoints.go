package manifests

import (
	"encoding/json"
	"fmt"
	"net/netip"

	"go.yaml.in/yaml/v3"
	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"

	"github.com/ambientd/ambientd/internal/kube/resource"
)

// endpoints is the part of an Endpoints object that Kubernetes mirrors.
type endpoints struct {
	Metadata metav1.ObjectMeta
	Subsets  []struct {
		Addresses, NotReadyAddresses []corev1.EndpointAddress
		Ports                        []discoveryv1.EndpointPort
	}
}

// addEndpoints adds the EndpointSlices that the mirroring controller would make.
func (p *manifestParser) addEndpoints(value map[string]any, n *yaml.Node) error {
	var e endpoints
	data, err := json.Marshal(value)
	if err == nil {
		err = json.Unmarshal(data, &e)
	}
	var mirrored []*discoveryv1.EndpointSlice
	if err == nil {
		mirrored, err = e.mirror()
	}
	if err != nil {
		return p.errorf(n.Line, "Endpoints: %w", err)
	}
	for _, slice := range mirrored {
		object, err := runtime.DefaultUnstructuredConverter.ToUnstructured(slice)
		if err == nil {
			err = p.addObject(resource.EndpointSlices.Type, object, n)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

func (e endpoints) mirror() (mirrored []*discoveryv1.EndpointSlice, err error) {
	// A dump of a cluster has the slices that its controller's Endpoints stand for.
	if e.Metadata.Labels[discoveryv1.LabelSkipMirror] == "true" || e.Metadata.Annotations[corev1.EndpointsLastChangeTriggerTime] != "" {
		return nil, nil
	}
	for i, subset := range e.Subsets {
		byType := map[discoveryv1.AddressType]*discoveryv1.EndpointSlice{}
		for j, address := range append(subset.Addresses, subset.NotReadyAddresses...) {
			ip, err := netip.ParseAddr(address.IP)
			if err != nil {
				return nil, fmt.Errorf("invalid address %q: not an IP address", address.IP)
			}
			kind, suffix := discoveryv1.AddressTypeIPv4, "ipv4"
			if ip.Is6() {
				kind, suffix = discoveryv1.AddressTypeIPv6, "ipv6"
			}
			if byType[kind] == nil {
				byType[kind] = &discoveryv1.EndpointSlice{AddressType: kind, Ports: subset.Ports, ObjectMeta: metav1.ObjectMeta{
					Namespace: e.Metadata.Namespace, Name: fmt.Sprintf("%s-mirror-%d-%s", e.Metadata.Name, i, suffix),
					Labels: map[string]string{discoveryv1.LabelServiceName: e.Metadata.Name},
				}}
				mirrored = append(mirrored, byType[kind])
			}
			byType[kind].Endpoints = append(byType[kind].Endpoints, discoveryv1.Endpoint{
				Addresses: []string{address.IP}, NodeName: address.NodeName, TargetRef: address.TargetRef,
				Conditions: discoveryv1.EndpointConditions{Ready: new(j < len(subset.Addresses))},
			})
		}
	}
	return mirrored, nil
}
