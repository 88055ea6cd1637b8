package integration

import (
	"bufio"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"strings"
	"testing"
	"time"

	"github.com/ambientd/ambientd/integration/harness"
)

// appPort is where every server of the scenario mesh listens.
const appPort = 8080

func shopObject(apiVersion, kind, metadata, body string) string {
	return fmt.Sprintf("---\napiVersion: %s\nkind: %s\nmetadata: {namespace: shop, name: %s}\n%s\n", apiVersion, kind, metadata, body)
}

func shopService(metadata, spec string) string {
	return shopObject("v1", "Service", metadata, "spec: {ports: [{name: tcp, port: 80, targetPort: 8080}], "+spec+"}")
}

func shopEntry(name, spec string) string {
	return shopObject("networking.istio.io/v1", "ServiceEntry", name,
		"spec: {hosts: ["+name+".test], ports: [{name: tcp, number: 80, targetPort: 8080, protocol: TCP}], "+spec+"}")
}

func shopSecurity(kind, metadata, app, spec string) string {
	return shopObject("security.istio.io/v1", kind, metadata, "spec: {selector: {matchLabels: {app: "+app+"}}, "+spec+"}")
}

// sandwichedWaypoint is an enrolled pod whose proxy ends HBONE and sends it a PROXY header.
func sandwichedWaypoint(name string) string {
	return harness.Pod("shop/"+name, "node-2", "gateway.networking.k8s.io/gateway-name="+name) +
		shopObject("v1", "Service", name, "spec: {selector: {app: "+name+"}, ports: [{name: mesh, port: 15008}]}") +
		shopObject("gateway.networking.k8s.io/v1", "Gateway",
			name+", labels: {istio.io/waypoint-for: all}, annotations: {ambient.istio.io/waypoint-inbound-binding: PROXY/15088}",
			"spec: {gatewayClassName: sandwich, listeners: [{name: proxy, port: 15088, protocol: istio.io/PROXY}]}\n"+
				"status: {addresses: [{type: Hostname, value: "+name+".shop.svc.cluster.local}]}")
}

// scenarioMesh has its clients on node-1 and its servers on node-2, so that
// either end can be another proxy.
func scenarioMesh(t *testing.T, options harness.Options) *harness.Mesh {
	const fromWeb = "rules: [{from: [{source: {principals: [cluster.local/ns/shop/sa/web]}}]}]"
	options.Manifests = harness.Namespace("shop", true) + harness.Namespace("legacy", false) +
		harness.Pod("shop/web", "node-1") + harness.Pod("shop/batch", "node-1") + harness.Pod("legacy/cron", "node-1") +
		harness.Pod("shop/api-1", "node-2", "app=api", "tier=flaky") + harness.Pod("shop/api-2", "node-2", "app=api") +
		harness.Pod("shop/dead", "node-2", "tier=flaky") + harness.Pod("shop/guarded", "node-2") + harness.Pod("shop/strict", "node-2") +
		harness.Pod("shop/behind", "node-2", "istio.io/use-waypoint=blue") + harness.Pod("legacy/billing", "node-2") +
		harness.Pod("shop/gateway", "node-2") + harness.Pod("shop/far", "node-2") +
		shopObject("networking.istio.io/v1", "WorkloadEntry", "east", "spec: {network: east, labels: {app: east}}") +
		sandwichedWaypoint("blue") + sandwichedWaypoint("green") +
		shopService("api", "selector: {app: api}, clusterIP: 10.96.1.1, clusterIPs: [10.96.1.1, 'fd96::1'], ipFamilies: [IPv4, IPv6]") +
		shopService("headless", "selector: {app: api}, clusterIP: None") +
		shopService("local", "selector: {app: api}, clusterIP: 10.96.1.2, internalTrafficPolicy: Local") +
		shopService("near", "selector: {app: api}, clusterIP: 10.96.1.3, trafficDistribution: PreferSameNode") +
		shopService("flaky", "selector: {tier: flaky}, clusterIP: 10.96.1.4") +
		shopService("manual", "clusterIP: 10.96.1.5") +
		shopService("routed, labels: {istio.io/use-waypoint: blue}", "selector: {app: api}, clusterIP: 10.96.1.6") +
		shopService("canary, labels: {istio.io/use-waypoint: blue, istio.io/use-waypoint-canary: green}, "+
			"annotations: {istio.io/use-waypoint-canary-weight: '50'}", "selector: {app: api}, clusterIP: 10.96.1.7") +
		harness.Service("legacy/billing", "None", 80, appPort) +
		shopEntry("resolved", "addresses: [240.1.0.1], resolution: DNS, endpoints: [{address: billing.legacy.svc.cluster.local}]") +
		shopEntry("range", "addresses: [240.2.0.0/16], resolution: STATIC, workloadSelector: {labels: {app: api}}") +
		shopEntry("allocated", "resolution: STATIC, workloadSelector: {labels: {app: api}}") +
		shopEntry("far", "addresses: [240.1.0.2], resolution: STATIC, workloadSelector: {labels: {app: east}}, "+
			"subjectAltNames: ['spiffe://cluster.local/ns/shop/sa/far']") +
		shopSecurity("AuthorizationPolicy", "only-web", "guarded", fromWeb) +
		shopSecurity("AuthorizationPolicy", "not-8081", "guarded", "action: DENY, rules: [{to: [{operation: {ports: ['8081']}}]}]") +
		shopSecurity("AuthorizationPolicy", "trial, annotations: {istio.io/dry-run: 'true'}", "api", "action: DENY, "+fromWeb) +
		shopSecurity("PeerAuthentication", "strict", "strict", "mtls: {mode: STRICT}, portLevelMtls: {8081: {mode: PERMISSIVE}}")
	options.Control.Args = []string{"--dry-run-policies"}
	m := harness.Up(t, options)

	billing := m.IP("legacy/billing", 4).String()
	m.Apply("addresses.yaml", shopObject("discovery.k8s.io/v1", "EndpointSlice", "manual, labels: {kubernetes.io/service-name: manual}",
		"addressType: IPv4\nports: [{name: tcp, port: 8080}]\nendpoints: [{addresses: ["+billing+"]}]")+
		shopEntry("static", "addresses: [240.1.0.3], resolution: STATIC, endpoints: [{address: "+billing+"}]")+
		shopObject("gateway.networking.k8s.io/v1", "Gateway",
			"east, labels: {topology.istio.io/network: east}, annotations: {gateway.istio.io/service-account: gateway}",
			"spec: {gatewayClassName: istio-remote, listeners: [{name: mesh, port: 15008, protocol: HBONE}]}\n"+
				"status: {addresses: [{type: IPAddress, value: "+m.IP("shop/gateway", 4).String()+"}]}"))
	awaitDump(m, true, "/EndpointSlice/shop/manual/", "/ServiceEntry/shop/static/", "/240.1.0.3", "NetworkGateway/east/", `"east/`)

	for _, pod := range []string{"shop/api-1", "shop/api-2", "shop/guarded", "shop/strict", "shop/behind", "shop/far", "legacy/billing"} {
		for _, port := range []uint16{appPort, appPort + 1} {
			m.Serve(pod, port, func(conn *net.TCPConn) {
				fmt.Fprintln(conn, pod[strings.Index(pod, "/")+1:])
				_, _ = io.Copy(conn, conn)
			})
		}
	}
	for _, name := range []string{"blue", "green"} {
		m.Serve("shop/"+name, 15088, func(conn *net.TCPConn) { fmt.Fprintln(conn, name, readProxyHeader(conn)) })
	}
	// The gateway's proxy ends the outer tunnel, and this passes the inner one
	// on from a pod that is not captured.
	far := m.Addr("shop/far", hbonePort)
	m.Serve("shop/gateway", appPort, func(outer *net.TCPConn) {
		if inner, err := m.TryDial("legacy/billing", far); err == nil {
			go func() {
				defer inner.Close()
				_, _ = io.Copy(inner, outer)
			}()
			_, _ = io.Copy(outer, inner)
		}
	})
	return m
}

