package cluster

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

	"github.com/ambientd/ambientd/internal/cluster/crd"
)

// Object is a pointer to a Kubernetes object.
type Object interface {
	comparable
	object
}

type object interface {
	metav1.Object
	runtime.Object
}

// Kind names a kind of object whose Go type is T.
type Kind[T Object] struct{ *resource }

// The kinds that a Client knows.
var (
	Pods            = define[*corev1.Pod, *corev1.PodList]("", "Pod", "pods", namespaced)
	Namespaces      = define[*corev1.Namespace, *corev1.NamespaceList]("", "Namespace", "namespaces", 0)
	Nodes           = define[*corev1.Node, *corev1.NodeList]("", "Node", "nodes", 0)
	Services        = define[*corev1.Service, *corev1.ServiceList]("", "Service", "services", namespaced)
	ConfigMaps      = define[*corev1.ConfigMap, *corev1.ConfigMapList]("", "ConfigMap", "configmaps", namespaced)
	Secrets         = define[*corev1.Secret, *corev1.SecretList]("", "Secret", "secrets", namespaced)
	ServiceAccounts = define[*corev1.ServiceAccount, *corev1.ServiceAccountList]("", "ServiceAccount", "serviceaccounts", namespaced)
	Events          = define[*corev1.Event, *corev1.EventList]("", "Event", "events", namespaced)

	EndpointSlices  = define[*discoveryv1.EndpointSlice, *discoveryv1.EndpointSliceList](discoveryv1.GroupName, "EndpointSlice", "endpointslices", namespaced)
	NetworkPolicies = define[*networkingv1.NetworkPolicy, *networkingv1.NetworkPolicyList](networkingv1.GroupName, "NetworkPolicy", "networkpolicies", namespaced)
	DaemonSets      = define[*appsv1.DaemonSet, *appsv1.DaemonSetList](appsv1.GroupName, "DaemonSet", "daemonsets", namespaced)
	Leases          = define[*coordinationv1.Lease, *coordinationv1.LeaseList](coordinationv1.GroupName, "Lease", "leases", namespaced)
	TokenReviews    = define[*authenticationv1.TokenReview, *metav1.List](authenticationv1.GroupName, "TokenReview", "tokenreviews", 0)

	CertificateSigningRequests = define[*certificatesv1.CertificateSigningRequest, *certificatesv1.CertificateSigningRequestList](
		certificatesv1.GroupName, "CertificateSigningRequest", "certificatesigningrequests", 0)

	ServiceEntries        = defineCustom[*crd.ServiceEntry]("networking.istio.io", "ServiceEntry", "serviceentries", namespaced)
	WorkloadEntries       = defineCustom[*crd.WorkloadEntry]("networking.istio.io", "WorkloadEntry", "workloadentries", namespaced)
	WorkloadGroups        = defineCustom[*crd.WorkloadGroup]("networking.istio.io", "WorkloadGroup", "workloadgroups", namespaced)
	AuthorizationPolicies = defineCustom[*crd.AuthorizationPolicy]("security.istio.io", "AuthorizationPolicy", "authorizationpolicies", namespaced)
	PeerAuthentications   = defineCustom[*crd.PeerAuthentication]("security.istio.io", "PeerAuthentication", "peerauthentications", namespaced)
	Gateways              = defineCustom[*crd.Gateway]("gateway.networking.k8s.io", "Gateway", "gateways", namespaced)
	GatewayClasses        = defineCustom[*crd.GatewayClass]("gateway.networking.k8s.io", "GatewayClass", "gatewayclasses", 0)
)

var resources = []*resource{
	Pods.resource, Namespaces.resource, Nodes.resource, Services.resource, ConfigMaps.resource, Secrets.resource,
	ServiceAccounts.resource, Events.resource, EndpointSlices.resource, DaemonSets.resource, Leases.resource,
	TokenReviews.resource, CertificateSigningRequests.resource, ServiceEntries.resource, WorkloadEntries.resource,
	WorkloadGroups.resource, AuthorizationPolicies.resource, PeerAuthentications.resource, Gateways.resource,
	GatewayClasses.resource, NetworkPolicies.resource,
}

type traits int

const (
	namespaced traits = 1 << iota
	// A custom kind may be missing from a cluster, and has no protobuf form.
	custom
)

// resource is what the backends need to know of a kind.
type resource struct {
	gvk          schema.GroupVersionKind
	plural       string
	traits       traits
	object, list reflect.Type
}

func define[T Object, L runtime.Object](group, kind, plural string, t traits) Kind[T] {
	return Kind[T]{&resource{
		gvk:    schema.GroupVersionKind{Group: group, Version: "v1", Kind: kind},
		plural: plural,
		traits: t,
		object: reflect.TypeFor[T]().Elem(),
		list:   reflect.TypeFor[L]().Elem(),
	}}
}

func defineCustom[T Object](group, kind, plural string, t traits) Kind[T] {
	return define[T, *crd.List[T]](group, kind, plural, t|custom)
}

// String returns the kind's name, such as "Pod".
func (r *resource) String() string { return r.gvk.Kind }

func (r *resource) is(t traits) bool        { return r.traits&t != 0 }
func (r *resource) newObject() object       { return reflect.New(r.object).Interface().(object) }
func (r *resource) newList() runtime.Object { return reflect.New(r.list).Interface().(runtime.Object) }

func (r *resource) groupResource() schema.GroupResource {
	return schema.GroupResource{Group: r.gvk.Group, Resource: r.plural}
}

func findResource(match func(*resource) bool) *resource {
	for _, r := range resources {
		if match(r) {
			return r
		}
	}
	return nil
}

// key names one object.
type key struct {
	*resource
	namespace, name string
}

func keyOf(r *resource, o metav1.Object) key { return key{r, o.GetNamespace(), o.GetName()} }

func (k key) String() string {
	if k.namespace == "" {
		return k.gvk.Kind + " " + k.name
	}
	return k.gvk.Kind + " " + k.namespace + "/" + k.name
}
