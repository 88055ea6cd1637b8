package sandbox_test

import (
	"io"
	"net"
	"strings"
	"testing"
	"time"

	"github.com/ambientd/ambientd/e2e/sandbox/harness"
	"github.com/ambientd/ambientd/internal/sandbox"
	"github.com/ambientd/ambientd/internal/testkit/expect"
)

const payIP, adsIP, cdnIP, bareIP = "203.0.113.1", "203.0.113.2", "203.0.113.3", "203.0.113.4"

// upWithOutsideHosts gives the pods of node-1 some hosts to dial on ports 80 and 443, and a cluster DNS that knows their names.
func upWithOutsideHosts(t *testing.T, options harness.Options) *harness.Mesh {
	harness.Needs(t, "ip", "nft")
	options.Manifests += harness.Pod("out/dns", "node-2")
	m := harness.Up(t, options)
	server := serveNames(t, m, "out/dns", map[string]string{"pay.test.": payIP, "ads.test.": adsIP, "eu.img.cdn.test.": cdnIP})
	m.Nft("node/node-1", "table ip names { chain pre { type nat hook prerouting priority -150; udp dport 53 ip daddr %s dnat to %s; }; }",
		strings.TrimSuffix(sandbox.DNSAddr, ":53"), server)
	for _, ip := range []string{payIP, adsIP, cdnIP, bareIP} {
		m.Shell("node/node-1", "ip addr add %s/32 dev lo", ip)
	}
	m.Echo("node/node-1", 80)
	m.Echo("node/node-1", 443)
	return m
}

func shopWithEgress(mode string) string {
	return strings.Replace(harness.Namespace("shop", true), "labels: {", "labels: {ambient.istio.io/egress: "+mode+", ", 1)
}

