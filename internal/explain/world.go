// Package explain says what becomes of a connection. Objects go through
// control's translation and then the proxy's decisions, so the verdict comes
// from the code that enforces it. The package does no I/O.
package explain

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/ambientd/ambientd/ambient/membership"
	"github.com/ambientd/ambientd/ambient/status"
	"github.com/ambientd/ambientd/internal/cluster/crd"
	"github.com/ambientd/ambientd/internal/mesh"
	"github.com/ambientd/ambientd/internal/translate"
)

// World is a mesh as its proxies should hold it.
type World struct {
	Snapshot *mesh.Snapshot
	// Reports says how control takes each of Istio's objects.
	Reports []translate.Report
	// Proxy holds the settings of the source's proxy.
	Proxy mesh.Options

	options    translate.Options
	translator *translate.Translator
	namespaces map[string]*corev1.Namespace
	pods       map[string]*corev1.Pod
	policies   map[string]*crd.AuthorizationPolicy
}

// NewWorld translates objects, which must not change afterwards.
func NewWorld(options translate.Options, objects []metav1.Object) (*World, error) {
	w := &World{
		options: options.WithDefaults(), translator: translate.New(options),
		namespaces: map[string]*corev1.Namespace{}, pods: map[string]*corev1.Pod{}, policies: map[string]*crd.AuthorizationPolicy{},
	}
	for _, o := range objects {
		w.translator.Set(o)
		switch o := o.(type) {
		case *corev1.Namespace:
			w.namespaces[o.Name] = o
		case *corev1.Pod:
			w.pods[key(o)] = o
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

// Assume changes manifests into what a cluster would make of them: each pod is
// ready, has an address from 198.18.0.0/15 unless it names one, and is enrolled
// if its labels say so. ServiceEntries get their addresses.
func Assume(options translate.Options, objects []metav1.Object) {
	namespaces := map[string]*corev1.Namespace{}
	var entries []*crd.ServiceEntry
	for _, o := range objects {
		switch o := o.(type) {
		case *corev1.Namespace:
			namespaces[o.Name] = o
		case *crd.ServiceEntry:
			entries = append(entries, o)
		}
	}
	for _, allocation := range translate.Allocate(options, entries) {
		allocation.Entry.Status.Addresses = allocation.Addresses
	}
	next := netip.MustParseAddr("198.18.0.0")
	for _, o := range objects {
		pod, ok := o.(*corev1.Pod)
		if !ok {
			continue
		}
		if pod.Status.PodIP == "" && len(pod.Status.PodIPs) == 0 {
			next = next.Next()
			pod.Status.PodIP = next.String()
		}
		if len(pod.Status.Conditions) == 0 {
			pod.Status.Conditions = []corev1.PodCondition{{Type: corev1.PodReady, Status: corev1.ConditionTrue}}
		}
		delete(pod.Annotations, status.Annotation)
		if membership.Default().Decide(pod, cmp.Or(namespaces[pod.Namespace], &corev1.Namespace{})).Member {
			metav1.SetMetaDataAnnotation(&pod.ObjectMeta, status.Annotation, status.Enabled)
		}
	}
}
