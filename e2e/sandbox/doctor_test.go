package sandbox_test

import (
	"archive/tar"
	"compress/gzip"
	"errors"
	"io"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/ambientd/ambientd/e2e/sandbox/harness"
	"github.com/ambientd/ambientd/internal/control/ca"
	"github.com/ambientd/ambientd/internal/sandbox"
)

func TestDoctorNamesEachPlantedFaultAndItsRemedy(t *testing.T) {
	t.Parallel()
	m := harness.Up(t, harness.Options{Manifests: harness.Namespace("shop", true) + harness.Pod("shop/web", "node-1")})
	m.Eventually("a healthy mesh to have no finding", func() error {
		got := m.TryCtl("doctor")
		if strings.Contains(got.Stdout, "warn") {
			return unexpectedOutput(got)
		}
		return checkOutput(got, 0, "the agent has tried the kernel on 1 of 1", "the CA expires in")
	})

	m.Write("faults.yaml", harness.Namespace("old", false)+`---
apiVersion: v1
kind: ConfigMap
metadata: {namespace: old, name: cilium-config}
data: {cni-exclusive: "true", kube-proxy-replacement: "true"}
---
apiVersion: v1
kind: Node
metadata: {name: node-1}
status: {nodeInfo: {kubeletVersion: v1.27.3}}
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
	if err := m.Stop(t.Context(), sandbox.Control, ""); err != nil {
		t.Fatal(err)
	}
	got := m.TryCtl("doctor")
	for _, want := range []string{
		`FAULT.*removes other plugins.*\n.*cni.exclusive=false`,
		`FAULT.*rewrites service addresses.*\n.*hostNamespaceOnly=true`,
		`FAULT.*node-1 runs Kubernetes v1.27.3\n.*Upgrade it`,
		`FAULT.*rely on istio-cni.*old/sidecar\n.*Install istio-cni`,
		`FAULT.*broken.yaml.*\n.*Correct the file`,
		`FAULT.*control.* is not ready\n.*sandbox restart control`,
	} {
		if got.Status != 2 || !regexp.MustCompile(want).MatchString(got.Stdout) {
			t.Errorf("want status 2 and %s, got %+v", want, got)
		}
	}
}

func TestDoctorNamesALostRoot(t *testing.T) {
	t.Parallel()
	m := harness.Up(t, harness.Options{Manifests: harness.Pod("shop/web", "node-1")})
	info, err := m.Sandbox.Info(t.Context())
	if err == nil {
		err = m.Stop(t.Context(), sandbox.Control, "")
	}
	if err == nil {
		err = os.Remove(filepath.Join(info.ClusterState, ca.StateFile))
	}
	if err != nil {
		t.Fatal(err)
	}
	// This control never becomes ready, so the restart ends only with the test.
	restart := harness.Ambientctl(t, m.Sandbox.StateDir(), "sandbox", "restart", "control")
	if err := restart.Start(); err != nil {
		t.Fatal(err)
	}
	defer func() { _, _ = restart.Process.Kill(), restart.Wait() }()
	m.Eventually("doctor to name the cause", func() error {
		return checkOutput(m.TryCtl("doctor"), 2, "control's root is lost", "#if-the-roots-secret-is-deleted")
	})
}

func TestDoctorTriesThisMachineWhenNoSandboxRuns(t *testing.T) {
	t.Parallel()
	cmd := harness.Ambientctl(t, filepath.Join(t.TempDir(), "none"), "doctor")
	scratch := t.TempDir()
	cmd.Env = append(cmd.Env, "TMPDIR="+scratch)
	wantOutput(t, harness.Run(t, cmd), 0, "throw-away", "the agent has tried the kernel on 1 of 1")
	if left, err := os.ReadDir(scratch); err != nil || len(left) > 0 {
		t.Errorf("doctor left %v behind: %v", left, err)
	}
}

func TestBundleHoldsLogsAndEventsButNoSecret(t *testing.T) {
	t.Parallel()
	m := harness.Up(t, harness.Options{
		Proxy: sandbox.Program{Env: []string{"CA_HEADER_KEY=swordfish", "XDS_HEADER_KEY=swordfish"}},
		Manifests: harness.Namespace("shop", true) + harness.Pod("shop/web", "node-1") +
			policyDocument("AuthorizationPolicy", "shop/audit", "{action: AUDIT, rules: [{}]}") +
			policyDocument("AuthorizationPolicy", "shop/key", "{rules: [{when: [{key: 'request.headers[x-api-key]', values: [swordfish]}]}]}") + `---
{apiVersion: v1, kind: Secret, metadata: {namespace: shop, name: s}, stringData: {password: swordfish}}
---
{apiVersion: v1, kind: Pod, metadata: {namespace: shop, name: app, annotations: {a: swordfish}},
 spec: {nodeName: node-1, containers: [{name: app, image: none, env: [{name: A, value: swordfish}]}]}}
`,
	})
	// The log of a part that is down counts most. This one has grown long, and quotes secrets.
	if err := m.Stop(t.Context(), sandbox.Agent, "node-1"); err != nil {
		t.Fatal(err)
	}
	log := strings.Repeat("an old line\n", 100_000) + "authorization: Bearer swordfish-swordfish\ntoken=eyJhbGciOiJFUzI1NiJ9.swordfish.c2ln\n" +
		"-----BEGIN EC PRIVATE KEY-----\nswordfish\n-----END EC PRIVATE KEY-----\nthe last line\n"
	if err := os.WriteFile(m.Node("node-1").Agent.Log, []byte(log), 0o600); err != nil {
		t.Fatal(err)
	}

	var path string
	var files map[string]string
	m.Eventually("control's event to be in the bundle", func() error {
		path = filepath.Join(t.TempDir(), "bundle.tar.gz")
		wantOutput(t, m.TryCtl("doctor", "--bundle", path), 2, "Wrote")
		files = readArchive(t, path)
		if !strings.Contains(files["events.txt"], "AuthorizationPolicy shop/audit") {
			return errors.New("the events are: " + files["events.txt"])
		}
		return nil
	})
	for name, want := range map[string]string{
		"authorizationpolicies.json":          "x-api-key",
		"status.json":                         "AgentDown",
		"proxy/proxy-node-1/config_dump.json": "/ns/shop/sa/web",
		"proxy/proxy-node-1/log.txt":          "shop/web",
		"control/control/metrics.txt":         "ambientd_ca_seconds_left",
		"control/control/log.txt":             "level=INFO",
		"agent/node-node-1/log.txt":           "[redacted]\nthe last line\n",
		"agent/node-node-1/metrics.txt.error": "is not running",
	} {
		if !strings.Contains(files[name], want) {
			t.Errorf("%s lacks %q: %.500s", name, want, files[name])
		}
	}
	if lines := strings.Count(files["agent/node-node-1/log.txt"], "\n"); lines > 2000 {
		t.Errorf("a log has %d lines", lines)
	}
	for name, content := range files {
		if secret := regexp.MustCompile(`PRIVATE KEY|eyJ[\w-]+\.|swordfish|c3dvcmRmaXNo`).FindString(content); secret != "" {
			t.Errorf("%s holds %s", name, secret)
		}
	}
	wantOutput(t, m.TryCtl("doctor", "--bundle", path), 1, "file exists")
}

func readArchive(t *testing.T, path string) map[string]string {
	t.Helper()
	file, err := os.Open(path)
	if err != nil {
		t.Fatal(err)
	}
	defer file.Close()
	unzipped, err := gzip.NewReader(file)
	if err != nil {
		t.Fatal(err)
	}
	files, archive := map[string]string{}, tar.NewReader(unzipped)
	for {
		header, err := archive.Next()
		if errors.Is(err, io.EOF) {
			return files
		}
		content, readErr := io.ReadAll(archive)
		if err := errors.Join(err, readErr); err != nil {
			t.Fatal(err)
		}
		files[strings.TrimPrefix(header.Name, "ambientd/")] = string(content)
	}
}
