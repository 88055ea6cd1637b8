package sandbox_test

import (
	"fmt"
	"path/filepath"
	"strings"
	"testing"

	"github.com/ambientd/ambientd/e2e/sandbox/harness"
)

// rendered is what "helm template" gives: controllers, no namespaces and no status.
func rendered() (text string) {
	for _, c := range [][3]string{{"apps/v1", "Deployment", "web"}, {"apps/v1", "Deployment", "api"}, {"apps/v1", "StatefulSet", "db"}, {"batch/v1", "Job", "migrate"}} {
		text += fmt.Sprintf(`---
apiVersion: %s
kind: %s
metadata: {name: %s}
spec:
  template:
    metadata: {labels: {app: %[3]s}}
    spec: {serviceAccountName: %[3]s, containers: [{name: app, image: none, ports: [{name: main, containerPort: 5432}]}]}
`, c[0], c[1], c[2])
	}
	return text + harness.Namespace("shop", true) + `---
{apiVersion: v1, kind: Service, metadata: {name: db}, spec: {selector: {app: db}, ports: [{port: 5432, targetPort: main}]}}
---
{apiVersion: v1, kind: Service, metadata: {name: api, labels: {istio.io/use-waypoint: way}}, spec: {selector: {app: api}, ports: [{port: 80, targetPort: main}]}}
---
apiVersion: gateway.networking.k8s.io/v1
kind: Gateway
metadata: {name: way}
spec: {gatewayClassName: istio-waypoint, listeners: [{name: mesh, port: 15008, protocol: HBONE}]}
` + policyDocument("AuthorizationPolicy", `""/db`, "{selector: {matchLabels: {app: db}}, rules: [{from: [{source: {serviceAccounts: [api, migrate]}}]}]}") +
		policyDocument("AuthorizationPolicy", `""/api`, `{targetRefs: [{kind: Service, group: "", name: api}], rules: [{from: [{source: {serviceAccounts: [web]}}]}]}`)
}

