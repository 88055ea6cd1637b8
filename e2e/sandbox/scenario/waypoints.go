package scenario

import (
	"context"
	"errors"
	"fmt"
	"net"
	"regexp"
	"sync/atomic"
	"time"

	"github.com/ambientd/ambientd/e2e/sandbox/harness"
	"github.com/ambientd/ambientd/hbone"
	"github.com/ambientd/ambientd/internal/sandbox"
)

const gatewayName = "gateway.networking.k8s.io/gateway-name: "

// waypoint returns the Gateway and Service of the pods labelled with its name.
func waypoint(name, clusterIP, annotations, listener string) string {
	return service(name, "clusterIP: "+clusterIP+", selector: {"+gatewayName+name+"}, ports: [{name: mesh, port: 15008}]") +
		gateway(name+", labels: {istio.io/waypoint-for: all}, annotations: {"+annotations+"}",
			"gatewayClassName: stand-in, listeners: [{name: mesh, "+listener+"}]", "type: Hostname, value: "+name+".${ns}.svc.cluster.local")
}

func hboneWaypoint(name, clusterIP string) string {
	return waypoint(name, clusterIP, "", "port: 15008, protocol: HBONE")
}

func sandwich(name, clusterIP string) string {
	return waypoint(name, clusterIP, "ambient.istio.io/waypoint-inbound-binding: PROXY/15088", "port: 15088, protocol: istio.io/PROXY")
}

func waypoints() []scenario {
	const asClient = " from ${client} as spiffe://cluster.local/ns/${ns}/sa/client"
	return []scenario{{
		name: "a waypoint carries the traffic of its services and workloads", namespace: "waypoint",
		pods: []pod{client(), outsider("way", gatewayName+"way"), server("api", "istio.io/use-waypoint: way")},
		manifests: hboneWaypoint("way", "${vip}.100") + hboneWaypoint("empty", "${vip}.101") +
			service("routed, labels: {istio.io/use-waypoint: way}", "clusterIP: ${vip}.1, selector: {name: api}") +
			service("direct", "clusterIP: ${vip}.2, selector: {name: api}, ports: [{port: 80, targetPort: 8081}]") +
			service("guarded", "clusterIP: ${vip}.3, selector: {name: api}") +
			service("stranded, labels: {istio.io/use-waypoint: empty}", "clusterIP: ${vip}.4, selector: {name: api}, ports: [{port: 80, targetPort: 8081}]") +
			authorization("through-the-waypoint", selecting("api")+", action: DENY, "+
				"rules: [{from: [{source: {notServiceAccounts: [${ns}/way]}}], to: [{operation: {ports: ['8080']}}]}]"),
		prepare: func(r *run) {
			config := r.standInTLS("way", time.Hour)
			onward := &hbone.Dialer{TLS: config, DialContext: r.mesh.Sandbox.Dialer(r.pod("way")).DialContext, Options: hbone.Options{HandshakeTimeout: harness.Patience}}
			r.Cleanup(func() { onward.Close() })
			r.serveHBONE(r.pod("way"), config, func(request *hbone.Request, stream *hbone.Stream) {
				fmt.Fprintf(stream, "%s for %s then ", caller(request), request.Authority)
				if next, err := onward.Dial(r.Context(), r.expand("${api}:15008"), r.expand("${api}:8080"), nil); err != nil {
					fmt.Fprintln(stream, err)
				} else {
					join(r.Context(), stream, next)
				}
			})
		},
		calls: []call{
			{from: "client", to: "${vip}.1:80", want: "client for ${vip}.1:80 then api"},
			{from: "client", to: "${api}:8080", want: "client for ${api}:8080 then api"},
			{from: "client", to: "${vip}.2:80", want: "api:8081"}, // an endpoint's own waypoint is not used
			{from: "client", to: "${vip}.3:80", want: refused},
			{from: "client", to: "${vip}.4:80", want: refused}, // a waypoint that is down is not bypassed
		},
		check: func(r *run) {
			r.must(harness.Exchange(r.open("client", "${vip}.1:80", r.expand("client for ${vip}.1:80 then api")), 1, 1<<20))
			if r.has(Istiod) {
				return // ambientctl reads the sandbox's manifests, and istiod an API server.
			}
			for to, want := range map[string]string{
				"${vip}.1:80": `(?s)Waypoint +${ns}/way .*client is +\S+/sa/way.*Probe +connected.*Verdict +ALLOW`,
				"${api}:8080": `(?s)Waypoint +${ns}/way .*Probe +connected.*Verdict +ALLOW`,
				"${vip}.3:80": `(?s)through-the-waypoint.*Probe +failed.*Verdict +DENY`,
				"${vip}.4:80": `(?s)Probe +failed.*Verdict +UNREACHABLE`,
			} {
				got := r.mesh.Ctl("explain", r.pod("client"), r.expand(to), "--probe", "--probe-hold=2m")
				if !regexp.MustCompile(r.expand(want)).MatchString(got) {
					r.Errorf("explain does not say %s:\n%s", want, got)
				}
			}
		},
	}, {
		name: "sandwiched waypoints get a PROXY header and share by weight", namespace: "sandwich",
		pods: []pod{client(), server("blue", gatewayName+"blue"), server("green", gatewayName+"green"), server("api", "istio.io/use-waypoint: blue")},
		manifests: sandwich("blue", "${vip}.100") + sandwich("green", "${vip}.101") +
			service("routed, labels: {istio.io/use-waypoint: blue}", "clusterIP: ${vip}.1, selector: {name: api}") +
			service("canary, labels: {istio.io/use-waypoint: blue, istio.io/use-waypoint-canary: green}, "+
				"annotations: {istio.io/use-waypoint-canary-weight: '10'}", "clusterIP: ${vip}.2, selector: {name: api}"),
		prepare: func(r *run) {
			for _, name := range []string{"blue", "green"} {
				r.mesh.Serve(r.pod(name), 15088, func(conn *net.TCPConn) { greetAndEcho(conn, name+" "+readProxyHeader(conn)) })
			}
		},
		calls: []call{
			{from: "client", to: "${vip}.1:80", want: "blue for ${vip}.1:80" + asClient},
			{from: "client", to: "${api}:8080", want: "blue for ${api}:8080" + asClient},
			{from: "blue", to: "${api}:8080", want: "api"},
		},
		check: func(r *run) {
			r.expectNineToOne("${vip}.2:80", "blue for ${vip}.2:80"+asClient, "green for ${vip}.2:80"+asClient)
		},
	}, {
		name: "a waypoint's dead replica is passed over", namespace: "replicas",
		pods:      []pod{client(), server("alive", gatewayName+"way"), server("dead", gatewayName+"way")},
		manifests: sandwich("way", "${vip}.100") + service("routed, labels: {istio.io/use-waypoint: way}", "clusterIP: ${vip}.1"),
		prepare: func(r *run) {
			r.mesh.Serve(r.pod("alive"), 15088, func(conn *net.TCPConn) { greetAndEcho(conn, readProxyHeader(conn)) })
		},
		calls: []call{{
			from: "client", to: "${vip}.1:80", want: "for ${vip}.1:80" + asClient,
			but: differs{ZtunnelClient: refused + ", for ${vip}.1:80" + asClient},
		}},
	}}
}

