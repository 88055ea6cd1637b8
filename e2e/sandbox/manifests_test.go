package sandbox_test

import (
	"errors"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/ambientd/ambientd/e2e/sandbox/harness"
)

const brokenManifest = "apiVersion: v1\nkind: Pod\nmetadata:\n  name: db\n\tnamespace: shop\n"

func TestManifestsAreReadAsPeopleWriteThem(t *testing.T) {
	t.Parallel()
	m := harness.Up(t, harness.Options{
		Manifests: "# Only a comment\n---\n---\napiVersion: example.com/v1\nkind: Widget\nmetadata: {name: w}\n" + harness.Namespace("shop", true),
		Files: map[string]string{
			"windows.yml": "\ufeff" + strings.ReplaceAll(harness.Pod("shop/web", "node-1"), "\n", "\r\n"),
			"list.json": `{"apiVersion": "v1", "kind": "List", "items": [{"apiVersion": "v1", "kind": "Pod",
				"metadata": {"name": "db", "namespace": "shop"}, "spec": {"containers": [{"name": "db", "image": "none"}]}}]}`,
			".mesh.yaml.swp": "b0VIM 9.0\x00\x01",
			"mesh.yaml~":     brokenManifest,
			"README.md":      "Not: [a manifest",
		},
	})
	checkCrossing(t, m, "shop/web", "shop/db", m.Echo("shop/db", echoPort), 4, inTunnel)
}

func TestBrokenManifestIsReportedAndTheLastGoodStateServes(t *testing.T) {
	t.Parallel()
	m := harness.Up(t, harness.Options{
		Manifests: harness.Namespace("shop", true) + harness.Pod("shop/web", "node-1"),
		Files:     map[string]string{"db.yaml": harness.Pod("shop/db", "node-2")},
	})
	db := m.Echo("shop/db", echoPort)
	open := m.Dial("shop/web", m.Addr("shop/db", echoPort))

	m.Write("db.yaml", brokenManifest)
	m.WaitLog(m.Info().Control, "db.yaml:5")
	m.WaitLog(m.Node("node-2").Agent, "db.yaml:5")
	checkCrossing(t, m, "shop/web", "shop/db", db, 4, inTunnel)

	// The last good state also outlives the parts that read it.
	m.Ctl("sandbox", "restart", "control")
	m.Ctl("sandbox", "restart", "agent")
	checkCrossing(t, m, "shop/web", "shop/db", db, 4, inTunnel)

	m.Apply("db.yaml", harness.Pod("shop/db", "node-2")+harness.Pod("shop/cache", "node-2"))
	checkCrossing(t, m, "shop/web", "shop/cache", m.Echo("shop/cache", echoPort), 4, inTunnel)
	if err := harness.Exchange(open, 1, 1000); err != nil {
		t.Errorf("the connection that was open throughout: %v", err)
	}
}

func TestUpRefusesBadInputAndLeavesNothing(t *testing.T) {
	t.Parallel()
	web := harness.Pod("shop/web", "node-1")
	for _, test := range []struct {
		name, manifest string
		flags          []string
		want           string
	}{
		{"broken YAML", brokenManifest, nil, "pods.yaml:5"},
		{"one address twice", web + "status: {podIP: 10.0.0.1}\n" + harness.Pod("shop/db", "node-1") + "status: {podIP: 10.0.0.1}\n", nil, "10.0.0.1 belongs to shop/db"},
		{"a node's address", web + "status: {podIP: 172.30.0.11}\n", nil, "keeps for nodes"},
		{"an unknown backend", web, []string{"--backend", "iptables"}, `unknown backend "iptables"`},
		{"a missing proxy", web, []string{"--proxy", "./no-such-proxy"}, "no-such-proxy"},
		{"a proxy that exits", web, []string{"--proxy", "false"}, "the proxy of node-1 exited with status 1"},
		{"a missing directory", web, []string{"-f", "no-such-directory"}, "no-such-directory"},
	} {
		t.Run(test.name, func(t *testing.T) {
			dir, state := t.TempDir(), filepath.Join(t.TempDir(), "state")
			if err := os.WriteFile(filepath.Join(dir, "pods.yaml"), []byte(test.manifest), 0o644); err != nil {
				t.Fatal(err)
			}
			defer harness.Run(t, harness.Ambientctl(t, state, "sandbox", "down"))
			result := harness.Run(t, harness.Ambientctl(t, state, append([]string{"sandbox", "up", "-f", dir}, test.flags...)...))
			if result.Status != 1 || !strings.Contains(result.Stderr, test.want) {
				t.Errorf("got %+v, want status 1 and %q", result, test.want)
			}
			if _, err := os.Stat(state); err == nil {
				t.Error("the state directory was left behind")
			}
		})
	}
}

func TestHalfWrittenManifestChangesNothing(t *testing.T) {
	t.Parallel()
	namespace, pods := harness.Namespace("shop", true), shopPods()
	m := harness.Up(t, harness.Options{Manifests: namespace + pods})
	db := m.Echo("shop/db", echoPort)

	// The first half is valid by itself, and has no pods.
	file, err := os.Create(filepath.Join(m.Dir, "mesh.yaml"))
	if err != nil {
		t.Fatal(err)
	}
	defer file.Close()
	if _, err := file.WriteString(namespace); err != nil {
		t.Fatal(err)
	}
	m.Write("later.yaml", harness.Pod("shop/later", "node-1"))
	m.Eventually("every part to read the directory again", func() error {
		if pod, _ := m.Info().Pod("shop/later"); !pod.Enrolled {
			return errors.New("shop/later is not enrolled")
		}
		return nil
	})
	checkCrossing(t, m, "shop/web", "shop/db", db, 4, inTunnel)
}
