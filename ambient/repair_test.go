package ambient

import (
	"net/http"
	"net/netip"
	"strings"
	"testing"
	"time"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"github.com/vishvananda/netlink"
	corev1 "k8s.io/api/core/v1"

	"github.com/ambientd/ambientd/ambient/status"
	"github.com/ambientd/ambientd/internal/testkit/expect"
	"github.com/ambientd/ambientd/internal/testkit/nstest"
	"github.com/ambientd/ambientd/netns/redirect"
)

// withoutSweep leaves only events and retries to move a pod along.
func withoutSweep(a *AmbientArgs) { a.RepairInterval = time.Hour }

func inMode(mode RepairMode) func(*AmbientArgs) {
	return func(a *AmbientArgs) { a.RepairMode = mode }
}

func (p *testPod) awaitUndisturbed() {
	h := p.n.server.Handlers
	expect.Eventually(p.n.t, "the sweep takes its short cut", func() bool { return h.isUndisturbed(h.pods.record(p.uid)) })
}

func TestTheSweepRepairsAPodInPlace(t *testing.T) {
	for name, c := range map[string]struct {
		cause  cause
		damage func(*testNode, *testPod)
	}{
		"rules flushed": {causeRules, func(n *testNode, p *testPod) { flushRules(n.t, p.ns) }},
		"chains emptied": {causeRules, func(n *testNode, p *testPod) {
			editRules(n.t, p.ns, func(c *nftables.Conn) {
				c.FlushTable(&nftables.Table{Family: nftables.TableFamilyINet, Name: "ambientd"})
			})
		}},
		"policy rule deleted": {causeRules, func(n *testNode, p *testPod) {
			rule := netlink.NewRule()
			rule.Priority = 32764
			nstest.Do(n.t, p.ns, func() error { return netlink.RuleDel(rule) })
		}},
		"listeners closed": {causeListeners, func(n *testNode, p *testPod) { n.proxy.served()[p.uid].close() }},
		"namespace replaced": {causeNamespace, func(n *testNode, p *testPod) {
			old := p.ns
			p.destroyNetns()
			p.newNetns()
			expect.Eventually(n.t, "the old namespace is let go", func() bool { return holds(n.t, old) == 0 })
		}},
	} {
		t.Run(name, func(t *testing.T) {
			n := runningNode(t)
			p, bystander := n.enrolledPod("web"), n.enrolledPod("bystander")
			p.awaitUndisturbed()
			c.damage(n, p)
			p.awaitEvent("CaptureRepaired", "Repaired in place")
			p.awaitEnrolled()
			n.settle()
			expect.Equal(t, "repairs counted", n.repairs(RepairInPlace, c.cause, "success"), 1)
			expect.Equal(t, "restarts of the other pod's proxy", n.proxy.timesStopped(bystander), 0)
		})
	}
}

func TestASandboxIsCapturedEvenIfItHasTheIDAndPathOfTheLastOne(t *testing.T) {
	n := runningNode(t)
	p := n.enrolledPod("web")
	p.unmount()
	p.awaitAnnotation("")
	flushRules(t, p.ns)
	expect.NoError(t, p.ns.Mount(p.call.Netns))
	p.awaitEnrolled()
	expect.Eventually(t, "the repair is counted", func() bool { return n.repairs(RepairInPlace, causeNamespace, "success") == 1 })
}

func TestAPodThatCannotBeRepairedIsNotShownAsEnrolled(t *testing.T) {
	n := runningNode(t)
	p := n.enrolledPod("web")
	unblock := blockRules(t, p.ns)
	p.awaitAnnotation("")
	expect.Equal(t, "failed repairs counted", n.repairs(RepairInPlace, causeRules, "fail") > 0, true)
	unblock()
	p.awaitEnrolled()
}

func TestDeleteModeEvictsWithinTheDisruptionBudget(t *testing.T) {
	n := runningNode(t, inMode(RepairByDeleting))
	p, bystander := n.enrolledPod("web"), n.enrolledPod("bystander")
	n.api.setFault(func(r *http.Request) int {
		if strings.HasSuffix(r.URL.Path, "/eviction") {
			return http.StatusTooManyRequests
		}
		return 0
	})
	flushRules(t, p.ns)
	p.awaitEvent("EvictionRefused", "Cannot evict")
	expect.Equal(t, "the annotation of the bare pod", p.annotation(), "")
	expect.Equal(t, "the pod exists", p.object().Name, "web")

	n.api.setFault(nil)
	p.awaitEvent("DeleteBrokenPod", "no capture rules")
	expect.Equal(t, "the pod exists", p.object().Name, "")
	expect.Equal(t, "evictions counted", n.repairs(RepairByDeleting, causeRules, "success"), 1)
	bystander.awaitEnrolled()
}

