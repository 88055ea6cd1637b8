// Package translate turns Kubernetes objects into the workloads, services and
// policies that proxies receive. It does no I/O and reads no clock.
//
// Every resource is a function of the present objects alone. A Translator adds
// indexes, so that a change recomputes only the resources that it can reach:
//
//  1. Set and Remove store an object and mark what depends on it (inputs.go).
//  2. Flush resolves Gateways, then services, which may mark more workloads.
//  3. Flush then builds the marked policies and workloads.
package translate

import (
	"maps"
	"slices"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	networkingv1 "k8s.io/api/networking/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/ambientd/ambientd/internal/kube/crd"
	"github.com/ambientd/ambientd/internal/mesh/xds/security"
	"github.com/ambientd/ambientd/internal/mesh/xds/workload"
)

// Resources holds xDS resources by name. In what Flush returns, nil removes a
// name. Messages may share parts with each other, and are read-only.
type Resources struct {
	Addresses map[string]*workload.Address
	Policies  map[string]*security.Authorization
}

// Translator follows a changing cluster. It is not safe for concurrent use, and
// it keeps the objects that it is given, which must not change afterwards.
type Translator struct {
	options Options

	namespaces      table[*corev1.Namespace]
	localities      map[string]*workload.Locality // by node
	pods            table[*corev1.Pod]
	services        table[*corev1.Service]
	slices          table[*discoveryv1.EndpointSlice]
	serviceEntries  table[*crd.ServiceEntry]
	workloadEntries table[*crd.WorkloadEntry]
	policies        table[*crd.AuthorizationPolicy]
	peerAuths       table[*crd.PeerAuthentication]
	gateways        table[*crd.Gateway]
	classes         table[*crd.GatewayClass]
	networkPolicies table[*networkingv1.NetworkPolicy]

	podsOnNode     index[string, *corev1.Pod]
	accountsOf     index[ref, string]                     // by Gateway: the account of each of its pods
	slicesOf       index[ref, *discoveryv1.EndpointSlice] // by Service
	sliceClaims    index[ref, sliceClaim]
	slicesNaming   index[ref, ref]       // by pod: the hand-written slices
	claimants      index[string, source] // the Services and ServiceEntries of each hostname
	entryPolicies  index[ref, ref]       // by ServiceEntry: the policies that target it
	policyMatcher  matcher[ref]
	serviceMatcher matcher[*service]
	peerMatcher    matcher[*crd.PeerAuthentication]
	widePeerAuths  index[string, *crd.PeerAuthentication] // by namespace: those with no selector

	peerLabels   map[labelKey]int           // how often NetworkPolicies' rules read each
	otherProxies index[string, *corev1.Pod] // by node
	podsAtHostIP map[ref]int
	// nodeUsers counts the Services with a node port and the namespaces whose egress is limited.
	nodeUsers int

	network         string
	waypoints       map[ref]*waypoint
	networkGateways []networkGateway
	resolved        map[string][]*service // by hostname

	// Until the first Flush, and after a change that reaches the whole mesh,
	// everything is stale and nothing is marked singly.
	allStale      bool
	staleGateways bool
	staleHosts    sets.Set[string]
	stale         sets.Set[source]
	// produced holds the names last built from a source that can yield several.
	produced map[source][]string
}

// ref names an object of a known kind. The namespace is empty for a cluster-wide kind.
type ref struct{ namespace, name string }

func refOf(o metav1.Object) ref { return ref{o.GetNamespace(), o.GetName()} }
func (r ref) String() string    { return r.namespace + "/" + r.name }

// source is something that resources are built from.
type source struct {
	kind sourceKind
	ref
}

type sourceKind uint8

const (
	fromPod sourceKind = iota
	fromWorkloadEntry
	fromServiceEntry
	fromSlice
	fromService
	fromHostIP
	fromNetworkGateways // all of them together
	fromPolicy
	fromPeerAuth
	fromStrictDefault
	fromWaypoints // all of them together
)

// New returns a translator for an empty cluster.
func New(options Options) *Translator {
	return &Translator{
		options:      options.WithDefaults(),
		localities:   map[string]*workload.Locality{},
		peerLabels:   map[labelKey]int{},
		podsAtHostIP: map[ref]int{},
		resolved:     map[string][]*service{},
		produced:     map[source][]string{},
		staleHosts:   sets.New[string](),
		stale:        sets.New[source](),
		allStale:     true,
	}
}

