//go:build e2e

// These tests run the built ambientctl against a real API server with no nodes.
package ctl_test

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/ambientd/ambientd/e2e/lab"
	"github.com/ambientd/ambientd/e2e/sandbox/harness"
)

func TestMain(m *testing.M) { harness.Main(m) }

func TestInstallUpgradeAndUninstallMakeAnOrdinaryHelmRelease(t *testing.T) {
	t.Parallel()
	program := filepath.Join(harness.Binaries(t), "ambientctl")
	c := lab.New(t, lab.Options{APIOnly: true})
	expect := func(status int, want string, command ...string) {
		t.Helper()
		got := harness.Run(t, c.Command(t.Context(), command[0], command[1:]...))
		if got.Status != status || !strings.Contains(got.Stdout+got.Stderr, want) {
			t.Fatalf("%v: want status %d and %q, got %d:\n%.2000s\n%s", command, status, want, got.Status, got.Stdout, got.Stderr)
		}
	}
	file := filepath.Join(t.TempDir(), "values.yaml")
	if err := os.WriteFile(file, []byte("control: {replicas: 3}"), 0o600); err != nil {
		t.Fatal(err)
	}
	apply := func(manifests string) {
		t.Helper()
		if err := c.Apply(t.Context(), manifests); err != nil {
			t.Fatal(err)
		}
	}
	apply(`{"apiVersion": "v1", "kind": "Node", "metadata": {"name": "gk3-shop-pool-1-5d1c7e0a-x2lq"}}`)
	expect(1, "GKE Autopilot", program, "install")
	expect(0, "", "kubectl", "delete", "nodes", "--all")
	apply(`{"apiVersion": "v1", "kind": "Node", "metadata": {"name": "a", "labels": {"microk8s.io/cluster": "true"}}}`)

	expect(0, "/var/snap/microk8s", program, "install", "--dry-run")
	expect(1, "has no release", program, "upgrade")
	expect(1, "dnsCaptur", program, "install", "--set", "agent.dnsCaptur=false")
	expect(1, "not found", "kubectl", "get", "namespace", "istio-system")
	expect(0, "were not waited for", "sh", "-c", `cat "$1" | "$0" install --wait=false -f - --revision 1`, program, file)
	expect(0, "pod-security.kubernetes.io/enforce=privileged", "kubectl", "get", "namespace", "istio-system", "--show-labels")
	expect(1, "ambientctl upgrade", program, "install")
	// No pod can start here, and control is not to be taken for another cluster's.
	expect(2, "it is installed but has no pod", program, "status")
	expect(2, "it is installed but has no pod", program, "doctor")
	// No pod can become ready here.
	expect(2, "gave up", program, "upgrade", "--timeout=2s", "--set", "logFormat=json")
	expect(0, "were not waited for", program, "upgrade", "--wait=false", "--set", "logLevel=debug")
	expect(0, `{"control":{"replicas":3},"logFormat":"json","logLevel":"debug","platform":"microk8s","preset":"full","revision":"1"}`,
		"helm", "get", "values", "ambientd", "-n", "istio-system", "-o", "json")
	expect(0, "", "helm", "rollback", "ambientd", "1", "-n", "istio-system")
	expect(0, "kind: DaemonSet", program, "uninstall", "--dry-run")
	if err := c.EnsureNamespace(t.Context(), "bank", "default"); err != nil {
		t.Fatal(err)
	}
	apply(`
apiVersion: v1
kind: Pod
metadata: {namespace: bank, name: db, annotations: {ambient.istio.io/redirection: enabled}}
spec: {nodeName: a, containers: [{name: db, image: none}]}
---
{apiVersion: security.istio.io/v1, kind: AuthorizationPolicy, metadata: {namespace: bank, name: closed}, spec: {}}`)
	expect(0, "", "kubectl", "patch", "pod", "db", "-n", "bank", "--subresource=status", "-p", `{"status": {"podIP": "10.0.0.3", "podIPs": [{"ip": "10.0.0.3"}]}}`)
	expect(2, "pod bank/db would no longer be protected by AuthorizationPolicy bank/closed", program, "uninstall")
	// Agents that leave their pods to istio-cni take no protection away.
	expect(0, "", program, "upgrade", "--wait=false", "--set", "agent.onUninstall=keep")
	expect(0, "kind: DaemonSet", program, "uninstall", "--dry-run")
	expect(0, "", program, "upgrade", "--wait=false", "--set", "agent.onUninstall=unenroll")
	expect(2, "gave up", program, "uninstall", "--force", "--timeout=2s")
	expect(1, "did not finish", program, "install")
	expect(1, "did not finish", program, "upgrade")
	expect(0, "is uninstalled", program, "uninstall", "--force", "--no-hooks", "--wait=false")
	expect(0, "No resources", "kubectl", "get", "daemonsets,deployments", "-A")
	expect(1, "has no release", program, "uninstall")
}
