//go:build linux

// Package controlbench measures a control plane, ours or istiod, on a real
// kube-apiserver with many pods, and with simulated proxies that acknowledge at once.
package controlbench

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net/http"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/serializer/protobuf"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/intstr"
	"k8s.io/client-go/kubernetes/scheme"

	"github.com/ambientd/ambientd/e2e/lab"
)

const (
	system           = "istio-system"
	podsPerService   = 10
	podsPerNode      = 100
	podsPerNamespace = 1000
	// etcd takes at most 128 operations in a transaction.
	putsPerTransaction = 128
)

// Cluster is an API server that holds pods, with their Services, slices and nodes.
type Cluster struct {
	lab   *lab.Cluster
	pods  int
	token string
	edits int
}

// NewCluster starts a cluster with so many pods. It lasts until Close.
func NewCluster(ctx context.Context, pods int) (*Cluster, error) {
	l, err := lab.Start(ctx, lab.Options{APIOnly: true})
	if err != nil {
		return nil, err
	}
	c := &Cluster{lab: l, pods: pods}
	if err := c.fill(ctx); err != nil {
		l.Close()
		return nil, err
	}
	return c, nil
}

// Close stops the cluster.
func (c *Cluster) Close() error { return c.lab.Close() }

// fill writes straight to etcd while the API server is stopped. Through the API,
// 100,000 pods and their status would take most of an hour.
func (c *Cluster) fill(ctx context.Context) error {
	if err := c.lab.EnsureNamespace(ctx, system, "ztunnel"); err != nil {
		return err
	}
	proxy, err := c.lab.Client.CoreV1().Pods(system).Create(ctx, &corev1.Pod{
		ObjectMeta: metav1.ObjectMeta{Name: "proxy"},
		Spec:       corev1.PodSpec{ServiceAccountName: "ztunnel", Containers: []corev1.Container{{Name: "proxy", Image: "none"}}},
	}, metav1.CreateOptions{})
	if err != nil {
		return err
	}
	if c.token, err = c.lab.PodToken(ctx, proxy, "istio-ca"); err != nil {
		return err
	}
	if err := c.lab.StopDaemon(ctx, lab.Fabric, "kube-apiserver"); err != nil {
		return err
	}
	w := etcdWriter{client: c.lab.HTTPClient(), encoder: protobuf.NewSerializer(scheme.Scheme, scheme.Scheme)}
	for first := 0; first < c.pods; first += podsPerService {
		w.application(first, min(first+podsPerService, c.pods))
		if len(w.puts) > putsPerTransaction-2*podsPerService || first+podsPerService >= c.pods {
			if err := w.commit(ctx); err != nil {
				return fmt.Errorf("filling etcd: %w", err)
			}
		}
	}
	if err := c.lab.StartDaemon(ctx, lab.Fabric, "kube-apiserver"); err != nil {
		return err
	}
	return c.lab.AwaitAPIServer(ctx)
}

func podName(i int) (namespace, name string) {
	return fmt.Sprint("namespace-", i/podsPerNamespace), fmt.Sprintf("application-%d-7d9f8b6c5d-%05x", i/podsPerService, i)
}

type etcdWriter struct {
	client  *http.Client
	encoder runtime.Encoder
	puts    []map[string]map[string][]byte
}

func (w *etcdWriter) put(prefix string, o interface {
	runtime.Object
	metav1.Object
},
) {
	key := "/registry/" + prefix + "/" + o.GetName()
	o.SetUID(types.UID(key))
	o.SetCreationTimestamp(metav1.Now())
	kinds, _, _ := scheme.Scheme.ObjectKinds(o) // They are all built in.
	o.GetObjectKind().SetGroupVersionKind(kinds[0])
	value := runtime.EncodeOrDie(w.encoder, o)
	w.puts = append(w.puts, map[string]map[string][]byte{"requestPut": {"key": []byte(key), "value": []byte(value)}})
}

