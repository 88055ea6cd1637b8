//go:build e2e

package chart_test

import (
	"fmt"
	"strings"
	"testing"

	"github.com/ambientd/ambientd/e2e/lab"
)

// Istio's profile for OpenShift trusts a ztunnel in kube-system.
func checkTrust(t *testing.T, c *lab.Cluster) {
	if err := c.Apply(t.Context(), `
apiVersion: apps/v1
kind: Deployment
metadata: {namespace: mesh, name: istiod-canary}
spec:
  selector: {matchLabels: {app: istiod}}
  template:
    metadata: {labels: {app: istiod}}
    spec:
      containers:
        - name: discovery
          image: pilot
          env:
            - {name: POD_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
            - {name: CA_TRUSTED_NODE_ACCOUNTS, value: "kube-system/ztunnel,mesh/other"}`); err != nil {
		t.Fatal(err)
	}
	for args, refused := range map[string]bool{
		"-n mesh": true, "-n kube-system": false, "-n mesh --set proxy.name=other": false, "-n mesh --set proxy.caAddress=ca:443": false,
	} {
		_, err := c.Helm(t.Context(), strings.Fields("install trial "+chart+" --dry-run=server --set preset=proxy,istioNamespace=mesh,revision=canary "+args)...)
		if (err != nil) != refused || refused && !strings.Contains(err.Error(), "CA_TRUSTED_NODE_ACCOUNTS is kube-system/ztunnel") {
			t.Errorf("%s gave %v", args, err)
		}
	}
}

func checkCleanupNodes(t *testing.T, c *lab.Cluster) {
	var nodes string
	for name, label := range map[string]string{"real": "type: big", "fargate": "eks.amazonaws.com/compute-type: fargate", "aci": "type: virtual-kubelet"} {
		nodes += fmt.Sprintf("---\n{apiVersion: v1, kind: Node, metadata: {name: %s, labels: {kubernetes.io/os: linux, %s}}}\n", name, label)
	}
	if err := c.Apply(t.Context(), nodes); err != nil {
		t.Fatal(err)
	}
	out, err := c.Helm(t.Context(), "install", "cleanup", chart, "-n", "mesh", "--dry-run=server", "--set", "preset=cleanup")
	if err != nil || strings.Count(out, "nodeName: ") != 1 || !strings.Contains(out, `nodeName: "real"`) {
		t.Errorf("want one job, on the real node; got %v:\n%s", err, out)
	}
}

// A value that is null is absent, as a new one is under "helm upgrade --reuse-values".
func TestOnlyTheAgentsOwnRevisionFiltersPods(t *testing.T) {
	objects := render(t, "--set", "preset=dataplane,revision=canary,agent.revision=null")
	if agent := toJSON(objects["DaemonSet/ambientd-agent"]); strings.Contains(agent, "REVISION") {
		t.Errorf("the agent filters in %s", agent)
	}
	if proxy := toJSON(objects["DaemonSet/ztunnel"]); !strings.Contains(proxy, "istiod-canary.istio-system.svc") {
		t.Errorf("the proxy has another istiod in %s", proxy)
	}
	if agent := toJSON(render(t, "--set", "agent.revision=blue")["DaemonSet/ambientd-agent"]); !strings.Contains(agent, `{"name":"REVISION","value":"blue"}`) {
		t.Errorf("the agent does not filter in %s", agent)
	}
}

func TestPartsThatWriteToTheNodeMayDoSoUnderSELinux(t *testing.T) {
	objects := render(t)
	for name, want := range map[string]bool{"DaemonSet/ambientd-agent": true, "DaemonSet/ambientd-proxy": true, "Deployment/ambientd-control": false} {
		if got := strings.Contains(toJSON(objects[name]), `"seLinuxOptions":{"type":"spc_t"}`); got != want {
			t.Errorf("%s has spc_t: %v", name, got)
		}
	}
}

func TestEveryAffinityLeavesOutVirtualNodes(t *testing.T) {
	const (
		notVirtual = `{"key":"eks.amazonaws.com/compute-type","operator":"NotIn","values":["fargate"]},{"key":"type","operator":"NotIn","values":["virtual-kubelet"]}`
		pool       = `{"key":"pool","operator":"Exists"}`
		named      = `"matchFields":[{"key":"metadata.name","operator":"In","values":["a"]}]`
		preferred  = `"preferredDuringSchedulingIgnoredDuringExecution":[{"preference":{` + named + `},"weight":1}],`
	)
	affinity := func(others, terms string) string {
		return `{"nodeAffinity":{` + others + `"requiredDuringSchedulingIgnoredDuringExecution":{"nodeSelectorTerms":[` + terms + `]}}}`
	}
	objects := render(t, "--set-json", "proxy.affinity="+affinity(preferred, `{"matchExpressions":[`+pool+`]},{`+named+`}`))
	for name, want := range map[string]string{
		"DaemonSet/ambientd-agent":    affinity("", `{"matchExpressions":[`+notVirtual+`]}`),
		"DaemonSet/ambientd-proxy":    affinity(preferred, `{"matchExpressions":[`+pool+","+notVirtual+`]},{"matchExpressions":[`+notVirtual+`],`+named+`}`),
		"Deployment/ambientd-control": "null",
	} {
		if got := toJSON(at(objects[name], "spec", "template", "spec", "affinity")); got != want {
			t.Errorf("%s has the affinity\n%s, not\n%s", name, got, want)
		}
	}
}
