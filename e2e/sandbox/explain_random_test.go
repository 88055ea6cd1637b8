package sandbox_test

import (
	"encoding/json"
	"fmt"
	"math/rand/v2"
	"net/netip"
	"strings"
	"sync"
	"testing"

	"github.com/ambientd/ambientd/e2e/sandbox/harness"
	"github.com/ambientd/ambientd/internal/control/translate"
	"github.com/ambientd/ambientd/internal/ctl/explain"
	"github.com/ambientd/ambientd/internal/ctl/live"
	"github.com/ambientd/ambientd/internal/mesh/dump"
)

// Each round gives every server's namespace a new policy set, and then makes
// every client call both of its ports.
func TestExplainAgreesWithRealConnections(t *testing.T) {
	t.Parallel()
	const servers, rounds = 25, 8
	clients := []string{"red/web", "red/batch", "blue/web", "outside/legacy"}
	manifests := harness.Namespace("red", true) + harness.Namespace("blue", true)
	for i, client := range clients {
		manifests += harness.Pod(client, fmt.Sprint("node-", 1+i%2))
	}
	for i := range servers {
		namespace := fmt.Sprint("s", i)
		manifests += harness.Namespace(namespace, true) + harness.Pod(namespace+"/db", fmt.Sprint("node-", 1+i%2)) +
			harness.Service(namespace+"/db", fmt.Sprint("10.96.1.", 1+i), 80, 7001)
	}
	m := harness.Up(t, harness.Options{Manifests: manifests})
	var addresses []string
	for _, client := range clients {
		addresses = append(addresses, m.IP(client, 4).String(), m.IP(client, 6).String())
	}
	for i := range servers {
		m.Echo(fmt.Sprintf("s%d/db", i), 7000)
		m.Echo(fmt.Sprintf("s%d/db", i), 7001)
	}
	mesh, err := live.InSandbox(t.Context(), m.Sandbox)
	if err != nil {
		t.Fatal(err)
	}

	reasons := map[string]int{}
	for round := range rounds {
		sets := make([]string, servers)
		for i := range sets {
			sets[i] = randomPolicies{rand.New(rand.NewPCG(uint64(round), uint64(i))), addresses}.set(fmt.Sprint("s", i))
		}
		meshWide := ""
		if round%4 == 3 {
			meshWide = policyDocument("PeerAuthentication", "istio-system/default", `{mtls: {mode: STRICT}}`) +
				policyDocument("AuthorizationPolicy", "istio-system/batch", `{action: DENY, rules: [{from: [{source: {principals: ["*/sa/batch"]}}], to: [{operation: {ports: ["7000"]}}]}]}`)
		}
		m.Write("policies.yaml", meshWide+strings.Join(sets, ""))
		world := settledWorld(t, m, mesh)
		for i, set := range sets {
			server := fmt.Sprintf("s%d/db", i)
			var calls sync.WaitGroup
			for c, client := range clients {
				// Only a pod in the mesh reaches a cluster address.
				second := "svc/" + server
				if client == "outside/legacy" || (c+round)%2 == 0 {
					second = m.Addr6(server, 7001)
				}
				for _, destination := range []string{"pod/" + server + ":7000", second} {
					e, err := world.Explain(client, destination, "default")
					if err != nil {
						t.Fatal(err)
					}
					reasons[e.Paths[0].Hops[0].Reason]++
					calls.Go(func() {
						err = m.Ping(client, e.Destination.String())
						if e.Verdict != verdictOf(err) {
							text, _ := json.Marshal(e)
							t.Errorf("round %d: %s to %s gave error %v, but explain says %s\n%s", round, client, destination, err, text, meshWide+set)
						}
					})
				}
			}
			calls.Wait()
		}
		// The program is the same function, so one call a round is enough.
		server := fmt.Sprintf("s%d/db", round)
		verdict := string(verdictOf(m.Ping("red/web", m.Addr(server, 7000))))
		m.Ctl("explain", "red/web", "pod/"+server+":7000", "--expect", verdict)
	}
	t.Log(reasons)
	for reason, count := range reasons {
		if count < 50 || len(reasons) != 5 {
			t.Errorf("the policies are too alike: %q decided %d connections, among %d reasons", reason, count, len(reasons))
		}
	}
}

func verdictOf(ping error) explain.Verdict {
	if ping != nil {
		return explain.Deny
	}
	return explain.Allow
}

