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

	namespaces      map[string]*corev1.Namespace
	localities      map[string]*workload.Locality // by node
	pods            table[*corev1.Pod]
	services        table[*corev1.Service]
	slices          table[*discoveryv1.EndpointSlice]
	serviceEntries  table[*crd.ServiceEntry]
	workloadEntries table[*crd.WorkloadEntry]
	policies        table[*crd.AuthorizationPolicy]
	peerAuths       table[*crd.PeerAuthentication]
	gateways        table[*crd.Gateway]
	classes         map[string]*crd.GatewayClass

	podsOnNode     index[string, ref]
	podsOfGateway  index[ref, ref]
	slicesOf       index[ref, string] // by Service
	sliceClaims    index[ref, sliceClaim]
	claimants      index[string, source] // the Services and ServiceEntries of each hostname
	policyMatcher  matcher[ref]
	serviceMatcher matcher[*service]
	peerMatcher    matcher[ref]
	widePeerAuths  index[string, string] // by namespace: those with no selector

	network         string
	waypoints       map[ref]*waypoint
	networkGateways []networkGateway
	resolved        map[string][]*service // by hostname, one for each namespace

	// Until the first Flush, and after a change that reaches the whole mesh,
	// everything is stale and nothing is marked singly.
	allStale      bool
	staleGateways bool
	staleHosts    sets.Set[string]
	stale         sets.Set[source]
	// produced holds the names last built from a source that can yield several.
	produced map[source][]string
}

// ref names an object of a known kind.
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
	fromNetworkGateways // all of them together
	fromPolicy
	fromPeerAuth
	fromStrictDefault
	fromWaypoints // all of them together
)

// New returns a translator for an empty cluster.
func New(options Options) *Translator {
	return &Translator{
		options:    options.WithDefaults(),
		namespaces: map[string]*corev1.Namespace{},
		localities: map[string]*workload.Locality{},
		classes:    map[string]*crd.GatewayClass{},
		resolved:   map[string][]*service{},
		produced:   map[source][]string{},
		staleHosts: sets.New[string](),
		stale:      sets.New[source](),
		allStale:   true,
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
	visible := t.discovered(s.namespace)
	switch s.kind {
	case fromPod:
		var w *workload.Workload
		if pod := t.pods.get(s.ref); pod != nil && visible {
			w = t.podWorkload(pod)
		}
		out.Addresses[t.podUID(s.ref)] = workloadAddress(w)
	case fromWorkloadEntry:
		var w *workload.Workload
		if entry := t.workloadEntries.get(s.ref); entry != nil && visible {
			w = t.entryWorkload(entry)
		}
		out.Addresses[t.entryUID(s.ref)] = workloadAddress(w)
	case fromServiceEntry:
		var built []*workload.Workload
		if entry := t.serviceEntries.get(s.ref); entry != nil && visible {
			built = t.inlineWorkloads(entry)
		}
		t.putWorkloads(s, built, out)
	case fromSlice:
		var built []*workload.Workload
		if slice := t.slices.get(s.ref); slice != nil && visible {
			built = t.sliceWorkloads(slice)
		}
		t.putWorkloads(s, built, out)
	case fromNetworkGateways:
		t.putWorkloads(s, t.networkGatewayWorkloads(), out)
	case fromPolicy:
		var p *security.Authorization
		if policy := t.policies.get(s.ref); policy != nil && visible {
			p, _ = authorization(policy, t.options)
		}
		out.Policies[s.String()] = p
	case fromPeerAuth:
		var p *security.Authorization
		if auth := t.peerAuths.get(s.ref); auth != nil && visible {
			p = t.portPolicy(auth)
		}
		out.Policies[portPolicyName(s.ref).String()] = p
	case fromStrictDefault:
		out.Policies[t.strictPolicyName().String()] = t.strictPolicy()
	case fromWaypoints:
		replace(t, s, t.waypointPolicies(), out.Policies)
	}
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
