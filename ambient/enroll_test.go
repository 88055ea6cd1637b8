package ambient

import (
	"fmt"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/vishvananda/netlink"
	corev1 "k8s.io/api/core/v1"

	"github.com/ambientd/ambientd/ambient/membership"
	"github.com/ambientd/ambientd/ambient/status"
	"github.com/ambientd/ambientd/internal/agent/podcapture"
	"github.com/ambientd/ambientd/internal/testkit/expect"
	"github.com/ambientd/ambientd/internal/testkit/nstest"
	"github.com/ambientd/ambientd/netns/redirect"
)

func TestALabelEnrollsRunningPodsAndItsRemovalFreesThem(t *testing.T) {
	n := runningNode(t)
	pods := []*testPod{n.startPod("plain/announced"), n.runningPod("plain/found")}
	stop := keepChecking(t, func() error {
		for _, p := range pods {
			if got := p.dialOut(); got != direct && got != outbound {
				return fmt.Errorf("%s lost a connection to enrolment: %s", p.name, got)
			}
		}
		return nil
	})
	n.settle()
	n.label("plain", true)
	for _, p := range pods {
		p.awaitEnrolled()
		p.awaitEvent("Enrolled", "the namespace matches")
	}
	stop()

	n.label("plain", false)
	for _, p := range pods {
		p.awaitOutside()
		p.awaitEvent("Unenrolled", "no selector matches")
		expect.Equal(t, "tables", tables(t, p.ns), "")
		expect.Equal(t, "served", n.proxy.serves(p), false)
	}

	n.api.patch(pods[0].key(), fmt.Sprintf(`{"metadata":{"labels":{%q:"ambient"}}}`, membership.ModeLabel))
	pods[0].awaitEnrolled()
	pods[1].awaitOutside()
}

func TestAManifestDirectoryStandsInForTheAPIServer(t *testing.T) {
	n := newNode(t, func(a *AmbientArgs) { a.Kubeconfig, a.Manifests, a.StateDir = "", t.TempDir(), t.TempDir() })
	p := n.createPod("shop/web").newNetns()
	write := func(mode string) {
		expect.NoError(t, os.WriteFile(filepath.Join(n.args.Manifests, "web.yaml"), fmt.Appendf(nil, `
apiVersion: v1
kind: Pod
metadata: {name: web, namespace: shop, labels: {istio.io/dataplane-mode: %s}}
spec: {nodeName: node, containers: [{name: app, image: app}]}
status: {podIP: %s}
`, mode, p.ip), 0o600))
	}
	annotation := func() string { return n.server.Status().Pods[0].Annotation }
	write("ambient")
	n.startAll()
	expect.Eventually(t, "the pod is annotated", func() bool { return annotation() == status.Enabled })
	expect.Equal(t, "a connection", p.dialOut(), outbound)
	write("none")
	expect.Eventually(t, "the annotation goes", func() bool { return annotation() == "" })
	expect.Equal(t, "a connection", p.dialOut(), direct)
}

func TestAnyChangeOfNamespaceLabelsReevaluatesItsPods(t *testing.T) {
	selectors, err := membership.ParseSelectors(`
- {namespaceSelector: {matchLabels: {tier: a}}, podSelector: {matchLabels: {app: a}}}
- {namespaceSelector: {matchLabels: {tier: b}}, podSelector: {matchLabels: {app: b}}}`)
	expect.NoError(t, err)
	n := runningNode(t, withoutSweep, func(a *AmbientArgs) { a.Membership.Selectors = selectors })
	app := func(name string) func(*corev1.Pod) {
		return func(pod *corev1.Pod) { pod.Labels = map[string]string{"app": name} }
	}
	a, b := n.startPod("plain/a", app("a")), n.startPod("plain/b", app("b"))
	n.api.patch("namespaces//plain", `{"metadata":{"labels":{"tier":"a"}}}`)
	a.awaitEnrolled()
	n.api.patch("namespaces//plain", `{"metadata":{"labels":{"tier":"b"}}}`)
	b.awaitEnrolled()
	a.awaitOutside()
}

