package ambient

import (
	"encoding/json"
	"fmt"
	"net/http"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"

	"github.com/ambientd/ambientd/ambient/membership"
	"github.com/ambientd/ambientd/ambient/status"
	"github.com/ambientd/ambientd/internal/agent/podcapture"
	"github.com/ambientd/ambientd/internal/testkit/expect"
)

func TestTheStatusSocketReportsWhatTheKernelHolds(t *testing.T) {
	n := runningNode(t, withoutSweep)
	p := n.enrolledPod("web")
	n.settle()
	var node *status.Node
	expect.Eventually(t, "the report has the annotation", func() bool {
		var err error
		node, err = status.Fetch(t.Context(), n.args.StatusSocket)
		return err == nil && node.Pods[0].Annotation != ""
	})
	want := &status.Node{Name: "node", Version: node.Version, Backend: "nftables", RepairMode: "repair", Membership: &n.args.Membership, Ready: true, Proxies: 1, Pods: []status.Pod{{
		Namespace: "mesh", Name: "web", UID: p.uid, IPs: []netip.Addr{p.ip},
		Membership: membership.Decision{Member: true, Reason: membership.Selected, Detail: node.Pods[0].Membership.Detail},
		State:      status.StateEnrolled, Annotation: status.Enabled, Netns: p.ns.String(),
		Rules: status.RulesCorrect, Backend: "nftables", Listening: true, Served: true, EarlyConnect: true,
		Listeners: []string{"tcp 127.0.0.1:15053", "tcp [::]:15001", "tcp [::]:15006", "tcp [::]:15008", "udp 127.0.0.1:15053"},
	}}}
	sameSelectors := cmp.Transformer("JSON", func(s membership.Selectors) string { return string(expect.Must(json.Marshal(s))) })
	if diff := cmp.Diff(want, node, cmpopts.EquateComparable(netip.Addr{}), sameSelectors); diff != "" {
		t.Fatal(diff)
	}
	info, err := os.Stat(n.args.StatusSocket)
	expect.NoError(t, err)
	expect.Equal(t, "the socket's mode", info.Mode().Perm(), 0o600)

	// With its lock held, nothing can repair the pod before the report is made.
	h := n.server.Handlers
	h.pods.each([]*podRecord{h.pods.record(p.uid)}, func(record *podRecord) {
		flushRules(t, p.ns)
		node.Pods[0] = h.report(record)
	})
	expect.Equal(t, "rules", node.Pods[0].Rules, status.RulesAbsent)
	expect.Equal(t, "state", node.Pods[0].State, status.StateBroken)
}

func TestReadinessCanBeMadeToWaitForAProxy(t *testing.T) {
	n := newNode(t, func(a *AmbientArgs) { a.ReadyNeedsProxy = true })
	n.start()
	code, why := n.get("/readyz")
	expect.Equal(t, "readiness", code, http.StatusServiceUnavailable)
	expect.Equal(t, "the reason names the proxy", strings.Contains(why, "no proxy is connected"), true)
	n.startProxy()
	expect.Eventually(t, "the agent is ready", n.ready.Load)
	code, _ = n.get("/readyz")
	expect.Equal(t, "readiness", code, http.StatusOK)
}

func TestAStuckAgentFailsItsLivenessCheck(t *testing.T) {
	n := runningNode(t)
	p := n.server.Handlers.pods.record(n.enrolledPod("web").uid)
	p.lock()
	expect.NoError(t, n.server.Healthy())
	p.lockedAt.Store(time.Now().Add(-2 * stuckAfter).UnixNano())
	code, why := n.get("/healthz")
	cniStatus := n.server.Handlers.Status(t.Context())
	p.unlock()

	expect.Equal(t, "liveness", code, http.StatusServiceUnavailable)
	expect.Equal(t, "the reason names the pod", strings.Contains(why, "mesh/web"), true)
	expect.Equal(t, "CNI STATUS fails", cniStatus != nil, true)
	expect.NoError(t, n.server.Healthy())
}

func TestASecondAgentLeavesTheFirstOnesSocketsAlone(t *testing.T) {
	n := runningNode(t)
	expect.Eventually(t, "the first agent answers", func() bool { return agentAnswers(n.args.StatusSocket) })
	second, err := NewServer(t.Context(), nil, filepath.Join(n.dir, "cni.sock"), n.args)
	expect.NoError(t, err)
	if err := second.Run(t.Context()); err == nil || !strings.Contains(err.Error(), "another agent") {
		t.Fatalf("got %v", err)
	}
	n.enrolledPod("web")
}