func otherNetwork() scenario {
	var atGateway atomic.Int64
	return scenario{
		name: "another network is reached by a tunnel inside a tunnel", namespace: "networks", alone: true,
		pods: []pod{client(), server("far", "")},
		manifests: gateway("east, labels: {topology.istio.io/network: east}, annotations: {gateway.istio.io/service-account: gateway}",
			"gatewayClassName: istio-remote, listeners: [{name: mesh, port: 15008, protocol: HBONE}]", "type: IPAddress, value: "+hubIP) +
			workloadEntry("east, labels: {place: east, networking.istio.io/tunnel: http}", "network: east, serviceAccount: far") +
			workloadEntry("west, labels: {place: west, networking.istio.io/tunnel: http}", "network: west, serviceAccount: far, address: ${far}") +
			serviceEntry("far", "addresses: [${ext}.0.1], resolution: STATIC, workloadSelector: {labels: {place: east}}, subjectAltNames: ['"+identity("far")+"']") +
			serviceEntry("impostor", "addresses: [${ext}.0.2], resolution: STATIC, workloadSelector: {labels: {place: east}}, subjectAltNames: ['"+identity("gateway")+"']") +
			serviceEntry("no-gateway", "addresses: [${ext}.0.3], resolution: STATIC, workloadSelector: {labels: {place: west}}") +
			authorization("client-only", from("serviceAccounts: [${ns}/client]")),
		prepare: func(r *run) {
			r.serveHBONE("control", r.standInTLS("gateway", time.Hour), func(request *hbone.Request, stream *hbone.Stream) {
				atGateway.Add(1)
				defer atGateway.Add(-1)
				if request.Authority != r.expand("far.${ns}.test:80") && request.Authority != r.expand("impostor.${ns}.test:80") {
					r.Errorf("the gateway was asked for %s", request.Authority)
				}
				if inner, err := r.mesh.TryDial("control", r.expand("${far}:15008")); err == nil {
					join(r.Context(), stream, inner)
				}
			})
		},
		calls: []call{
			{from: "client", to: "${ext}.0.1:80", want: "far"},
			{from: "client", to: "${ext}.0.2:80", want: refused},
			{from: "client", to: "${ext}.0.3:80", want: refused},
		},
		check: func(r *run) {
			conn := r.open("client", "${ext}.0.1:80", "far")
			r.must(harness.Exchange(conn, 1, 8<<20))
			r.must(conn.CloseWrite())
			if got := readLine(conn); got != cleanEnd {
				r.Errorf("after both sides closed: %s", got)
			}
			r.awaitMetric(ClientNode, "istio_tcp_connections_closed_total", callsAtLeast+1,
				"destination_service=far.${ns}.test", "destination_workload=far", "destination_principal="+identity("far"))
			if !r.has(ztunnel) {
				r.checkUpgradeAndAbort("${ext}.0.1:80", "far")
			}
			r.mesh.Eventually("the end of the outer streams", func() error {
				if n := atGateway.Load(); n > 0 {
					return fmt.Errorf("%d are open", n)
				}
				return nil
			})
		},
	}
}

// checkUpgradeAndAbort replaces both proxies under an idle and a busy connection.
func (r *run) checkUpgradeAndAbort(to, greeting string) {
	idle, busy := r.open("client", to, greeting), r.open("client", to, greeting)
	ctx, stop := context.WithCancel(r.Context())
	defer stop()
	result := make(chan error, 1)
	go func() {
		var err error
		for round := uint64(0); err == nil && ctx.Err() == nil; round++ {
			err = harness.Exchange(busy, round, 256<<10)
		}
		result <- err
	}()
	for _, node := range []string{ClientNode, ServerNode} {
		r.mesh.Restart(sandbox.Proxy, sandbox.RestartOptions{Node: node})
	}
	stop()
	r.must(errors.Join(<-result, harness.Exchange(idle, 1, 1000)))
	r.must(errors.Join(idle.Close(), busy.SetLinger(0), busy.Close()))
}
