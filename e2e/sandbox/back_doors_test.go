package sandbox_test

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/ambientd/ambientd/e2e/sandbox/harness"
	"github.com/ambientd/ambientd/internal/sandbox"
	"github.com/ambientd/ambientd/internal/testkit/expect"
	"github.com/ambientd/ambientd/netns/redirect"
)

func TestTheNodeSkipsPolicyOnlyOnProbePorts(t *testing.T) {
	const health, data = 7001, 7002
	db := strings.Replace(harness.Pod("shop/db", "node-2"), "image: none",
		"image: none, ports: [{name: health, containerPort: 7001}], readinessProbe: {tcpSocket: {port: health}}", 1)
	host := strings.Replace(harness.Pod("shop/host", "node-2"), "spec:\n", "spec:\n  hostNetwork: true\n", 1)
	harness.OnEachBackend(t, func(t *testing.T, backend string) {
		m := harness.Up(t, harness.Options{Backend: backend, Manifests: harness.Namespace("shop", true) + db + host})
		m.Echo("shop/db", health)
		server := m.Echo("shop/db", data)
		for _, address := range []string{m.Addr("shop/db", data), m.Addr6("shop/db", data)} {
			conn := m.Dial("node/node-2", address)
			expect.NoError(t, harness.Exchange(conn, 1, 64))
			clients := server.Clients()
			expect.Equal(t, "the client that the server sees", clients[len(clients)-1].Addr().Unmap(), netip.MustParseAddrPort(conn.LocalAddr().String()).Addr())
		}

		m.Apply("deny.yaml", policyDocument("AuthorizationPolicy", "shop/deny", "{}"))
		for _, addr := range []func(string, uint16) string{m.Addr, m.Addr6} {
			m.Eventually("the node to be refused", func() error {
				if m.Ping("node/node-2", addr("shop/db", data)) == nil {
					return errors.New("it is answered")
				}
				return nil
			})
			expect.NoError(t, m.Ping("node/node-2", addr("shop/db", health)))
		}
		wantOutput(t, m.TryCtl("explain", "pod/shop/host", m.Addr("shop/db", data), "--expect", "deny"), 0, "DENY")
		wantOutput(t, m.TryCtl("explain", "pod/shop/host", m.Addr("shop/db", health), "--expect", "allow"), 0, "probes")

		// With the probe address on the node, the pod's answer would reach one who poses as the kubelet.
		harness.Needs(t, "ip")
		m.Shell("node/node-2", "ip addr add %s/32 dev lo", redirect.DefaultProbeIPv4)
		posing := harness.Socket{}.Dialer(m.Sandbox, "node/node-2")
		posing.LocalAddr, posing.Timeout = &net.TCPAddr{IP: redirect.DefaultProbeIPv4.AsSlice()}, time.Second
		conn, err := posing.Dial("tcp", m.Addr("shop/db", health))
		expect.NoError(t, err)
		defer conn.Close()
		_, err = posing.Dial("tcp", m.Addr("shop/db", data))
		expect.Equal(t, "a dial from the probe address", harness.Outcome(err), harness.NoAnswer)
	})
}

func TestConnectionsOlderThanTheEnrolmentObeyPolicy(t *testing.T) {
	const denied, allowed, excluded, unserved = 7001, 7002, 7003, 7004
	db := strings.Replace(harness.Pod("shop/db", "node-2"), "labels:", `annotations: {ambient.istio.io/exclude-inbound-ports: "7003"}, labels:`, 1)
	harness.OnEachBackend(t, func(t *testing.T, backend string) {
		m := harness.Up(t, harness.Options{
			Backend: backend, Manifests: db + harness.Pod("shop/web", "node-1"),
			Files: map[string]string{"namespace.yaml": harness.Namespace("shop", false)},
		})
		for _, port := range []uint16{denied, allowed, excluded} {
			m.Echo("shop/db", port)
		}
		m.Echo("node/node-1", denied)
		doomed := []*net.TCPConn{m.Dial("shop/web", m.Addr("shop/db", denied)), m.Dial("shop/web", m.Addr6("shop/db", denied))}
		// The pod's end of one is half closed, and another's listener is gone.
		listener := m.Listen("shop/db", unserved)
		var orphans []*net.TCPConn
		for range 2 {
			m.Dial("shop/web", m.Addr("shop/db", unserved))
			orphans = append(orphans, expect.Must(listener.AcceptTCP()))
			defer orphans[len(orphans)-1].Close()
		}
		expect.NoError(t, errors.Join(orphans[0].CloseWrite(), listener.Close()))
		spared := map[string]*net.TCPConn{
			"an allowed connection":  m.Dial("shop/web", m.Addr("shop/db", allowed)),
			"an excluded connection": m.Dial("shop/web", m.Addr("shop/db", excluded)),
			"the pod's own dial":     m.Dial("shop/db", m.Addr("node/node-1", denied)),
		}
		m.Apply("namespace.yaml", harness.Namespace("shop", true))
		m.WaitEnrolled("shop/db", true)
		m.WaitEnrolled("shop/web", true)
		m.Ctl("wait", "pod", "shop/db")
		spared["a tunnelled connection"] = m.Dial("shop/web", m.Addr("shop/db", denied))
		for _, conn := range doomed {
			expect.NoError(t, harness.Exchange(conn, 1, 64))
		}

		m.Apply("policy.yaml", policyDocument("AuthorizationPolicy", "shop/db",
			`{rules: [{from: [{source: {namespaces: [shop]}}]}, {to: [{operation: {ports: ["7002"]}}]}]}`))
		for _, conn := range doomed {
			expect.NoError(t, conn.SetReadDeadline(time.Now().Add(time.Minute)))
			_, err := conn.Read(make([]byte, 1))
			expect.Equal(t, "a denied connection", harness.Outcome(err), unix.ErrnoName(unix.ECONNRESET))
		}
		for _, conn := range orphans {
			expect.NoError(t, conn.SetReadDeadline(time.Now().Add(time.Minute)))
			_, err := conn.Read(make([]byte, 1))
			expect.Equal(t, "the server's end of a denied connection", harness.Outcome(err), unix.ErrnoName(unix.ECONNABORTED))
		}
		m.WaitLog(m.Node("node-2").Proxy, "older than the enrolment", "shop/db", "allow policies exist, but none allowed")
		for what, conn := range spared {
			if err := harness.Exchange(conn, 2, 64); err != nil {
				t.Errorf("%s: %v", what, err)
			}
		}
	})
}

