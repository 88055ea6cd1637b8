package sandbox_test

import (
	"encoding/json"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/google/nftables"

	"github.com/ambientd/ambientd/e2e/sandbox/harness"
	"github.com/ambientd/ambientd/internal/ctl/explain"
	"github.com/ambientd/ambientd/internal/sandbox"
)

// wantOutput checks an exit status, and texts in the output with its spaces squeezed.
func wantOutput(t *testing.T, result harness.Result, status int, texts ...string) {
	t.Helper()
	if err := checkOutput(result, status, texts...); err != nil {
		t.Error(err)
	}
}

func checkOutput(result harness.Result, status int, texts ...string) error {
	output := strings.Join(strings.Fields(result.Stdout+" "+result.Stderr), " ")
	for _, text := range texts {
		if !strings.Contains(output, text) {
			return fmt.Errorf("the output lacks %q:\n%s%s", text, result.Stdout, result.Stderr)
		}
	}
	if result.Status != status {
		return fmt.Errorf("the exit status is %d, want %d:\n%s%s", result.Status, status, result.Stdout, result.Stderr)
	}
	return nil
}

// The first rule cannot match without a waypoint, so the proxy's rule 0 is the author's rule 1.
const onlyWeb = `{selector: {matchLabels: {app: db}}, rules: [{to: [{operation: {methods: [GET]}}]}, {from: [{source: {principals: [cluster.local/ns/shop/sa/web]}}]}]}`

func shopWithDatabase() string {
	return harness.Namespace("shop", true) + harness.Pod("shop/web", "node-1") + harness.Pod("shop/batch", "node-1") +
		harness.Pod("shop/db", "node-2") + harness.Service("shop/db", "10.96.0.20", 5432, 7000) + harness.Pod("legacy/billing", "node-1")
}

func TestExplainNeedsNoCluster(t *testing.T) {
	t.Parallel()
	dir := t.TempDir()
	manifests := shopWithDatabase() + policyDocument("AuthorizationPolicy", "shop/db", onlyWeb) +
		policyDocument("PeerAuthentication", "shop/default", "{mtls: {mode: STRICT}}") +
		harness.Service("shop/empty", "10.96.0.21", 80, 80) + harness.Service("shop/api", "10.96.0.22", 80, 8080) +
		harness.Pod("shop/api-1", "node-1", "app=api") + harness.Pod("shop/api-2", "node-2", "app=api", "istio.io/dataplane-mode=none") +
		harness.Service("shop/waypoint", "10.96.0.23", 15008, 15008) +
		harness.Pod("shop/waypoint", "node-1", "istio.io/dataplane-mode=none", "gateway.networking.k8s.io/gateway-name=waypoint") +
		harness.Pod("shop/cart", "node-2", "istio.io/use-waypoint=waypoint") +
		policyDocument("AuthorizationPolicy", "shop/at-waypoint", `{targetRefs: [{kind: Gateway, group: gateway.networking.k8s.io, name: waypoint}], rules: [{from: [{source: {serviceAccounts: [shop/web]}}]}, {to: [{operation: {methods: [GET]}}]}]}`) + `---
apiVersion: gateway.networking.k8s.io/v1
kind: Gateway
metadata: {namespace: shop, name: waypoint, labels: {istio.io/waypoint-for: all}}
spec: {gatewayClassName: istio-waypoint, listeners: [{name: mesh, port: 15008, protocol: HBONE}]}
status: {addresses: [{type: IPAddress, value: 10.96.0.23}]}
---
apiVersion: v1
kind: Pod
metadata: {namespace: shop, name: agent, annotations: {ambient.istio.io/exclude-outbound-ports: "7000"}}
spec: {containers: [{name: app, image: none}]}
`
	if err := os.WriteFile(filepath.Join(dir, "mesh.yaml"), []byte(manifests), 0o600); err != nil {
		t.Fatal(err)
	}
	for _, c := range []struct {
		args   string
		status int
		texts  []string
	}{
		{"shop/web shop/db:5432 --expect allow", 0, []string{"service db.shop.svc.cluster.local", "port 7000 on node-2", "mTLS", "client is spiffe://cluster.local/ns/shop/sa/web", "by AuthorizationPolicy shop/db rules[1]", "only a waypoint can check methods"}},
		{"-n shop batch db --expect allow", 2, []string{"none matches", "expected allow, but the verdict is deny"}},
		{"legacy/billing db.shop --expect deny", 0, []string{"plaintext", "by PeerAuthentication shop/default"}},
		{"shop/agent pod/shop/db:7000 --expect deny", 0, []string{"annotations exclude", "STRICT"}},
		{"203.0.113.9 shop/api --expect deny", 2, []string{"50% of connections", "not enforced for shop/api-2", "Verdict DEPENDS"}},
		{"shop/web shop/empty --expect deny", 2, []string{"no healthy upstream", "UNREACHABLE"}},
		{"shop/web shop/cart:80 --expect allow", 0, []string{"Waypoint shop/waypoint", "shop/at-waypoint rules[0]", "client is spiffe://cluster.local/ns/shop/sa/waypoint"}},
		{"shop/batch shop/cart:80", 0, []string{"for each HTTP request", "Verdict DEPENDS"}},
		{"shop/web 203.0.113.9:443 -o yaml", 0, []string{"mtls: false", "verdict: allow"}},
		{"shop/web shop/none:80", 1, []string{"no pod or service shop/none"}},
		{"shop/web shop/batch", 1, []string{"give a port"}},
		{"shop/web shop/db:65536", 1, []string{"from 1 to 65535"}},
		{"shop/web shop/db --expect maybe", 1, []string{"not allow or deny"}},
	} {
		args := append([]string{"explain", "-f", dir}, strings.Fields(c.args)...)
		wantOutput(t, harness.Run(t, harness.Ambientctl(t, filepath.Join(dir, "no-sandbox"), args...)), c.status, c.texts...)
	}
}

