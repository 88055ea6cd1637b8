package main

import (
	"context"
	"debug/buildinfo"
	"encoding/json"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/containernetworking/cni/libcni"
	"github.com/containernetworking/cni/pkg/types"
	types100 "github.com/containernetworking/cni/pkg/types/100"
	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"

	"github.com/ambientd/ambientd/cniserver"
	"github.com/ambientd/ambientd/internal/testkit/expect"
)

func TestEveryVersionBehindTheReferencePlugins(t *testing.T) {
	reference := referencePlugins(t)
	for i, version := range []string{"0.1.0", "0.2.0", "0.3.0", "0.3.1", "0.4.0", "1.0.0", "1.1.0"} {
		t.Run(version, func(t *testing.T) {
			n := newNode(t, reference)
			a := n.startAgent(nil)
			ip := netip.MustParseAddr(fmt.Sprintf("10.88.%d.2", i))
			bridge := fmt.Sprintf(`{"type":"bridge","bridge":"br%d","ipam":{"type":"host-local","subnet":"10.88.%[1]d.0/24","dataDir":%q}}`, i, n.dir)
			network, pod := n.network(version, bridge, n.entry("")), n.pod("shop", "web")

			info, err := n.GetVersionInfo(t.Context(), "bridge")
			expect.NoError(t, err)
			if !slices.Contains(info.SupportedVersions(), version) {
				// Older reference plugins lack the latest version. Run them in the
				// one before, and hand their result on as a runtime would.
				previous, err := n.AddNetworkList(t.Context(), n.network("1.0.0", bridge), pod)
				expect.NoError(t, err)
				text, err := json.Marshal(previous)
				expect.NoError(t, err)
				network = n.network(version, n.entry(`"prevResult":`+string(text)))
			}

			result, err := n.AddNetworkList(t.Context(), network, pod)
			expect.NoError(t, err)
			current, err := types100.NewResultFromResult(result)
			expect.NoError(t, err)
			if result.Version() != version || len(current.IPs) != 1 || current.IPs[0].Address.IP.String() != ip.String() {
				t.Fatalf("the result is %+v", result)
			}
			sandbox := cniserver.Sandbox{
				ContainerID: pod.ContainerID, IfName: "eth0", Network: "pods", Netns: pod.NetNS,
				PodName: "web", PodNamespace: "shop", PodUID: "uid-web", IPs: []netip.Addr{ip},
			}
			want := []call{{Command: "ADD", Sandbox: sandbox}}
			if version >= "0.4.0" {
				expect.NoError(t, n.CheckNetworkList(t.Context(), network, pod))
				want = append(want, call{Command: "CHECK", Sandbox: sandbox})
			} else {
				sandbox.IPs = nil
			}
			expect.NoError(t, n.DelNetworkList(t.Context(), network, pod))
			want = append(want, call{Command: "DEL", Sandbox: sandbox})
			if diff := cmp.Diff(want, a.seen(), cmpopts.EquateComparable(netip.Addr{})); diff != "" {
				t.Error(diff)
			}
		})
	}
}

func TestPluginIsSmall(t *testing.T) {
	path := filepath.Join(binDir, "ambient-cni")
	info, err := os.Stat(path)
	expect.NoError(t, err)
	if info.Size() >= 6_000_000 {
		t.Errorf("the plugin has %d bytes", info.Size())
	}
	build, err := buildinfo.ReadFile(path)
	expect.NoError(t, err)
	for _, module := range build.Deps {
		if strings.HasPrefix(module.Path, "k8s.io/") || strings.HasPrefix(module.Path, "google.golang.org/") {
			t.Errorf("the plugin links %s", module.Path)
		}
	}
}

