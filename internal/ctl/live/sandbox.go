package live

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/ambientd/ambientd/ambient/status"
	"github.com/ambientd/ambientd/internal/agent/podcapture"
	"github.com/ambientd/ambientd/internal/kube"
	"github.com/ambientd/ambientd/internal/sandbox"
	"github.com/ambientd/ambientd/internal/sys/probe"
)

// InSandbox returns the mesh of a running sandbox.
func InSandbox(ctx context.Context, sb *sandbox.Sandbox) (*Mesh, error) {
	info, err := sb.Info(ctx)
	if err != nil {
		return nil, err
	}
	client, err := kube.New(kube.Config{Manifests: info.Manifests, StateDir: info.ClusterState, Writer: "ambientctl"})
	if err != nil {
		return nil, err
	}
	return &Mesh{Cluster: client, Access: sandboxAccess{sb}, StateDir: info.ClusterState}, nil
}

type sandboxAccess struct{ sb *sandbox.Sandbox }

func (a sandboxAccess) Parts(ctx context.Context) (Parts, error) {
	info, err := a.sb.Info(ctx)
	if err != nil {
		return Parts{}, err
	}
	instance := func(part Part, name, node string, p sandbox.Process, port int, path string) Instance {
		in := Instance{Part: part, Name: name, Node: node, Running: true}
		page, err := call(ctx, in, 0, func(ctx context.Context) ([]byte, error) { return a.Get(ctx, in, port, path) })
		// The sandbox gives no PID for a part that has yet to become ready, but such a part answers.
		in.Running, in.Ready = p.PID != 0 || len(page) > 0, err == nil
		return in
	}
	parts := Parts{Controls: []Instance{instance(Control, "control", "", info.Control, controlPort, "/readyz")}}
	slices.SortFunc(info.Nodes, func(a, b sandbox.Node) int { return strings.Compare(a.Name, b.Name) })
	for _, node := range info.Nodes {
		parts.Agents = append(parts.Agents, instance(Agent, "node/"+node.Name, node.Name, node.Agent, agentPort, "/readyz"))
		parts.Proxies = append(parts.Proxies, instance(Proxy, "proxy/"+node.Name, node.Name, node.Proxy, proxyHealthPort, "/healthz/ready"))
	}
	return parts, nil
}

func (a sandboxAccess) Get(ctx context.Context, in Instance, port int, path string) ([]byte, error) {
	return a.sb.Get(ctx, in.Name, fmt.Sprintf("http://127.0.0.1:%d%s", port, path))
}

func (a sandboxAccess) AgentStatus(ctx context.Context, agent Instance) (*status.Node, error) {
	info, err := a.sb.Info(ctx)
	if err != nil {
		return nil, err
	}
	node, ok := info.Node(agent.Node)
	if !ok {
		return nil, fmt.Errorf("the sandbox has no node %s", agent.Node)
	}
	// The directory's own path may be too long for a socket address.
	dir, err := os.Open(filepath.Join(node.Dir, "run"))
	if err != nil {
		return nil, err
	}
	defer dir.Close()
	return status.Fetch(ctx, fmt.Sprintf("/proc/self/fd/%d/status.sock", dir.Fd()))
}

func (a sandboxAccess) Probe(ctx context.Context, _ Instance, pod *corev1.Pod, to netip.AddrPort, hold time.Duration) (probe.Result, error) {
	return probe.Connect(ctx, a.sb.Dialer(pod.Namespace+"/"+pod.Name).DialContext, to, hold)
}

func (a sandboxAccess) Clashes(ctx context.Context, agent Instance, namespace string) (map[string][]uint16, error) {
	info, err := a.sb.Info(ctx)
	if err != nil {
		return nil, err
	}
	taken := map[string][]uint16{}
	for _, pod := range info.Pods {
		name, ok := strings.CutPrefix(pod.Name, namespace+"/")
		if !ok || pod.Node != agent.Node || pod.Enrolled || pod.Waiting != "" {
			continue
		}
		for _, port := range podcapture.ProxyPorts() {
			listener, err := a.sb.Listen(ctx, pod.Name, "tcp", fmt.Sprintf(":%d", port))
			if err == nil {
				listener.Close()
			} else if errors.Is(err, syscall.EADDRINUSE) {
				taken[name] = append(taken[name], port)
			} else {
				return nil, err
			}
		}
	}
	return taken, nil
}