func TestWaitFollowsAPolicyThatExplainThenProbes(t *testing.T) {
	t.Parallel()
	m := harness.Up(t, harness.Options{Manifests: shopWithDatabase()})
	m.Serve("shop/db", 7000, func(conn *net.TCPConn) { fmt.Fprintln(conn, "hello") })
	probe := func(from, to string) harness.Result {
		return m.TryCtl("explain", from, to, "--probe", "--probe-hold", "2m")
	}

	wantOutput(t, m.TryCtl("wait", "ap", "shop/db"), 1, "not found")
	m.Write("policy.yaml", policyDocument("AuthorizationPolicy", "shop/db", onlyWeb))
	wantOutput(t, m.TryCtl("wait", "--for=distribution", "ap", "shop/db", "--timeout=2m"), 0, "has reached 2 of 2 proxies")
	wantOutput(t, probe("shop/batch", "shop/db"), 0, "Probe failed", "Verdict DENY")
	wantOutput(t, probe("shop/web", "shop/db"), 0, "Probe connected", "Verdict ALLOW")
	wantOutput(t, probe("shop/web", "shop/db:9"), 2, "check that the application listens")
	var e explain.Explanation
	if err := json.Unmarshal([]byte(m.Ctl("explain", "shop/web", "shop/db", "-o", "json")), &e); err != nil || e.Paths[0].Hops[0].To.Address != m.IP("shop/db", 4) {
		t.Errorf("the JSON is %+v: %v", e, err)
	}
	wantOutput(t, m.TryCtl("wait", "--for=delete", "ap/db", "-n", "shop", "--timeout=300ms"), 2, "gave up")
	wantOutput(t, m.TryCtl("__complete", "explain", ""), 0, "shop/web", "legacy/billing")

	m.Write("strict.yaml", policyDocument("PeerAuthentication", "shop/default", "{mtls: {mode: STRICT}}"))
	m.Ctl("wait", "peerauthentication", "shop/default", "--timeout=2m")
	wantOutput(t, probe("legacy/billing", "shop/batch:7000"), 0, "STRICT", "Probe failed")

	m.Write("audit.yaml", policyDocument("AuthorizationPolicy", "shop/audit", "{action: AUDIT}"))
	wantOutput(t, m.TryCtl("wait", "ap", "shop/audit", "--timeout=2m"), 2, "is not accepted")

	// A change that control never saw must not count as distributed.
	if err := m.Stop(t.Context(), sandbox.Control, ""); err != nil {
		t.Fatal(err)
	}
	m.Write("policy.yaml", policyDocument("AuthorizationPolicy", "shop/db", "{rules: [{}]}"))
	wantOutput(t, m.TryCtl("wait", "ap", "shop/db", "--timeout=1s"), 2, "gave up")
	wantOutput(t, m.TryCtl("explain", "shop/batch", "shop/db"), 0, "has another version of policy shop/db")
	m.Restart(sandbox.Control, sandbox.RestartOptions{})

	m.Remove("policy.yaml")
	wantOutput(t, m.TryCtl("wait", "--for=delete", "ap", "shop/db", "--timeout=2m"), 0, "is gone from 2 of 2 proxies")
	wantOutput(t, probe("shop/batch", "shop/db"), 0, "Probe connected")
	if err := m.Stop(t.Context(), sandbox.Proxy, "node-1"); err != nil {
		t.Fatal(err)
	}
	wantOutput(t, m.TryCtl("wait", "svc", "shop/db", "--threshold=0.5", "--timeout=2m", "-o", "json"), 0, `"current": 1, "proxies": 2`)
}

