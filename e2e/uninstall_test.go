//go:build e2e

package e2e

import (
	"strings"
	"testing"
)

// checkNodesClean fails if a node still has our plugin in force, its configuration or our host rules.
func (c *cluster) checkNodesClean() {
	c.t.Helper()
	for _, node := range []string{c.node1, c.node2} {
		files := c.cniFiles(node)
		// The binary stays for cached chains, with the marker that lets every call through.
		if _, retired := files["ambient-cni.uninstalled"]; retired {
			delete(files, "ambient-cni")
			delete(files, "ambient-cni.uninstalled")
		}
		for name, content := range files {
			if strings.Contains(name, "ambient") || strings.Contains(content, "ambient-cni") {
				c.fatalf("%s is left on %s:\n%s", name, node, content)
			}
		}
		if c.Foreign() {
			continue
		}
		if tables := c.inNode(node, "nft list tables"); strings.Contains(tables, "ambientd") {
			c.fatalf("rules are left on %s:\n%s", node, tables)
		}
	}
}

// checkLifeGoesOn checks that old pods talk, and that pods can be created and deleted.
func (a *app) checkLifeGoesOn() {
	a.t.Helper()
	a.checkNodesClean()
	a.checkPlaintext()
	a.newCaller("new", a.node2)
	a.kubectl("delete", "pod", "client", "-n", a.namespace, "--timeout=5m")
}

func TestUninstallLeavesWorkingPodsAndCleanNodes(t *testing.T) {
	a := useMesh(t).newMeshApp()
	checkNoRestart := a.keepRunning(a.namespace, "app=server")
	a.uninstall()
	a.awaitEnrolled(false)
	a.checkLifeGoesOn()
	checkNoRestart()
	// Deleting a definition would delete every policy of its kind.
	a.kubectl("get", "crd", "authorizationpolicies.security.istio.io")
}

func TestUninstallWorksWhenTheAgentsPermissionsGoFirst(t *testing.T) {
	a := useMesh(t).newMeshApp()
	a.kubectl("delete", "clusterrolebinding,clusterrole,rolebinding,role,serviceaccount", "-n", system, "-l", agentPods)
	a.uninstall()
	a.checkLifeGoesOn()
}

func TestCleanupFreesNodesThatMissedTheUninstall(t *testing.T) {
	c := useCluster(t)
	c.install("agent.onUninstall=keep")
	c.awaitRollout()
	a := c.newMeshApp()
	c.uninstall()
	c.must(a.refused(a.client, address(a.server)))
	c.cleanUpNodes()
	a.awaitEnrolled(false)
	a.checkLifeGoesOn()
}

// cleanUpNodes runs the chart's cleanup jobs to their end.
func (c *cluster) cleanUpNodes(values ...string) {
	c.t.Helper()
	c.helmInstall("cleanup", chart, append(values, "preset=cleanup", "image.tag="+shared.tag)...)
	defer c.helmUninstall("cleanup", ourPods)
	c.kubectl("wait", "--for=condition=Complete", "--timeout=5m", "jobs", "-n", system, "-l", ourPods)
	c.t.Log(c.kubectl("logs", "-n", system, "-l", ourPods))
}
