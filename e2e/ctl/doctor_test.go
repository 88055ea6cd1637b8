//go:build e2e

package ctl_test

import (
	"errors"
	"path/filepath"
	"strings"
	"testing"

	"github.com/ambientd/ambientd/e2e/lab"
	"github.com/ambientd/ambientd/e2e/sandbox/harness"
)

func TestDoctorReadsTheCNIsOwnObjectsBeforeAnInstall(t *testing.T) {
	program, ctx := filepath.Join(harness.Binaries(t), "ambientctl"), t.Context()
	c := lab.New(t, lab.Options{APIOnly: true})
	after := func(manifests string, status int, want string) {
		t.Helper()
		if err := c.Apply(ctx, manifests); err != nil {
			t.Fatal(err)
		}
		if got := harness.Run(t, c.Command(ctx, program, "doctor")); got.Status != status || !strings.Contains(got.Stdout, want) {
			t.Errorf("want status %d and %q, got %+v", status, want, got)
		}
	}
	if err := errors.Join(c.EnsureNamespace(ctx, "cni", "default"), c.Define(ctx, "crd.projectcalico.org", "FelixConfiguration", "felixconfigurations", "Cluster")); err != nil {
		t.Fatal(err)
	}
	after(`
apiVersion: v1
kind: Pod
metadata: {namespace: cni, name: calico, labels: {k8s-app: calico-node}}
spec: {containers: [{name: node, image: none}]}`, 0, "primary CNI: Calico")
	const felix = "apiVersion: crd.projectcalico.org/v1\nkind: FelixConfiguration\nmetadata: {name: default}\nspec:\n  bpfEnabled: true\n"
	after(felix, 2, "Calico's eBPF mode rewrites")
	after(felix+"  bpfConnectTimeLoadBalancing: Disabled", 0, "primary CNI: Calico")
	// Cilium's own kinds are not defined here, which is no error.
	after(`
apiVersion: v1
kind: ConfigMap
metadata: {namespace: cni, name: cilium-config}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {namespace: cni, name: closed}
spec: {podSelector: {}}`, 0, "such as cni/closed")
}
