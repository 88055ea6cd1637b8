package ambient

import (
	"context"
	"errors"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/google/nftables"
	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/yaml"

	"github.com/ambientd/ambientd/ambient/membership"
	"github.com/ambientd/ambientd/ambient/status"
	"github.com/ambientd/ambientd/internal/testkit/expect"
	"github.com/ambientd/ambientd/internal/testkit/nstest"
)

type fakeInstaller struct{ unready, uninstalled atomic.Bool }

func (i *fakeInstaller) Run(ctx context.Context) error {
	<-ctx.Done()
	return nil
}

func (i *fakeInstaller) Ready() error {
	if i.unready.Load() {
		return errors.New("no primary CNI yet")
	}
	return nil
}

func (i *fakeInstaller) Healthy() error { return nil }

func (i *fakeInstaller) Uninstall() error {
	i.uninstalled.Store(true)
	return nil
}

const daemonSetKey = "daemonsets/istio-system/agent"

func (n *testNode) putDaemonSet() {
	daemonSet := &appsv1.DaemonSet{ObjectMeta: metav1.ObjectMeta{Namespace: "istio-system", Name: "agent"}}
	daemonSet.Spec.Template.Spec.NodeSelector = map[string]string{"pool": "a"}
	n.api.put("daemonsets", daemonSet)
}

func (n *testNode) awaitDaemonSet(deleted bool) {
	expect.Eventually(n.t, "the DaemonSet's watch catches up", func() bool {
		return n.server.node.daemonSet.Load() != nil && n.server.node.deleted.Load() == deleted
	})
}

// installedNode has an agent that runs from a DaemonSet, and an enrolled pod.
func installedNode(t *testing.T, tune ...func(*AmbientArgs)) (*testNode, *testPod, *fakeInstaller) {
	installer := &fakeInstaller{}
	n := newNode(t, append(tune, func(a *AmbientArgs) { a.Namespace, a.DaemonSet, a.Installer = "istio-system", "agent", installer })...)
	n.putDaemonSet()
	n.startAll()
	n.awaitDaemonSet(false)
	p := n.enrolledPod("web")
	n.settle()
	return n, p, installer
}

func TestAnExitKeepsEverythingUnlessAnUninstallIsCertain(t *testing.T) {
	for name, before := range map[string]func(*testNode){
		"upgrade":      func(*testNode) {},
		"API errors":   func(n *testNode) { n.api.failAll(http.StatusInternalServerError) },
		"token stale":  func(n *testNode) { n.api.failAll(http.StatusUnauthorized) },
		"RBAC removed": func(n *testNode) { n.api.failAll(http.StatusForbidden) },
		"DaemonSet re-created": func(n *testNode) {
			n.api.remove(daemonSetKey)
			n.awaitDaemonSet(true)
			n.putDaemonSet()
		},
		"DaemonSet never seen": func(n *testNode) {
			expect.NoError(n.t, n.stop())
			n.api.remove(daemonSetKey)
			n.start()
		},
		"told to keep": func(n *testNode) {
			n.args.KeepOnUninstall = true
			n.restart()
			n.awaitDaemonSet(false)
			n.api.remove(daemonSetKey)
		},
	} {
		t.Run(name, func(t *testing.T) {
			n, p, installer := installedNode(t)
			before(n)
			expect.NoError(t, n.stop())
			p.awaitEnrolled()
			expect.Equal(t, "the plugin was removed", installer.uninstalled.Load(), false)
		})
	}
}

func TestAnUninstallLeavesWorkingPodsAndACleanNode(t *testing.T) {
	for name, c := range map[string]struct {
		uninstall  func(*testNode)
		annotation string
	}{
		"deleted": {func(n *testNode) { n.api.remove(daemonSetKey) }, ""},
		"being deleted": {func(n *testNode) {
			n.api.patch(daemonSetKey, `{"metadata":{"deletionTimestamp":"2020-01-01T00:00:00Z"}}`)
		}, ""},
		"deselected": {func(n *testNode) { n.api.patch("nodes//node", `{"metadata":{"labels":{"pool":"b"}}}`) }, ""},
		"RBAC removed first": {func(n *testNode) {
			n.api.failAll(http.StatusForbidden)
			n.api.remove(daemonSetKey)
			n.awaitDaemonSet(true)
		}, status.Enabled},
	} {
		t.Run(name, func(t *testing.T) {
			n, p, installer := installedNode(t)
			c.uninstall(n)
			expect.NoError(t, n.stop())
			expect.Equal(t, "served", n.proxy.serves(p), false)
			expect.Equal(t, "a connection", p.dialOut(), direct)
			expect.Equal(t, "tables in the pod and the host", tables(t, p.ns)+tables(t, n.host), "")
			expect.Equal(t, "the plugin was removed", installer.uninstalled.Load(), true)
			expect.Equal(t, "the annotation", p.annotation(), c.annotation)
		})
	}
}

