//go:build e2e

package e2e

import (
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
)

// A guide runs the manual's own commands, with this run's image and namespace.
type guide struct {
	*app
	dir string
}

var (
	shellBlock = regexp.MustCompile("(?ms)^```sh\n(.*?)^```")
	// The programs are built and the image is on the nodes already.
	buildStep = regexp.MustCompile(`(?m)^(go install|make image|skopeo) .*\n`)
)

// block returns the commands of the page's first block that holds marker.
func (g guide) block(page, marker string) string {
	g.t.Helper()
	text, err := os.ReadFile(filepath.Join("..", page))
	g.must(err)
	for _, match := range shellBlock.FindAllStringSubmatch(string(text), -1) {
		if strings.Contains(match[1], marker) {
			return strings.NewReplacer(
				"registry.example", "localhost", "1.0", shared.tag, "1.1", shared.tag+"-next",
				"shop/web", g.namespace+"/client", "shop/db:5432", g.namespace+"/server:80", "shop", g.namespace,
			).Replace(buildStep.ReplaceAllString(match[1], ""))
		}
	}
	g.t.Fatalf("%s has no commands with %q", page, marker)
	return ""
}

func (g guide) run(script string, says ...string) {
	g.t.Helper()
	bin, err := filepath.Abs("../bin")
	g.must(err)
	cmd := g.Command(g.ctx, "bash", "-ec", `PATH=$0:$PATH; cd "$1"`+"\n"+script, bin, g.dir)
	output, err := cmd.CombinedOutput()
	if err != nil {
		g.fatalf("%s\n%v\n%s", script, err, output)
	}
	for _, text := range says {
		if !strings.Contains(string(output), text) {
			g.t.Errorf("%s\ndoes not say %q:\n%s", script, text, output)
		}
	}
}

func TestTheManualsCommandsFromDoctorToUninstall(t *testing.T) {
	const install, operate = "docs/install.md", "docs/operate.md"
	c := useCluster(t)
	c.uninstall()
	g := guide{c.newApp(), t.TempDir()}
	readmeInstall, readmeRest, _ := strings.Cut(g.block("README.md", "ambientctl install"), "\n")
	g.run(readmeInstall+" --dry-run", "localhost/ambientd:"+shared.tag)

	g.run(g.block(install, "skopeo"))
	g.run(g.block(install, "ambientctl install"), "2 of 2", "healthy")
	g.awaitTunnel()
	g.run(readmeRest, "mTLS")
	g.run(g.block(operate, "ambientctl top"), "healthy", "mTLS")
	g.run(g.block(operate, "STRICT"), "2 of 2")
	g.run("ambientctl graph -n "+g.namespace+"; ambientctl doctor", "<svg")

	before := c.instances(system, ourPods)
	g.underTraffic(func() {
		g.run(g.block(operate, "ambientctl upgrade"))
		c.awaitRollout()
	})
	c.checkReplaced(ourPods, before)

	uninstall := strings.TrimSpace(g.block(install, "ambientctl uninstall"))
	g.run("! "+uninstall, "would no longer be protected by PeerAuthentication")
	g.run(uninstall + " --force")
	c.awaitNoPods(system, ourPods)
	g.awaitEnrolled(false)
	g.checkLifeGoesOn()
}
