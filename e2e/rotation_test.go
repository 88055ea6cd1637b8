//go:build e2e

package e2e

import "testing"

// Here the proxies have the root from a ConfigMap that the kubelet updates late,
// and control has only the chart's permissions.
func TestRootRotationDisturbsNoTraffic(t *testing.T) {
	a := useMesh(t).newMeshApp()
	root := func() string {
		return a.kubectl("get", "configmap", "istio-ca-root-cert", "-n", system, "-o", "jsonpath={.data}")
	}
	old := root()
	a.underTraffic(func() {
		out, err := a.Command(a.ctx, "../bin/ambientctl", "ca", "rotate").CombinedOutput()
		if err != nil {
			a.fatalf("ambientctl ca rotate: %v: %s", err, out)
		}
		t.Log(string(out))
		a.newCaller("new", a.node2)
	})
	if root() == old {
		t.Error("the published root has not changed")
	}
	a.checkPermissions()
}
