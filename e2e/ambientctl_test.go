//go:build e2e

package e2e

import (
	"fmt"
	"regexp"
	"strings"
	"testing"
)

// The sandbox's tests cover what the commands say. This covers how they reach
// the parts in a cluster: by exec and by port-forward.
func TestAmbientctlSeesTheCluster(t *testing.T) {
	a := useMesh(t).newApp()
	partial := regexp.MustCompile("may differ|are assumed|only declared|not checked")
	says := func(args string, texts ...string) {
		t.Helper()
		output := a.ambientctl(strings.Fields(args + " -n " + a.namespace)...)
		for _, text := range texts {
			if !strings.Contains(strings.Join(strings.Fields(output), " "), text) {
				t.Errorf("ambientctl %s does not say %q:\n%s", args, text, output)
			}
		}
		if partial.MatchString(output) {
			t.Errorf("ambientctl %s could not see everything:\n%s", args, output)
		}
	}
	says("enroll server", "1 of 1")
	says("explain client server --probe --expect allow", "plaintext", "Probe connected")
	says("enroll client", "1 of 1")
	says("status", "Mesh healthy", "/server "+a.node1+" ambient enabled correct up valid")
	says("explain client server --probe --expect allow", "mTLS", "Probe connected")

	a.must(a.Apply(a.ctx, fmt.Sprintf(`{"apiVersion": "security.istio.io/v1", "kind": "AuthorizationPolicy",
		"metadata": {"namespace": %q, "name": "closed"}, "spec": {"selector": {"matchLabels": {"app": "server"}}, "action": "DENY", "rules": [{}]}}`, a.namespace)))
	says("wait authorizationpolicy/closed --timeout 2m", "has reached 2 of 2")
	says("explain client server --probe --probe-hold 1m --expect deny", "/closed rules[0]", "Probe failed")
	a.kubectl("delete", "authorizationpolicy", "closed", "-n", a.namespace)
	says("wait --for delete authorizationpolicy/closed --timeout 2m", "is gone from 2 of 2")
	says("unenroll server", "0 of 1")
}