func TestBadSettingsAreRefusedByName(t *testing.T) {
	for want, spoil := range map[string]func(*AmbientArgs){
		"node's name":        func(a *AmbientArgs) { a.NodeName = "" },
		"repair mode":        func(a *AmbientArgs) { a.RepairMode = "mend" },
		"repair interval":    func(a *AmbientArgs) { a.RepairInterval = 0 },
		"repair label key":   func(a *AmbientArgs) { a.RepairMode, a.RepairLabelKey = RepairByLabeling, "a b" },
		"IPv4 probe source":  func(a *AmbientArgs) { a.ProbeIPv4 = a.ProbeIPv6 },
		"IPv6 probe source":  func(a *AmbientArgs) { a.ProbeIPv6 = a.ProbeIPv4 },
		"taint":              func(a *AmbientArgs) { a.Taint = "key:NoSchedule" },
		"excluded namespace": func(a *AmbientArgs) { a.Membership.ExcludeNamespaces = []string{"kube-*"} },
		"DaemonSet":          func(a *AmbientArgs) { a.DaemonSet = "agent" },
	} {
		args := DefaultArgs()
		args.NodeName = "node"
		spoil(&args)
		if err := args.validate(); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want an error about the %s", err, want)
		}
	}
}

func TestAnnotationListsAreTrimmedBoundedAndChecked(t *testing.T) {
	args := DefaultArgs()
	var ports []string
	for port := range 100 {
		ports = append(ports, strconv.Itoa(port+1))
	}
	config, ignored := captureConfig(&args, membership.Decision{}, map[string]string{
		podcapture.DNSCaptureAnnotation:           "maybe",
		podcapture.BypassInboundAnnotation:        "T",
		podcapture.VirtualInterfacesAnnotation:    " docker0, ,docker0,k6t-eth0,",
		podcapture.ExcludeInterfacesAnnotation:    "docker0,net1",
		podcapture.ExcludeInboundPortsAnnotation:  strings.Join(ports, ","),
		podcapture.ExcludeOutboundPortsAnnotation: "0,443,65536",
		podcapture.ExcludeOutboundCIDRsAnnotation: "10.1.2.3/8, fd00::1, 10.0.0.0/33",
	})
	expect.NoError(t, config.Validate())
	expect.Equal(t, "DNS and ingress", config.DNS && config.Ingress, true)
	expect.Equal(t, "inbound ports", len(config.ExcludeInboundPorts), 64)
	expect.Equal(t, "the other lists",
		fmt.Sprint(config.VirtualInterfaces, config.ExcludeInterfaces, config.ExcludeOutboundPorts, config.ExcludeOutboundCIDRs),
		"[docker0 k6t-eth0] [net1] [443] [10.0.0.0/8 fd00::1/128]")
	for _, want := range []string{`"maybe"`, `"0"`, `"65536"`, `"10.0.0.0/33"`, "limit of 64", "also a virtual interface"} {
		if !slices.ContainsFunc(ignored, func(text string) bool { return strings.Contains(text, want) }) {
			t.Errorf("nothing about %s in %q", want, ignored)
		}
	}
}

func FuzzAnnotationsAlwaysGiveValidRules(f *testing.F) {
	for _, seed := range []string{"", "80, 443", "eth0\n-j DROP", "::ffff:10.0.0.1/120,fe80::1%eth0,::ffff:1.2.3.4", "true", "lo,..,0"} {
		f.Add(seed)
	}
	args := DefaultArgs()
	f.Fuzz(func(t *testing.T, text string) {
		config, ignored := captureConfig(&args, membership.Decision{}, map[string]string{
			podcapture.DNSCaptureAnnotation: text, podcapture.VirtualInterfacesAnnotation: text, podcapture.ExcludeInterfacesAnnotation: text,
			podcapture.ExcludeInboundPortsAnnotation: text, podcapture.ExcludeOutboundCIDRsAnnotation: text,
		})
		expect.NoError(t, config.Validate())
		if all := strings.Join(ignored, ""); strings.Contains(all, "\n") || len(all) > 16<<10 {
			t.Fatalf("unfit for a log line: %q", all)
		}
	})
}
