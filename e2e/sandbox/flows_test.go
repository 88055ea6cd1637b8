package sandbox_test

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/ambientd/ambientd/e2e/sandbox/harness"
	"github.com/ambientd/ambientd/internal/ctl/traffic"
	"github.com/ambientd/ambientd/internal/sandbox"
	"github.com/ambientd/ambientd/internal/testkit/expect"
)

// awaitFlows waits until "ambientctl flows" has exactly these, each as "FROM>TO:PORT SECURITY VERDICT OPEN/ALL".
func awaitFlows(m *harness.Mesh, filter string, want ...string) (flows []traffic.Seen) {
	slices.Sort(want)
	m.Eventually("the flows of "+filter, func() error {
		var record traffic.Record
		if err := json.Unmarshal([]byte(m.Ctl(append([]string{"flows", "-o", "json"}, strings.Fields(filter)...)...)), &record); err != nil {
			return err
		}
		var got []string
		flows = record.Flows
		for _, f := range traffic.ByWorkload(flows) {
			security := map[[2]bool]string{{false, false}: "plaintext", {true, false}: "mTLS", {false, true}: "old"}[[2]bool{f.MutualTLS, f.Old}]
			got = append(got, fmt.Sprintf("%s>%s:%d %s %s %d/%d", f.From(), f.To(), f.Port, security, f.Verdict, f.Open, f.Connections))
		}
		if slices.Sort(got); !slices.Equal(got, want) {
			return fmt.Errorf("got %q, want %q", got, want)
		}
		return nil
	})
	return flows
}

func awaitRefusal(m *harness.Mesh, from, address string) {
	m.Eventually(from+" to be refused at "+address, func() error {
		if m.Ping(from, address) == nil {
			return fmt.Errorf("%s answers", address)
		}
		return nil
	})
}

func TestFlowsRememberEveryConnectionThroughAHandover(t *testing.T) {
	t.Parallel()
	const db = "10.96.0.20:5432"
	onlyAPI := strings.Replace(policyDocument("AuthorizationPolicy", "shop/next", "{rules: [{from: [{source: {serviceAccounts: [api]}}]}]}"),
		"name: next", `name: next, annotations: {istio.io/dry-run: "true"}`, 1)
	m := harness.Up(t, harness.Options{
		Manifests: shopWithDatabase() + harness.Service("shop/empty", "10.96.0.21", 80, 80) + onlyAPI +
			policyDocument("AuthorizationPolicy", "shop/no-batch", "{action: DENY, rules: [{from: [{source: {serviceAccounts: [batch]}}]}]}"),
		Files: map[string]string{"job.yaml": harness.Pod("shop/job", "node-1")},
	})
	m.Echo("shop/db", 7000)
	held := m.Dial("shop/web", db)
	expect.NoError(t, harness.Exchange(held, 1, 1000))
	expect.NoError(t, m.Ping("shop/job", db))
	expect.NoError(t, m.Ping("legacy/billing", m.Addr("shop/db", 7000)))
	for _, c := range [][2]string{{"shop/batch", db}, {"shop/web", m.Addr("shop/db", 7001)}, {"shop/web", "10.96.0.21:80"}} {
		expect.Equal(t, c[0]+" is refused at "+c[1], m.Ping(c[0], c[1]) != nil, true)
	}
	m.Remove("job.yaml")
	const (
		web, job, billing = "shop/web>shop/db:7000 mTLS allow 1/1", "shop/job>shop/db:7000 mTLS allow 0/1", "legacy/billing>shop/db:7000 plaintext allow 0/1"
		batch, closed     = "shop/batch>shop/db:7000 mTLS deny 0/1", "shop/web>shop/db:7001 mTLS failed 0/1"
		noRoute           = "shop/web>empty.shop.svc.cluster.local:80 plaintext failed 0/1"
	)
	awaitFlows(m, "-n shop", web, job, billing, batch, closed, noRoute)
	m.WaitLog(m.Node("node-1").Proxy, `src.workload="web"`, "10.96.0.21:80")

	m.Restart(sandbox.Proxy, sandbox.RestartOptions{})
	expect.NoError(t, harness.Exchange(held, 2, 500))
	awaitFlows(m, "-A", web, job, billing, batch, closed, noRoute)
	awaitFlows(m, "-n legacy", billing)
	awaitFlows(m, "-n shop --verdict would-deny", web, job, billing)
	expect.Equal(t, "the policy", awaitFlows(m, "-n shop --to db --verdict deny", batch)[0].Policy, "shop/no-batch")
	f := awaitFlows(m, "-n shop --from web --port 7000 --since 1h", web)[0]
	expect.Equal(t, "the bytes", [2]uint64{f.BytesUp, f.BytesDown}, [2]uint64{1500, 1500})
	expect.Equal(t, "the client", f.Source.Identity, "spiffe://cluster.local/ns/shop/sa/web")
	expect.Equal(t, "the service", f.Service, "db.shop.svc.cluster.local")
	held.Close()
	awaitFlows(m, "-n shop --from web --port 7000", "shop/web>shop/db:7000 mTLS allow 0/1")
	awaitFlows(m, "-n shop --since 1ns")
}