// Flush returns the resources that may have changed since the last call. Some
// may be as they were, and a removed name may never have been there.
func (t *Translator) Flush() Resources {
	out := Resources{map[string]*workload.Address{}, map[string]*security.Authorization{}}
	if t.allStale || t.staleGateways {
		t.resolveGateways()
	}
	if t.allStale {
		t.markEverything()
	}
	for hostname := range t.staleHosts {
		t.resolveHostname(hostname, out)
	}
	for s := range t.stale {
		t.build(s, out)
	}
	// New sets, since ranging over a cleared one costs as much as it once held.
	t.allStale, t.staleGateways, t.staleHosts, t.stale = false, false, sets.New[string](), sets.New[source]()
	return out
}

func (t *Translator) markEverything() {
	t.staleHosts.Insert(slices.Collect(maps.Keys(t.claimants))...)
	t.stale.Insert(source{kind: fromNetworkGateways}, source{kind: fromStrictDefault}, source{kind: fromWaypoints})
	t.markHostIPs()
	markAll(t, fromPod, t.pods)
	markAll(t, fromWorkloadEntry, t.workloadEntries)
	markAll(t, fromServiceEntry, t.serviceEntries)
	markAll(t, fromSlice, t.slices)
	markAll(t, fromPolicy, t.policies)
	markAll(t, fromPeerAuth, t.peerAuths)
}

func markAll[T any](t *Translator, kind sourceKind, objects table[T]) {
	for namespace := range objects {
		markIn(t, kind, objects, namespace)
	}
}

func markIn[T any](t *Translator, kind sourceKind, objects table[T], namespace string) {
	for name := range objects[namespace] {
		t.stale.Insert(source{kind, ref{namespace, name}})
	}
}

func (t *Translator) build(s source, out Resources) {
	switch s.kind {
	case fromPod:
		out.Addresses[t.podUID(s.ref)] = workloadAddress(buildFrom(t, t.pods, s.ref, t.podWorkload))
	case fromHostIP:
		out.Addresses[t.hostIPUID(s.ref)] = workloadAddress(t.hostIPWorkload(s.ref))
	case fromWorkloadEntry:
		out.Addresses[t.entryUID(s.ref)] = workloadAddress(buildFrom(t, t.workloadEntries, s.ref, t.entryWorkload))
	case fromServiceEntry:
		t.putWorkloads(s, buildFrom(t, t.serviceEntries, s.ref, t.inlineWorkloads), out)
	case fromSlice:
		t.putWorkloads(s, buildFrom(t, t.slices, s.ref, t.sliceWorkloads), out)
	case fromNetworkGateways:
		t.putWorkloads(s, t.networkGatewayWorkloads(), out)
	case fromPolicy:
		out.Policies[s.String()] = buildFrom(t, t.policies, s.ref, t.sentPolicy)
	case fromPeerAuth:
		out.Policies[portPolicyName(s.ref).String()] = buildFrom(t, t.peerAuths, s.ref, t.portPolicy)
	case fromStrictDefault:
		out.Policies[t.strictPolicyName().String()] = t.strictPolicy()
	case fromWaypoints:
		replace(t, s, t.waypointPolicies(), out.Policies)
	}
}

// buildFrom builds nothing for an object that is gone, or is in a namespace that the mesh does not read.
func buildFrom[T, R any](t *Translator, objects table[*T], r ref, build func(*T) R) (built R) {
	if o := objects.get(r); o != nil && t.discovered(r.namespace) {
		built = build(o)
	}
	return built
}

func (t *Translator) putWorkloads(s source, built []*workload.Workload, out Resources) {
	byUID := make(map[string]*workload.Address, len(built))
	for _, w := range built {
		byUID[w.Uid] = workloadAddress(w)
	}
	replace(t, s, byUID, out.Addresses)
}

// replace puts built in the place of what s produced before.
func replace[T any](t *Translator, s source, built, out map[string]*T) {
	for _, name := range t.produced[s] {
		out[name] = nil
	}
	maps.Copy(out, built)
	delete(t.produced, s)
	if len(built) > 0 {
		t.produced[s] = slices.Collect(maps.Keys(built))
	}
}

func workloadAddress(w *workload.Workload) *workload.Address {
	if w == nil {
		return nil
	}
	return &workload.Address{Type: &workload.Address_Workload{Workload: w}}
}