func TestEnrollByDefaultAndRevisionsDecideForRunningPods(t *testing.T) {
	n := runningNode(t, func(a *AmbientArgs) { a.Membership.EnrollByDefault, a.Membership.Revision = true, "default" })
	p := n.startPod("plain/web")
	p.awaitEnrolled()
	n.api.patch("namespaces//plain", `{"metadata":{"labels":{"istio.io/rev":"canary"}}}`)
	p.awaitOutside()
	expect.Equal(t, "reason", p.report().Membership.Reason, membership.OtherRevision)
}

func TestAFailedSearchIsReportedAndRetriedThroughProc(t *testing.T) {
	n := runningNode(t, withoutSweep)
	p := n.createPod("mesh/web").newNetns()
	p.unmount()
	p.reportRunning().awaitEvent("EnrollmentFailed", "no network namespace")
	expect.Equal(t, "failures counted", n.metric(`ambientd_agent_failures_total{reason="EnrollmentFailed"}`) > 0, true)
	expect.Equal(t, "the annotation", p.annotation(), "")

	p.showInProc()
	p.awaitEnrolled()
	n.settle()
	expect.Equal(t, "restarts of its proxy", n.proxy.timesStopped(p), 0)
}

func TestAFailedRuleWriteIsReportedAndRetried(t *testing.T) {
	n := runningNode(t, withoutSweep)
	p := n.startPod("plain/web")
	n.settle()
	unblock := blockRules(t, p.ns)
	n.label("plain", true)
	p.awaitEvent("EnrollmentFailed", "write capture rules")
	expect.Equal(t, "the annotation", p.annotation(), "")
	if p.add() == nil {
		t.Fatal("ADD passed a pod that has no rules")
	}
	unblock()
	p.awaitEnrolled()
}

func TestAPodKeepsItsProxyUntilItsRulesAreGone(t *testing.T) {
	for name, obstruct := range map[string]func(*testNode, *testPod) (clear func()){
		"removal fails": func(n *testNode, p *testPod) func() { return blockRules(n.t, p.ns) },
		"namespace not found": func(_ *testNode, p *testPod) func() {
			p.unmount()
			return p.showInProc
		},
	} {
		t.Run(name, func(t *testing.T) {
			n := runningNode(t)
			p := n.enrolledPod("web")
			expect.NoError(t, n.stop())
			clear := obstruct(n, p)
			n.label("mesh", false)
			n.start()
			n.awaitProxy()

			p.awaitEvent("UnenrollmentFailed", "")
			expect.Equal(t, "served", n.proxy.serves(p), true)
			expect.Equal(t, "the annotation", p.annotation(), status.Enabled)
			clear()
			p.awaitOutside()
			expect.Equal(t, "served", n.proxy.serves(p), false)
		})
	}
}

func TestARunningPodThatUsesAProxyPortIsReportedAndNotCaptured(t *testing.T) {
	n := runningNode(t)
	p := n.startPod("plain/web")
	clash := nstest.Listen(t, p.ns, ":15006")
	n.label("plain", true)
	p.awaitEvent("EnrollmentFailed", "port 15006")
	p.awaitOutside()
	expect.Equal(t, "pods that the proxy failed on", len(n.proxy.client.Failed()), 0)

	expect.NoError(t, clash.Close())
	p.awaitEnrolled()
}

func TestARunningPodThatTheProxyRefusesIsNotCutOff(t *testing.T) {
	n := runningNode(t)
	p := n.startPod("plain/web")
	n.proxy.locked(func() { n.proxy.refuse = true })
	n.label("plain", true)
	p.awaitEvent("EnrollmentFailed", "out of capacity")
	expect.Equal(t, "a connection", p.dialOut(), direct)
	expect.Equal(t, "the annotation", p.annotation(), "")

	n.proxy.locked(func() { n.proxy.refuse = false })
	p.awaitEnrolled()
}