func TestRestrictedEgressReachesTheClusterAndWhatIsDeclared(t *testing.T) {
	t.Parallel()
	m := upWithOutsideHosts(t, harness.Options{
		Manifests: harness.Pod("shop/web", "node-1") + harness.Pod("shop/batch", "node-1") + harness.Pod("shop/db", "node-2") +
			harness.Service("shop/db", "10.96.0.20", 5432, 7000) + harness.Namespace("free", true) + harness.Pod("free/web", "node-1") + harness.Pod("out/liar", "node-2") +
			serviceEntry("shop/pay", "hosts: [pay.test], resolution: DNS", 443) +
			serviceEntry("shop/cdn", `hosts: ["*.cdn.test"], resolution: NONE`, 443) +
			serviceEntry("shop/bare", "hosts: [bare.test], addresses: ["+bareIP+"], resolution: NONE", 80) +
			serviceEntry("free/ads", `hosts: [ads.test], resolution: NONE, exportTo: ["."]`, 443),
		Files: map[string]string{"shop.yaml": shopWithEgress("audit")},
	})
	m.Echo("shop/db", 7000)
	m.Echo("out/dns", 7000)
	ads, pay := m.Dial("shop/web", "ads.test.:443"), m.Dial("shop/batch", "pay.test.:443")
	expect.NoError(t, harness.Exchange(ads, 1, 64))
	awaitFlows(m, "-n shop --verdict would-deny", "shop/web>ads.test:443 plaintext allow 1/1")
	wantEnd := func(conn *net.TCPConn) {
		expect.NoError(t, conn.SetReadDeadline(time.Now().Add(harness.Patience)))
		_, err := conn.Read(make([]byte, 1))
		expect.Equal(t, "a connection that is now denied", harness.Outcome(err), "ECONNRESET")
	}

	m.Apply("shop.yaml", shopWithEgress("restrict"))
	wantEnd(ads)
	// A server of the client's own choice says that a declared name has an address that is not declared.
	liar := serveNames(t, m, "out/liar", map[string]string{"x.cdn.test.": adsIP})
	expect.Equal(t, "the lie", lookUp(t, m, "shop/web", "udp", liar, "x.cdn.test."), adsIP)
	check := func() {
		for address, want := range map[string]bool{
			"10.96.0.20:5432": true, m.Addr("out/dns", 7000): true, m.Addr("node/node-1", 80): true,
			"pay.test.:443": true, payIP + ":443": true, "eu.img.cdn.test.:443": true, bareIP + ":80": true,
			"pay.test.:80": false, "eu.img.cdn.test.:80": false, bareIP + ":443": false, "ads.test.:443": false, adsIP + ":443": false,
		} {
			if err := m.Ping("shop/web", address); (err == nil) != want {
				t.Errorf("%s: got %v, want it allowed: %v", address, err, want)
			}
		}
	}
	check()
	expect.NoError(t, m.Ping("free/web", bareIP+":443"))
	// Port 53 is no way out, though the proxy takes it for DNS.
	outsideDNS := m.Echo("node/node-1", 53)
	// The refusal is the same however soon it comes.
	for range 20 {
		expect.Equal(t, "the answer", lookUp(t, m, "shop/web", "tcp", adsIP+":53", "smuggled.test."), "SERVFAIL")
	}
	expect.Equal(t, "the echo", lookUp(t, m, "free/web", "tcp", adsIP+":53", "smuggled.test."), "NOERROR")
	expect.Equal(t, "the clients on port 53", len(outsideDNS.Clients()), 1)
	const notDNS, bareFailure = "\x00\x0cca\x01\x00 numbers", "\x00\x0cca\x81\x02\x00\x00\x00\x00\x00\x00\x00\x00"
	for client, want := range map[string]string{"shop/web": bareFailure, "free/web": notDNS} {
		conn, got := m.Dial(client, adsIP+":53"), make([]byte, len(want))
		expect.Must(conn.Write([]byte(notDNS)))
		_, err := io.ReadFull(conn, got)
		expect.NoError(t, err)
		expect.Equal(t, "the answer to "+client, string(got), want)
	}
	expect.Equal(t, "the clients on port 53 after that", len(outsideDNS.Clients()), 2)
	m.WaitLog(m.Node("node-1").Proxy, `src.workload="web"`, "ads.test")
	wantOutput(t, m.TryCtl("explain", "shop/web", "ads.test:443", "--expect", "deny"), 0)
	wantOutput(t, m.TryCtl("explain", "shop/web", "eu.img.cdn.test:443", "--expect", "allow"), 0)

	// The next proxy knows what the pod has looked up.
	m.Restart(sandbox.Proxy, sandbox.RestartOptions{Node: "node-1"})
	expect.NoError(t, m.Ping("shop/web", cdnIP+":443"))
	expect.NoError(t, harness.Exchange(pay, 1, 64))

	m.Apply("policy.yaml", policyDocument("AuthorizationPolicy", "shop/pay",
		"{targetRefs: [{group: networking.istio.io, kind: ServiceEntry, name: pay}], rules: [{from: [{source: {serviceAccounts: [web]}}]}]}"))
	wantEnd(pay)
	for _, address := range []string{"pay.test.:443", payIP + ":443"} {
		expect.Equal(t, "another account is refused at "+address, m.Ping("shop/batch", address) != nil, true)
	}
	check()
}

func TestRestrictingEgressKeepsADeclaredConnectionWhoseNameWasNeverLookedUp(t *testing.T) {
	t.Parallel()
	m := upWithOutsideHosts(t, harness.Options{
		Manifests: harness.Pod("shop/web", "node-1"),
		Files:     map[string]string{"shop.yaml": shopWithEgress("allow")},
	})
	ads, pay := m.Dial("shop/web", adsIP+":443"), m.Dial("shop/web", payIP+":443")
	expect.NoError(t, harness.Exchange(ads, 1, 64))
	expect.NoError(t, harness.Exchange(pay, 1, 64))

	m.Apply("shop.yaml", shopWithEgress("restrict")+serviceEntry("shop/pay", "hosts: [pay.test], resolution: NONE", 443))
	expect.NoError(t, ads.SetReadDeadline(time.Now().Add(harness.Patience)))
	_, err := ads.Read(make([]byte, 1))
	expect.Equal(t, "the connection that is not declared", harness.Outcome(err), "ECONNRESET")
	expect.NoError(t, harness.Exchange(pay, 1, 64))
}
