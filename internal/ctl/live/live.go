// Package live is how ambientctl sees a running mesh, in a cluster or in the
// sandbox: its objects, its parts (ours or Istio's), and what each part reports.
package live

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"

	"github.com/ambientd/ambientd/ambient/status"
	"github.com/ambientd/ambientd/internal/kube"
	"github.com/ambientd/ambientd/internal/sys/probe"
)

const (
	// callTimeout keeps one dead node from holding up a report on all of them.
	callTimeout = 30 * time.Second
	// apiTimeout is also the limit that an API server sets itself by default.
	apiTimeout = time.Minute
	// parallelCalls bounds the streams that are open through the API server.
	parallelCalls = 16
	// maxAnswer is well above the config dump of 100,000 workloads.
	maxAnswer = 512 << 20
)

// ErrIstio is the answer to a question that only our own parts take.
var ErrIstio = errors.New("Istio's part does not report this") //nolint:staticcheck // A name.

// Hopeless marks an error after which it is no use to ask again.
type Hopeless struct{ Err error }

func (h Hopeless) Error() string { return h.Err.Error() }

// Mesh is a running mesh. It is safe for concurrent use.
type Mesh struct {
	// Cluster reads and writes the mesh's objects.
	Cluster *kube.Client
	Access  Access
	// StateDir is where the sandbox keeps what a cluster would hold in Secrets. It is empty for a cluster.
	StateDir string
}

// Access is what differs between a cluster and the sandbox.
type Access interface {
	Parts(ctx context.Context) (Parts, error)
	// Get fetches a page from a port on an instance's loopback. Any status but 200 is an error.
	Get(ctx context.Context, in Instance, port int, path string) ([]byte, error)
	Log(ctx context.Context, in Instance, previous bool) ([]byte, error)
	AgentStatus(ctx context.Context, agent Instance) (*status.Node, error)
	Clashes(ctx context.Context, agent Instance, namespace string) (map[string][]uint16, error)
	Probe(ctx context.Context, agent Instance, pod *corev1.Pod, to netip.AddrPort, hold time.Duration) (probe.Result, error)
}

// Part is agent, proxy or control.
type Part string

// The parts of a mesh.
const (
	Agent   Part = "agent"
	Proxy   Part = "proxy"
	Control Part = "control"
)

// Instance is one pod, or in the sandbox one process, of a part.
type Instance struct {
	Part      Part   `json:"part"`
	Namespace string `json:"namespace,omitempty"`
	Name      string `json:"name"`
	Node      string `json:"node,omitempty"`
	// Istio marks istio-cni, ztunnel and istiod.
	Istio bool `json:"istio,omitempty"`
	// Running is true if it can be asked, and Ready if it also passes its readiness check.
	Running bool `json:"running"`
	Ready   bool `json:"ready"`
	// Pod is nil in the sandbox.
	Pod *corev1.Pod `json:"-"`
}

func (in Instance) String() string {
	if in.Part == Control {
		return fmt.Sprintf("control (%s)", in.Name)
	}
	return fmt.Sprintf("the %s on %s", in.Part, in.Node)
}

// container is the one in which the part runs. In the sandbox it is empty.
func (in Instance) container() corev1.Container {
	if in.Pod == nil {
		return corev1.Container{}
	}
	return in.Pod.Spec.Containers[0]
}

func (in Instance) variable(name string) string {
	for _, v := range in.container().Env {
		if v.Name == name {
			return v.Value
		}
	}
	return ""
}

// Parts lists the instances of each part, by node and then newest first.
type Parts struct{ Agents, Proxies, Controls []Instance }

// All lists the instances of every part.
func (p Parts) All() []Instance { return slices.Concat(p.Agents, p.Proxies, p.Controls) }

// OnNodes keeps the instances on some nodes.
func OnNodes(instances []Instance, nodes map[string]bool) []Instance {
	return slices.DeleteFunc(slices.Clone(instances), func(in Instance) bool { return !nodes[in.Node] })
}

