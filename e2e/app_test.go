//go:build e2e

package e2e

import (
	"errors"
	"fmt"
	"net"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/intstr"

	"github.com/ambientd/ambientd/e2e/lab"
)

// An app is a namespace with a server on the first node, behind the Service
// "server", and a client on the second.
type app struct {
	*cluster
	namespace      string
	server, client *corev1.Pod
	// accounts gives each new pod the service account of its own name.
	accounts bool
}

// newNamespace makes a namespace that is outside the mesh and ends with the test.
func (c *cluster) newNamespace() *app {
	c.t.Helper()
	namespaces := c.Client.CoreV1().Namespaces()
	ns, err := namespaces.Create(c.ctx, &corev1.Namespace{ObjectMeta: metav1.ObjectMeta{GenerateName: "e2e-"}}, metav1.CreateOptions{})
	c.must(err)
	c.t.Cleanup(func() {
		// Deleting a namespace reaches its pods only after some seconds.
		c.must(c.Client.CoreV1().Pods(ns.Name).DeleteCollection(c.ctx, metav1.DeleteOptions{GracePeriodSeconds: new(int64(0))}, metav1.ListOptions{}))
		c.must(namespaces.Delete(c.ctx, ns.Name, metav1.DeleteOptions{}))
	})
	c.must(c.EnsureNamespace(c.ctx, ns.Name, "default"))
	return &app{cluster: c, namespace: ns.Name}
}

// newApp starts an app outside the mesh.
func (c *cluster) newApp() *app {
	c.t.Helper()
	a := c.newNamespace()
	a.deploy()
	return a
}

// newMeshApp starts an app whose pods are enrolled as they are created.
func (c *cluster) newMeshApp() *app {
	c.t.Helper()
	a := c.newNamespace()
	a.label(true)
	a.deploy()
	a.awaitEnrolled(true)
	a.awaitTunnel()
	return a
}

func (a *app) deploy() {
	a.t.Helper()
	_, err := a.Client.CoreV1().Services(a.namespace).Create(a.ctx, &corev1.Service{
		ObjectMeta: metav1.ObjectMeta{Name: "server"},
		Spec: corev1.ServiceSpec{
			Selector: map[string]string{"app": "server"},
			Ports:    []corev1.ServicePort{{Port: 80, TargetPort: intstr.FromInt(8080)}},
		},
	}, metav1.CreateOptions{})
	a.must(err)
	a.create("server", a.node1, "serve")
	a.create("client", a.node2, "serve")
	a.server, a.client = a.awaitPod("server"), a.awaitPod("client")
}

// create makes a pod that runs the probe. One that serves is probed by its kubelet.
func (a *app) create(name, node string, args ...string) {
	a.t.Helper()
	container := corev1.Container{Name: "probe", Image: lab.ProbeImage, ImagePullPolicy: corev1.PullNever, Args: args}
	restart := corev1.RestartPolicyNever
	if args[0] == "serve" {
		restart = corev1.RestartPolicyAlways
		container.ReadinessProbe = &corev1.Probe{
			ProbeHandler:  corev1.ProbeHandler{HTTPGet: &corev1.HTTPGetAction{Port: intstr.FromInt(8081)}},
			PeriodSeconds: 1, TimeoutSeconds: 10,
		}
	}
	account := "default"
	if a.accounts {
		account = name
		a.must(a.EnsureNamespace(a.ctx, a.namespace, account))
	}
	_, err := a.Client.CoreV1().Pods(a.namespace).Create(a.ctx, &corev1.Pod{
		ObjectMeta: metav1.ObjectMeta{Name: name, Labels: map[string]string{"app": name}},
		Spec: corev1.PodSpec{
			NodeName: node, ServiceAccountName: account, Containers: []corev1.Container{container}, RestartPolicy: restart,
			AutomountServiceAccountToken: new(false), EnableServiceLinks: new(false),
		},
	}, metav1.CreateOptions{})
	a.must(err)
}

func (a *app) awaitPod(name string) (pod *corev1.Pod) {
	a.t.Helper()
	a.await("the pod "+name, func() (err error) {
		pod, err = a.Client.CoreV1().Pods(a.namespace).Get(a.ctx, name, metav1.GetOptions{})
		if err == nil && !ready(pod) {
			err = errors.New("it is not ready")
		}
		return err
	})
	return pod
}