// After a power cut or in an upgrade there is no agent, and no run directory.
func TestMeshPodsStartWithoutAnAgentAndOthersWait(t *testing.T) {
	n := newNode(t)
	n.socket = filepath.Join(n.dir, "missing", "cni.sock")
	impatient := n.alone(`"agent_timeout":"50ms"`)
	expect.NoError(t, n.add(impatient, n.pod("ambient-system", "agent-with-a-new-name")))
	notKubernetes := n.pod("", "")
	notKubernetes.Args = [][2]string{{"SOMETHING_ELSE", "a=b"}}
	expect.NoError(t, n.add(impatient, notKubernetes))

	web := n.pod("shop", "web")
	wantCode(t, n.add(impatient, web), types.ErrTryAgainLater, "no answer from the ambientd agent")
	a := n.startAgent(nil)
	expect.NoError(t, n.add(n.alone(""), web))
	if calls := a.seen(); len(calls) != 1 || calls[0].Sandbox.PodName != "web" {
		t.Fatalf("the agent saw %+v", calls)
	}
}

func TestAddsWaitThroughARestartOfTheAgent(t *testing.T) {
	n := newNode(t)
	old := n.startAgent(hang)
	const pods = 20
	var adding sync.WaitGroup
	for i := range pods {
		network, pod := n.alone(""), n.pod("shop", fmt.Sprint("web-", i))
		adding.Go(func() {
			if err := n.add(network, pod); err != nil {
				t.Error(err)
			}
		})
	}
	expect.Eventually(t, "the old agent has every call", func() bool { return len(old.seen()) == pods })
	old.stop()
	fresh := n.startAgent(nil)
	adding.Wait()
	if got := len(fresh.seen()); got != pods {
		t.Fatalf("the new agent saw %d calls", got)
	}
}

func TestAgentsVerdictReachesTheRuntime(t *testing.T) {
	n := newNode(t)
	n.startAgent(func(_ context.Context, c call) error {
		switch {
		case c.Sandbox.PodName == "early":
			return fmt.Errorf("%w: no proxy", cniserver.ErrTryAgain)
		case c.Sandbox.PodName == "broken":
			return errors.New("port 15001 is taken")
		case c.Command == "CHECK":
			return errors.New("the rules are gone")
		}
		return nil
	})
	network, drifted := n.alone(""), n.pod("shop", "drifted")
	wantCode(t, n.add(network, n.pod("shop", "early")), types.ErrTryAgainLater, "no proxy")
	wantCode(t, n.add(network, n.pod("shop", "broken")), types.ErrInternal, "port 15001 is taken")
	expect.NoError(t, n.add(network, drifted))
	wantCode(t, n.CheckNetworkList(t.Context(), network, drifted), types.ErrInternal, "the rules are gone")
}

func TestAgentStopsWorkingForAKilledPlugin(t *testing.T) {
	n := newNode(t)
	ctx, kill := context.WithCancel(t.Context())
	ended := make(chan error, 1)
	n.startAgent(func(ctx context.Context, c call) error {
		kill()
		ended <- hang(ctx, c)
		return nil
	})
	if _, err := n.AddNetworkList(ctx, n.alone(""), n.pod("shop", "web")); err == nil {
		t.Fatal("a killed ADD succeeded")
	}
	if err := <-ended; !errors.Is(err, context.Canceled) {
		t.Fatalf("the handler ended with %v", err)
	}
}

func TestHostNamespaceIsRefused(t *testing.T) {
	n := newNode(t)
	a, pod := n.startAgent(nil), n.pod("shop", "web")
	pod.NetNS = "/proc/self/ns/net"
	wantCode(t, n.add(n.alone(""), pod), types.ErrInvalidNetNS, "host's network namespace")
	if len(a.seen()) != 0 {
		t.Fatalf("the agent saw %+v", a.seen())
	}
}

func TestPodsCanAlwaysBeRemoved(t *testing.T) {
	for name, c := range map[string]struct {
		answer func(context.Context, call) error
		keys   string
	}{
		"no agent":          {},
		"failing agent":     {answer: func(context.Context, call) error { return errors.New("no") }},
		"stuck agent":       {answer: hang, keys: `"agent_timeout":"50ms"`},
		"bad configuration": {keys: `"agent_timeout":"soon"`},
	} {
		t.Run(name, func(t *testing.T) {
			n := newNode(t)
			if c.answer != nil {
				n.startAgent(c.answer)
			}
			pod := n.pod("shop", "web")
			expect.NoError(t, n.DelNetworkList(t.Context(), n.alone(c.keys), pod))
			pod.NetNS = ""
			expect.NoError(t, n.DelNetworkList(t.Context(), n.alone(c.keys), pod))
			expect.NoError(t, n.GCNetworkList(t.Context(), n.alone(c.keys), &libcni.GCArgs{}))
		})
	}
}

