package crd

import (
	"slices"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
)

// Gateway holds the fields of a Gateway that make it a waypoint or a network gateway.
type Gateway struct {
	metav1.TypeMeta   `json:",inline"`
	metav1.ObjectMeta `json:"metadata"`
	Spec              GatewaySpec   `json:"spec"`
	Status            GatewayStatus `json:"status"`
}

// GatewaySpec is a Gateway's spec.
type GatewaySpec struct {
	GatewayClassName string     `json:"gatewayClassName"`
	Listeners        []Listener `json:"listeners,omitempty"`
}

// Listener is one port of a Gateway.
type Listener struct {
	Name          string        `json:"name"`
	Port          uint32        `json:"port"`
	Protocol      string        `json:"protocol"`
	AllowedRoutes AllowedRoutes `json:"allowedRoutes,omitzero"`
}

// AllowedRoutes tells who may use a listener.
type AllowedRoutes struct {
	Namespaces RouteNamespaces `json:"namespaces,omitzero"`
}

// RouteNamespaces selects namespaces. From is Same (also when empty), All, Selector or None.
type RouteNamespaces struct {
	From     string                `json:"from,omitempty"`
	Selector *metav1.LabelSelector `json:"selector,omitempty"`
}

// GatewayStatus is a Gateway's status.
type GatewayStatus struct {
	Addresses []GatewayAddress `json:"addresses,omitempty"`
}

// GatewayAddress is where a Gateway is reached. Type is IPAddress (also when empty) or Hostname.
type GatewayAddress struct {
	Type  string `json:"type,omitempty"`
	Value string `json:"value"`
}

// DeepCopyObject implements runtime.Object.
func (g *Gateway) DeepCopyObject() runtime.Object {
	out := *g
	out.ObjectMeta = *g.DeepCopy()
	out.Status.Addresses = slices.Clone(g.Status.Addresses)
	out.Spec.Listeners = slices.Clone(g.Spec.Listeners)
	for i := range out.Spec.Listeners {
		namespaces := &out.Spec.Listeners[i].AllowedRoutes.Namespaces
		namespaces.Selector = namespaces.Selector.DeepCopy()
	}
	return &out
}

// GatewayClass supplies defaults to its Gateways through labels and annotations.
type GatewayClass struct {
	metav1.TypeMeta   `json:",inline"`
	metav1.ObjectMeta `json:"metadata"`
	Spec              GatewayClassSpec `json:"spec"`
}

// GatewayClassSpec is a GatewayClass's spec.
type GatewayClassSpec struct {
	ControllerName string `json:"controllerName"`
}

// DeepCopyObject implements runtime.Object.
func (c *GatewayClass) DeepCopyObject() runtime.Object {
	out := *c
	out.ObjectMeta = *c.DeepCopy()
	return &out
}