func TestCleanupFreesANodeThatMissedTheUninstall(t *testing.T) {
	n, mounted, installer := installedNode(t)
	hidden := n.enrolledPod("hidden")
	if _, err := Cleanup(t.Context(), n.args); err == nil || !strings.Contains(err.Error(), "an agent is running") {
		t.Fatalf("cleanup beside a running agent: %v", err)
	}
	expect.NoError(t, n.stop())
	n.proxy.stop()
	hidden.unmount()
	hidden.showInProc()

	n.api.failAll(http.StatusForbidden)
	result, err := Cleanup(t.Context(), n.args)
	expect.NoError(t, err)
	expect.Equal(t, "pods freed with no API", result.Freed, 2)
	expect.Equal(t, "the API's refusal is reported", result.APIError != nil, true)
	expect.Equal(t, "the plugin was removed", installer.uninstalled.Load(), true)
	expect.Equal(t, "the host's tables", tables(t, n.host), "")

	n.api.setFault(nil)
	result, err = Cleanup(t.Context(), n.args)
	expect.NoError(t, err)
	expect.Equal(t, "the second run", result, CleanupResult{Unannotated: 2})
	mounted.awaitOutside()
	hidden.awaitOutside()
}

func neverPlaintext(t *testing.T, p *testPod) (stop func()) {
	return keepChecking(t, func() error {
		if got := p.dialOut(); got != outbound {
			return errors.New("a connection gave " + got)
		}
		return nil
	})
}

func TestPodsMoveFromIstioCNIAndBackWithNoUncapturedMoment(t *testing.T) {
	n, p, installer := installedNode(t, inMode(RepairByDeleting))
	// The node becomes one that istio-cni has left: the proxy serves the pod, through Istio's rules alone.
	expect.NoError(t, n.stop())
	writeIstioRules(t, p.ns)
	editRules(t, p.ns, func(c *nftables.Conn) {
		c.DelTable(&nftables.Table{Family: nftables.TableFamilyINet, Name: "ambientd"})
	})
	flushRules(t, n.host)
	writeIstioRules(t, n.host)
	defer neverPlaintext(t, p)()

	n.start()
	p.awaitEvent("Migrated", "istio-cni")
	n.awaitProxy()
	p.awaitEnrolled()
	expect.Equal(t, "tables", tables(t, p.ns)+" "+tables(t, n.host), podTables+" ambientd_host")
	expect.Equal(t, "restarts of its proxy", n.proxy.timesStopped(p), 0)

	expect.NoError(t, n.stop())
	soon, cancel := context.WithTimeout(t.Context(), time.Millisecond)
	defer cancel()
	if _, err := HandBack(soon, n.args); err == nil || installer.uninstalled.Load() {
		t.Fatalf("handed back before istio-cni had written its rules: %v", err)
	}
	writeIstioRules(t, p.ns)
	result, err := HandBack(t.Context(), n.args)
	expect.NoError(t, err)
	expect.Equal(t, "the result", result, CleanupResult{HandedBack: 1})
	expect.Equal(t, "tables", tables(t, p.ns)+tables(t, n.host), "istio-ambient-nat")

	_, err = Cleanup(t.Context(), n.args)
	expect.NoError(t, err)
	expect.Equal(t, "the annotation, even after a plain cleanup", p.annotation(), status.Enabled)
}

func TestIstioCNIsHostRulesGoEvenIfTheFirstAttemptFails(t *testing.T) {
	for obstacle, table := range map[string]string{"ours cannot be written": "ambientd_host", "theirs cannot be removed": "istio-ambient-mangle"} {
		t.Run(obstacle, func(t *testing.T) {
			n := newNode(t)
			writeIstioRules(t, n.host)
			unblock := blockTable(t, n.host, table)
			n.start()
			expect.Equal(t, "istio-cni's rules outlast the first attempt", strings.Contains(tables(t, n.host), "istio-ambient-nat"), true)
			unblock()
			expect.Eventually(t, "only our rules are left", func() bool { return tables(t, n.host) == "ambientd_host" })
		})
	}
}