func TestGCTellsTheAgentWhatIsValid(t *testing.T) {
	n := newNode(t)
	a, network := n.startAgent(nil), n.alone("")
	expect.NoError(t, n.GCNetworkList(t.Context(), network, &libcni.GCArgs{ValidAttachments: []types.GCAttachment{{ContainerID: "c1", IfName: "eth0"}}}))
	expect.NoError(t, n.GCNetworkList(t.Context(), network, nil))
	expect.NoError(t, n.GCNetworkList(t.Context(), network, &libcni.GCArgs{}))
	pods := cniserver.Sandbox{Network: "pods"}
	want := []call{{"GC", pods, []cniserver.Attachment{{ContainerID: "c1", IfName: "eth0"}}}, {"GC", pods, nil}}
	if diff := cmp.Diff(want, a.seen()); diff != "" {
		t.Error(diff)
	}
}

func TestStatusFailsOnlyInALastingOutage(t *testing.T) {
	n := newNode(t)
	network := n.alone(`"status_grace":"1h"`)
	status := func() error { return n.GetStatusNetworkList(t.Context(), network) }
	expect.NoError(t, status())
	expect.NoError(t, status())
	longAgo := time.Now().Add(-2 * time.Hour)
	expect.NoError(t, os.Chtimes(n.socket+".down", longAgo, longAgo))
	wantCode(t, status(), types.ErrPluginNotAvailable, "cannot take new pods")

	syncing := n.startAgent(func(context.Context, call) error { return errors.New("still syncing") })
	expect.Eventually(t, "the agent's reason shows", func() bool { return strings.Contains(fmt.Sprint(status()), "still syncing") })
	syncing.stop()
	ready := n.startAgent(nil)
	expect.Eventually(t, "STATUS succeeds", func() bool { return status() == nil })
	ready.stop()
	expect.NoError(t, status())
}

func TestPluginsLogsReachTheAgent(t *testing.T) {
	n := newNode(t)
	if n.add(n.alone(`"agent_timeout":"20ms"`), n.pod("shop", "early")) == nil {
		t.Fatal("ADD succeeded without an agent")
	}
	a := n.startAgent(nil)
	expect.NoError(t, n.add(n.alone(`"log_level":"debug"`), n.pod("ambient-system", "proxy")))
	expect.NoError(t, n.add(n.alone(""), n.pod("shop", "quiet")))
	expect.NoError(t, n.add(n.alone(`"log_level":"debug"`), n.pod("shop", "web\nlevel=ERROR")))
	for _, line := range [][]string{
		{"level=ERROR", "scope=cni-plugin", "plugin.pod=shop/early", "no answer"},
		{"level=DEBUG", "scope=cni-plugin", `plugin.pod="shop/web\nlevel=ERROR"`, "plugin.command=ADD"},
		{"level=DEBUG", "scope=cni-plugin", "plugin.pod=ambient-system/proxy", "excluded namespace"},
	} {
		expect.Eventually(t, fmt.Sprint("the log has one line with ", line), func() bool { return a.logged(line...) == 1 })
	}
	if a.logged("shop/quiet") != 0 {
		t.Error("an uneventful ADD was logged at the default level")
	}
}

func TestBadConfigurationIsNamed(t *testing.T) {
	n := newNode(t)
	pod := n.pod("shop", "web")
	for keys, want := range map[string]string{
		`"agent_timeout":"soon"`:             "soon",
		`"agent_timeout":30`:                 "agent_timeout",
		`"status_grace":"-1s"`:               "status_grace",
		`"agent_socket":"cni.sock"`:          "agent_socket",
		`"log_level":"loud"`:                 "log_level",
		`"exclude_namespaces":"kube-system"`: "exclude_namespaces",
	} {
		wantCode(t, n.add(n.alone(keys), pod), types.ErrInvalidNetworkConfig, want)
	}
}