// application adds the pods from first up to end as one Deployment's. Its Service
// is headless, or the API server would spend minutes recording the addresses.
func (w *etcdWriter) application(first, end int) {
	namespace, _ := podName(first)
	app, node := fmt.Sprint("application-", first/podsPerService), fmt.Sprint("worker-", first/podsPerNode)
	if first%podsPerNamespace == 0 {
		w.put("namespaces", &corev1.Namespace{ObjectMeta: metav1.ObjectMeta{Name: namespace}})
	}
	if first%podsPerNode == 0 {
		w.put("minions", &corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: node, Labels: map[string]string{corev1.LabelTopologyZone: "zone"}}})
	}
	w.put("services/specs/"+namespace, &corev1.Service{
		ObjectMeta: metav1.ObjectMeta{Namespace: namespace, Name: app},
		Spec: corev1.ServiceSpec{
			ClusterIP: corev1.ClusterIPNone, Selector: map[string]string{"app": app},
			Ports: []corev1.ServicePort{{Name: "http", Port: 80, TargetPort: intstr.FromString("http")}},
		},
	})
	slice := &discoveryv1.EndpointSlice{
		ObjectMeta:  metav1.ObjectMeta{Namespace: namespace, Name: app, Labels: map[string]string{discoveryv1.LabelServiceName: app}},
		AddressType: discoveryv1.AddressTypeIPv4,
		Ports:       []discoveryv1.EndpointPort{{Name: new("http"), Port: new(int32(8080))}},
	}
	for i := first; i < end; i++ {
		_, name := podName(i)
		ip := fmt.Sprintf("10.%d.%d.%d", 128+i>>16, i>>8&255, i&255)
		pod := &corev1.Pod{
			ObjectMeta: metav1.ObjectMeta{
				Namespace: namespace, Name: name, GenerateName: app + "-7d9f8b6c5d-",
				Labels:          map[string]string{"app": app, "pod-template-hash": "7d9f8b6c5d"},
				Annotations:     map[string]string{"ambient.istio.io/redirection": "enabled"},
				OwnerReferences: []metav1.OwnerReference{{APIVersion: "apps/v1", Kind: "ReplicaSet", Name: app + "-7d9f8b6c5d", UID: "owner", Controller: new(true)}},
			},
			Spec: corev1.PodSpec{NodeName: node, ServiceAccountName: app, Containers: []corev1.Container{{
				Name: "app", Image: "none", Ports: []corev1.ContainerPort{{Name: "http", ContainerPort: 8080}},
			}}},
			Status: corev1.PodStatus{
				Phase: corev1.PodRunning, PodIP: ip, PodIPs: []corev1.PodIP{{IP: ip}},
				Conditions: []corev1.PodCondition{{Type: corev1.PodReady, Status: corev1.ConditionTrue}},
			},
		}
		w.put("pods/"+namespace, pod)
		slice.Endpoints = append(slice.Endpoints, discoveryv1.Endpoint{
			Addresses: []string{ip}, NodeName: &node,
			TargetRef: &corev1.ObjectReference{Kind: "Pod", Namespace: namespace, Name: name, UID: pod.UID},
		})
	}
	w.put("endpointslices/"+namespace, slice)
}

func (w *etcdWriter) commit(ctx context.Context) error {
	body, err := json.Marshal(map[string]any{"success": w.puts})
	if err != nil {
		return err
	}
	w.puts = nil
	// The client dials inside the lab's network namespace.
	_, err = call(ctx, w.client, http.MethodPost, "http://127.0.0.1:2379/v3/kv/txn", body)
	return err
}

func call(ctx context.Context, client *http.Client, method, url string, body []byte) ([]byte, error) {
	request, err := http.NewRequestWithContext(ctx, method, url, bytes.NewReader(body))
	if err != nil {
		return nil, err
	}
	response, err := client.Do(request)
	if err != nil {
		return nil, err
	}
	defer response.Body.Close()
	answer, err := io.ReadAll(response.Body)
	if response.StatusCode != http.StatusOK {
		return nil, fmt.Errorf("%s: %s: %s", url, response.Status, answer)
	}
	return answer, err
}

// editPod changes a label that shows in a pod's workload, and returns the workload's name.
func (c *Cluster) editPod(ctx context.Context) (resource string, err error) {
	c.edits++
	namespace, name := podName(c.edits * 7919 % c.pods)
	patch := fmt.Appendf(nil, `{"metadata":{"labels":{"version":"v%d"}}}`, c.edits)
	_, err = c.lab.Client.CoreV1().Pods(namespace).Patch(ctx, name, types.MergePatchType, patch, metav1.PatchOptions{}, "status")
	return "Kubernetes//Pod/" + namespace + "/" + name, err
}
