package integration

import (
	"fmt"
	"io"
	"maps"
	"net"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/miekg/dns"

	"github.com/ambientd/ambientd/integration/harness"
	"github.com/ambientd/ambientd/internal/sandbox"
)

func TestScenariosThroughOurProxies(t *testing.T)     { runScenarios(t, false, false) }
func TestScenariosWithZtunnelAsClient(t *testing.T)   { runScenarios(t, true, false) }
func TestScenariosWithZtunnelAsServer(t *testing.T)   { runScenarios(t, false, true) }
func TestScenariosWithZtunnelAtBothEnds(t *testing.T) { runScenarios(t, true, true) }

// runScenarios expects the same of ztunnel, except where docs/compatibility.md
// lists a difference.
func runScenarios(t *testing.T, ztunnelClient, ztunnelServer bool) {
	t.Parallel()
	options := harness.Options{NodeProxy: map[string]sandbox.Program{}}
	for node, ztunnel := range map[string]bool{"node-1": ztunnelClient, "node-2": ztunnelServer} {
		if ztunnel {
			options.NodeProxy[node] = harness.Ztunnel(t)
		}
	}
	m := scenarioMesh(t, options)
	t.Run("traffic", func(t *testing.T) { checkTraffic(t, m.For(t), ztunnelClient) })
	t.Run("DNS", func(t *testing.T) { checkDNS(t, m.For(t), ztunnelClient) })
	t.Run("telemetry", func(t *testing.T) { checkTelemetry(t, m.For(t), ztunnelServer) })
	t.Run("policy change", func(t *testing.T) { checkPolicyChange(t, m.For(t), ztunnelServer) })
}

func checkTraffic(t *testing.T, m *harness.Mesh, ztunnelClient bool) {
	const web, batch, outsider, api = "shop/web", "shop/batch", "legacy/cron", "api-1, api-2"
	flaky := "api-1"
	if ztunnelClient {
		flaky = "api-1, refused"
	}
	for _, c := range []struct{ name, from, to, want string }{
		{"service", web, "10.96.1.1:80", api},
		{"service over IPv6", web, "[fd96::1]:80", api},
		{"port that the service lacks", web, "10.96.1.1:8080", refused},
		{"node-local service with no local endpoint", web, "10.96.1.2:80", refused},
		{"node preference fails over", web, "10.96.1.3:80", api},
		{"endpoint that refuses", web, "10.96.1.4:80", flaky},
		{"manual endpoint slice", web, "10.96.1.5:80", "billing"},
		{"static service entry", web, "240.1.0.3:80", "billing"},
		{"service entry resolved by DNS", web, "240.1.0.1:80", "billing"},
		{"service entry with a range", web, "240.2.3.4:80", api},
		{"service waypoint", web, "10.96.1.6:80", "blue for 10.96.1.6:80 from web"},
		{"weighted waypoints", web, "10.96.1.7:80", "blue for 10.96.1.7:80 from web, green for 10.96.1.7:80 from web"},
		{"workload waypoint", web, m.Addr("shop/behind", appPort), "blue for " + m.Addr("shop/behind", appPort) + " from web"},
		{"waypoint reaches its workload", "shop/blue", m.Addr("shop/behind", appPort), "behind"},
		{"another network", web, "240.1.0.2:80", "far"},
		{"allowed principal", web, m.Addr("shop/guarded", appPort), "guarded"},
		{"other principal", batch, m.Addr("shop/guarded", appPort), refused},
		{"plaintext has no principal", outsider, m.Addr("shop/guarded", appPort), refused},
		{"deny beats allow", web, m.Addr("shop/guarded", appPort+1), refused},
		{"strict takes mutual TLS", batch, m.Addr("shop/strict", appPort), "strict"},
		{"strict refuses plaintext", outsider, m.Addr("shop/strict", appPort), refused},
		{"permissive port of a strict pod", outsider, m.Addr("shop/strict", appPort+1), "strict"},
	} {
		if ztunnelClient && c.name == "service entry with a range" {
			continue // ztunnel's result depends on whether the service or its endpoints arrived first.
		}
		// With two equally likely outcomes, 64 connections see both.
		seen, want := map[string]bool{}, strings.Split(c.want, ", ")
		for i := 0; i < 8 || i < 64 && len(seen) < len(want); i++ {
			seen[whoAnswers(m, c.from, c.to)] = true
		}
		if got := slices.Sorted(maps.Keys(seen)); !slices.Equal(got, want) {
			t.Errorf("%s: got %q, want %q", c.name, got, want)
		}
	}
}

// resolve returns the sorted addresses of a name, or else the response code.
func resolve(t *testing.T, m *harness.Mesh, network, server, name string) string {
	t.Helper()
	conn, err := m.Sandbox.Dial(t.Context(), "shop/web", network, server)
	if err != nil {
		t.Fatal(err)
	}
	defer conn.Close()
	client := dns.Client{Timeout: harness.Patience}
	reply, _, err := client.ExchangeWithConn(new(dns.Msg).SetQuestion(name, dns.TypeA), &dns.Conn{Conn: conn})
	if err != nil {
		t.Fatalf("%s over %s: %v", name, network, err)
	}
	var addresses []string
	for _, record := range reply.Answer {
		if a, ok := record.(*dns.A); ok {
			addresses = append(addresses, a.A.String())
		}
	}
	if slices.Sort(addresses); addresses == nil {
		return dns.RcodeToString[reply.Rcode]
	}
	return strings.Join(addresses, " ")
}

