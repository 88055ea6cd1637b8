//go:build e2e

package e2e

import (
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/ambientd/ambientd/e2e/lab"
	"github.com/ambientd/ambientd/tools/image"
)

const istioCNIPods = "app.kubernetes.io/name=istio-cni"

// useIstiod returns the cluster with no mesh installed and a real istiod running.
// It skips the test unless the variables are set too.
func useIstiod(t *testing.T, variables ...string) *cluster {
	t.Helper()
	for _, variable := range variables {
		lab.Peer(t, variable)
	}
	charts, program := lab.Peer(t, "ISTIO_CHARTS_DIR"), lab.Peer(t, "ISTIOD_BIN")
	c := useLab(t)
	c.uninstall()
	c.must(c.InstallIstioCRDs(c.ctx, charts))
	// If control ran here before, istiod takes over the root that it left.
	istiod, err := c.StartIstiod(c.ctx, program)
	c.must(err)
	t.Cleanup(istiod.Stop)
	t.Cleanup(c.uninstall)
	return c
}

// loadedImages holds the names of the peers' images that are on the nodes.
var loadedImages sync.Map

// loadPrograms makes an image of this machine's programs and their shared libraries.
func (c *cluster) loadPrograms(name string, programs map[string]string, entrypoint ...string) {
	c.t.Helper()
	if _, loaded := loadedImages.LoadOrStore(name, true); loaded {
		return
	}
	files := map[string]string{}
	for path, program := range programs {
		files[path] = program
		libraries, _ := exec.CommandContext(c.ctx, "ldd", program).Output() // it fails on a static program
		for _, library := range regexp.MustCompile(`/\S+`).FindAllString(string(libraries), -1) {
			files[library] = library
		}
	}
	c.must(c.LoadImage(c.ctx, image.Image{Files: files, Entrypoint: entrypoint}, name))
}

// installZtunnel installs ztunnel from Istio's chart.
func (c *cluster) installZtunnel() {
	c.t.Helper()
	const name = "localhost/ztunnel:e2e"
	c.loadPrograms(name, map[string]string{"/usr/local/bin/ztunnel": lab.Peer(c.t, "ZTUNNEL_BIN")}, "/usr/local/bin/ztunnel")
	c.helmInstall("ztunnel", filepath.Join(lab.Peer(c.t, "ISTIO_CHARTS_DIR"), "ztunnel"), "image="+name, "terminationGracePeriodSeconds=6")
	c.t.Cleanup(func() { c.helmUninstall("ztunnel", "app.kubernetes.io/name=ztunnel") })
}

// installIstioCNI installs istio-cni from Istio's chart, with its default backend, iptables.
func (c *cluster) installIstioCNI(values ...string) {
	c.t.Helper()
	const name = "localhost/install-cni:e2e"
	dir := lab.Peer(c.t, "ISTIO_CNI_DIR")
	programs := map[string]string{
		"/usr/local/bin/install-cni": filepath.Join(dir, "install-cni"),
		"/opt/cni/bin/istio-cni":     filepath.Join(dir, "istio-cni"),
	}
	for _, family := range []string{"iptables", "ip6tables"} {
		for _, suffix := range []string{"", "-save", "-restore", "-nft", "-nft-save", "-nft-restore"} {
			programs["/usr/sbin/"+family+suffix] = "/usr/sbin/xtables-nft-multi"
		}
	}
	extensions, err := filepath.Glob("/usr/lib/*/xtables/*.so")
	c.must(err)
	for _, extension := range extensions {
		programs[extension] = extension
	}
	c.loadPrograms(name, programs)
	c.helmInstall("istio-cni", filepath.Join(lab.Peer(c.t, "ISTIO_CHARTS_DIR"), "istio-cni"), append(values, "profile=ambient", "image="+name)...)
	c.t.Cleanup(c.uninstallIstioCNI)
}

