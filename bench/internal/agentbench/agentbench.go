//go:build linux

// Package agentbench measures a node agent, ours or Istio's, against a real
// kube-apiserver and a stand-in proxy that acknowledges at once.
//
// Each measurement gets a new node: this program, run again as process 1 of new
// process, mount and network namespaces, with a root directory laid out as a
// DaemonSet sees it (node.go). It plays the kubelet and the container runtime
// (pods.go, measure.go). Everything on the node ends when that process does.
package agentbench

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"syscall"
	"time"

	authenticationv1 "k8s.io/api/authentication/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/ambientd/ambientd/e2e/lab"
	"github.com/ambientd/ambientd/internal/sys/unshare"
)

// nodeEnv marks the process that is the node.
const nodeEnv = "AMBIENTD_BENCH_NODE"

// Agent is one contender.
type Agent struct {
	// Program and Plugin are the paths of the DaemonSet's binary and of its CNI plugin.
	Program, Plugin string
	Args, Env       []string
	// ReadyURL answers 200 once the agent is ready.
	ReadyURL string
}

// Ambientd is our agent, from the directory that `make build` fills, with its defaults.
func Ambientd(binDir string, args ...string) Agent {
	return Agent{
		Program:  filepath.Join(binDir, "ambientd"),
		Plugin:   filepath.Join(binDir, "ambient-cni"),
		Args:     append([]string{"agent"}, args...),
		ReadyURL: "http://127.0.0.1:15024/readyz",
	}
}

// Istio is istio-cni, from a directory with install-cni and istio-cni, set up as
// its chart's ambient profile does it.
func Istio(binDir string, nftables bool) Agent {
	return Agent{
		Program: filepath.Join(binDir, "install-cni"),
		Plugin:  filepath.Join(binDir, "istio-cni"),
		Env: []string{
			"AMBIENT_ENABLED=true", "AMBIENT_DNS_CAPTURE=true", "AMBIENT_IPV6=true",
			"AMBIENT_RECONCILE_POD_RULES_ON_STARTUP=true", "EXCLUDE_NAMESPACES=kube-system", "REPAIR_REPAIR_PODS=true",
			fmt.Sprint("NATIVE_NFTABLES=", nftables),
			`AMBIENT_ENABLEMENT_SELECTOR=[{"podSelector": {"matchLabels": {"istio.io/dataplane-mode": "ambient"}}},
			{"podSelector": {"matchExpressions": [{"key": "istio.io/dataplane-mode", "operator": "NotIn", "values": ["none"]}]},
			"namespaceSelector": {"matchLabels": {"istio.io/dataplane-mode": "ambient"}}}]`,
		},
		ReadyURL: "http://127.0.0.1:8000/readyz",
	}
}

// Load is the size of a measurement.
type Load struct {
	// Pods run on the node when their namespace gets the label.
	Pods int
	// Adds is how many more pods then come and go, one at a time.
	Adds int
	// Idle is how long the agent is watched between the two.
	Idle time.Duration
}

// Result is one measurement.
type Result struct {
	// Enroll is the time from labelling the namespace until the API server shows
	// every running pod as enrolled.
	Enroll time.Duration
	// ResidentBytes is the agent's resident set at the end of the idle time, and
	// IdleCores its share of one core during it.
	ResidentBytes int64
	IdleCores     float64
	// AddP50 and AddP99 are from the start of the plugin's process to its exit.
	AddP50, AddP99 time.Duration
	PluginBytes    int64
}

// job is what the node's process reads from its standard input.
type job struct {
	Agent Agent
	Load  Load
	// Serial tells this node's names and addresses from those of earlier ones.
	Serial int
	Root   string
	Token  string
	CA     []byte
}

// Cluster is the API server that all measurements share. It needs root.
type Cluster struct {
	lab   *lab.Cluster
	nodes int
}

// Check says why this machine cannot run a Cluster, if it cannot.
func Check() error { return lab.Check(lab.Options{APIOnly: true}) }

