package lab

import (
	"context"

	authenticationv1 "k8s.io/api/authentication/v1"
	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

// EnsureNamespace creates a namespace and the named service accounts in it,
// where they are missing.
func (c *Cluster) EnsureNamespace(ctx context.Context, name string, accounts ...string) error {
	_, err := c.Client.CoreV1().Namespaces().Create(ctx, &corev1.Namespace{ObjectMeta: metav1.ObjectMeta{Name: name}}, metav1.CreateOptions{})
	if err := ignoreExisting(err); err != nil {
		return err
	}
	for _, account := range accounts {
		_, err := c.Client.CoreV1().ServiceAccounts(name).Create(ctx, &corev1.ServiceAccount{ObjectMeta: metav1.ObjectMeta{Name: account}}, metav1.CreateOptions{})
		if err := ignoreExisting(err); err != nil {
			return err
		}
	}
	return nil
}

// PodToken returns what a kubelet would project into the pod: a token for its
// service account, bound to the pod, for the audience.
func (c *Cluster) PodToken(ctx context.Context, pod *corev1.Pod, audience string) (string, error) {
	token, err := c.Client.CoreV1().ServiceAccounts(pod.Namespace).CreateToken(ctx, pod.Spec.ServiceAccountName,
		&authenticationv1.TokenRequest{Spec: authenticationv1.TokenRequestSpec{
			Audiences:      []string{audience},
			BoundObjectRef: &authenticationv1.BoundObjectReference{APIVersion: "v1", Kind: "Pod", Name: pod.Name, UID: pod.UID},
		}}, metav1.CreateOptions{})
	if err != nil {
		return "", err
	}
	return token.Status.Token, nil
}

// Expose makes a Service for a process that listens in the fabric. With an
// empty clusterIP, one is allocated.
func (c *Cluster) Expose(ctx context.Context, namespace, name, clusterIP string, ports ...corev1.ServicePort) error {
	_, err := c.Client.CoreV1().Services(namespace).Create(ctx, &corev1.Service{
		ObjectMeta: metav1.ObjectMeta{Name: name},
		Spec:       corev1.ServiceSpec{ClusterIP: clusterIP, Ports: ports},
	}, metav1.CreateOptions{})
	if err != nil {
		// A second request for the same cluster IP is invalid rather than a conflict.
		if _, getErr := c.Client.CoreV1().Services(namespace).Get(ctx, name, metav1.GetOptions{}); getErr != nil {
			return err
		}
	}
	slice := &discoveryv1.EndpointSlice{
		ObjectMeta:  metav1.ObjectMeta{Name: name, Labels: map[string]string{discoveryv1.LabelServiceName: name}},
		AddressType: discoveryv1.AddressTypeIPv4,
		Endpoints:   []discoveryv1.Endpoint{{Addresses: []string{FabricIP}, Conditions: discoveryv1.EndpointConditions{Ready: new(true)}}},
	}
	for _, p := range ports {
		slice.Ports = append(slice.Ports, discoveryv1.EndpointPort{Name: &p.Name, Port: &p.Port, Protocol: &p.Protocol})
	}
	_, err = c.Client.DiscoveryV1().EndpointSlices(namespace).Create(ctx, slice, metav1.CreateOptions{})
	return ignoreExisting(err)
}

func ignoreExisting(err error) error {
	if apierrors.IsAlreadyExists(err) {
		return nil
	}
	return err
}
