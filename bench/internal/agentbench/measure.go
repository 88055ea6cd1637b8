//go:build linux

package agentbench

import (
	"context"
	"errors"
	"fmt"
	"math"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"time"

	"github.com/containernetworking/cni/libcni"
	"github.com/containernetworking/cni/pkg/invoke"
	"github.com/prometheus/procfs"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	coreclient "k8s.io/client-go/kubernetes/typed/core/v1"
	"k8s.io/client-go/rest"

	"github.com/ambientd/ambientd/ambient/status"
	"github.com/ambientd/ambientd/e2e/lab"
	"github.com/ambientd/ambientd/ztunnelapi"
)

const (
	timeLimit = 15 * time.Minute
	// kubeletDelay is the least that passes between a pod's creation and its
	// ADD. Without it istio-cni's watch can lag, and then its ADD fails.
	kubeletDelay = 25 * time.Millisecond
	addAttempts  = 3
)

// node is the state of one measurement.
type node struct {
	job
	api       *coreclient.CoreV1Client
	namespace string
	proxy     standIn
	created   int
}

func measure(ctx context.Context, j job) (r Result, err error) {
	ctx, cancel := context.WithTimeout(ctx, timeLimit)
	defer cancel()
	n, err := newNode(ctx, j)
	if err != nil {
		return r, fmt.Errorf("making the node: %w", err)
	}
	running := make([]*pod, j.Load.Pods)
	for i := range running {
		if running[i], err = n.createPod(ctx); err == nil {
			err = n.runPod(ctx, running[i])
		}
		if err != nil {
			return r, fmt.Errorf("starting a pod: %w", err)
		}
	}
	agent, err := startAgent(j)
	if err == nil {
		err = n.awaitAgent(ctx, agent)
	}
	if err != nil {
		return r, fmt.Errorf("starting the agent: %w", err)
	}

	if r.Enroll, err = n.enroll(ctx, running); err != nil {
		return r, fmt.Errorf("enrolling the running pods: %w", err)
	}
	if r.ResidentBytes, r.IdleCores, err = watchIdle(agent.Pid, j.Load.Idle); err != nil {
		return r, err
	}
	adds, err := n.timeAdds(ctx)
	if err != nil {
		return r, err
	}
	r.AddP50, r.AddP99 = percentile(adds, 0.5), percentile(adds, 0.99)
	plugin, err := os.Stat(filepath.Join(binDir, filepath.Base(j.Agent.Plugin)))
	if err != nil {
		return r, err
	}
	r.PluginBytes = plugin.Size()
	return r, n.api.Pods(n.namespace).DeleteCollection(ctx, *metav1.NewDeleteOptions(0), metav1.ListOptions{})
}

func newNode(ctx context.Context, j job) (n *node, err error) {
	if err := enterRoot(j); err != nil {
		return nil, err
	}
	if err := joinFabric(j); err != nil {
		return nil, err
	}
	n = &node{job: j, namespace: fmt.Sprint("pods-", j.Serial)}
	n.api, err = coreclient.NewForConfig(&rest.Config{
		Host: "https://" + net.JoinHostPort(lab.FabricIP, apiPort), BearerToken: j.Token, QPS: -1,
		TLSClientConfig: rest.TLSClientConfig{CAData: j.CA},
		ContentConfig:   rest.ContentConfig{ContentType: "application/vnd.kubernetes.protobuf"},
	})
	if err != nil {
		return nil, err
	}
	named := func(name string) metav1.ObjectMeta { return metav1.ObjectMeta{Name: name} }
	err = lab.Await(ctx, "the API server to take the node", func(ctx context.Context) error {
		_, err := n.api.Nodes().Create(ctx, &corev1.Node{ObjectMeta: named(j.nodeName())}, metav1.CreateOptions{})
		return err
	})
	if err == nil {
		_, err = n.api.Namespaces().Create(ctx, &corev1.Namespace{ObjectMeta: named(n.namespace)}, metav1.CreateOptions{})
	}
	if err == nil {
		_, err = n.api.ServiceAccounts(n.namespace).Create(ctx, &corev1.ServiceAccount{ObjectMeta: named("default")}, metav1.CreateOptions{})
	}
	return n, err
}

// awaitAgent connects the stand-in proxy, and returns when both are ready.
func (n *node) awaitAgent(ctx context.Context, agent *os.Process) error {
	// These goroutines end with the node's process.
	proxy := ztunnelapi.NewClient(ztunnelapi.ClientConfig{Handler: &n.proxy})
	go func() { _ = proxy.Run(ctx) }()
	alive, exited := context.WithCancel(ctx)
	defer exited()
	go func() {
		_, _ = agent.Wait()
		exited()
	}()
	return lab.Await(alive, "the agent", func(context.Context) error {
		response, err := http.Get(n.Agent.ReadyURL)
		if err != nil {
			return err
		}
		response.Body.Close()
		if response.StatusCode != http.StatusOK {
			return errors.New(response.Status)
		}
		return proxy.Ready()
	})
}

