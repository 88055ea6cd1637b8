package sandbox_test

import (
	"fmt"
	"net"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/miekg/dns"

	"github.com/ambientd/ambientd/e2e/sandbox/harness"
	"github.com/ambientd/ambientd/internal/sandbox"
	"github.com/ambientd/ambientd/internal/testkit/expect"
)

const oneIP, twoIP = "10.244.2.51", "10.244.2.52"

// outsideHosts stand for servers beyond the cluster. Only the name both.out.svc.cluster.local leads to the two.
var outsideHosts = harness.Pod("out/one", "node-2", "app=both") + "status: {podIP: " + oneIP + "}\n" +
	harness.Pod("out/two", "node-2", "app=both") + "status: {podIP: " + twoIP + "}\n" + harness.Service("out/both", "None", 80, 80)

// serviceEntry returns the entry NAMESPACE/NAME with TCP ports.
func serviceEntry(name, spec string, ports ...int) string {
	namespace, name, _ := strings.Cut(name, "/")
	var list []string
	for _, port := range ports {
		list = append(list, fmt.Sprintf("{name: p%d, number: %[1]d, protocol: TCP}", port))
	}
	return fmt.Sprintf("---\napiVersion: networking.istio.io/v1\nkind: ServiceEntry\nmetadata: {namespace: %s, name: %s}\nspec: {ports: [%s], %s}\n",
		namespace, name, strings.Join(list, ", "), spec)
}

// serveNames runs a name server in a pod, which knows one address for each of some names.
func serveNames(t *testing.T, m *harness.Mesh, pod string, known map[string]string) (address string) {
	udp, err := m.Sandbox.ListenConfig(t.Context(), pod).ListenPacket(t.Context(), "udp", ":53")
	expect.NoError(t, err)
	for _, server := range []*dns.Server{{PacketConn: udp}, {Listener: m.Listen(pod, 53)}} {
		server.Handler = dns.HandlerFunc(func(w dns.ResponseWriter, query *dns.Msg) {
			name := query.Question[0].Name
			reply := new(dns.Msg).SetRcode(query, dns.RcodeNameError)
			if ip := known[name]; ip != "" {
				reply.Rcode, reply.Answer = dns.RcodeSuccess, []dns.RR{expect.Must(dns.NewRR(name + " 7 A " + ip))}
			}
			_ = w.WriteMsg(reply)
		})
		started := make(chan struct{})
		server.NotifyStartedFunc = func() { close(started) }
		go server.ActivateAndServe() //nolint:errcheck // It ends with Shutdown.
		<-started
		t.Cleanup(func() { _ = server.Shutdown() })
	}
	return m.Addr(pod, 53)
}

// lookUp returns the first of a name's IPv4 addresses, or the response code.
func lookUp(t *testing.T, m *harness.Mesh, from, network, server, name string) string {
	socket, err := m.Sandbox.Dial(t.Context(), from, network, server)
	expect.NoError(t, err)
	defer socket.Close()
	conn := &dns.Conn{Conn: socket}
	_ = conn.SetDeadline(time.Now().Add(harness.Patience))
	expect.NoError(t, conn.WriteMsg(new(dns.Msg).SetQuestion(name, dns.TypeA)))
	reply, err := conn.ReadMsg()
	expect.NoError(t, err)
	var found []string
	for _, record := range reply.Answer {
		if a, ok := record.(*dns.A); ok {
			found = append(found, a.A.String())
		}
	}
	if found == nil {
		return dns.RcodeToString[reply.Rcode]
	}
	return slices.Min(found)
}

