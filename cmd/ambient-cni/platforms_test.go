package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/containernetworking/cni/libcni"
	"github.com/containernetworking/cni/pkg/types"

	"github.com/ambientd/ambientd/cniserver"
	"github.com/ambientd/ambientd/internal/agent/cniinstall"
	"github.com/ambientd/ambientd/internal/testkit/expect"
)

// installedNode is a node that has the plugin only from the installer, behind a bridge.
type installedNode struct {
	*node
	config cniinstall.Config
}

func newInstalledNode(t *testing.T) *installedNode {
	n := newNode(t)
	config, err := cniinstall.ConfigFromEnv(func(string) string { return "" })
	expect.NoError(t, err)
	config.BinarySource, config.BinDir, config.ConfDir = filepath.Join(binDir, "ambient-cni"), t.TempDir(), t.TempDir()
	config.Plugin.AgentSocket = n.socket
	n.Path = []string{config.BinDir, referencePlugins(t)}
	primary := fmt.Sprintf(`{"cniVersion":"1.0.0","name":"crio","plugins":[`+
		`{"type":"bridge","bridge":"br%s","ipam":{"type":"host-local","subnet":"10.85.0.0/24","dataDir":%q}}]}`, filepath.Base(n.dir), n.dir)
	expect.NoError(t, os.WriteFile(filepath.Join(config.ConfDir, "11-crio-ipv4-bridge.conflist"), []byte(primary), 0o644))
	return &installedNode{n, config}
}

func (n *installedNode) installer() *cniinstall.Installer {
	in, err := cniinstall.New(n.config)
	expect.NoError(n.t, err)
	return in
}

// install returns the chain that the runtime then loads.
func (n *installedNode) install() *libcni.NetworkConfigList {
	in := n.installer()
	ctx, stop := context.WithCancel(n.t.Context())
	defer stop()
	done := make(chan error, 1)
	go func() { done <- in.Run(ctx) }()
	expect.Eventually(n.t, "the plugin is installed", func() bool { return in.Ready() == nil })
	stop()
	expect.NoError(n.t, <-done)
	chain, err := libcni.NetworkConfFromFile(filepath.Join(n.config.ConfDir, cniinstall.DefaultOwnedName))
	expect.NoError(n.t, err)
	return chain
}

// CRI-O runs CHECK and DEL with the chain that it cached at ADD.
func TestCachedChainWorksAfterAnUninstall(t *testing.T) {
	n := newInstalledNode(t)
	chain, pod := n.install(), n.pod("shop", "web")
	a := n.startAgent(nil)
	expect.NoError(t, n.add(chain, pod))
	a.stop()
	expect.NoError(t, n.installer().Uninstall())

	text, cachedPod, err := n.GetNetworkListCachedConfig(chain, pod)
	expect.NoError(t, err)
	cached, err := libcni.NetworkConfFromBytes(text)
	expect.NoError(t, err)
	cachedPod.NetNS = pod.NetNS
	lease := filepath.Join(n.dir, "crio", "10.85.0.2")
	_, err = os.Stat(lease)
	expect.NoError(t, err)
	expect.NoError(t, n.CheckNetworkList(t.Context(), cached, cachedPod))
	expect.NoError(t, n.DelNetworkList(t.Context(), cached, cachedPod))
	_, err = os.Stat(lease)
	expect.Error(t, err, "no such file")
}

// A thin Multus goes on calling the entry that it embedded, for new pods too.
func TestAddFailsClosedExactlyWhileInstalled(t *testing.T) {
	n := newInstalledNode(t)
	embedded := n.alone(`"agent_timeout":"50ms","status_grace":"1ns"`)
	for range 2 {
		n.install()
		wantCode(t, n.add(embedded, n.pod("shop", "web")), types.ErrTryAgainLater, "no answer")
		expect.NoError(t, n.installer().Uninstall())
		expect.NoError(t, n.add(embedded, n.pod("shop", "web")))
		expect.NoError(t, n.GetStatusNetworkList(t.Context(), embedded))
	}

	// An agent that does answer still decides.
	n.startAgent(func(context.Context, call) error { return fmt.Errorf("%w: no proxy", cniserver.ErrTryAgain) })
	wantCode(t, n.add(n.alone(""), n.pod("shop", "web")), types.ErrTryAgainLater, "no proxy")
}

func TestUninstallReleasesAWaitingAdd(t *testing.T) {
	n := newInstalledNode(t)
	n.install()
	a, network, pod := n.startAgent(hang), n.alone(""), n.pod("shop", "web")
	done := make(chan error, 1)
	go func() { done <- n.add(network, pod) }()
	expect.Eventually(t, "the agent has the call", func() bool { return len(a.seen()) == 1 })
	a.stop()
	expect.NoError(t, n.installer().Uninstall())
	expect.NoError(t, <-done)
}

// The first release deleted its binary, or left one that waits for an agent for ever.
func TestCleanupLeavesThisReleasesBinary(t *testing.T) {
	for _, left := range []bool{true, false} {
		n := newInstalledNode(t)
		if left {
			expect.NoError(t, os.WriteFile(filepath.Join(n.config.BinDir, "ambient-cni"), []byte("an older plugin"), 0o755))
		}
		expect.NoError(t, n.installer().Uninstall())
		expect.NoError(t, n.add(n.alone(""), n.pod("shop", "web")))
	}
}

// CRI-O checks every sandbox when it starts, and a pod that fails is recreated.
func TestCheckPassesWithoutAVerdict(t *testing.T) {
	for name, answer := range map[string]func(context.Context, call) error{
		"no agent":     nil,
		"stuck agent":  hang,
		"unsure agent": func(context.Context, call) error { return cniserver.ErrTryAgain },
	} {
		t.Run(name, func(t *testing.T) {
			n := newNode(t)
			if answer != nil {
				n.startAgent(answer)
			}
			// A plugin that waited for an agent would be killed.
			ctx, cancel := context.WithTimeout(t.Context(), 30*time.Second)
			defer cancel()
			expect.NoError(t, n.CheckNetworkList(ctx, n.alone(`"agent_timeout":"10m"`), n.pod("shop", "web")))
		})
	}
}

// containerd 2 makes the node NotReady when STATUS fails, and its pods are then evicted.
func TestStatusNeverFailsByDefault(t *testing.T) {
	n := newNode(t)
	longAgo := time.Now().Add(-24 * time.Hour)
	expect.NoError(t, os.WriteFile(n.socket+".down", nil, 0o600))
	expect.NoError(t, os.Chtimes(n.socket+".down", longAgo, longAgo))
	expect.NoError(t, n.GetStatusNetworkList(t.Context(), n.alone("")))
	n.startAgent(func(context.Context, call) error { return errors.New("still syncing") })
	expect.NoError(t, n.GetStatusNetworkList(t.Context(), n.alone("")))
}
