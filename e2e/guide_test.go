//go:build e2e

package e2e

import (
	"strings"
	"testing"
)

// The commands are those of the README and docs/install.md, with this run's image.
func TestTheInstallGuideFromDoctorToUninstall(t *testing.T) {
	c := useCluster(t)
	c.uninstall()
	a := c.newApp()
	says := func(text string, args ...string) {
		t.Helper()
		if output := c.ambientctl(args...); !strings.Contains(output, text) {
			t.Errorf("ambientctl %s does not say %q:\n%s", args, text, output)
		}
	}
	c.ambientctl("doctor")
	c.ambientctl("install", "--set", "image.repository=localhost/ambientd", "--set-string", "image.tag="+shared.tag)
	says("2 of 2", "enroll", a.namespace)
	a.awaitTunnel()
	says("healthy", "status", "-n", a.namespace)
	says("mTLS", "explain", a.namespace+"/client", a.namespace+"/server:8080")
	says("mTLS", "top", "-n", a.namespace)
	says("<svg", "graph", "-n", a.namespace)
	c.ambientctl("doctor")

	before := c.instances(system, proxyPods)
	a.underTraffic(func() { c.ambientctl("upgrade", "--set", "proxy.podLabels.generation=next") })
	if c.instances(system, proxyPods) == before {
		t.Error("the upgrade replaced no proxy")
	}

	c.ambientctl("uninstall")
	c.awaitNoPods(system, ourPods)
	a.awaitEnrolled(false)
	a.checkLifeGoesOn()
}
