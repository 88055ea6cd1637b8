package live

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"net/netip"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/serializer"
	"k8s.io/client-go/rest"

	"github.com/ambientd/ambientd/ambient/membership"
	"github.com/ambientd/ambientd/ambient/status"
	"github.com/ambientd/ambientd/internal/kube"
	"github.com/ambientd/ambientd/internal/kube/resource"
	"github.com/ambientd/ambientd/internal/sys/probe"
)

const (
	nameLabel      = "app.kubernetes.io/name"
	componentLabel = "app.kubernetes.io/component"
	agentProgram   = "/usr/local/bin/ambientd"

	// ControlSelector matches the pods and the Service of our control.
	ControlSelector = nameLabel + "=ambientd," + componentLabel + "=control"
)

// InCluster returns the mesh of a kubeconfig's cluster. It does not contact the API server.
func InCluster(kubeconfig, kubeContext string) (*Mesh, error) {
	client, err := kube.New(kube.Config{Kubeconfig: kubeconfig, Context: kubeContext, Writer: "ambientctl", Timeout: apiTimeout})
	if err != nil {
		return nil, err
	}
	config := rest.CopyConfig(client.REST())
	config.NegotiatedSerializer = serializer.NewCodecFactory(runtime.NewScheme()).WithoutConversion()
	// Its requests would put the limit in their URLs, and each call has a deadline of its own.
	config.Timeout = 0
	api, err := rest.UnversionedRESTClientFor(config)
	return &Mesh{Cluster: client, Access: clusterAccess{client, client.REST(), api}}, err
}

type clusterAccess struct {
	client *kube.Client
	config *rest.Config
	// api makes the requests for which client has no type.
	api *rest.RESTClient
}

func (a clusterAccess) Parts(ctx context.Context) (Parts, error) {
	var parts Parts
	// Our agent and proxy carry Istio's labels too, for the sake of Istio's tools.
	const notOurs = "," + nameLabel + "!=ambientd"
	for _, search := range []struct {
		part     Part
		istio    bool
		selector string
		into     *[]Instance
	}{
		{Agent, false, nameLabel + "=ambientd," + componentLabel + "=agent", &parts.Agents},
		{Proxy, false, nameLabel + "=ambientd," + componentLabel + "=proxy", &parts.Proxies},
		{Control, false, ControlSelector, &parts.Controls},
		{Agent, true, "k8s-app=istio-cni-node" + notOurs, &parts.Agents},
		{Proxy, true, "app=ztunnel" + notOurs, &parts.Proxies},
		{Control, true, "app=istiod" + notOurs, &parts.Controls},
	} {
		pods, err := kube.List(ctx, a.client, resource.Pods, resource.Filter{Labels: search.selector})
		if err != nil {
			return Parts{}, fmt.Errorf("looking for the mesh's pods: %w", err)
		}
		for _, pod := range pods {
			if pod.Spec.NodeName == "" && search.part != Control || membership.HasFinished(pod) {
				continue
			}
			*search.into = append(*search.into, Instance{
				Part: search.part, Namespace: pod.Namespace, Name: pod.Name, Node: pod.Spec.NodeName, Istio: search.istio, Pod: pod,
				Running: slices.ContainsFunc(pod.Status.ContainerStatuses, func(c corev1.ContainerStatus) bool { return c.State.Running != nil }),
				Ready:   pod.DeletionTimestamp == nil && IsReady(pod),
			})
		}
		slices.SortStableFunc(*search.into, func(a, b Instance) int {
			return cmp.Or(cmp.Compare(a.Node, b.Node), b.Pod.CreationTimestamp.Compare(a.Pod.CreationTimestamp.Time))
		})
	}
	return parts, nil
}

// IsReady reports whether a pod passes its readiness checks.
func IsReady(pod *corev1.Pod) bool {
	return slices.ContainsFunc(pod.Status.Conditions, func(c corev1.PodCondition) bool { return c.Type == corev1.PodReady && c.Status == corev1.ConditionTrue })
}

func (a clusterAccess) AgentStatus(ctx context.Context, agent Instance) (*status.Node, error) {
	return askAgent[*status.Node](ctx, a, agent, "status", "-o", "json")
}

func (a clusterAccess) Probe(ctx context.Context, agent Instance, pod *corev1.Pod, to netip.AddrPort, hold time.Duration) (probe.Result, error) {
	return askAgent[probe.Result](ctx, a, agent, "probe", "--hold", hold.String(), pod.Namespace+"/"+pod.Name, to.String())
}

func askAgent[T any](ctx context.Context, a clusterAccess, agent Instance, args ...string) (answer T, err error) {
	output, err := a.exec(ctx, agent, append([]string{agentProgram}, args...))
	if err == nil {
		err = json.Unmarshal(output, &answer)
	}
	return answer, err
}

func (a clusterAccess) Clashes(ctx context.Context, agent Instance, namespace string) (map[string][]uint16, error) {
	return askAgent[map[string][]uint16](ctx, a, agent, "clashes", namespace)
}