func (c *cluster) uninstallIstioCNI() {
	c.t.Helper()
	c.helmUninstall("istio-cni", istioCNIPods)
}

func TestOurAgentServesZtunnelUnderIstiod(t *testing.T) {
	c := useIstiod(t, "ZTUNNEL_BIN")
	c.install("preset=agent")
	c.installZtunnel()
	c.awaitRollout()
	checkLabelAndUnlabel(c)
	c.checkPermissions()
}

// These are the steps of docs/istio.md.
func TestMigrationFromIstioCNIAndBackRestartsNoPod(t *testing.T) {
	c := useIstiod(t, "ZTUNNEL_BIN", "ISTIO_CNI_DIR")
	c.installIstioCNI()
	c.installZtunnel()
	c.awaitRollout()
	a := c.newMeshApp()
	a.requireMTLS()
	checkNoRestart := c.keepRunning(a.namespace, "app in (server,client)")
	checkZtunnels := c.keepRunning(system, "app=ztunnel")

	a.underTraffic(func() {
		c.install("preset=agent")
		c.awaitRollout()
		c.uninstallIstioCNI()
		a.newCaller("after-migration", a.node2)
	})
	a.checkNoProbeFailed()
	if events := c.kubectl("get", "events", "-n", a.namespace, "--field-selector=reason=PlaintextConnections"); events != "" {
		c.fatalf("tunnelled connections were reported as plaintext:\n%s", events)
	}
	// A pod can leave the mesh only if istio-cni's rules in it are gone.
	a.checkPodCanLeaveAndReturn()

	a.underTraffic(func() {
		c.upgrade("agent.onUninstall=keep")
		c.awaitRollout()
		c.uninstall()
		c.installIstioCNI("cniConfFileName=10-lab.conflist")
		c.awaitRollout()
		c.cleanUpNodes("cleanup.handBack=true")
		a.newCaller("after-return", a.node2)
	})
	a.checkNoProbeFailed()
	c.checkNodesClean()
	a.checkPodCanLeaveAndReturn()
	checkNoRestart()
	checkZtunnels()
}

func (a *app) checkPodCanLeaveAndReturn() {
	a.t.Helper()
	a.label(false)
	a.awaitEnrolled(false)
	a.checkPlaintext()
	a.label(true)
	a.awaitEnrolled(true)
	a.awaitTunnel()
}

func TestOurProxyServesUnderIstiodAndIstioCNI(t *testing.T) {
	c := useIstiod(t, "ISTIO_CNI_DIR", "ISTIOCTL_BIN")
	c.installIstioCNI()
	c.install("preset=proxy")
	c.awaitRollout()
	a := c.newMeshApp()
	checkMeshTraffic(a)

	a.underTraffic(func() {
		for section, want := range map[string][]string{
			"workloads":    {a.namespace, a.server.Status.PodIP, "HBONE"},
			"services":     {a.namespace, "1/1"},
			"policies":     {"istio_converted_static_strict", "Deny"},
			"certificates": {"spiffe://cluster.local/ns/" + a.namespace + "/sa/default", "Leaf", "Available", "true"},
			"connections":  {"server." + a.namespace, "Inbound", "client." + a.namespace},
		} {
			out, err := c.Command(c.ctx, lab.Peer(t, "ISTIOCTL_BIN"), "ztunnel-config", section, "--node", c.node1).CombinedOutput()
			if err != nil || !hasLineWith(string(out), want) {
				t.Errorf("istioctl ztunnel-config %s: %v; want a line with %q in:\n%s", section, err, want, out)
			}
		}
		before := c.instances(system, proxyPods)
		c.upgrade("image.tag=" + shared.tag + "-next")
		c.awaitRollout()
		c.checkReplaced(proxyPods, before)
	})
}

func hasLineWith(text string, words []string) bool {
	for line := range strings.Lines(text) {
		if !slices.ContainsFunc(words, func(word string) bool { return !strings.Contains(line, word) }) {
			return true
		}
	}
	return false
}