// Start runs etcd and kube-apiserver until Close.
func Start(ctx context.Context) (*Cluster, error) {
	l, err := lab.Start(ctx, lab.Options{APIOnly: true})
	if err != nil {
		return nil, err
	}
	if err = l.EnsureNamespace(ctx, systemNamespace, "agent"); err == nil {
		_, err = l.Client.RbacV1().ClusterRoleBindings().Create(ctx, &rbacv1.ClusterRoleBinding{
			ObjectMeta: metav1.ObjectMeta{Name: "agent"},
			RoleRef:    rbacv1.RoleRef{Kind: "ClusterRole", Name: "cluster-admin"},
			Subjects:   []rbacv1.Subject{{Kind: "ServiceAccount", Namespace: systemNamespace, Name: "agent"}},
		}, metav1.CreateOptions{})
	}
	if err != nil {
		l.Close()
		return nil, fmt.Errorf("making the agents' service account: %w", err)
	}
	return &Cluster{lab: l}, nil
}

// Close takes the API server down.
func (c *Cluster) Close() error { return c.lab.Close() }

// Measure runs an agent on a new node. The program's main must begin with [ServeAsNode].
func (c *Cluster) Measure(ctx context.Context, agent Agent, load Load) (result Result, err error) {
	c.nodes++
	j := job{Agent: agent, Load: load, Serial: c.nodes}
	token, err := c.lab.Client.CoreV1().ServiceAccounts(systemNamespace).CreateToken(ctx, "agent", &authenticationv1.TokenRequest{}, metav1.CreateOptions{})
	if err != nil {
		return result, err
	}
	j.Token = token.Status.Token
	if j.CA = c.lab.Config.CAData; j.CA == nil {
		if j.CA, err = os.ReadFile(c.lab.Config.CAFile); err != nil {
			return result, err
		}
	}
	if j.Root, err = os.MkdirTemp(c.lab.Dir, "node-"); err != nil {
		return result, err
	}
	input, err := json.Marshal(j)
	if err != nil {
		return result, err
	}
	fabric, err := os.Open(c.lab.NetNS())
	if err != nil {
		return result, err
	}
	defer fabric.Close()

	var stdout, stderr bytes.Buffer
	node := exec.CommandContext(ctx, "/proc/self/exe")
	node.Env = []string{nodeEnv + "=1", "PATH=/usr/sbin:/usr/bin:/sbin:/bin"}
	node.Stdin, node.Stdout, node.Stderr, node.ExtraFiles = bytes.NewReader(input), &stdout, &stderr, []*os.File{fabric}
	node.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	// The death signal comes when the starting thread ends, so keep that thread.
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	if err := unshare.Start(node, syscall.CLONE_NEWPID|syscall.CLONE_NEWNS|syscall.CLONE_NEWNET); err != nil {
		return result, fmt.Errorf("making a node's namespaces: %w", err)
	}
	if err := node.Wait(); err != nil {
		return result, fmt.Errorf("measuring %s: %w: %s", filepath.Base(agent.Program), err, stderr.Bytes())
	}
	return result, json.Unmarshal(stdout.Bytes(), &result)
}

// ServeAsNode returns at once, except in a process that Measure started, where
// it does the measuring and exits.
func ServeAsNode() {
	if os.Getenv(nodeEnv) == "" || os.Getpid() != 1 {
		return
	}
	var j job
	var result Result
	err := json.NewDecoder(os.Stdin).Decode(&j)
	if err == nil {
		result, err = measure(context.Background(), j)
	}
	if err == nil {
		err = json.NewEncoder(os.Stdout).Encode(result)
	}
	if err != nil {
		log, _ := os.ReadFile(agentLog)
		fmt.Fprintf(os.Stderr, "%v\nThe agent's log ends:\n%s\n", err, log[max(0, len(log)-3000):])
		os.Exit(1)
	}
	os.Exit(0)
}