// newCaller starts a pod whose first act is to call the server, and waits until it has.
func (a *app) newCaller(name, node string) *corev1.Pod {
	a.t.Helper()
	a.create(name, node, "serve", address(a.server))
	pod := a.awaitPod(name)
	// It listens on the port that it has just called, as a member of a cluster does.
	if pod.Status.ContainerStatuses[0].RestartCount > 0 {
		a.fatalf("%s crashed: %s", name, a.kubectl("logs", "-n", a.namespace, name, "--previous"))
	}
	return pod
}

func (a *app) label(inMesh bool) {
	a.t.Helper()
	label := "istio.io/dataplane-mode-"
	if inMesh {
		label = "istio.io/dataplane-mode=ambient"
	}
	a.kubectl("label", "namespace", a.namespace, label)
}

// awaitEnrolled waits until all of the namespace's running pods are shown as in the mesh, or none.
func (a *app) awaitEnrolled(want bool) {
	a.t.Helper()
	a.await(fmt.Sprint("enrolment to be ", want), func() error {
		pods, err := a.pods(a.namespace, "")
		for _, pod := range pods {
			state := pod.Annotations["ambient.istio.io/redirection"]
			if pod.Status.Phase == corev1.PodRunning && (want && state != "enabled" || !want && state != "") {
				return fmt.Errorf("%s is annotated %q", pod.Name, state)
			}
		}
		return err
	})
}

func address(pod *corev1.Pod) string { return net.JoinHostPort(pod.Status.PodIP, "8080") }

// exec runs the probe in a pod.
func (c *cluster) exec(pod *corev1.Pod, args ...string) (string, error) {
	return c.Kubectl(c.ctx, append([]string{"exec", "-n", pod.Namespace, pod.Name, "--", "/probe"}, args...)...)
}

// call makes one exchange, which the server must see coming from the caller's own address.
func (a *app) call(from *corev1.Pod, target string) error {
	out, err := a.exec(from, "call", target)
	if err != nil {
		return err
	}
	name, seen, _ := strings.Cut(strings.TrimSpace(out), " ")
	if name != "server" || !slices.Contains(from.Status.PodIPs, corev1.PodIP{IP: seen}) {
		return fmt.Errorf("%s answered a call from %v and saw it come from %s", name, from.Status.PodIPs, seen)
	}
	return nil
}

// awaitTunnel waits until the news of the pods' enrolment has reached the
// client's proxy, which shows as a call that leaves no plaintext on the wire.
func (a *app) awaitTunnel() {
	a.t.Helper()
	a.await("calls to use the tunnel", func() error {
		stop := a.sniff()
		err := a.call(a.client, "server:80")
		return errors.Join(err, stop().encrypted())
	})
}

// requireMTLS applies a STRICT PeerAuthentication and waits until it keeps an outsider out.
func (a *app) requireMTLS() {
	a.t.Helper()
	outside := a.newNamespace()
	outside.create("outsider", a.node2, "serve")
	outsider := outside.awaitPod("outsider")
	a.must(a.call(outsider, address(a.server)))
	a.must(a.Apply(a.ctx, fmt.Sprintf(`{"apiVersion": "security.istio.io/v1", "kind": "PeerAuthentication",
		"metadata": {"name": "strict", "namespace": %q}, "spec": {"mtls": {"mode": "STRICT"}}}`, a.namespace)))
	for _, pod := range []*corev1.Pod{a.server, a.client} {
		a.await("plaintext to "+pod.Name+" to be refused", func() error { return a.refused(outsider, address(pod)) })
	}
}

// refused returns nil if the probe ran and its call failed.
func (a *app) refused(from *corev1.Pod, target string) error {
	_, err := a.exec(from, "call", target)
	if err == nil {
		return errors.New("the call was answered")
	}
	if strings.Contains(err.Error(), "probe: ") {
		return nil
	}
	return err
}

// checkNoProbeFailed fails if a kubelet's probe was refused by a pod of the app that had been ready.
func (a *app) checkNoProbeFailed() {
	a.t.Helper()
	events, err := a.Client.CoreV1().Events(a.namespace).List(a.ctx, metav1.ListOptions{FieldSelector: "reason=Unhealthy"})
	a.must(err)
	for _, e := range events.Items {
		// The first probe can come before the server listens.
		starting := strings.Contains(e.Message, "connection refused")
		if name := e.InvolvedObject.Name; !starting && (name == "server" || name == "client") {
			a.fatalf("%s failed %d probes: %s", name, e.Count, e.Message)
		}
	}
}
