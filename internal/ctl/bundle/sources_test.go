package bundle

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/ambientd/ambientd/internal/kube"
	"github.com/ambientd/ambientd/internal/testkit/expect"
)

func TestABundleTakesItsAccountFromTheGroupAndItsRootFromTheCluster(t *testing.T) {
	const objects = `
apiVersion: networking.istio.io/v1
kind: WorkloadGroup
metadata: {name: named, namespace: shop}
spec: {template: {serviceAccount: billing, network: dc2}}
---
apiVersion: networking.istio.io/v1
kind: WorkloadGroup
metadata: {name: bare, namespace: shop}
spec: {template: {}}
---
apiVersion: v1
kind: ConfigMap
metadata: {name: istio-ca-root-cert, namespace: mesh}
data: {root-cert.pem: the root}
`
	dir := t.TempDir()
	expect.NoError(t, os.WriteFile(filepath.Join(dir, "mesh.yaml"), []byte(objects), 0o600))
	client, err := kube.New(kube.Config{Manifests: dir, StateDir: t.TempDir()})
	expect.NoError(t, err)
	for group, want := range map[string]string{"named": "billing dc2", "bare": "default "} {
		b := Bundle{Namespace: "shop", Group: group}
		expect.NoError(t, b.ReadGroup(t.Context(), client))
		expect.Equal(t, "the account and network", b.ServiceAccount+" "+b.Network, want)
	}

	b := Bundle{Namespace: "shop", Group: "absent"}
	expect.Error(t, b.ReadGroup(t.Context(), client), "WorkloadGroup shop/absent")
	expect.Error(t, b.FromCluster(t.Context(), client, "elsewhere", "istio-ca", 0), "is control running in namespace elsewhere")
	expect.NoError(t, b.FromCluster(t.Context(), client, "mesh", "istio-ca", 0))
	expect.Equal(t, "the root and token", string(b.Roots)+b.Token, "the root")
}