func TestCommandsReadZtunnel(t *testing.T) {
	t.Parallel()
	m := harness.Up(t, harness.Options{Manifests: shopWithDatabase(), Proxy: harness.Ztunnel(t)})
	m.Serve("shop/db", 7000, func(conn *net.TCPConn) { fmt.Fprintln(conn, "hello") })
	m.Write("policy.yaml", policyDocument("AuthorizationPolicy", "shop/db", onlyWeb)+
		policyDocument("PeerAuthentication", "shop/default", "{mtls: {mode: STRICT}}"))
	for _, object := range []string{"ap/shop/db", "pa/shop/default", "svc/shop/db", "pod/shop/db"} {
		m.Ctl("wait", object, "--timeout=1m")
	}
	m.Ctl("enroll", "legacy")
	wantOutput(t, m.TryCtl("explain", "shop/web", "shop/db", "--probe", "--probe-hold=2m"), 0, "Probe connected")
	wantOutput(t, m.TryCtl("explain", "legacy/billing", "shop/db", "--probe", "--probe-hold=2m"), 0, "Probe failed", "Verdict DENY")
	m.Eventually("top to mark both pairs", func() error {
		return checkOutput(m.TryCtl("top", "-A", "--interval=100ms"), 0, "legacy/billing shop/db denied 0 1", "shop/web shop/db mTLS")
	})
	wantOutput(t, m.TryCtl("doctor"), 0, "the CA expires in")
	m.Eventually("a healthy status", func() error {
		return checkOutput(m.TryCtl("status"), 0, "shop/db node-2 ambient enabled correct up valid")
	})
}

var onlyHBONEPort = sandbox.Program{Args: []string{"--app-port-tunnels=never"}}

func TestEnrollTakesANetworkPolicyThatHasNeverHeardOfTheMesh(t *testing.T) {
	t.Parallel()
	m := harness.Up(t, harness.Options{Manifests: harness.Namespace("shop", false) + harness.Pod("shop/db", "node-1") + networkPolicy("p", "db", allowPorts("Ingress", 81))})
	wantOutput(t, m.TryCtl("enroll", "shop"), 0, "Pods in the mesh: 1 of 1")
}