func TestNoPayloadCrossesInClearToAPodThatTheClientsProxyDoesNotKnow(t *testing.T) {
	const newIP = "10.244.2.77"
	harness.OnEachBackend(t, func(t *testing.T, backend string) {
		harness.Needs(t, "nft")
		m := harness.Up(t, harness.Options{Backend: backend, Manifests: webAndDB + harness.Pod("shop/batch", "node-1") +
			policyDocument("AuthorizationPolicy", "shop/no-batch", "{action: DENY, rules: [{from: [{source: {serviceAccounts: [batch]}}]}]}")})
		m.Echo("shop/db", echoPort)
		expect.NoError(t, m.Ping("shop/web", m.Addr("shop/db", echoPort)))
		expect.Equal(t, "batch is refused", m.Ping("shop/batch", m.Addr("shop/db", echoPort)) != nil, true)

		m.Nft("proxy/node-1", "table inet cut { chain in { type filter hook input priority 0; tcp sport %d drop; }; }", netip.MustParseAddrPort(sandbox.ControlAddr).Port())
		m.Write("new.yaml", harness.Pod("shop/new", "node-2")+"status: {podIP: "+newIP+"}\n"+harness.Pod("legacy/new", "node-2"))
		m.Eventually("the far proxy to serve the pod", func() error { return checkOutput(m.TryCtl("status", "shop/new", "-o", "json"), 0, `"listeners": "up"`) })
		server, stranger := m.Echo("shop/new", echoPort), m.Echo("legacy/new", echoPort)
		expect.Equal(t, "the near proxy knows the pod", strings.Contains(m.Get("proxy/node-1", "http://127.0.0.1:15000/config_dump"), newIP), false)

		checkCrossing(t, m, "shop/web", "shop/new", server, 4, crossing{})
		expect.Equal(t, "batch is refused", m.Ping("shop/batch", m.Addr("shop/new", echoPort)) != nil, true)
		expect.Equal(t, "the connections that the pod got", len(server.Clients()), 1)
		awaitFlows(m, "-n shop --to new --verdict allow", fmt.Sprintf("shop/web>shop/new:%d mTLS allow 0/1", echoPort))
		checkCrossing(t, m, "shop/web", "legacy/new", stranger, 4, inClear)
		for _, pod := range []string{"shop/new", "legacy/new"} {
			_, err := m.TryDial("shop/web", m.Addr(pod, echoPort+1))
			expect.Equal(t, "a closed port of "+pod, harness.Outcome(err), "ECONNREFUSED")
		}
	})
}

func TestThePlatformTeamCanForbidExclusionsAndOptOuts(t *testing.T) {
	t.Parallel()
	namespace := func(value string) string {
		return strings.Replace(harness.Namespace("shop", true), "labels: {", "labels: {ambient.istio.io/exclusions: "+value+", ", 1)
	}
	annotated := func(name, annotation string) string {
		return strings.Replace(harness.Pod(name, "node-2"), "labels:", "annotations: {"+annotation+"}, labels:", 1)
	}
	m := harness.Up(t, harness.Options{
		Agent: sandbox.Program{Args: []string{"--forbid-exclusions"}},
		Manifests: strictShop + harness.Pod("legacy/billing", "node-1") + harness.Pod("shop/label", "node-2", "istio.io/dataplane-mode=none") +
			annotated("shop/port", `ambient.istio.io/exclude-inbound-ports: "7000"`) + annotated("shop/sidecar", `sidecar.istio.io/status: "{}"`) +
			annotated("shop/bypass", `ambient.istio.io/bypass-inbound-capture: "true"`),
		Files: map[string]string{"shop.yaml": namespace("allow")},
	})
	pods := []string{"shop/label", "shop/port", "shop/sidecar", "shop/bypass"}
	for _, pod := range pods {
		m.Echo(pod, 7000)
		expect.NoError(t, m.Ping("legacy/billing", m.Addr(pod, 7000)))
	}
	wantOutput(t, m.TryCtl("status", "shop"), 0, "pod shop/label", "pod shop/sidecar", "keeps itself out of the mesh", "exclude-inbound-ports", "bypass-inbound-capture")

	m.Apply("shop.yaml", harness.Namespace("shop", true))
	for _, pod := range pods {
		awaitRefusal(m, "legacy/billing", m.Addr(pod, 7000))
		m.WaitEnrolled(pod, true)
		wantOutput(t, m.TryCtl("explain", "legacy/billing", m.Addr(pod, 7000), "--expect", "deny"), 0)
	}
	wantOutput(t, m.TryCtl("audit", "-n", "shop"), 0, "4 of 4", "exclude from both none")
}