// CountReady counts the instances that are ready.
func CountReady(instances []Instance) (ready int) {
	for _, in := range instances {
		if in.Ready {
			ready++
		}
	}
	return ready
}

// Beside our agent, istio-cni is left with the sidecars, however new or ready it is.
func (in Instance) outranks(newer Instance) bool {
	if in.Part == Agent && in.Istio != newer.Istio {
		return newer.Istio
	}
	return in.Ready && !newer.Ready
}

func (in Instance) instance() Instance { return in }

// Serving keeps the instance, or its answer, that serves each node: during an upgrade, the newest that is ready.
func Serving[T interface{ instance() Instance }](all []T) (serving []T) {
	for _, each := range all {
		switch in, last := each.instance(), len(serving)-1; {
		case last < 0 || serving[last].instance().Node != in.Node:
			serving = append(serving, each)
		case in.outranks(serving[last].instance()):
			serving[last] = each
		}
	}
	return serving
}

// Parts finds the mesh's parts. It is no error if there are none.
func (m *Mesh) Parts(ctx context.Context) (Parts, error) { return m.Access.Parts(ctx) }

// Answer is what one instance said, or why it did not.
type Answer[T any] struct {
	Instance
	Value T
	Err   error
}

// Silent reports whether an instance that should have answered did not.
func (a Answer[T]) Silent() bool { return a.Running && a.Err != nil && !errors.Is(a.Err, ErrIstio) }

// Ask puts one question to many instances at once, and keeps their order.
func Ask[T any](ctx context.Context, instances []Instance, question func(context.Context, Instance) (T, error)) []Answer[T] {
	answers := make([]Answer[T], len(instances))
	var group errgroup.Group
	group.SetLimit(parallelCalls)
	for i, in := range instances {
		group.Go(func() error {
			value, err := question(ctx, in)
			answers[i] = Answer[T]{in, value, err}
			return nil
		})
	}
	_ = group.Wait() // Errors are in the answers.
	return answers
}

// call gives a question its time limit, and says whom it was put to.
func call[T any](ctx context.Context, in Instance, extra time.Duration, ask func(context.Context) (T, error)) (T, error) {
	if !in.Running {
		var none T
		return none, fmt.Errorf("%s is not running", in)
	}
	ctx, cancel := context.WithTimeout(ctx, callTimeout+extra)
	defer cancel()
	value, err := ask(ctx)
	if err != nil {
		err = fmt.Errorf("asking %s: %w", in, err)
	}
	return value, err
}

// AgentStatus returns what an agent finds in its node's kernel. For istio-cni the error is ErrIstio.
func (m *Mesh) AgentStatus(ctx context.Context, agent Instance) (*status.Node, error) {
	if agent.Istio {
		return nil, ErrIstio
	}
	return call(ctx, agent, 0, func(ctx context.Context) (*status.Node, error) { return m.Access.AgentStatus(ctx, agent) })
}

// Probe makes one connection from inside a pod, and watches it for as long as hold.
// In a cluster the agent of the pod's node makes it.
func (m *Mesh) Probe(ctx context.Context, parts Parts, pod *corev1.Pod, to netip.AddrPort, hold time.Duration) (probe.Result, error) {
	agents := Serving(OnNodes(parts.Agents, map[string]bool{pod.Spec.NodeName: true}))
	if len(agents) == 0 || agents[0].Istio {
		return probe.Result{}, fmt.Errorf("--probe needs ambientd's agent, and node %q has none", pod.Spec.NodeName)
	}
	return call(ctx, agents[0], hold, func(ctx context.Context) (probe.Result, error) { return m.Access.Probe(ctx, agents[0], pod, to, hold) })
}

// Clashes returns, for the pods of a namespace on an agent's node that are not
// captured, the proxy's ports on which something else already listens.
func (m *Mesh) Clashes(ctx context.Context, agent Instance, namespace string) (map[string][]uint16, error) {
	if agent.Istio {
		return nil, ErrIstio
	}
	return call(ctx, agent, 0, func(ctx context.Context) (map[string][]uint16, error) { return m.Access.Clashes(ctx, agent, namespace) })
}