func TestAnnotationsChangeTheRulesOfARunningPod(t *testing.T) {
	n := runningNode(t, func(a *AmbientArgs) { a.RepairMode = RepairByDeleting })
	p := n.enrolledPod("web")
	peer := n.startPod("plain/peer")
	nstest.Sysctl(t, n.host, "net/ipv4/ip_forward", "1")
	dialIn := func() string { return greeting(peer.ns, "tcp", p.ip, 8080) }
	fromPeer := "app " + peer.ip.String()

	for _, c := range []struct {
		key, value    string
		try           func() string
		before, after string
	}{
		{podcapture.DNSCaptureAnnotation, "false", p.lookUp, proxyDNS, direct},
		{podcapture.BypassInboundAnnotation, "true", dialIn, inbound, fromPeer},
		{podcapture.VirtualInterfacesAnnotation, "eth0", dialIn, inbound, outbound},
		{podcapture.ExcludeInboundPortsAnnotation, "1, 8080", dialIn, inbound, fromPeer},
		{podcapture.ExcludeInboundCIDRsAnnotation, peer.ip.String(), dialIn, inbound, fromPeer},
		{podcapture.ExcludeOutboundPortsAnnotation, "9000", p.dialOut, outbound, direct},
		{podcapture.ExcludeOutboundCIDRsAnnotation, p.gateway.String() + "/24", p.dialOut, outbound, direct},
		{podcapture.ExcludeInterfacesAnnotation, "eth0", p.dialOut, outbound, direct},
	} {
		expect.Equal(t, "before "+c.key, c.try(), c.before)
		p.annotate(c.key, c.value)
		n.settle()
		expect.Equal(t, "with "+c.key, c.try(), c.after)
		n.api.patch(p.key(), fmt.Sprintf(`{"metadata":{"annotations":{%q:null}}}`, c.key))
		n.settle()
	}
	p.awaitEnrolled()
	expect.Equal(t, "edits taken for drift", len(n.api.messages(p.name, "CaptureBroken")), 0)
}

func TestABadAnnotationIsReportedAndThePodIsStillCaptured(t *testing.T) {
	n := runningNode(t)
	p := n.enrolledPod("web",
		annotated(podcapture.VirtualInterfacesAnnotation, "br0 -j ACCEPT\nflush ruleset"),
		annotated(podcapture.ExcludeOutboundPortsAnnotation, "http,9001"))
	p.awaitEvent("IncompleteCapture", `ignoring "br0 -j ACCEPT\nflush ruleset"`)
	p.awaitEvent("TrafficExcluded", podcapture.ExcludeOutboundPortsAnnotation+" [9001]")
	expect.Equal(t, "a connection to the port that was understood", greeting(p.ns, "tcp", p.gateway, 9001), direct)
	expect.Equal(t, "problems in the report", len(p.report().Problems), 2)
}

func TestAnOptOutIsAnEvent(t *testing.T) {
	runningNode(t).startPod("mesh/out", func(pod *corev1.Pod) { pod.Labels = map[string]string{membership.ModeLabel: membership.ModeNone} }).awaitEvent("OptedOut", "istio.io/dataplane-mode=none")
}

func TestADualStackPodIsCapturedInTheFamiliesThatAreOn(t *testing.T) {
	for ipv6, want := range map[bool]string{true: outbound, false: direct} {
		t.Run(fmt.Sprint("ipv6=", ipv6), func(t *testing.T) {
			n := runningNode(t, func(a *AmbientArgs) { a.IPv6 = ipv6 })
			p := n.createPod("mesh/web").newNetns()
			nstest.Veth(t, nstest.End{NS: n.host, Name: "six", Addrs: []string{"fd00::1/64"}},
				nstest.End{NS: p.ns, Name: "eth1", Addrs: []string{"fd00::2/64"}, Via: []string{"fd00::1"}})
			p.call.IPs = append(p.call.IPs, netip.MustParseAddr("fd00::2"))
			expect.NoError(t, p.add())
			p.awaitEnrolled()
			expect.Equal(t, "an IPv6 connection", greeting(p.ns, "tcp", netip.MustParseAddr("fd00::1"), 9000), want)
			if ipv6 {
				expect.Equal(t, "an IPv6 probe", greeting(n.host, "tcp", p.call.IPs[1], 8080), "app "+redirect.DefaultProbeIPv6.String())
			} else {
				p.awaitEvent("IncompleteCapture", "IPv6 traffic stays outside the mesh")
			}
		})
	}
}