func TestFlowsSayWhatTheyHaveForgotten(t *testing.T) {
	t.Parallel()
	m := harness.Up(t, harness.Options{Manifests: webAndDB, Proxy: sandbox.Program{Env: []string{"MAX_FLOWS=8"}}})
	m.Echo("shop/db", echoPort)
	expect.NoError(t, m.Ping("shop/web", m.Addr("shop/db", echoPort)))
	for port := range uint16(20) {
		expect.Equal(t, "a closed port refuses", m.Ping("shop/web", m.Addr("shop/db", 100+port)) != nil, true)
	}
	awaitFlows(m, "-n shop --verdict allow", fmt.Sprintf("shop/web>shop/db:%d mTLS allow 0/1", echoPort))
	for _, command := range []string{"flows", "suggest", "audit"} {
		wantOutput(t, m.TryCtl(command, "-n", "shop"), 0, "flows of namespace shop were forgotten for lack of room")
	}
}

func TestASuggestionAllowsWhatWasSeenAndNothingElse(t *testing.T) {
	t.Parallel()
	m := upWithOutsideHosts(t, harness.Options{
		Manifests: harness.Pod("shop/web", "node-1") + harness.Pod("shop/replica", "node-1") + harness.Pod("shop/db", "node-2") +
			harness.Service("shop/db", "10.96.0.20", 5432, 7000) + harness.Pod("monitoring/scraper", "node-1") + harness.Pod("monitoring/other", "node-1"),
		Files: map[string]string{"shop.yaml": harness.Namespace("shop", false), "once.yaml": harness.Pod("monitoring/once", "node-1")},
	})
	data, metrics := m.Addr("shop/db", 7000), m.Addr("shop/db", 9000)
	m.Echo("shop/db", 7000)
	m.Echo("shop/db", 9000)
	m.Echo("shop/web", 7000)
	wantOutput(t, m.TryCtl("suggest", "-n", "shop"), 1, "ambientctl enroll shop")
	wantOutput(t, m.TryCtl("flows", "-n", "shop", "--against", m.Dir), 1, "nothing to replay")
	old := m.Dial("shop/replica", data)
	m.Ctl("enroll", "shop")
	seen := [][2]string{{"shop/web", "10.96.0.20:5432"}, {"monitoring/scraper", metrics}, {"shop/web", "pay.test.:443"}, {"shop/replica", bareIP + ":80"}}
	for _, c := range seen {
		expect.NoError(t, m.Ping(c[0], c[1]))
	}
	expect.NoError(t, m.Ping("monitoring/once", metrics))
	m.Remove("once.yaml")
	// A name from a server of the pod's own choice will not count under restrict.
	expect.Equal(t, "the address", lookUp(t, m, "shop/web", "udp", m.Addr("out/dns", 53), "eu.img.cdn.test."), cdnIP)
	seen = append(seen, [2]string{"shop/web", cdnIP + ":443"})
	expect.NoError(t, m.Ping("shop/web", cdnIP+":443"))
	awaitFlows(m, "-n shop --from replica --to db", "shop/replica>shop/db:7000 old allow 1/1")

	suggestion := m.Ctl("suggest", "-n", "shop")
	wantOutput(t, harness.Result{Stdout: suggestion}, 0, "was observed for", "monitoring/scraper is outside the mesh", "hosts: [pay.test]",
		"monitoring/once, outside the mesh, was a client", `addresses: ["`+cdnIP)
	wantOutput(t, m.TryCtl("suggest", "-n", "shop", "--egress", "audit"), 0, `istio.io/dry-run: "true"`, "ambient.istio.io/egress: audit")
	replay := func(text string) harness.Result {
		path := filepath.Join(t.TempDir(), "proposed.yaml")
		expect.NoError(t, os.WriteFile(path, []byte(text), 0o600))
		return m.TryCtl("flows", "-n", "shop", "--against", path)
	}
	wantOutput(t, replay(suggestion), 0, "Nothing would break")
	wantOutput(t, replay("\ufeff"+strings.ReplaceAll(suggestion, "\n", "\r\n")), 0, "Nothing would break")
	wantOutput(t, replay(strings.ReplaceAll(suggestion, "sa/web", "sa/www")), 2, "shop/web web shop/db 7000", "shop/web - pay.test 443", "Would break: 3 of 6")
	wantOutput(t, replay(strictShop), 2, "monitoring/scraper", "shop/replica", "Would break: 2 of 6", "Not judged: monitoring/once")
	wantOutput(t, replay(harness.Pod("shop/web", "node-1")+harness.Namespace("monitoring", true)), 0, "as they are now", "monitoring's enrolment is not replayed")

	m.Apply("shop.yaml", suggestion)
	for _, c := range [][2]string{
		{"shop/web", metrics}, {"shop/db", m.Addr("shop/web", 7000)}, {"monitoring/scraper", data}, {"monitoring/other", metrics},
		{"shop/replica", "pay.test.:443"}, {"shop/web", "pay.test.:80"}, {"shop/web", "ads.test.:443"}, {"shop/web", bareIP + ":80"},
	} {
		awaitRefusal(m, c[0], c[1])
	}
	for _, c := range append(seen, [2]string{"shop/replica", data}) {
		expect.NoError(t, m.Ping(c[0], c[1]))
	}
	expect.NoError(t, harness.Exchange(old, 1, 64))
	wantOutput(t, m.TryCtl("audit", "-n", "shop"), 0, "predate the enrolment shop/db 1 open", "port 9000 from "+m.IP("monitoring/scraper", 4).String(),
		"no ALLOW policy protects none", "Egress that is not restricted none", "UDP")
	wantOutput(t, m.TryCtl("audit"), 0, "no mutual TLS and no policy monitoring/other")

	m.Write("open.yaml", policyDocument("AuthorizationPolicy", "shop/open", "{selector: {matchLabels: {app: web}}, rules: [{}]}"))
	m.Eventually("audit to see through a policy that allows all", func() error {
		return checkOutput(m.TryCtl("audit", "-n", "shop"), 0, "no ALLOW policy protects shop/web any client")
	})

	m.Ctl("enroll", "shop", "--reset-existing")
	expect.Equal(t, "the old connection has ended", harness.Exchange(old, 2, 64) != nil, true)
	m.Eventually("a suggestion without the replica's exception", func() error {
		if next := m.Ctl("suggest", "-n", "shop"); strings.Contains(next, `"7000": {mode: PERMISSIVE}`) || !strings.Contains(next, "sa/replica") {
			return fmt.Errorf("it is:\n%s", next)
		}
		return nil
	})
}

