package scenario

import "net"

func services() []scenario {
	return []scenario{{
		name: "a service spreads connections over its ready endpoints", namespace: "spread",
		pods: []pod{
			client(),
			{name: "a", node: ServerNode, labels: "app: api", ports: "{name: web, containerPort: 8080}"},
			{name: "b", node: ServerNode, labels: "app: api", ports: "{name: web, containerPort: 8081}"},
			{name: "sick", node: ServerNode, labels: "app: api", unready: true},
		},
		manifests: service("api", "clusterIP: ${vip}.1, selector: {app: api}") +
			service("named", "clusterIP: ${vip}.2, selector: {app: api}, ports: [{port: 80, targetPort: web}]") +
			service("all", "clusterIP: ${vip}.3, selector: {app: api}, publishNotReadyAddresses: true") +
			service("down", "clusterIP: ${vip}.4, selector: {name: sick}") +
			service("headless", "clusterIP: None, selector: {app: api}"),
		calls: []call{
			{from: "client", to: "${vip}.1:80", want: "a, b"},
			{from: "client", to: "${vip}.1:8080", want: refused},
			{from: "client", to: "${vip}.2:80", want: "a, b:8081"},
			{from: "client", to: "${vip}.3:80", want: "a, b, sick"},
			{from: "client", to: "${vip}.4:80", want: refused},
			{from: "client", to: "${sick}:8080", want: "sick"},
		},
		check: func(r *run) {
			r.expectAddresses("udp", "headless.${ns}.svc.cluster.local.", "${a} ${b}")
		},
	}, {
		name: "a dual-stack service keeps to the client's family", namespace: "dual", ipv6: true,
		pods: []pod{client(), server("api", "")},
		manifests: service("both", "selector: {name: api}, clusterIP: ${vip}.1, clusterIPs: [${vip}.1, '${vip6}1'], "+
			"ipFamilies: [IPv4, IPv6], ipFamilyPolicy: RequireDualStack, ports: [{port: 80, targetPort: 9000}]") +
			service("six", "selector: {name: api}, clusterIP: '${vip6}2', ipFamilies: [IPv6], ports: [{port: 80, targetPort: 9000}]"),
		prepare: func(r *run) { r.tellAddresses("api", 9000) },
		calls: []call{
			{from: "client", to: "${vip}.1:80", want: "${client} to ${api}"},
			{from: "client", to: "[${vip6}1]:80", want: "${client/6} to ${api/6}"},
			{from: "client", to: "[${vip6}2]:80", want: "${client/6} to ${api/6}"},
			{from: "client", to: "[${api/6}]:9000", want: "${client/6} to ${api/6}"},
		},
	}, {
		name: "traffic distribution prefers what is near", namespace: "near",
		pods: []pod{
			client(),
			{name: "node", node: ClientNode, labels: "app: api"},
			{name: "zone", node: TunedNode, labels: "app: api, elsewhere: 'true'"},
			server("region", "app: api, elsewhere: 'true'"),
		},
		manifests: service("any", "clusterIP: ${vip}.1, selector: {app: api}") +
			service("close", "clusterIP: ${vip}.2, selector: {app: api}, trafficDistribution: PreferClose") +
			service("same-node", "clusterIP: ${vip}.3, selector: {app: api}, trafficDistribution: PreferSameNode") +
			service("next-best", "clusterIP: ${vip}.4, selector: {elsewhere: 'true'}, trafficDistribution: PreferSameNode") +
			service("far", "clusterIP: ${vip}.5, selector: {name: region}, trafficDistribution: PreferClose") +
			service("local", "clusterIP: ${vip}.6, selector: {app: api}, internalTrafficPolicy: Local") +
			service("none-local", "clusterIP: ${vip}.7, selector: {elsewhere: 'true'}, internalTrafficPolicy: Local"),
		calls: []call{
			{from: "client", to: "${vip}.1:80", want: "node, region, zone"},
			{from: "client", to: "${vip}.2:80", want: "node, zone"},
			{from: "client", to: "${vip}.3:80", want: "node"},
			{from: "client", to: "${vip}.4:80", want: "zone"},
			{from: "client", to: "${vip}.5:80", want: "region"},
			{from: "client", to: "${vip}.6:80", want: "node"},
			{from: "client", to: "${vip}.7:80", want: refused},
		},
	}, {
		name: "manual endpoint slices give endpoints and zone hints", namespace: "slices",
		pods: []pod{client(), outsider("a", ""), outsider("b", "")},
		manifests: service("manual", "clusterIP: ${vip}.1") +
			slice("manual", "{addresses: [${a}], conditions: {ready: false}}, {addresses: [${b}], conditions: {ready: true}}") +
			service("hinted", "clusterIP: ${vip}.2") +
			slice("hinted", "{addresses: [${a}], hints: {forZones: [{name: a}]}}, {addresses: [${b}], hints: {forZones: [{name: b}]}}") +
			service("half-hinted", "clusterIP: ${vip}.3") +
			slice("half-hinted", "{addresses: [${a}], hints: {forZones: [{name: a}]}}, {addresses: [${b}]}"),
		calls: []call{
			{from: "client", to: "${vip}.1:80", want: "b"},
			{from: "client", to: "${vip}.2:80", want: "a", but: differs{ZtunnelClient | Istiod: "a, b"}},
			{from: "client", to: "${vip}.3:80", want: "a, b"},
		},
	}, {
		name: "service entries reach static, resolved and selected endpoints", namespace: "entries",
		pods: []pod{client(), server("api", ""), outsider("legacy", "")},
		manifests: service("legacy", "clusterIP: None, selector: {name: legacy}") +
			serviceEntry("static", "addresses: [${ext}.0.1], resolution: STATIC, endpoints: [{address: ${legacy}, ports: {tcp: 8081}}]") +
			serviceEntry("resolved", "addresses: [${ext}.0.2], resolution: DNS, endpoints: [{address: legacy.${ns}.svc.cluster.local}]") +
			serviceEntry("unresolved", "addresses: [${ext}.0.3], resolution: DNS, endpoints: [{address: missing.${ns}.svc.cluster.local}]") +
			serviceEntry("range", "addresses: [${ext}.0.0/16], resolution: STATIC, workloadSelector: {labels: {name: api}}") +
			serviceEntry("allocated", "resolution: STATIC, workloadSelector: {labels: {name: api}}") +
			serviceEntry("passthrough", "addresses: ["+tunedNodeIP+"], resolution: NONE"),
		prepare: func(r *run) {
			r.mesh.Serve("node/"+TunedNode, 80, func(conn *net.TCPConn) { greetAndEcho(conn, "the address itself") })
		},
		calls: []call{
			{from: "client", to: "${ext}.0.1:80", want: "legacy:8081"},
			{from: "client", to: "${ext}.0.2:80", want: "legacy"},
			{from: "client", to: "${ext}.0.3:80", want: refused},
			// ztunnel misses the endpoints that reach it after a service with a range has.
			{from: "client", to: "${ext}.7.7:80", want: "api", erratic: ZtunnelClient},
			{from: "client", to: tunedNodeIP + ":80", want: "the address itself"},
		},
		check: func(r *run) { r.await("client", r.awaitAddress("allocated.${ns}.test.")+":80", "api") },
	}, {
		name: "workload entries take connections by their weights", namespace: "weights",
		pods: []pod{client(), outsider("vm", "")},
		manifests: serviceEntry("vms", "addresses: [${ext}.0.1], resolution: STATIC, workloadSelector: {labels: {app: vm}}") +
			service("vms", "clusterIP: ${vip}.1, selector: {app: vm}") +
			workloadEntry("heavy, labels: {app: vm}", "address: ${vm}, weight: 9") +
			workloadEntry("light, labels: {app: vm}", "address: ${vm}, weight: 1, ports: {tcp: 8081}"),
		calls: []call{{from: "client", to: "${vip}.1:80", want: "vm, vm:8081"}},
		check: func(r *run) { r.expectNineToOne("${ext}.0.1:80", "vm", "vm:8081") },
	}, {
		name: "a failed dial is retried on another endpoint", namespace: "retry",
		pods: []pod{
			client(), server("alive", "app: api"),
			{name: "dead", node: ServerNode, labels: "app: api, state: dead", closed: true},
			{name: "dead-outside", node: ServerNode, labels: "app: api, state: dead", closed: true, outside: true},
		},
		manifests: service("api", "clusterIP: ${vip}.1, selector: {app: api}") + service("dead", "clusterIP: ${vip}.2, selector: {state: dead}"),
		calls: []call{
			{from: "client", to: "${vip}.1:80", want: "alive", but: differs{ZtunnelClient: "alive, " + refused}},
			{from: "client", to: "${vip}.2:80", want: refused},
		},
	}, {
		name: "unknown destinations pass unless the proxy is told to refuse them", namespace: "unknown",
		pods: []pod{client(), {name: "confined", node: TunedNode}, outsider("known", "")},
		prepare: func(r *run) {
			for _, target := range []string{"control", "node/" + TunedNode} {
				r.mesh.Serve(target, 9000, func(conn *net.TCPConn) { greetAndEcho(conn, "stranger") })
			}
		},
		calls: []call{
			{from: "client", to: hubIP + ":9000", want: "stranger"},
			{from: "confined", to: hubIP + ":9000", want: refused},
			{from: "confined", to: "${known}:8080", want: "known"},
			// The passthrough entry of another scenario makes this address known.
			{from: "confined", to: tunedNodeIP + ":9000", want: "stranger"},
		},
	}}
}

// Addresses of the sandbox that are no pod's.
const (
	hubIP        = "172.30.0.1"
	clientNodeIP = "172.30.0.11"
	serverNodeIP = "172.30.0.12"
	tunedNodeIP  = "172.30.0.13"
)

// tellAddresses has a port greet with the two IPs that the application sees.
func (r *run) tellAddresses(pod string, port uint16) {
	r.mesh.Serve(r.pod(pod), port, func(conn *net.TCPConn) {
		greetAndEcho(conn, conn.RemoteAddr().(*net.TCPAddr).IP.String()+" to "+conn.LocalAddr().(*net.TCPAddr).IP.String())
	})
}

// expectNineToOne fails by chance less than once in a billion runs, and passes
// equal weights less than once in a million.
func (r *run) expectNineToOne(to, heavy, light string) {
	r.Helper()
	counts := map[string]int{}
	for range 200 {
		counts[r.ask("client", to)]++
	}
	if h, l := counts[r.expand(heavy)], counts[r.expand(light)]; h+l != 200 || l == 0 || l > 60 {
		r.Errorf("%s: got %v, want %q nine times as often as %q", to, counts, heavy, light)
	}
}