func TestLabelModeMarksABrokenPodUntilItIsWholeAgain(t *testing.T) {
	n := runningNode(t, inMode(RepairByLabeling))
	p := n.enrolledPod("web")
	flushRules(t, p.ns)
	p.awaitEvent("LabelBrokenPod", "no capture rules")
	expect.Equal(t, "the label", p.object().Labels["cni.istio.io/uninitialized"], "true")
	expect.Equal(t, "the annotation", p.annotation(), "")
	expect.Equal(t, "a connection", p.dialOut(), direct)
	expect.Equal(t, "broken pods", n.metric(`ambientd_agent_pods{state="Broken"}`), 1)
	n.settle()
	expect.Equal(t, "labellings counted", n.repairs(RepairByLabeling, causeRules, "success"), 1)

	p.destroyNetns()
	expect.NoError(t, p.newNetns().add())
	p.awaitEnrolled()
	expect.Eventually(t, "the label goes", func() bool { return len(p.object().Labels) == 0 })
}

func TestWithRepairOffDriftIsOnlyReported(t *testing.T) {
	n := runningNode(t, inMode(RepairOff))
	p := n.enrolledPod("web")
	flushRules(t, p.ns)
	p.awaitEvent("CaptureBroken", "no capture rules")
	p.awaitAnnotation("")
	expect.Equal(t, "a connection", p.dialOut(), direct)
}

func TestAnAbsentProxyIsNotDrift(t *testing.T) {
	n := runningNode(t, inMode(RepairByDeleting))
	p := n.enrolledPod("web")
	n.proxy.stop()
	expect.Eventually(t, "the agent misses the proxy", func() bool { return n.metric("ztunnel_connected") == 0 })
	n.settle()
	n.restart()
	n.settle()
	report := p.report()
	expect.Equal(t, "state", report.State, status.StateEnrolled)
	expect.Equal(t, "served", report.Served || report.Listening, false)
	expect.Equal(t, "the annotation", p.annotation(), status.Enabled)

	n.startProxy()
	p.awaitCaptured()
}

func TestTheSweepRestoresTheHostsProbeRules(t *testing.T) {
	n := runningNode(t)
	p := n.enrolledPod("web")
	n.settle()
	flushRules(t, n.host)
	expect.Eventually(t, "the repair is announced", func() bool { return len(n.api.messages("node", "HostRulesRepaired")) > 0 })
	expect.Equal(t, "a probe", p.probe(), probed)
	expect.Equal(t, "repairs counted", n.repairs(RepairInPlace, causeHost, "success"), 1)

	editRules(t, n.host, func(c *nftables.Conn) {
		table := c.AddTable(&nftables.Table{Family: nftables.TableFamilyIPv4, Name: "another-cni"})
		chain := c.AddChain(&nftables.Chain{
			Table: table, Name: "masquerade", Type: nftables.ChainTypeNAT,
			Hooknum: nftables.ChainHookPostrouting, Priority: nftables.ChainPriorityRef(-100),
		})
		c.AddRule(&nftables.Rule{Table: table, Chain: chain, Exprs: []expr.Any{&expr.Masq{}}})
	})
	expect.Equal(t, "a probe with another CNI's masquerade rule", p.probe(), probed)
}

func TestSandboxesThatSkippedThePluginAtBootAreCapturedAndReported(t *testing.T) {
	n := runningNode(t)
	pods := []*testPod{n.enrolledPod("a"), n.enrolledPod("b"), n.enrolledPod("c")}
	n.reboot(pods...)
	for _, p := range pods {
		p.newNetns()
	}
	n.start()
	for _, p := range pods {
		expect.Equal(t, "tables once the agent has started", tables(t, p.ns), podTables)
	}
	n.startProxy()
	for _, p := range pods {
		p.awaitEvent("CaptureRepaired", "never captured")
		p.awaitCaptured()
		p.awaitEnrolled()
	}
	expect.Equal(t, "repairs counted", n.repairs(RepairInPlace, causeNamespace, "success"), 3)
}

