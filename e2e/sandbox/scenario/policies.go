package scenario

import "github.com/ambientd/ambientd/e2e/sandbox/harness"

func policies() []scenario {
	const clientOnly = "principals: [cluster.local/ns/${ns}/sa/client]"
	other, stranger := pod{name: "other", node: ClientNode}, outsider("stranger", "")
	return []scenario{{
		name: "authorization follows identity, address and port", namespace: "authorization",
		pods: []pod{client(), other, stranger, server("by-name", ""), server("by-place", ""), server("shut", "")},
		manifests: service("by-name", "clusterIP: ${vip}.1, selector: {name: by-name}, ports: [{port: 8081, targetPort: 8080}]") +
			authorization("client-only", selecting("by-name")+", "+from(clientOnly)) +
			authorization("not-8081", selecting("by-name")+", action: DENY, rules: [{to: [{operation: {ports: ['8081']}}]}]") +
			authorization("namespace", selecting("by-place")+", "+from("namespaces: [${ns}], notPrincipals: ['*/sa/other']")) +
			authorization("address", selecting("by-place")+", rules: [{from: [{source: {ipBlocks: [${stranger}/32]}}], to: [{operation: {ports: ['8081']}}]}]") +
			authorization("nothing", selecting("shut")),
		calls: []call{
			{from: "client", to: "${by-name}:8080", want: "by-name"},
			{from: "other", to: "${by-name}:8080", want: refused},
			{from: "stranger", to: "${by-name}:8080", want: refused},
			{from: "client", to: "${by-name}:8081", want: refused},
			{from: "client", to: "${vip}.1:8081", want: "by-name"}, // policy sees the target port
			{from: "client", to: "${by-place}:8080", want: "by-place"},
			{from: "other", to: "${by-place}:8080", want: refused},
			{from: "stranger", to: "${by-place}:8080", want: refused},
			{from: "stranger", to: "${by-place}:8081", want: "by-place:8081"},
			{from: "client", to: "${shut}:8080", want: refused},
		},
		check: func(r *run) {
			r.awaitLog(ServerNode, "\terror\taccess\t", `error="connection closed due to policy rejection: explicitly denied by: ${ns}/not-8081"`)
			r.awaitLog(ClientNode, "\terror\taccess\t", `src.namespace="${ns}"`, `error="http status: 401 Unauthorized"`)
			r.awaitMetric(ServerNode, "istio_tcp_connections_closed_total", callsAtLeast,
				"response_flags=DENY", "destination_workload_namespace=${ns}", "destination_workload=shut")
		},
	}, {
		name: "strict mutual TLS refuses plaintext except where it is relaxed", namespace: "strict",
		pods: []pod{client(), stranger, server("inherits", ""), server("one-port", ""), server("relaxed", "")},
		manifests: peerAuthentication("default", "mtls: {mode: STRICT}") +
			peerAuthentication("one-port", selecting("one-port")+", mtls: {mode: STRICT}, portLevelMtls: {'8081': {mode: PERMISSIVE}}") +
			peerAuthentication("relaxed", selecting("relaxed")+", mtls: {mode: PERMISSIVE}"),
		calls: []call{
			{from: "client", to: "${inherits}:8080", want: "inherits"},
			{from: "stranger", to: "${inherits}:8080", want: refused},
			{from: "client", to: "${one-port}:8080", want: "one-port"},
			{from: "stranger", to: "${one-port}:8080", want: refused},
			{from: "stranger", to: "${one-port}:8081", want: "one-port:8081"},
			{from: "stranger", to: "${relaxed}:8080", want: "relaxed"},
		},
	}, {
		name: "a dry-run policy is logged and not enforced", namespace: "dry-run",
		pods:      []pod{client(), server("api", "")},
		manifests: authorization("trial, annotations: {istio.io/dry-run: 'true'}", "action: DENY, "+from(clientOnly)),
		calls:     []call{{from: "client", to: "${api}:8080", want: "api"}},
		check: func(r *run) {
			if !r.has(ZtunnelServer) {
				r.awaitLog(ServerNode, `dry_run.allowed=false dry_run.reason="explicitly denied by: ${ns}/trial"`)
			}
		},
	}, {
		name: "a change of policy closes just the connections that it denies", namespace: "closing",
		pods: []pod{client(), other, stranger, server("api", "")},
		check: func(r *run) {
			denyOther := "action: DENY, " + from("serviceAccounts: [${ns}/other]")
			for _, change := range []struct {
				victim, manifest string
				// attached says that the policy applies through the pod's record.
				attached bool
			}{
				{"other", authorization("deny", denyOther), false},
				{"stranger", authorization("allow", from(clientOnly)), false},
				{"other", authorization("selected", selecting("api")+", "+denyOther), true},
				{"stranger", peerAuthentication("strict", selecting("api")+", mtls: {mode: STRICT}"), true},
			} {
				denied, kept := r.open(change.victim, "${api}:8080", "api"), r.open("client", "${api}:8080", "api")
				r.replace(change.manifest)
				r.await(change.victim, "${api}:8080", refused)
				if change.attached && r.has(ZtunnelServer) {
					r.must(harness.Exchange(denied, 1, 100))
				} else if got := readLine(denied); got != reset && (got != cleanEnd || !r.has(ztunnel)) {
					r.Errorf("the connection of %s got %s after %s", change.victim, got, change.manifest)
				}
				r.replace("")
				r.await(change.victim, "${api}:8080", "api")
				r.must(harness.Exchange(kept, 2, 100))
			}
			r.awaitLog(ServerNode, `dst.namespace="${ns}"`, "connection closed due to policy change")
		},
	}}
}