// awaitDump waits until both proxies' dumps have all the texts, or none.
func awaitDump(m *harness.Mesh, present bool, texts ...string) {
	m.Eventually("the proxies' configuration", func() error {
		for _, node := range []string{"node-1", "node-2"} {
			dump := m.Get("proxy/"+node, "http://127.0.0.1:15000/config_dump")
			for _, text := range texts {
				if strings.Contains(dump, text) != present {
					return fmt.Errorf("%s: %q should be there: %t", node, text, present)
				}
			}
		}
		return nil
	})
}

// readProxyHeader describes an IPv4 PROXY header that has an identity.
func readProxyHeader(r io.Reader) string {
	var fixed [16]byte
	_, err := io.ReadFull(r, fixed[:])
	body := make([]byte, binary.BigEndian.Uint16(fixed[14:]))
	if _, bodyErr := io.ReadFull(r, body); err != nil || bodyErr != nil || len(body) < 15 || fixed[13] != 0x11 || body[12] != 0xD0 {
		return fmt.Sprintf("got the bad header %x %x", fixed, body)
	}
	destination := netip.AddrPortFrom(netip.AddrFrom4([4]byte(body[4:8])), binary.BigEndian.Uint16(body[10:]))
	return fmt.Sprintf("for %s from %s", destination, strings.TrimPrefix(string(body[15:]), "spiffe://cluster.local/ns/shop/sa/"))
}

const refused = "refused"

// greeting returns the line with which the server speaks first.
func greeting(conn net.Conn) string {
	_ = conn.SetReadDeadline(time.Now().Add(harness.Patience))
	line, err := bufio.NewReader(conn).ReadString('\n')
	if netErr, ok := errors.AsType[net.Error](err); ok && netErr.Timeout() {
		return "silence"
	} else if err != nil {
		return refused
	}
	return strings.TrimSpace(line)
}

func whoAnswers(m *harness.Mesh, from, address string) string {
	conn, err := m.TryDial(from, address)
	if err != nil {
		return refused
	}
	defer conn.Close()
	return greeting(conn)
}
