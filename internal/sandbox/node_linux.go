package sandbox

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"
	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/ambientd/ambientd/internal/control/authn"
)

const (
	// A node's programs start in its directory and reach its sockets through
	// these names, because the directory's own may be too long for an address.
	cniSocket = "/proc/self/cwd/run/cni.sock"
	zdsSocket = "/proc/self/cwd/run/ztunnel.sock"

	meshNamespace = "istio-system"
	proxyAccount  = "ambientd-proxy"
	controlName   = "istiod." + meshNamespace + ".svc"
	tokenLifetime = 365 * 24 * time.Hour
)

type node struct {
	name, dir    string
	index        int
	host         *host
	agent, proxy *daemon

	// started is closed after the first attempt to start the agent and the
	// proxy, whose result is startErr.
	started  chan struct{}
	startErr error
}

func (s *supervisor) newControl() *daemon {
	return &daemon{
		s: s, name: "control", dir: s.plan.StateDir,
		log:      s.path(logsName, "control.log"),
		readyURL: "http://127.0.0.1:15014/readyz",
		program:  s.plan.Control, ownPath: s.plan.Control.Path,
		prepare: func() (*host, []string, []string, error) {
			return s.hub, []string{"control", "--manifests", s.plan.Manifests, "--state-dir", s.path(clusterName)},
				[]string{"POD_NAMESPACE=" + meshNamespace, "POD_NAME=control"}, nil
		},
	}
}

// newNode makes a node's network and directories, and starts nothing.
func (s *supervisor) newNode(name string, index int) (*node, error) {
	if problems := validation.IsDNS1123Subdomain(name); len(problems) > 0 {
		return nil, fmt.Errorf("%q is not a valid node name: %s", name, strings.Join(problems, "; "))
	}
	if index > maxNodes {
		return nil, fmt.Errorf("node %s is over the sandbox's limit of %d nodes", name, maxNodes)
	}
	n := &node{name: name, index: index, dir: s.path(nodesName, name), started: make(chan struct{})}
	for _, dir := range []string{n.netnsDir(), filepath.Join(n.dir, "run")} {
		if err := os.MkdirAll(dir, 0o700); err != nil {
			return nil, err
		}
	}
	// One unmount then releases the namespaces of all the node's pods.
	if err := unix.Mount("tmpfs", n.netnsDir(), "tmpfs", 0, "mode=0700"); err != nil {
		return nil, fmt.Errorf("mounting %s: %w", n.netnsDir(), err)
	}
	var err error
	if n.host, err = s.hub.attach(s.addresses.node(index), true); err != nil {
		return nil, fmt.Errorf("making node %s: %w", name, err)
	}
	n.agent, n.proxy = s.newAgent(n), s.newProxy(n)
	return n, nil
}

func (n *node) netnsDir() string { return filepath.Join(n.dir, "netns") }

// start waits for the proxy's servers before it starts the proxy, which would
// otherwise spend time backing off.
func (n *node) start(ctx context.Context, controlReady <-chan struct{}) {
	defer close(n.started)
	n.startErr = n.agent.restart(ctx, RestartOptions{})
	if n.startErr != nil {
		return
	}
	select {
	case <-controlReady:
		n.startErr = n.proxy.restart(ctx, RestartOptions{})
	case <-ctx.Done():
		n.startErr = ctx.Err()
	}
}

func (s *supervisor) newAgent(n *node) *daemon {
	args := []string{
		"agent", "--node-name", n.name, "--namespace", meshNamespace,
		"--manifests", s.plan.Manifests, "--state-dir", s.path(clusterName),
		"--host-root", "/", "--netns-dir", n.netnsDir(),
		"--cni-socket", cniSocket, "--zds-socket", zdsSocket,
		"--install-cni=false", "--ipv6=" + strconv.FormatBool(s.addresses.ipv6),
	}
	if s.plan.Backend != "" {
		args = append(args, "--backend", s.plan.Backend)
	}
	return &daemon{
		s: s, name: "the agent of " + n.name, dir: n.dir,
		log:      s.path(logsName, "agent-"+n.name+".log"),
		readyURL: "http://127.0.0.1:15024/readyz",
		program:  s.plan.Agent, ownPath: s.plan.Agent.Path,
		prepare: func() (*host, []string, []string, error) { return n.host, args, nil, nil },
	}
}

func (s *supervisor) newProxy(n *node) *daemon {
	program, ok := s.plan.NodeProxy[n.name]
	if !ok {
		program = s.plan.Proxy
	}
	generation := 0
	return &daemon{
		s: s, name: "the proxy of " + n.name, dir: n.dir, surge: true,
		log:      s.path(logsName, "proxy-"+n.name+".log"),
		readyURL: "http://127.0.0.1:15021/healthz/ready",
		program:  program, ownPath: s.plan.OwnProxy,
		prepare: func() (*host, []string, []string, error) {
			ips := s.addresses.proxy(n.index, generation)
			generation++
			name := fmt.Sprintf("proxy-%s-%d", n.name, generation)
			tokenFile := filepath.Join(n.dir, name+".token")
			token, err := authn.MintToken(s.path(clusterName),
				authn.Caller{Namespace: meshNamespace, ServiceAccount: proxyAccount, Pod: name, Node: n.name}, tokenLifetime)
			if err != nil {
				return nil, nil, nil, err
			}
			if err := os.WriteFile(tokenFile, []byte(token), 0o600); err != nil {
				return nil, nil, nil, err
			}
			root := s.path(clusterName, "root-cert.pem")
			h, err := n.host.attach(ips, false)
			return h, nil, []string{
				"NODE_NAME=" + n.name,
				"POD_NAME=" + name,
				"POD_NAMESPACE=" + meshNamespace,
				"INSTANCE_IP=" + ips[0].String(),
				"IPV6_ENABLED=" + strconv.FormatBool(s.addresses.ipv6),
				"INPOD_UDS=" + zdsSocket,
				"AUTH_TOKEN=" + tokenFile,
				"XDS_ADDRESS=" + ControlAddr, "XDS_ROOT_CA=" + root, "ALT_XDS_HOSTNAME=" + controlName,
				"CA_ADDRESS=" + ControlAddr, "CA_ROOT_CA=" + root, "ALT_CA_HOSTNAME=" + controlName,
			}, err
		},
	}
}