func TestAPodWithIPv6DisabledIsEnrolledOnIPv4(t *testing.T) {
	n := runningNode(t)
	p := n.createPod("mesh/web").newNetns()
	nstest.Sysctl(t, p.ns, "net/ipv6/conf/all/disable_ipv6", "1")
	expect.NoError(t, p.add())
	p.reportRunning().awaitEnrolled()
	n.settle()
	expect.Equal(t, "rules", p.report().Rules, status.RulesCorrect)
	expect.Equal(t, "repairs", n.repairs(RepairInPlace, causeRules, "success"), 0)
}

func TestProbesFollowAPodsNewAddress(t *testing.T) {
	n := runningNode(t)
	p := n.enrolledPod("web")
	p.ip = p.ip.Next()
	nstest.Do(t, p.ns, func() error {
		link, err := netlink.LinkByName("eth0")
		if err != nil {
			return err
		}
		return netlink.AddrAdd(link, &netlink.Addr{IPNet: &net.IPNet{IP: p.ip.AsSlice(), Mask: net.CIDRMask(24, 32)}})
	})
	p.reportRunning()
	expect.Eventually(t, "a probe of the new address passes", func() bool { return p.probe() == probed })
}

func (p *testPod) openConnection() net.Conn {
	conn, err := nstest.Dial(p.n.t.Context(), p.ns, "tcp", netip.AddrPortFrom(p.gateway, 9000).String())
	expect.NoError(p.n.t, err)
	p.n.t.Cleanup(func() { _ = conn.Close() })
	readLine(conn)
	return conn
}

func echo(conn net.Conn) string {
	fmt.Fprintln(conn, "still here")
	return readLine(conn)
}

func TestConnectionsThatPredateEnrollmentSurviveAndAreCounted(t *testing.T) {
	const gauge = "ambientd_agent_plaintext_connections"
	n := runningNode(t)
	p := n.startPod("plain/web")
	old := p.openConnection()
	n.label("plain", true)
	p.awaitEnrolled()
	p.openConnection()

	p.awaitEvent("PlaintextConnections", ": 1")
	expect.Equal(t, "the old connection", echo(old), "still here")
	n.restart()
	expect.Eventually(t, "a new agent counts it too", func() bool { return n.metric(gauge) == 1 })
	expect.Equal(t, "the listed connection", p.report().Plaintext[0].Local.String(), old.LocalAddr().String())

	expect.NoError(t, old.Close())
	expect.Eventually(t, "the count falls", func() bool { return n.metric(gauge) == 0 })
}

func TestASettingResetsOnlyConnectionsThatPredateEnrollment(t *testing.T) {
	n := runningNode(t, func(a *AmbientArgs) { a.ResetExistingConnections = true })
	p := n.startPod("plain/web")
	old := p.openConnection()
	n.label("plain", true)
	p.awaitEvent("ConnectionsReset", ": 1")
	if got := echo(old); !strings.Contains(got, "read") && got != "EOF" {
		t.Fatalf("the old connection gave %q", got)
	}

	captured := p.openConnection()
	n.restart()
	n.awaitProxy()
	n.settle()
	expect.Equal(t, "a captured connection after a restart", echo(captured), "still here")
}

func TestARunningPodKeepsItsBackend(t *testing.T) {
	nstest.NeedRealRoot(t)
	n := runningNode(t)
	first := n.enrolledPod("first")
	n.args.Backend = redirect.EBPF
	n.restart()
	n.awaitProxy()
	second := n.enrolledPod("second")

	stop := staysInMesh(t, first, second)
	n.args.Backend = redirect.NFTables
	n.restart()
	n.settle()
	stop()
	expect.Equal(t, "the first pod's backend", first.report().Backend, "nftables")
	expect.Equal(t, "the second pod's backend", second.report().Backend, "ebpf")

	n.label("mesh", false)
	first.awaitOutside()
	second.awaitOutside()
}