func TestEnrollListsWhatWouldBreakAndThenWaits(t *testing.T) {
	t.Parallel()
	networkPolicy := func(ports string) string {
		return "apiVersion: networking.k8s.io/v1\nkind: NetworkPolicy\nmetadata: {namespace: shop, name: db}\n" +
			"spec: {podSelector: {matchLabels: {app: db}}, ingress: [{ports: [" + ports + "]}]}\n"
	}
	m := harness.Up(t, harness.Options{
		Manifests: harness.Namespace("shop", false) + harness.Pod("shop/web", "node-1") + harness.Pod("shop/db", "node-2") +
			policyDocument("AuthorizationPolicy", "shop/db", onlyWeb),
		Files: map[string]string{"network.yaml": networkPolicy("{port: 7000}")}, Control: onlyHBONEPort,
	})
	m.Echo("shop/db", 7000)
	squatter := m.Listen("shop/web", 15001)
	wantOutput(t, m.TryCtl("enroll", "shop"), 2, "pod web: it uses port 15001", "pod db: NetworkPolicy db blocks port 15008", "nothing was changed")
	squatter.Close()
	m.Write("network.yaml", networkPolicy("{port: 7000}, {port: 15008}"))
	wantOutput(t, m.TryCtl("enroll", "shop", "--dry-run"), 0, "would join the mesh: 2", "pod db will be subject to AuthorizationPolicy shop/db", "opens all ports, since control")
	wantOutput(t, m.TryCtl("enroll", "shop", "--dry-run", "-o", "yaml"), 0, "changed: false moving: - shop/db - shop/web")
	wantOutput(t, m.TryCtl("status", "shop"), 0, "0 enrolled", "shop/web node-1 NotSelected")
	wantOutput(t, m.TryCtl("enroll", "nowhere"), 1, "not found")

	// The policy admits only web's identity, so the first connection proves mTLS.
	wantOutput(t, m.TryCtl("enroll", "shop"), 0, "Pods in the mesh: 2 of 2")
	if err := m.Ping("shop/web", m.Addr("shop/db", 7000)); err != nil {
		t.Errorf("straight after enroll: %v", err)
	}
	wantOutput(t, m.TryCtl("unenroll", "shop/web"), 0, "may be refused by shop/db", "0 of 1")
	if m.Ping("shop/web", m.Addr("shop/db", 7000)) == nil {
		t.Error("a pod kept its identity after unenroll")
	}
	wantOutput(t, m.TryCtl("unenroll", "shop"), 2, "pod db would no longer be protected by AuthorizationPolicy shop/db")
	wantOutput(t, m.TryCtl("unenroll", "shop", "--force"), 0, "0 of 2")
	if err := m.Ping("shop/web", m.Addr("shop/db", 7000)); err != nil {
		t.Errorf("straight after unenroll: %v", err)
	}
}

func TestEnrollChecksTheNetworkPoliciesOfEnrolledPeers(t *testing.T) {
	t.Parallel()
	policy := func(name, rules string) string {
		return "---\n{apiVersion: networking.k8s.io/v1, kind: NetworkPolicy, metadata: {namespace: shop, name: " + name + "}, spec: {podSelector: {}, " + rules + "}}\n"
	}
	const billing = "[{namespaceSelector: {}, podSelector: {matchLabels: {app: billing}}}]"
	m := harness.Up(t, harness.Options{Manifests: harness.Namespace("shop", true) + harness.Pod("shop/db", "node-1") + harness.Pod("legacy/billing", "node-1"), Control: onlyHBONEPort})
	for _, c := range []struct {
		policies string
		status   int
		text     string
	}{
		{policy("in", "ingress: [{from: "+billing+", ports: [{port: 5432}]}, {from: [{podSelector: {}}]}]"), 2, "pod billing: NetworkPolicy shop/in of an enrolled peer admits it, but not on port 15008"},
		{policy("out", "policyTypes: [Egress], egress: [{to: "+billing+", ports: [{port: 80}]}]"), 2, "add that to the egress rules"},
		{policy("in", "ingress: [{from: "+billing+", ports: [{port: 5432}]}]") + policy("mesh", "ingress: [{ports: [{port: 15008}]}]"), 0, "would join the mesh: 1"},
		{policy("in", "ingress: [{ports: [{port: 443}]}, {from: [{podSelector: {}}], ports: [{port: 5432}]}]"), 0, "would join the mesh: 1"},
	} {
		m.Write("network.yaml", c.policies)
		m.Eventually("enroll to judge "+c.policies, func() error { return checkOutput(m.TryCtl("enroll", "legacy", "--dry-run"), c.status, c.text) })
	}
}