func (n *node) enroll(ctx context.Context, pods []*pod) (time.Duration, error) {
	client := n.api.Pods(n.namespace)
	list, err := client.List(ctx, metav1.ListOptions{})
	if err != nil {
		return 0, err
	}
	watch, err := client.Watch(ctx, metav1.ListOptions{ResourceVersion: list.ResourceVersion})
	if err != nil {
		return 0, err
	}
	defer watch.Stop()

	start := time.Now()
	label := []byte(`{"metadata": {"labels": {"istio.io/dataplane-mode": "ambient"}}}`)
	if _, err := n.api.Namespaces().Patch(ctx, n.namespace, types.MergePatchType, label, metav1.PatchOptions{}); err != nil {
		return 0, err
	}
	for enrolled := map[types.UID]bool{}; len(enrolled) < len(pods); {
		p, ok := (<-watch.ResultChan()).Object.(*corev1.Pod)
		if !ok {
			return 0, fmt.Errorf("the watch ended with %d of %d enrolled", len(enrolled), len(pods))
		}
		if p.Annotations[status.Annotation] == status.Enabled {
			enrolled[p.UID] = true
		}
	}
	took := time.Since(start)
	for _, p := range pods {
		if err := n.proxy.checkServed(p); err != nil {
			return 0, err
		}
	}
	return took, nil
}

// watchIdle gives the agent half the time to finish what enrolment left, and
// measures its CPU over the other half.
func watchIdle(pid int, idle time.Duration) (resident int64, cores float64, err error) {
	process, err := procfs.NewProc(pid)
	if err != nil {
		return 0, 0, err
	}
	time.Sleep(idle / 2)
	before, errBefore := process.Stat()
	start := time.Now()
	time.Sleep(idle / 2)
	after, errAfter := process.Stat()
	cores = (after.CPUTime() - before.CPUTime()) / time.Since(start).Seconds()
	return int64(after.ResidentMemory()), cores, errors.Join(errBefore, errAfter)
}

func (n *node) timeAdds(ctx context.Context) ([]time.Duration, error) {
	entry, err := installedEntry()
	if err != nil {
		return nil, fmt.Errorf("reading the installed CNI configuration: %w", err)
	}
	var times []time.Duration
	for range n.Load.Adds {
		p, err := n.createPod(ctx)
		if err != nil {
			return nil, err
		}
		var took time.Duration
		for range addAttempts {
			time.Sleep(kubeletDelay)
			if took, err = callPlugin(ctx, "ADD", entry, p); err == nil {
				break
			}
		}
		if err == nil {
			err = n.proxy.checkServed(p)
		}
		if err == nil {
			_, err = callPlugin(ctx, "DEL", entry, p)
		}
		if err := errors.Join(err, n.deletePod(ctx, p)); err != nil {
			return nil, fmt.Errorf("calling the plugin for %s: %w", p.Name, err)
		}
		times = append(times, took)
	}
	return times, nil
}

// installedEntry returns the mesh's entry in the network that a runtime would load.
func installedEntry() (*libcni.PluginConfig, error) {
	files, err := libcni.ConfFiles(confDir, []string{".conflist"})
	if err != nil || len(files) == 0 {
		return nil, errors.Join(err, errors.New("there is none"))
	}
	list, err := libcni.NetworkConfFromFile(slices.Min(files))
	if err != nil {
		return nil, err
	}
	return libcni.InjectConf(list.Plugins[len(list.Plugins)-1], map[string]any{"name": list.Name, "cniVersion": list.CNIVersion})
}

// callPlugin runs only the mesh's plugin, as a runtime does after the primary's.
func callPlugin(ctx context.Context, command string, entry *libcni.PluginConfig, p *pod) (time.Duration, error) {
	config, err := libcni.InjectConf(entry, map[string]any{"prevResult": map[string]any{
		"cniVersion": entry.Network.CNIVersion,
		"interfaces": []map[string]string{{"name": "eth0", "sandbox": p.netnsPath}},
		"ips":        []map[string]any{{"interface": 0, "address": p.ip + "/32"}},
	}})
	if err != nil {
		return 0, err
	}
	args := &invoke.Args{
		Command: command, ContainerID: p.Name, NetNS: p.netnsPath, IfName: "eth0", Path: binDir,
		PluginArgs: [][2]string{
			{"IgnoreUnknown", "1"}, {"K8S_POD_NAMESPACE", p.Namespace}, {"K8S_POD_NAME", p.Name},
			{"K8S_POD_INFRA_CONTAINER_ID", p.Name}, {"K8S_POD_UID", string(p.UID)},
		},
	}
	start := time.Now()
	_, err = new(invoke.RawExec).ExecPlugin(ctx, filepath.Join(binDir, entry.Network.Type), config.Bytes, args.AsEnv())
	return time.Since(start), err
}

// percentile returns the nearest-rank value.
func percentile(times []time.Duration, q float64) time.Duration {
	if len(times) == 0 {
		return 0
	}
	return slices.Sorted(slices.Values(times))[int(math.Ceil(q*float64(len(times))))-1]
}
