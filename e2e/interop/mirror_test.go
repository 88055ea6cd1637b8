//go:build e2e

package interop

import (
	"encoding/json"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/dynamic"
	"k8s.io/client-go/rest"
	"sigs.k8s.io/yaml"

	"github.com/ambientd/ambientd/e2e/lab"
	"github.com/ambientd/ambientd/internal/testkit/expect"
)

// mirror keeps the objects of manifest files on the API server.
type mirror struct {
	cluster *lab.Cluster
	client  dynamic.Interface
	objects map[string][]*unstructured.Unstructured // by file
	podsOf  map[string][]*corev1.Pod
}

func newMirror(t *testing.T, c *lab.Cluster) *mirror {
	config := rest.CopyConfig(c.Config)
	config.QPS, config.WarningHandler = -1, rest.NoWarnings{}
	client, err := dynamic.NewForConfig(config)
	expect.NoError(t, err)
	return &mirror{cluster: c, client: client, objects: map[string][]*unstructured.Unstructured{}, podsOf: map[string][]*corev1.Pod{}}
}

func (m *mirror) resource(u *unstructured.Unstructured) dynamic.ResourceInterface {
	plural, _ := meta.UnsafeGuessKindToResource(u.GroupVersionKind())
	if u.GetKind() == "Gateway" {
		plural.Resource = "gateways"
	}
	return m.client.Resource(plural).Namespace(u.GetNamespace())
}

func (m *mirror) pods(file string) []*corev1.Pod { return m.podsOf[file] }

// replace deletes a file's objects and creates its new ones. It leaves pods
// pending, and returns them with the status that the manifests give.
func (m *mirror) replace(t *testing.T, file, manifests string) []*corev1.Pod {
	ctx := t.Context()
	for _, u := range m.objects[file] {
		expect.NoError(t, m.resource(u).Delete(ctx, u.GetName(), metav1.DeleteOptions{GracePeriodSeconds: new(int64(0))}))
	}
	m.objects[file], m.podsOf[file] = nil, nil
	for _, document := range strings.Split(manifests, "---\n")[1:] {
		u := new(unstructured.Unstructured)
		expect.NoError(t, yaml.Unmarshal([]byte(document), u))
		var pod *corev1.Pod
		if u.GetKind() == "Pod" {
			pod = new(corev1.Pod)
			expect.NoError(t, runtime.DefaultUnstructuredConverter.FromUnstructured(u.Object, pod))
			expect.NoError(t, m.cluster.EnsureNamespace(ctx, pod.Namespace, pod.Spec.ServiceAccountName))
		}
		created, err := m.resource(u).Create(ctx, u, metav1.CreateOptions{FieldValidation: metav1.FieldValidationStrict})
		if err != nil {
			t.Fatalf("creating\n%s: %v", document, err)
		}
		m.objects[file] = append(m.objects[file], u)
		if pod != nil {
			pod.UID = created.GetUID()
			m.podsOf[file] = append(m.podsOf[file], pod)
		} else if status := u.Object["status"]; status != nil {
			_, err := m.resource(u).Patch(ctx, u.GetName(), types.MergePatchType, marshal(t, map[string]any{"status": status}), metav1.PatchOptions{}, "status")
			expect.NoError(t, err)
		}
	}
	return m.podsOf[file]
}

// setRunning writes a pod's status and, for one that the sandbox's agent has
// enrolled, that agent's annotation.
func (m *mirror) setRunning(t *testing.T, pod *corev1.Pod, annotate bool) {
	patch := map[string]any{"status": pod.Status}
	if annotate {
		patch["metadata"] = metav1.ObjectMeta{Annotations: map[string]string{"ambient.istio.io/redirection": "enabled"}}
	}
	_, err := m.client.Resource(corev1.SchemeGroupVersion.WithResource("pods")).Namespace(pod.Namespace).
		Patch(t.Context(), pod.Name, types.MergePatchType, marshal(t, patch), metav1.PatchOptions{}, "status")
	expect.NoError(t, err)
}

func marshal(t *testing.T, fields map[string]any) []byte {
	text, err := json.Marshal(fields)
	expect.NoError(t, err)
	return text
}