func TestStatusNamesEachFault(t *testing.T) {
	t.Parallel()
	m := harness.Up(t, harness.Options{
		Manifests: shopWithDatabase() + harness.Pod("legacy/squatter", "node-1"),
		Backend:   "nftables", Agent: sandbox.Program{Args: []string{"--repair-mode=off"}},
	})
	shows := func(scope string, status int, texts ...string) {
		t.Helper()
		m.Eventually("status to name the fault", func() error { return checkOutput(m.TryCtl("status", scope), status, texts...) })
	}
	stop := func(part sandbox.Part, node string) {
		t.Helper()
		if err := m.Stop(t.Context(), part, node); err != nil {
			t.Fatal(err)
		}
	}
	shows("-A", 0, "Mesh healthy", "3 enrolled", "shop/db node-2 ambient enabled correct up valid", "legacy/billing node-1 NotSelected")

	m.Echo("shop/db", 7000)
	old := m.Dial("legacy/billing", m.Addr("shop/db", 7000))
	wantOutput(t, m.TryCtl("enroll", "legacy/billing"), 0, "still plaintext")
	shows("legacy/billing", 0, "predate enrolment", old.LocalAddr().String())

	m.Write("audit.yaml", policyDocument("AuthorizationPolicy", "shop/audit", "{action: AUDIT, rules: [{}]}"))
	shows("shop", 0, "AuthorizationPolicy shop/audit: the action AUDIT needs a waypoint")

	m.Listen("legacy/squatter", 15006)
	m.Ctl("enroll", "legacy/squatter", "--force", "--wait=false")
	shows("legacy/squatter", 2, "holds one of the proxy's ports")

	flushRules(t, m, "shop/batch")
	shows("shop/batch", 2, "shop/batch node-1 ambient", "capture rules are gone")
	m.Eventually("doctor to agree", func() error {
		return checkOutput(m.TryCtl("doctor"), 2, "FAULT mesh: pod shop/batch: it was enrolled, but its capture rules are gone")
	})
	// Whether or not the agent has taken the annotation away yet, there is no tunnel to promise.
	if text := m.Ctl("explain", "shop/batch", "shop/db"); strings.Contains(text, "mTLS") {
		t.Errorf("explain overlooks that the source has no rules:\n%s", text)
	}

	stop(sandbox.Control, "")
	m.Write("late.yaml", harness.Pod("shop/late", "node-2"))
	shows("shop", 2, "control: no replica is ready", "pod shop/late: its proxy has no certificate")

	stop(sandbox.Proxy, "node-2")
	shows("shop/db", 2, "node node-2: the proxy is not running", "no proxy listens in it")
	wantOutput(t, m.TryCtl("explain", "shop/db", "shop/web:80", "--expect", "allow"), 2, "no proxy serves it", "Verdict UNREACHABLE")

	stop(sandbox.Agent, "node-1")
	shows("-ojson", 2, `"healthy": false`, `"code": "AgentDown"`)
	wantOutput(t, m.TryCtl("explain", "shop/web", "203.0.113.9:80"), 0, "the capture rules were not checked")
}

const flushRulesArg = "flush-the-pod's-rules"

// flushRules does what "nft flush ruleset" would in a pod, by running this program there.
func flushRules(t *testing.T, m *harness.Mesh, pod string) {
	t.Helper()
	self, err := os.Executable()
	if err == nil {
		_, err = harness.Output(t.Context(), m.Sandbox, pod, self, flushRulesArg)
	}
	if err != nil {
		t.Fatal(err)
	}
}

func init() {
	if len(os.Args) != 2 || os.Args[1] != flushRulesArg {
		return
	}
	var conn nftables.Conn
	conn.FlushRuleset()
	if err := conn.Flush(); err != nil {
		panic(err)
	}
	os.Exit(0)
}
