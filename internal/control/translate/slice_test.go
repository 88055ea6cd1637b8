package translate

import (
	"fmt"
	"net/netip"
	"testing"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/intstr"
	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/ambientd/ambientd/internal/mesh"
	"github.com/ambientd/ambientd/internal/testkit/expect"
)

func TestAServiceWithASelectorFollowsItsControllersZoneHints(t *testing.T) {
	app := map[string]string{"app": "db"}
	slice := &discoveryv1.EndpointSlice{AddressType: discoveryv1.AddressTypeIPv4, ObjectMeta: metav1.ObjectMeta{Namespace: "shop", Name: "db", Labels: map[string]string{
		discoveryv1.LabelServiceName: "db", discoveryv1.LabelManagedBy: "endpointslice-controller.k8s.io",
	}}}
	objects := []metav1.Object{
		slice,
		&corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: "node", Labels: map[string]string{corev1.LabelTopologyZone: "near"}}},
		&corev1.Service{ObjectMeta: metav1.ObjectMeta{Namespace: "shop", Name: "db"}, Spec: corev1.ServiceSpec{
			ClusterIP: "10.96.0.1", ClusterIPs: []string{"10.96.0.1"}, Selector: app, Ports: []corev1.ServicePort{{Port: 80, TargetPort: intstr.FromInt32(80)}},
		}},
	}
	for i, zone := range []string{"near", "far"} {
		objects = append(objects, &corev1.Pod{
			ObjectMeta: metav1.ObjectMeta{Namespace: "shop", Name: zone, UID: types.UID(zone), Labels: app}, Spec: corev1.PodSpec{NodeName: "node"},
			Status: corev1.PodStatus{PodIP: fmt.Sprint("10.1.0.", i+1), Conditions: readyConditions},
		})
		slice.Endpoints = append(slice.Endpoints, discoveryv1.Endpoint{
			TargetRef: &corev1.ObjectReference{Kind: "Pod", Namespace: "shop", Name: zone, UID: types.UID(zone)},
			Hints:     &discoveryv1.EndpointHints{ForZones: []discoveryv1.ForZone{{Name: zone}}},
		})
	}
	reached := func() string {
		for _, o := range objects {
			Trim(o)
		}
		resources, _ := translateAll(Options{}, objects)
		store := mesh.NewStore()
		store.Update(func(tx *mesh.Tx) {
			for _, address := range resources.Addresses {
				expect.NoError(t, tx.PutAddress("", address))
			}
		})
		client, names := netip.MustParseAddr("10.1.0.2"), sets.New[string]()
		for range 100 {
			route, err := store.Snapshot().Route(mesh.Options{}, mesh.Outbound{
				Source: store.Snapshot().WorkloadAt("", client), SourceIP: client, Destination: netip.MustParseAddrPort("10.96.0.1:80"),
			})
			expect.NoError(t, err)
			names.Insert(route.Workload.Name())
		}
		return fmt.Sprint(sets.List(names))
	}
	expect.Equal(t, "with hints", reached(), "[near]")
	slice.Endpoints[1].Hints = nil
	expect.Equal(t, "with one hint missing", reached(), "[far near]")
}