// settledWorld returns the manifests' mesh once every proxy holds it.
func settledWorld(t *testing.T, m *harness.Mesh, mesh *live.Mesh) (world *explain.World) {
	t.Helper()
	m.Eventually("every proxy to hold the policies", func() error {
		objects, err := mesh.Objects(t.Context(), translate.Kinds...)
		if err != nil {
			return err
		}
		if world, err = explain.NewWorld(translate.Options{}, objects); err != nil {
			return err
		}
		want := dump.Of(world.Snapshot)
		parts, err := mesh.Parts(t.Context())
		for _, answer := range live.Ask(t.Context(), parts.Proxies, mesh.ConfigDump) {
			if answer.Err != nil {
				return answer.Err
			}
			if lag := dump.Differences(want.Records(), answer.Value.Records(), func(dump.Record) bool { return true }); lag != nil {
				return fmt.Errorf("%s %v", answer.Instance, lag)
			}
		}
		return err
	})
	return world
}

func policyDocument(kind, name, spec string) string {
	namespace, name, _ := strings.Cut(name, "/")
	return fmt.Sprintf("---\napiVersion: security.istio.io/v1\nkind: %s\nmetadata: {namespace: %s, name: %s}\nspec: %s\n", kind, namespace, name, spec)
}

type randomPolicies struct {
	*rand.Rand
	addresses []string
}

func (r randomPolicies) pick(options ...string) string { return options[r.IntN(len(options))] }

// some joins between least and most results of item with commas.
func (r randomPolicies) some(least, most int, item func() string) string {
	items := make([]string, least+r.IntN(most-least+1))
	for i := range items {
		items[i] = item()
	}
	return strings.Join(items, ", ")
}

func (r randomPolicies) field(name string, values ...string) string {
	if r.IntN(3) == 0 {
		name = "not" + strings.ToUpper(name[:1]) + name[1:]
	}
	return fmt.Sprintf("%s: [%s]", name, r.some(1, 2, func() string { return `"` + r.pick(values...) + `"` }))
}

func (r randomPolicies) source() string {
	address := netip.MustParseAddr(r.pick(r.addresses...))
	bits := 64
	if address.Is4() {
		bits = 24
	}
	blocks := r.field("ipBlocks", address.String(), netip.PrefixFrom(address, bits).Masked().String())
	identity := r.pick(
		r.field("namespaces", "red", "blue", "outside", "r*", "*ue", "*"),
		r.field("principals", "cluster.local/ns/red/sa/web", "cluster.local/ns/blue/*", "*/sa/web", "*/sa/batch", "*"),
		r.field("serviceAccounts", "red/web", "red/batch", "blue/web", "outside/legacy"))
	return "{source: {" + r.pick(identity, identity, blocks, identity+", "+blocks) + "}}"
}

func (r randomPolicies) rule() string {
	var parts []string
	if r.IntN(4) > 0 {
		parts = append(parts, "from: ["+r.some(1, 2, r.source)+"]")
	}
	if r.IntN(2) > 0 {
		ports := r.field("ports", "7000", "7001", "80")
		parts = append(parts, "to: [{operation: {"+r.pick(ports, ports, ports, ports+", methods: [GET]")+"}}]")
	}
	if r.IntN(4) == 0 {
		parts = append(parts, "when: [{key: "+r.pick("destination.port, "+r.field("values", "7000", "7001"), "source.namespace, "+r.field("values", "red", "blue"))+"}]")
	}
	return "{" + strings.Join(parts, ", ") + "}"
}

func (r randomPolicies) set(namespace string) (documents string) {
	for i := range 1 + r.IntN(3) {
		selector := r.pick("", "", "selector: {matchLabels: {app: db}}, ", "selector: {matchLabels: {app: other}}, ")
		spec := fmt.Sprintf("{%saction: %s, rules: [%s]}", selector, r.pick("ALLOW", "ALLOW", "DENY"), r.some(1, 2, r.rule))
		documents += policyDocument("AuthorizationPolicy", fmt.Sprintf("%s/p%d", namespace, i), spec)
	}
	mode := func() string { return "{mode: " + r.pick("STRICT", "PERMISSIVE", "UNSET") + "}" }
	if r.IntN(2) == 0 {
		documents += policyDocument("PeerAuthentication", namespace+"/default", "{mtls: "+mode()+"}")
	}
	if r.IntN(3) == 0 {
		documents += policyDocument("PeerAuthentication", namespace+"/db",
			fmt.Sprintf(`{selector: {matchLabels: {app: db}}, mtls: %s, portLevelMtls: {"7000": %s}}`, mode(), mode()))
	}
	return documents
}
