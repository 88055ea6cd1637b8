package sandbox_test

import (
	"testing"

	"github.com/ambientd/ambientd/e2e/sandbox/harness"
	"github.com/ambientd/ambientd/internal/sandbox"
)

func TestCommandsGoByTheAgentsOwnMembership(t *testing.T) {
	t.Parallel()
	m := harness.Up(t, harness.Options{
		Manifests: harness.Namespace("vault", true) + harness.Pod("vault/keys", "node-1") +
			harness.Namespace("shop", false) + harness.Pod("shop/web", "node-1") + harness.Pod("shop/db", "node-2"),
		Agent: sandbox.Program{Args: []string{"--exclude-namespaces=vault", "--enroll-by-default"}},
	})
	wantOutput(t, m.TryCtl("enroll", "vault", "--timeout=5s"), 1, "namespace vault is excluded")
	wantOutput(t, m.TryCtl("explain", "vault/keys", "pod/shop/db:80"), 0, "no: namespace vault is excluded", "yes: pods are enrolled by default")

	// The other node's agent speaks for one that is down.
	if err := m.Stop(t.Context(), sandbox.Agent, "node-1"); err != nil {
		t.Fatal(err)
	}
	wantOutput(t, m.TryCtl("status", "-A"), 2, "vault/keys node-1 ExcludedNamespace", "2 enrolled, 0 with problems")
	m.Restart(sandbox.Agent, sandbox.RestartOptions{Node: "node-1"})

	wantOutput(t, m.TryCtl("unenroll", "shop", "--timeout=30s"), 0, "Pods in the mesh: 0 of 2")
}
