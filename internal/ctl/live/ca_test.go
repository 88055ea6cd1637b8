package live

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/ambientd/ambientd/internal/control/ca"
	"github.com/ambientd/ambientd/internal/control/ca/kubeca"
	"github.com/ambientd/ambientd/internal/kube"
	"github.com/ambientd/ambientd/internal/testkit/expect"
)

func TestARotationIsPointedAtTheCAThatControlUses(t *testing.T) {
	const controls = `
apiVersion: v1
kind: Pod
metadata: {name: ready, namespace: mesh, labels: {app.kubernetes.io/name: ambientd, app.kubernetes.io/component: control}}
status: {conditions: [{type: Ready, status: "True"}]}
---
apiVersion: v1
kind: Pod
metadata: {name: starting, namespace: mesh, labels: {app.kubernetes.io/name: ambientd, app.kubernetes.io/component: control}}
---
apiVersion: v1
kind: Secret
metadata: {name: ours, namespace: mesh}
`
	dir := t.TempDir()
	expect.NoError(t, os.WriteFile(filepath.Join(dir, "mesh.yaml"), []byte(controls), 0o600))
	client, err := kube.New(kube.Config{Manifests: dir, StateDir: t.TempDir()})
	expect.NoError(t, err)
	for pluggedIn, want := range map[string]string{"ours": "ours", "absent": kubeca.SelfMadeSecret} {
		var rotation ca.Rotation
		expect.NoError(t, (&Mesh{Cluster: client}).FindCA(t.Context(), "mesh", pluggedIn, &rotation))
		expect.Equal(t, "the Secret", rotation.Store.(kubeca.Store).Secret, want)
		expect.Equal(t, "it waits for kubelet's mount", rotation.Settle > 0, want == "ours")
		replicas, err := rotation.Replicas(t.Context())
		expect.NoError(t, err)
		expect.Equal(t, "the replicas", strings.Join(replicas, " "), "ready")
	}
}