func TestNoEntryOrServiceHidesWhatThePodsNameServerKnows(t *testing.T) {
	t.Parallel()
	const theirs, static = "192.0.2.1", "resolution: STATIC, endpoints: [{address: " + oneIP + "}], "
	m := harness.Up(t, harness.Options{Manifests: webAndDB + strictShop + harness.Service("dev/portal", "10.96.0.7", 80, 80) + harness.Service("shop/set", "None", 80, 80) +
		serviceEntry("shop/pods", `hosts: ["*.set.shop.svc.cluster.local"], resolution: NONE`, 80) +
		serviceEntry("shop/narrow", `hosts: [exact.example.test, "*.db.example.test"], resolution: NONE`, 80) +
		serviceEntry("shop/wide", static+`hosts: ["*.example.test", "*.local"], addresses: [198.51.100.1]`, 80) +
		serviceEntry("shop/stub", static+"hosts: [alias.shop.svc.cluster.local, stub.shop.svc.cluster.local, cache.other], addresses: [198.51.100.2]", 80) +
		serviceEntry("team/private", static+`hosts: [pay.test], addresses: [198.51.100.3], exportTo: ["."]`, 80) +
		serviceEntry("team/stub", static+`hosts: [time.test], addresses: [198.51.100.4], exportTo: ["."]`, 8080) +
		serviceEntry("team/declared", "hosts: [time.test], resolution: DNS", 80) +
		serviceEntry("shop/searched", static+`hosts: ["*.shop.svc.cluster.local", "*.svc.cluster.local", "*.cluster.local"], addresses: [198.51.100.5]`, 80) +
		serviceEntry("shop/declared", "hosts: [time.test], resolution: DNS", 80),
	})
	want := map[string]string{
		"portal.dev.svc.cluster.local.": "10.96.0.7", "other.example.test.": "198.51.100.1", "stub.shop.svc.cluster.local.": "198.51.100.2",
		"cache.other.": "198.51.100.2", "portal.": "NXDOMAIN", "portal.dev.svc.": "NXDOMAIN", "gone.dev.svc.cluster.local.": "NXDOMAIN",
		"any.shop.svc.cluster.local.": "198.51.100.5", "example.com.shop.svc.cluster.local.": "NXDOMAIN",
		"example.com.svc.cluster.local.": "NXDOMAIN", "example.com.cluster.local.": "NXDOMAIN",
	}
	known := map[string]string{}
	for _, name := range []string{
		"portal.dev.", "db-0.set.shop.svc.cluster.local.", "set.shop.svc.cluster.local.", "exact.example.test.", "a.db.example.test.",
		"alias.shop.svc.cluster.local.", "cache.other.svc.cluster.local.", "pay.test.", "time.test.",
	} {
		known[name], want[name] = theirs, theirs
	}
	// The server is enrolled and STRICT, so an answer over TCP has come through a tunnel.
	server := serveNames(t, m, "shop/db", known)
	for _, network := range []string{"udp", "tcp"} {
		for name, want := range want {
			if got := lookUp(t, m, "shop/web", network, server, name); got != want {
				t.Errorf("%s over %s: got %s, want %s", name, network, got, want)
			}
		}
	}
}