func TestExplainTakesManifestsAsPeopleKeepThem(t *testing.T) {
	t.Parallel()
	closed := func(ports string) string {
		return rendered() + "---\n{apiVersion: networking.k8s.io/v1, kind: NetworkPolicy, metadata: {name: db}, " +
			"spec: {podSelector: {matchLabels: {app: db}}, ingress: [{from: [{podSelector: {matchLabels: {app: api}}}], ports: [" + ports + "]}]}}\n"
	}
	headless := func(labels string) string {
		return strings.Replace(rendered(), "spec: {selector: {app: db},", "spec: {clusterIP: None, selector: {app: db},", 1) +
			"---\n{apiVersion: v1, kind: Pod, metadata: {name: db-spare, labels: {app: db" + labels + "}}, spec: {containers: [{name: app, image: none, ports: [{name: main, containerPort: 5432}]}]}}\n"
	}
	const node = "---\n{apiVersion: v1, kind: Node, metadata: {name: a}, status: {addresses: [{type: InternalIP, address: 192.0.2.10}]}}\n"
	exposed := strictShop + harness.Namespace("shop", true) + harness.Pod("shop/db", "a") + harness.Pod("legacy/billing", "a") + "---\n{apiVersion: v1, kind: Service, metadata: {name: db}, " +
		"spec: {type: NodePort, selector: {app: db}, ports: [{name: sql, port: 5432, nodePort: 30432}, {name: stats, port: 8125, protocol: UDP}]}}\n"
	onLabel := func(label string) string {
		return strings.Replace(rendered(), "name: db}\nspec:", "name: db}\nspec:\n  replicas: 2", 1) +
			policyDocument("AuthorizationPolicy", "shop/closed", "{selector: {matchLabels: {"+label+"}}, action: DENY, rules: [{}]}")
	}
	for i, c := range []struct {
		manifests, args string
		status          int
		texts           []string
	}{
		{rendered(), "api db --expect allow", 0, []string{"shop/api-deployment", "shop/db-0", "sa/api", "by AuthorizationPolicy shop/db"}},
		{rendered(), "job/migrate sts/db --expect allow", 0, []string{"shop/migrate-job"}},
		{rendered(), "deploy/web svc/db --expect deny", 0, nil},
		{rendered(), "web api --expect allow", 0, []string{"Waypoint shop/way", "shop/api rules[0]", "client is spiffe://cluster.local/ns/shop/sa/way"}},
		{rendered(), "migrate api --expect deny", 0, []string{"Waypoint shop/way"}},
		{strings.Replace(rendered(), "use-waypoint: way", "use-waypoint: typo", 1), "migrate api", 0, []string{"shop/typo does not exist", "shop/api: the Service api has no waypoint, so the policy is not enforced"}},
		{closed("{port: 5432}"), "api db --expect allow", 0, []string{"on the application's port"}},
		{closed("{port: 81}, {port: 15008}"), "api db --expect allow", 2, []string{"BLOCKED: no ingress rule of NetworkPolicy shop/db admits it on port 5432"}},
		{strings.Replace(closed("{port: 5432}"), "matchLabels: {app: db}}, ingress", "matchLabels: {app: api}}, ingress", 1), "web api", 0, []string{"since a waypoint or a gateway is on the way"}},
		{closed("{port: 15008}"), "api db --expect allow", 0, nil},
		{closed("{port: 15008}"), "migrate db", 0, []string{"ALLOW in the mesh, but a NetworkPolicy blocks it"}},
		{headless(""), "web db --expect deny", 0, []string{"shop/db-0", "shop/db-spare"}},
		{headless(", istio.io/dataplane-mode: none"), "web db --expect deny", 2, []string{"50% of connections", "not enforced for shop/db-", "Verdict DEPENDS"}},
		{rendered() + policyDocument("AuthorizationPolicy", "shop/sso", "{action: CUSTOM, provider: {name: sso}, rules: [{}]}"), "api db", 0, []string{"shop/sso: the action CUSTOM needs a waypoint"}},
		{rendered() + "---\n{apiVersion: v1, kind: Service, metadata: {name: alias}, spec: {type: ExternalName, externalName: db.shop.svc.cluster.local.}}", "web alias --expect deny", 0, nil},
		{exposed + node, "legacy/billing 192.0.2.10:30432 --expect deny", 0, []string{"STRICT"}},
		{exposed, "legacy/billing 192.0.2.10:30432 --expect allow", 2, []string{"DEPENDS", "the node port of service db.shop"}},
		{exposed, "legacy/billing shop/db:8125 --expect allow", 0, []string{"does not carry UDP"}},
		{exposed, "legacy/billing shop/db:5432/udp", 0, []string{"has no UDP port 5432"}},
		{onLabel("statefulset.kubernetes.io/pod-name: db-1"), "api db-1:5432 --expect deny", 0, []string{"shop/closed"}},
		{onLabel("statefulset.kubernetes.io/pod-name: db-1"), "api db-0:5432 --expect allow", 0, nil},
		{onLabel("batch.kubernetes.io/job-name: migrate"), "api job/migrate:5432 --expect deny", 0, []string{"shop/closed"}},
		{rendered(), "wbe db", 1, []string{"workloads include api, db, migrate, way, web"}},
		{rendered(), "web", 1, []string{"Usage: ambientctl explain SOURCE"}},
		{"a: [", "web db", 1, []string{"standard input:1:"}},
	} {
		path := "-"
		if i == 0 {
			path = "/dev/stdin" // a pipe, as with <(helm template)
		}
		cmd := harness.Ambientctl(t, filepath.Join(t.TempDir(), "none"), append([]string{"explain", "-f", path, "-n", "shop"}, strings.Fields(c.args)...)...)
		cmd.Stdin = strings.NewReader(c.manifests)
		wantOutput(t, harness.Run(t, cmd), c.status, c.texts...)
	}
}