func checkDNS(t *testing.T, m *harness.Mesh, ztunnelClient bool) {
	headless := []string{m.IP("shop/api-1", 4).String(), m.IP("shop/api-2", 4).String()}
	slices.Sort(headless)
	for _, network := range []string{"udp", "tcp"} {
		for name, want := range map[string]string{
			"api.shop.svc.cluster.local.": "10.96.1.1", "api.": "10.96.1.1", "static.test.shop.svc.cluster.local.": "240.1.0.3",
			"headless.shop.svc.cluster.local.": strings.Join(headless, " "), "unknown.test.": "NXDOMAIN",
		} {
			if got := resolve(t, m, network, sandbox.DNSAddr, name); got != want {
				t.Errorf("%s over %s: got %s, want %s", name, network, got, want)
			}
		}
	}
	allocated := resolve(t, m, "udp", sandbox.DNSAddr, "allocated.test.")
	if got := whoAnswers(m, "shop/web", allocated+":80"); !strings.HasPrefix(got, "api-") {
		t.Errorf("the allocated address %s: %s", allocated, got)
	}

	m.Serve("legacy/billing", 53, func(conn *net.TCPConn) {
		stream := &dns.Conn{Conn: conn}
		if q, err := stream.ReadMsg(); err == nil {
			reply := new(dns.Msg).SetReply(q)
			header := dns.RR_Header{Name: q.Question[0].Name, Rrtype: dns.TypeA, Class: dns.ClassINET}
			reply.Answer = []dns.RR{&dns.A{Hdr: header, A: conn.RemoteAddr().(*net.TCPAddr).IP}}
			_ = stream.WriteMsg(reply)
		}
	})
	want := m.IP("shop/web", 4).String()
	if ztunnelClient {
		want = "NXDOMAIN"
	}
	if got := resolve(t, m, "tcp", m.Addr("legacy/billing", 53), "client.private.test."); got != want {
		t.Errorf("the pod's own name server: got %s, want %s", got, want)
	}
}

func checkTelemetry(t *testing.T, m *harness.Mesh, ztunnelServer bool) {
	conn := m.Dial("shop/batch", "10.96.1.1:80")
	if _, err := conn.Write(make([]byte, 1000)); err != nil || conn.CloseWrite() != nil {
		t.Fatal(err)
	}
	if n, err := io.Copy(io.Discard, conn); n != 1006 || err != nil {
		t.Fatalf("read %d bytes: %v", n, err)
	}
	for node, reporter := range map[string]string{"node-1": "source", "node-2": "destination"} {
		for name, want := range map[string]float64{
			"istio_tcp_connections_opened_total": 1, "istio_tcp_connections_closed_total": 1,
			"istio_tcp_received_bytes_total": 1000, "istio_tcp_sent_bytes_total": 1006,
		} {
			m.Eventually(name+" on "+node, func() error {
				if got := m.Metric(node, name, "reporter="+reporter, "source_workload=batch", "source_workload_namespace=shop",
					"source_principal=spiffe://cluster.local/ns/shop/sa/batch", "destination_service=api.shop.svc.cluster.local",
					"destination_app=api", "connection_security_policy=mutual_tls", "response_flags=-"); got != want {
					return fmt.Errorf("%v, want %v", got, want)
				}
				return nil
			})
		}
	}
	client, server := m.Node("node-1").Proxy, m.Node("node-2").Proxy
	m.WaitLog(client, "\tinfo\taccess\tconnection complete\t", `src.workload="batch"`, `direction="outbound" bytes_sent=1000 bytes_recv=1006`)
	m.WaitLog(server, "\tinfo\taccess\tconnection complete\t", `src.workload="batch"`, `direction="inbound" bytes_sent=1006 bytes_recv=1000`)
	m.WaitLog(server, "\terror\taccess\t", `error="connection closed due to policy rejection: explicitly denied by: shop/not-8081"`)
	m.WaitLog(client, "\terror\taccess\t", `error="http status: 401 Unauthorized"`)
	if m.Metric("node-2", "istio_tcp_connections_closed_total", "response_flags=DENY", "source_workload=batch") == 0 {
		t.Error("no denial was counted")
	}
	if !ztunnelServer {
		m.WaitLog(server, `dry_run.allowed=false dry_run.reason="explicitly denied by: shop/trial"`)
	}
}

func checkPolicyChange(t *testing.T, m *harness.Mesh, ztunnelServer bool) {
	const denyBatch = "action: DENY, rules: [{from: [{source: {serviceAccounts: [shop/batch]}}]}]"
	policies := []string{shopObject("security.istio.io/v1", "AuthorizationPolicy", "no-batch", "spec: {"+denyBatch+"}")}
	if !ztunnelServer {
		policies = append(policies, shopSecurity("AuthorizationPolicy", "no-batch", "strict", denyBatch))
	}
	to := m.Addr("shop/strict", appPort)
	for _, policy := range policies {
		denied, kept := m.Dial("shop/batch", to), m.Dial("shop/web", to)
		if a, b := greeting(denied), greeting(kept); a != "strict" || b != "strict" {
			t.Fatalf("before the policy: %s and %s", a, b)
		}
		m.Write("change.yaml", policy)
		if got := greeting(denied); got != refused {
			t.Errorf("the denied connection: %s", got)
		}
		m.Remove("change.yaml")
		awaitDump(m, false, "no-batch")
		_ = kept.SetDeadline(time.Now().Add(harness.Patience))
		if err := harness.Exchange(kept, 1, 100); err != nil {
			t.Errorf("the connection that stayed allowed: %v", err)
		}
	}
}