func TestASuggestionCoversOldConnectionsThatWereFirstSeenWithNoName(t *testing.T) {
	t.Parallel()
	m := upWithOutsideHosts(t, harness.Options{
		Manifests: harness.Pod("shop/web", "node-1") + harness.Pod("shop/batch", "node-1"),
		Files:     map[string]string{"shop.yaml": harness.Namespace("shop", false)},
	})
	held, ended := m.Dial("shop/web", payIP+":443"), m.Dial("shop/batch", payIP+":443")
	m.Ctl("enroll", "shop")
	awaitFlows(m, "-n shop --port 443", "shop/web>"+payIP+":443 old allow 1/1", "shop/batch>"+payIP+":443 old allow 1/1")

	// One connection gains a name by its pod's lookup, and the other ends without.
	expect.NoError(t, m.Ping("shop/web", "pay.test.:443"))
	ended.Close()
	flows := awaitFlows(m, "-n shop --port 443",
		"shop/web>pay.test:443 old allow 1/1", "shop/web>pay.test:443 plaintext allow 0/1", "shop/batch>pay.test:443 old allow 0/1")
	expect.Equal(t, "the flows of pods", len(flows), 3)
	suggestion, path := m.Ctl("suggest", "-n", "shop"), filepath.Join(t.TempDir(), "shop.yaml")
	expect.Equal(t, "an entry lists the address", strings.Contains(suggestion, payIP), false)
	expect.NoError(t, os.WriteFile(path, []byte(suggestion), 0o600))
	for _, client := range []string{"web", "batch"} {
		wantOutput(t, m.TryCtl("flows", "-n", "shop", "--from", client, "--against", path), 0, "Nothing would break")
	}

	m.Apply("shop.yaml", suggestion)
	awaitRefusal(m, "shop/web", "ads.test.:443")
	expect.NoError(t, m.Ping("shop/batch", "pay.test.:443"))
	expect.NoError(t, m.Ping("shop/batch", payIP+":443"))
	expect.NoError(t, harness.Exchange(held, 1, 64))
}
