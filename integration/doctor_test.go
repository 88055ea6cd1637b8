package integration

import (
	"compress/gzip"
	"io"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/ambientd/ambientd/integration/harness"
)

func TestDoctorNamesEachPlantedFaultAndItsRemedy(t *testing.T) {
	t.Parallel()
	m := harness.Up(t, harness.Options{Manifests: harness.Namespace("shop", true) + harness.Pod("shop/web", "node-1") + `---
{apiVersion: v1, kind: Secret, metadata: {namespace: shop, name: s}, stringData: {password: swordfish}}
`})
	m.Eventually("a healthy mesh to have no finding", func() error {
		if got := m.TryCtl("doctor"); got.Status != 0 || strings.Contains(got.Stdout, "warn") {
			return unexpectedOutput(got)
		}
		return nil
	})

	path := filepath.Join(t.TempDir(), "bundle.tar.gz")
	m.Ctl("doctor", "--bundle", path)
	file, err := os.Open(path)
	if err != nil {
		t.Fatal(err)
	}
	defer file.Close()
	unzipped, err := gzip.NewReader(file)
	if err != nil {
		t.Fatal(err)
	}
	bundle, err := io.ReadAll(unzipped)
	if err != nil {
		t.Fatal(err)
	}
	for _, want := range []string{"proxy/proxy-node-1/config_dump.json", "/ns/shop/sa/web", "ambientd_agent_pods", "ambientd_ca_seconds_left"} {
		if !strings.Contains(string(bundle), want) {
			t.Errorf("the bundle lacks %s", want)
		}
	}
	if secret := regexp.MustCompile(`PRIVATE KEY|eyJ[\w-]+\.[\w-]+\.|swordfish|c3dvcmRmaXNo`).Find(bundle); secret != nil {
		t.Errorf("the bundle holds %s", secret)
	}
	if got := m.TryCtl("doctor", "--bundle", path); got.Status != 1 {
		t.Errorf("an existing file was not refused: %+v", got)
	}

	m.Write("faults.yaml", harness.Namespace("old", false)+`---
apiVersion: v1
kind: ConfigMap
metadata: {namespace: old, name: cilium-config}
data: {cni-exclusive: "true", kube-proxy-replacement: "true"}
---
apiVersion: v1
kind: Pod
metadata: {namespace: old, name: sidecar}
spec:
  nodeName: node-1
  initContainers: [{name: istio-validation, image: none}]
  containers: [{name: app, image: none}]
`)
	m.Write("broken.yaml", "kind: [")
	got := m.TryCtl("doctor")
	for _, want := range []string{
		`FAULT.*removes other plugins.*\n.*cni.exclusive=false`,
		`FAULT.*rewrites service addresses.*\n.*hostNamespaceOnly=true`,
		`FAULT.*rely on istio-cni.*old/sidecar\n.*Install istio-cni`,
		`FAULT.*broken.yaml.*\n.*Correct the file`,
	} {
		if got.Status != 2 || !regexp.MustCompile(want).MatchString(got.Stdout) {
			t.Errorf("want status 2 and %s, got %+v", want, got)
		}
	}
}
