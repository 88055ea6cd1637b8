// Package resource names the kinds of Kubernetes object that ambientd reads and writes, and ways to pick objects.
package resource

import (
	"reflect"

	appsv1 "k8s.io/api/apps/v1"
	authenticationv1 "k8s.io/api/authentication/v1"
	certificatesv1 "k8s.io/api/certificates/v1"
	coordinationv1 "k8s.io/api/coordination/v1"
	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	networkingv1 "k8s.io/api/networking/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"

	"github.com/ambientd/ambientd/internal/kube/crd"
)

// Object is a pointer to a Kubernetes object.
type Object interface {
	comparable
	Instance
}

// Instance is an object of any kind.
type Instance interface {
	metav1.Object
	runtime.Object
}

// Kind names a kind of object whose Go type is T.
type Kind[T Object] struct{ *Type }

// The known kinds.
var (
	Pods            = define[*corev1.Pod, *corev1.PodList]("", "Pod", "pods", namespaced)
	Namespaces      = define[*corev1.Namespace, *corev1.NamespaceList]("", "Namespace", "namespaces", clusterWide)
	Nodes           = define[*corev1.Node, *corev1.NodeList]("", "Node", "nodes", clusterWide)
	Services        = define[*corev1.Service, *corev1.ServiceList]("", "Service", "services", namespaced)
	ConfigMaps      = define[*corev1.ConfigMap, *corev1.ConfigMapList]("", "ConfigMap", "configmaps", namespaced)
	Secrets         = define[*corev1.Secret, *corev1.SecretList]("", "Secret", "secrets", namespaced)
	ServiceAccounts = define[*corev1.ServiceAccount, *corev1.ServiceAccountList]("", "ServiceAccount", "serviceaccounts", namespaced)
	Events          = define[*corev1.Event, *corev1.EventList]("", "Event", "events", namespaced)

	EndpointSlices  = define[*discoveryv1.EndpointSlice, *discoveryv1.EndpointSliceList](discoveryv1.GroupName, "EndpointSlice", "endpointslices", namespaced)
	NetworkPolicies = define[*networkingv1.NetworkPolicy, *networkingv1.NetworkPolicyList](networkingv1.GroupName, "NetworkPolicy", "networkpolicies", namespaced)
	DaemonSets      = define[*appsv1.DaemonSet, *appsv1.DaemonSetList](appsv1.GroupName, "DaemonSet", "daemonsets", namespaced)
	Leases          = define[*coordinationv1.Lease, *coordinationv1.LeaseList](coordinationv1.GroupName, "Lease", "leases", namespaced)
	TokenReviews    = define[*authenticationv1.TokenReview, *metav1.List](authenticationv1.GroupName, "TokenReview", "tokenreviews", clusterWide)

	CertificateSigningRequests = define[*certificatesv1.CertificateSigningRequest, *certificatesv1.CertificateSigningRequestList](
		certificatesv1.GroupName, "CertificateSigningRequest", "certificatesigningrequests", clusterWide)

	ServiceEntries        = defineCustom[*crd.ServiceEntry]("networking.istio.io", "ServiceEntry", "serviceentries", namespaced)
	WorkloadEntries       = defineCustom[*crd.WorkloadEntry]("networking.istio.io", "WorkloadEntry", "workloadentries", namespaced)
	WorkloadGroups        = defineCustom[*crd.WorkloadGroup]("networking.istio.io", "WorkloadGroup", "workloadgroups", namespaced)
	AuthorizationPolicies = defineCustom[*crd.AuthorizationPolicy]("security.istio.io", "AuthorizationPolicy", "authorizationpolicies", namespaced)
	PeerAuthentications   = defineCustom[*crd.PeerAuthentication]("security.istio.io", "PeerAuthentication", "peerauthentications", namespaced)
	Gateways              = defineCustom[*crd.Gateway]("gateway.networking.k8s.io", "Gateway", "gateways", namespaced)
	GatewayClasses        = defineCustom[*crd.GatewayClass]("gateway.networking.k8s.io", "GatewayClass", "gatewayclasses", clusterWide)
)

// All lists the known kinds.
var All = []*Type{
	Pods.Type, Namespaces.Type, Nodes.Type, Services.Type, ConfigMaps.Type, Secrets.Type,
	ServiceAccounts.Type, Events.Type, EndpointSlices.Type, DaemonSets.Type, Leases.Type,
	TokenReviews.Type, CertificateSigningRequests.Type, ServiceEntries.Type, WorkloadEntries.Type,
	WorkloadGroups.Type, AuthorizationPolicies.Type, PeerAuthentications.Type, Gateways.Type,
	GatewayClasses.Type, NetworkPolicies.Type,
}

const (
	namespaced  = true
	clusterWide = false
)

// Type is what an API server's client and a manifest directory need to know of a kind.
type Type struct {
	GVK        schema.GroupVersionKind
	Plural     string
	Namespaced bool
	// A custom kind may be missing from a cluster, and has no protobuf form.
	Custom       bool
	object, list reflect.Type
}

func define[T Object, L runtime.Object](group, kind, plural string, namespaced bool) Kind[T] {
	return Kind[T]{&Type{
		GVK:        schema.GroupVersionKind{Group: group, Version: "v1", Kind: kind},
		Plural:     plural,
		Namespaced: namespaced,
		object:     reflect.TypeFor[T]().Elem(),
		list:       reflect.TypeFor[L]().Elem(),
	}}
}

func defineCustom[T Object](group, kind, plural string, namespaced bool) Kind[T] {
	k := define[T, *crd.List[T]](group, kind, plural, namespaced)
	k.Custom = true
	return k
}

// String returns the kind's name, such as "Pod".
func (t *Type) String() string { return t.GVK.Kind }

// Untyped returns the kind for code that treats objects of several kinds alike.
func (t *Type) Untyped() Kind[Instance] { return Kind[Instance]{t} }

func (t *Type) NewObject() Instance     { return reflect.New(t.object).Interface().(Instance) }
func (t *Type) NewList() runtime.Object { return reflect.New(t.list).Interface().(runtime.Object) }

func (t *Type) GroupResource() schema.GroupResource {
	return schema.GroupResource{Group: t.GVK.Group, Resource: t.Plural}
}

// Find returns the first kind that matches, or nil.
func Find(match func(*Type) bool) *Type {
	for _, t := range All {
		if match(t) {
			return t
		}
	}
	return nil
}

// TypeOf returns the kind of o, or nil.
func TypeOf(o metav1.Object) *Type {
	return Find(func(t *Type) bool { return reflect.PointerTo(t.object) == reflect.TypeOf(o) })
}