func TestAnEntryAddsWhatItDeclaresForThoseWhoSeeIt(t *testing.T) {
	t.Parallel()
	at := func(ip string) string { return "resolution: STATIC, endpoints: [{address: " + ip + "}], " }
	m := harness.Up(t, harness.Options{Manifests: harness.Namespace("shop", true) + harness.Namespace("team", true) + harness.Namespace("guest", true) +
		harness.Pod("shop/web", "node-1") + harness.Pod("team/web", "node-1") + harness.Pod("guest/web", "node-1") + outsideHosts +
		serviceEntry("team/takes-over", at(twoIP)+`hosts: [pay.test], addresses: [`+oneIP+`], exportTo: [".", guest]`, 80) +
		serviceEntry("shop/a", at(oneIP)+"hosts: [shared.test]", 81) +
		serviceEntry("shop/b", at(twoIP)+"hosts: [shared.test]", 82) +
		serviceEntry("shop/c", at(twoIP)+`hosts: [shared.test], exportTo: ["."]`, 81) +
		serviceEntry("team/d", at(oneIP)+"hosts: [shared.test]", 83) +
		serviceEntry("shop/open", at(oneIP)+"hosts: [stubbed.test]", 81) +
		serviceEntry("shop/stub", at(oneIP)+`hosts: [stubbed.test], addresses: [`+twoIP+`], exportTo: ["."]`, 82) +
		serviceEntry("shop/first", at(oneIP)+"hosts: [also.test, real.test], addresses: [198.51.100.1]", 81) +
		serviceEntry("team/second", at(twoIP)+"hosts: [real.test]", 82) +
		serviceEntry("shop/dead", "hosts: [half-dead.test], resolution: DNS, endpoints: [{address: both.out.svc.cluster.local}]", 84) +
		serviceEntry("shop/declared", "hosts: [declared.test], resolution: DNS", 81) +
		strings.Replace(serviceEntry("shop/logs", at(oneIP)+"hosts: [logs.test]", 81), "ports: [", "ports: [{name: udp, number: 514, protocol: UDP}, ", 1),
	})
	for _, port := range []uint16{80, 81, 82, 83} {
		sayName(m, port, "out/one", "out/two", "node/node-2")
	}
	sayName(m, 84, "out/two")
	server := serveNames(t, m, "out/one", map[string]string{"declared.test.": m.IP("node/node-2", 4).String()})
	for _, c := range []struct{ from, host, port, want string }{
		{"shop/web", oneIP, "80", "out/one"},
		{"team/web", oneIP, "80", "out/two"},
		{"guest/web", oneIP, "80", "out/two"},
		{"team/web", oneIP, "82", "out/one"},
		{"shop/web", "shared.test.", "81", "out/one, out/two"},
		{"guest/web", "shared.test.", "81", "out/one"},
		{"guest/web", "shared.test.", "82", "out/two"},
		{"guest/web", "shared.test.", "83", "out/one"},
		{"team/web", "shared.test.", "82", "out/two"},
		{"shop/web", twoIP, "82", "out/one"},
		{"guest/web", twoIP, "81", "out/two"},
		{"guest/web", "stubbed.test.", "81", "out/one"},
		{"guest/web", "real.test.", "81", "out/one"},
		{"guest/web", "real.test.", "82", "out/two"},
		{"shop/web", "half-dead.test.", "84", "out/two"},
		{"shop/web", "declared.test.", "81", "node/node-2"},
		{"shop/web", "declared.test.", "82", "node/node-2"},
		{"shop/web", "logs.test.", "81", "out/one"},
	} {
		ip := c.host
		expect.Eventually(t, "an address for "+c.host, func() bool {
			if net.ParseIP(c.host) == nil {
				ip = lookUp(t, m, c.from, "udp", server, c.host)
			}
			return net.ParseIP(ip) != nil
		})
		awaitAnswers(t, m, c.from, net.JoinHostPort(ip, c.port), c.want)
	}
	if ip := lookUp(t, m, "guest/web", "udp", server, "stubbed.test."); ip == twoIP {
		t.Errorf("DNS gives %s, the address of an entry that the client does not see", ip)
	}
	expect.Equal(t, "the address of a host with a UDP port", lookUp(t, m, "shop/web", "udp", server, "logs.test."), oneIP)
	if m.Metric("node-1", "istio_tcp_connections_opened_total", "destination_service=declared.test") == 0 {
		t.Error("no connection to the host's real address counts as the entry's")
	}
}

func TestAnEntryWithNoAddressHidesNoPortOfAnothers(t *testing.T) {
	t.Parallel()
	m := upWithOutsideHosts(t, harness.Options{
		Manifests: harness.Namespace("shop", true) + harness.Namespace("guest", true) + harness.Pod("shop/web", "node-1") + harness.Pod("guest/web", "node-1") + outsideHosts +
			serviceEntry("shop/bare", "hosts: [pay.test], resolution: NONE", 81) +
			serviceEntry("team/static", "hosts: [pay.test], resolution: STATIC, endpoints: [{address: "+twoIP+"}]", 81, 82),
	})
	m.Nft("node/node-1", "table ip own { chain out { type nat hook output priority -150; udp dport 53 ip daddr %s dnat to %s; }; }",
		strings.TrimSuffix(sandbox.DNSAddr, ":53"), m.Addr("out/dns", 53))
	for _, port := range []uint16{81, 82, 83} {
		sayName(m, port, "out/two", "node/node-1")
	}
	for _, from := range []string{"shop/web", "guest/web"} {
		var ip string
		expect.Eventually(t, "an allocated address", func() bool {
			ip = lookUp(t, m, from, "udp", sandbox.DNSAddr, "pay.test.")
			return ip != payIP
		})
		for port, want := range map[string]string{"81": "node/node-1", "82": "out/two", "83": "node/node-1"} {
			awaitAnswers(t, m, from, net.JoinHostPort(ip, port), want)
		}
	}
}
