package lab

import (
	"context"
	"errors"
	"fmt"
)

// Define adds a custom resource whose schema takes anything.
func (c *Cluster) Define(ctx context.Context, group, kind, plural, scope string) error {
	if err := c.Apply(ctx, fmt.Sprintf(`
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: %[3]s.%[1]s
  annotations: {api-approved.kubernetes.io: "unapproved, for tests", gateway.networking.k8s.io/bundle-version: v1.6.0}
spec:
  group: %[1]s
  scope: %[4]s
  names: {kind: %[2]s, plural: %[3]s}
  versions:
  - {name: v1, served: true, storage: true, subresources: {status: {}}, schema: {openAPIV3Schema: {type: object, x-kubernetes-preserve-unknown-fields: true}}}
`, group, kind, plural, scope)); err != nil {
		return err
	}
	_, err := c.Kubectl(ctx, "wait", "--for=condition=Established", "--timeout=2m", "crd/"+plural+"."+group)
	return err
}

// DefineGateways adds the Gateway API's kinds Gateway and GatewayClass.
func (c *Cluster) DefineGateways(ctx context.Context) error {
	const group = "gateway.networking.k8s.io"
	return errors.Join(c.Define(ctx, group, "Gateway", "gateways", "Namespaced"), c.Define(ctx, group, "GatewayClass", "gatewayclasses", "Cluster"))
}