func TestANewPodThatSkippedThePluginIsCapturedInAnyMode(t *testing.T) {
	n := runningNode(t, inMode(RepairByDeleting))
	// A template can carry an annotation that was copied from an enrolled pod.
	p := n.createPod("mesh/web", annotated(status.Annotation, status.Enabled))
	p.awaitAnnotation("")
	p.newNetns().reportRunning().awaitEnrolled()
	p.awaitEvent("CaptureRepaired", "without calling the CNI plugin")
	expect.Equal(t, "repairs counted", n.repairs(RepairInPlace, causePluginSkipped, "success"), 1)
}

func TestTheAnnotationIsAnOutput(t *testing.T) {
	n := runningNode(t)
	in, out := n.enrolledPod("web"), n.startPod("plain/web")
	in.annotate(status.Annotation, "off")
	out.annotate(status.Annotation, status.Enabled)
	in.awaitEnrolled()
	out.awaitOutside()
	expect.Equal(t, "restarts of the proxy", n.proxy.timesStopped(in), 0)
}

func TestTheNodeIsUntaintedOnlyWhenItCanEnroll(t *testing.T) {
	installer := &fakeInstaller{}
	installer.unready.Store(true)
	n := newNode(t, func(a *AmbientArgs) { a.Installer = installer })
	n.api.patch("nodes//node", `{"spec":{"taints":[{"key":"cni.istio.io/not-ready","effect":"NoSchedule"},{"key":"other","effect":"NoSchedule"}]}}`)
	taints := func() int {
		var node corev1.Node
		n.api.get("nodes//node", &node)
		return len(node.Spec.Taints)
	}
	stays := func(while string) {
		t.Helper()
		watch := nodeWatch{args: n.server.args, log: n.args.Logger, client: n.server.node.client, nodes: n.server.node.nodes}
		expect.Eventually(t, "the node is watched", watch.nodes.HasSynced)
		watch.liftTaint(t.Context(), n.server.canEnroll)
		expect.Equal(t, "taints while "+while, taints(), 2)
	}
	n.startAll()
	stays("the plugin is not installed")
	n.proxy.stop()
	expect.Eventually(t, "the proxy has left", func() bool { return n.server.Dataplane.Proxies() == 0 })
	installer.unready.Store(false)
	expect.Eventually(t, "the agent is ready", n.ready.Load)
	stays("there is no proxy")

	n.startProxy()
	expect.Eventually(t, "only the other taint is left", func() bool { return taints() == 1 })
}

// reboot stops the daemons, and loses the pods' namespaces and the host's rules.
func (n *testNode) reboot(pods ...*testPod) {
	expect.NoError(n.t, n.stop())
	n.proxy.stop()
	for _, p := range pods {
		p.destroyNetns()
	}
	flushRules(n.t, n.host)
}

func TestAnInterfaceAddedLaterIsCapturedAndIsNotDrift(t *testing.T) {
	nstest.NeedRealRoot(t)
	n := runningNode(t, withoutSweep, inMode(RepairByDeleting), func(a *AmbientArgs) { a.Backend = redirect.EBPF })
	p := n.enrolledPod("web")
	n.settle()
	nstest.Veth(t, nstest.End{NS: n.host, Name: "second", Addrs: []string{"192.0.2.1/24"}},
		nstest.End{NS: p.ns, Name: "net1", Addrs: []string{"192.0.2.2/24"}})
	expect.Equal(t, "a connection through it", greeting(p.ns, "tcp", netip.MustParseAddr("192.0.2.1"), 9000), outbound)
	n.settle()
	expect.Equal(t, "state", p.report().State, status.StateEnrolled)
	expect.Equal(t, "the annotation", p.annotation(), status.Enabled)

	nstest.Sysctl(t, p.ns, "net/ipv4/conf/all/src_valid_mark", "1")
	nstest.Veth(t, nstest.End{NS: n.host, Name: "third"}, nstest.End{NS: p.ns, Name: "net2"})
	expect.Eventually(t, "the pod has moved to nftables", func() bool { return p.report().Backend == "nftables" })
	n.settle()
	expect.Equal(t, "a connection after that", greeting(p.ns, "tcp", netip.MustParseAddr("192.0.2.1"), 9000), outbound)
	expect.Equal(t, "state after that", p.report().State, status.StateEnrolled)
}
