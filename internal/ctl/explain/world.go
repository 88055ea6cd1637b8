// Package explain says what becomes of a connection. Objects go through
// control's translation and then the proxy's decisions, so the verdict comes
// from the code that enforces it. Only View does I/O.
package explain

import (
	"errors"
	"fmt"
	"strings"

	corev1 "k8s.io/api/core/v1"
	networkingv1 "k8s.io/api/networking/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/ambientd/ambientd/internal/control/translate"
	"github.com/ambientd/ambientd/internal/ctl/health"
	"github.com/ambientd/ambientd/internal/ctl/live"
	"github.com/ambientd/ambientd/internal/kube/crd"
	"github.com/ambientd/ambientd/internal/mesh"
)

// World is a mesh as its proxies should hold it.
type World struct {
	Objects  []metav1.Object
	Snapshot *mesh.Snapshot
	// Reports says how control takes each of Istio's objects.
	Reports []translate.Report
	// Proxy holds the settings of the source's proxy.
	Proxy mesh.Options
	// NetworkPolicies are the CNI's to enforce, so they change no verdict.
	NetworkPolicies []*networkingv1.NetworkPolicy
	// Faults and Memberships are known only of a running mesh. Faults are by NAMESPACE/NAME.
	Faults      map[string]health.Code
	Memberships live.Memberships

	options    translate.Options
	translator *translate.Translator
	namespaces map[string]*corev1.Namespace
	pods       map[string]*corev1.Pod
	policies   map[string]*crd.AuthorizationPolicy
	services   map[string]map[string]*corev1.Service // by namespace and name
	// tellsKubelet is known for the nodes whose agent has been asked. nodesKnown says that so are all nodes' addresses.
	tellsKubelet map[string]bool
	nodesKnown   bool
	ztunnels     map[string]bool   // by node
	istioCNIs    map[string]bool   // by node
	aliases      map[string]string // ExternalName Services, by hostname
}

// NewWorld translates objects, which must not change afterwards.
func NewWorld(options translate.Options, objects []metav1.Object) (*World, error) {
	w := &World{
		Objects: objects, services: map[string]map[string]*corev1.Service{}, tellsKubelet: map[string]bool{},
		options: options.WithDefaults(), translator: translate.New(options),
		namespaces: map[string]*corev1.Namespace{}, pods: map[string]*corev1.Pod{}, policies: map[string]*crd.AuthorizationPolicy{},
		ztunnels: map[string]bool{}, aliases: map[string]string{},
	}
	for _, o := range objects {
		w.translator.Set(o)
		switch o := o.(type) {
		case *corev1.Namespace:
			w.namespaces[o.Name] = o
		case *corev1.Pod:
			w.pods[key(o)] = o
		case *corev1.Service:
			if w.services[o.Namespace] == nil {
				w.services[o.Namespace] = map[string]*corev1.Service{}
			}
			w.services[o.Namespace][o.Name] = o
			if o.Spec.Type == corev1.ServiceTypeExternalName {
				w.aliases[o.Name+"."+o.Namespace+".svc."+w.options.ClusterDomain] = strings.TrimSuffix(o.Spec.ExternalName, ".")
			}
		case *networkingv1.NetworkPolicy:
			w.NetworkPolicies = append(w.NetworkPolicies, o)
		case *crd.AuthorizationPolicy:
			w.policies[key(o)] = o
		}
	}
	resources := w.translator.Flush()
	w.Reports = w.translator.Reports()
	store := mesh.NewStore()
	var failures []error
	store.Update(func(tx *mesh.Tx) {
		for _, address := range resources.Addresses {
			if address != nil {
				failures = append(failures, tx.PutAddress("", address))
			}
		}
		for _, policy := range resources.Policies {
			if policy != nil {
				failures = append(failures, tx.PutPolicy("", policy))
			}
		}
	})
	w.Snapshot = store.Snapshot()
	if err := errors.Join(failures...); err != nil {
		return nil, fmt.Errorf("a proxy would refuse what these objects translate to: %w", err)
	}
	return w, nil
}

func key(o metav1.Object) string { return o.GetNamespace() + "/" + o.GetName() }

// RootNamespace holds the policies that apply to the whole mesh.
func (w *World) RootNamespace() string { return w.options.RootNamespace }

// Pod finds a pod by NAMESPACE/NAME.
func (w *World) Pod(name string) *corev1.Pod { return w.pods[name] }

// Workload returns what the proxies know of a pod, or nil if it has no address.
func (w *World) Workload(pod *corev1.Pod) *mesh.Workload {
	return w.Snapshot.Workload(w.options.ClusterID + "//Pod/" + key(pod))
}