func TestIstioCNIsRulesGoFromAPodThatNoLongerBelongs(t *testing.T) {
	n := newNode(t)
	p := n.runningPod("plain/web", annotated(status.Annotation, status.Pending))
	writeIstioRules(t, p.ns)
	n.start()
	p.awaitOutside()
}

func (p *testPod) iptables(program string, commands ...string) string {
	t := p.n.t
	t.Helper()
	path := nstest.NeedProgram(t, program)
	var output []byte
	for _, command := range commands {
		cmd := exec.Command(path, strings.Fields(command)...)
		cmd.Env = append(os.Environ(), "XTABLES_LOCKFILE="+filepath.Join(p.n.dir, "xtables.lock"))
		if err := p.ns.Do(func() (err error) { output, err = cmd.CombinedOutput(); return err }); err != nil {
			t.Fatalf("%s %s: %v: %s", program, command, err, output)
		}
	}
	return string(output)
}

func TestAPodWithLegacyRulesIsServedUntilItRestarts(t *testing.T) {
	nstest.NeedRealRoot(t)
	n := newNode(t)
	p := n.runningPod("mesh/web", annotated(status.Annotation, status.Enabled))
	p.iptables("iptables-legacy", "-t mangle -N ISTIO_PRERT", "-t nat -N ISTIO_OUTPUT", "-t nat -A OUTPUT -j ISTIO_OUTPUT",
		"-t nat -A ISTIO_OUTPUT -p tcp -j REDIRECT --to-ports 15001")
	n.startAll()
	p.awaitEvent("Migrated", "until it is restarted")
	expect.Equal(t, "needs a restart", p.report().NeedsRestart, true)

	n.label("mesh", false)
	p.awaitEvent("RestartRequired", "legacy iptables")
	p.awaitEnrolled()

	p.destroyNetns()
	expect.NoError(t, p.newNetns().add())
	p.awaitOutside()
}

func TestASidecarsRulesAreNeverTouched(t *testing.T) {
	n, _, _ := installedNode(t)
	p := n.createPod("mesh/sidecar", annotated(membership.SidecarAnnotation, "{}"), annotated(status.Annotation, status.Enabled)).newNetns()
	before := p.iptables("iptables-nft", "-t nat -N ISTIO_REDIRECT", "-t nat -N ISTIO_OUTPUT", "-t nat -A OUTPUT -j ISTIO_OUTPUT", "-t nat -S")
	expect.NoError(t, p.add())
	p.reportRunning().awaitOutside()
	n.restart()
	expect.NoError(t, n.stop())
	_, err := Cleanup(t.Context(), n.args)
	expect.NoError(t, err)
	expect.Equal(t, "the sidecar's rules", p.iptables("iptables-nft", "-t nat -S"), before)
}

func TestWhichNodesADaemonSetSelects(t *testing.T) {
	node := &corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: "n1", Labels: map[string]string{"pool": "a", "cores": "8"}}}
	for terms, want := range map[string]bool{
		`[{matchExpressions: [{key: pool, operator: In, values: [a, b]}]}]`:                   true,
		`[{matchExpressions: [{key: pool, operator: NotIn, values: [a]}]}]`:                   false,
		`[{matchExpressions: [{key: gpu, operator: NotIn, values: [a]}]}]`:                    true,
		`[{matchExpressions: [{key: pool, operator: Exists}, {key: gpu, operator: Exists}]}]`: false,
		`[{matchExpressions: [{key: pool, operator: DoesNotExist}]}]`:                         false,
		`[{matchExpressions: [{key: cores, operator: Gt, values: ["4"]}]}]`:                   true,
		`[{matchExpressions: [{key: cores, operator: Lt, values: ["8"]}]}]`:                   false,
		`[{matchExpressions: [{key: cores, operator: Unheard}]}]`:                             true,
		`[{}, {matchFields: [{key: metadata.name, operator: In, values: [n1]}]}]`:             true,
		`[{}, {matchFields: [{key: metadata.name, operator: In, values: [n2]}]}]`:             false,
	} {
		var spec corev1.PodSpec
		expect.NoError(t, yaml.UnmarshalStrict([]byte(
			"affinity: {nodeAffinity: {requiredDuringSchedulingIgnoredDuringExecution: {nodeSelectorTerms: "+terms+"}}}"), &spec))
		expect.Equal(t, terms, selectsNode(&spec, node), want)
	}
}
