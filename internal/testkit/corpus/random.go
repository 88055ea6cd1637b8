package corpus

import (
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
)

// Random returns a cluster whose objects are drawn from few names and labels, so
// that they often select, shadow and refer to one another, also across seeds. It
// stays clear of the cases in which istiod is known to differ.
func Random(seed uint64) Case { return random(seed, false) }

// RandomBeyondIstio is Random with the objects and fields that istiod reads otherwise, or not at all.
func RandomBeyondIstio(seed uint64) Case { return random(seed, true) }

func random(seed uint64, beyond bool) Case {
	g := generator{Rand: rand.New(rand.NewPCG(seed, 0)), beyond: beyond}
	meshMode := g.of("", "STRICT", "PERMISSIVE")
	g.add("Namespace", "istio-system", Fields{"labels": g.some(3, Fields{"topology.istio.io/network": "east"})})
	if meshMode != "" {
		g.add("PeerAuthentication", "istio-system/mesh", Fields{"spec": Fields{"mtls": Fields{"mode": meshMode}}})
	}
	g.policy("istio-system/all")
	g.add("GatewayClass", "custom", Fields{"spec": Fields{"controllerName": "example.com/custom"}, "labels": g.waypointFor()})
	for i := range 3 {
		g.add("Node", fmt.Sprint("n", i), Fields{"labels": g.some(2, Fields{
			"topology.kubernetes.io/region": "r", "topology.kubernetes.io/zone": g.of("z1", "z2"), "topology.istio.io/subzone": "s",
		})})
	}
	if g.oneIn(2) {
		g.add("Gateway", "istio-system/west", Fields{
			"labels": Fields{"topology.istio.io/network": "west"},
			"spec":   Fields{"gatewayClassName": "istio-remote", "listeners": []any{Fields{"name": "l", "port": 15008, "protocol": "HBONE"}}},
			"status": g.gatewayStatus(),
		})
	}
	for _, namespace := range []string{"a", "b"} {
		g.namespace(namespace, meshMode)
	}
	// These contest hosts, so each needs an age of its own.
	for _, rival := range [][2]string{{"a/rival", "b.example.com"}, {"b/rival", "a.example.com"}} {
		hosts := []string{rival[1], "s0.a.svc.cluster.local"}
		if beyond {
			hosts = append(hosts, "a.example.com", "b.example.com")
		}
		g.serviceEntry(rival[0], g.of(hosts...), true)
	}
	if beyond {
		g.networkPolicies()
	}
	return Case{Name: fmt.Sprint("random cluster ", seed), Objects: g.objects}
}

type generator struct {
	*rand.Rand
	objects []Fields
	ips     int
	beyond  bool
}

func (g *generator) add(kind, name string, fields Fields) {
	fields[kind] = name
	g.objects = append(g.objects, fields)
}

func (g *generator) oneIn(n int) bool            { return g.IntN(n) == 0 }
func (g *generator) of(choices ...string) string { return choices[g.IntN(len(choices))] }

// some keeps each field with a chance of one in n.
func (g *generator) some(n int, all ...Fields) Fields {
	out := Fields{}
	for _, fields := range all {
		for _, name := range slices.Sorted(maps.Keys(fields)) {
			if g.oneIn(n) {
				out[name] = fields[name]
			}
		}
	}
	return out
}

// extra is some, but gives nothing where istiod must agree.
func (g *generator) extra(n int, all ...Fields) Fields {
	if !g.beyond {
		return Fields{}
	}
	return g.some(n, all...)
}

func (g *generator) networkPolicies() {
	for _, name := range []string{"a/n0", "a/n1", "b/n0"} {
		peer := g.some(2, Fields{"podSelector": Fields{"matchLabels": g.selector()}, "namespaceSelector": Fields{"matchLabels": Fields{"team": "red"}}})
		ports := []any{Fields{"port": 15008}, Fields{"port": 80}}[g.IntN(2):][:1]
		g.add("NetworkPolicy", name, Fields{"spec": Fields{
			"podSelector": Fields{"matchLabels": g.some(2, g.selector())}, "ingress": []any{g.some(2, Fields{"from": []any{peer}, "ports": ports})},
		}})
	}
	g.add("Pod", "istio-system/proxy", Fields{
		"labels": with(Fields{"app": "ztunnel"}, g.some(2, Fields{"ambientd.io/app-port-tunnels": "true"})), "spec": Fields{"nodeName": g.of("n0", "n1")},
	})
}

func (g *generator) ip() string {
	g.ips++
	return fmt.Sprintf("10.9.0.%d", g.ips)
}

func (g *generator) selector() Fields {
	return with(g.some(3, Fields{"version": g.of("v1", "v2")}), Fields{"app": g.of("x", "z")})
}

func (g *generator) waypointFor() Fields {
	return g.some(2, Fields{"istio.io/waypoint-for": g.of("service", "workload", "all", "all", "none")})
}

func (g *generator) useWaypoint() Fields {
	return with(g.some(2, Fields{"istio.io/use-waypoint": g.of("w0", "w1", "w0", "none", "missing")}), g.some(4, Fields{
		"istio.io/use-waypoint-namespace": g.of("a", "b"), "istio.io/use-waypoint-canary": g.of("w0", "w1"), "istio.io/ingress-use-waypoint": "true",
	}))
}

func (g *generator) annotations() Fields {
	return g.some(3, Fields{
		"networking.istio.io/traffic-distribution": g.of("PreferClose", "prefersamenode", "other"),
		"istio.io/use-waypoint-canary-weight":      g.of("0", "30", "101"),
		"ambient.istio.io/redirection":             "enabled",
	})
}

func (g *generator) workloadLabels() Fields {
	return with(g.selector(), g.useWaypoint(), g.some(6, Fields{
		"networking.istio.io/tunnel": "http", "gateway.networking.k8s.io/gateway-name": g.of("w0", "w1"),
		"service.istio.io/workload-name": "named", "app.kubernetes.io/name": "canon",
	}))
}

func (g *generator) gatewayStatus() Fields {
	address := Fields{"type": "IPAddress", "value": g.ip()}
	if g.oneIn(2) {
		address = Fields{"type": "Hostname", "value": g.of("one.example.com", "two.example.com")}
	}
	return Fields{"addresses": []any{address}}
}

func (g *generator) namespace(ns, meshMode string) {
	g.add("Namespace", ns, Fields{"labels": with(g.useWaypoint(), g.some(2, Fields{"team": "red"})), "annotations": g.annotations()})
	for i := range g.IntN(3) {
		from := Fields{"from": g.of("Same", "All", "Selector"), "selector": Fields{"matchLabels": Fields{"team": "red"}}}
		g.add("Gateway", fmt.Sprint(ns, "/w", i), Fields{
			"labels":      g.waypointFor(),
			"annotations": g.some(3, Fields{"ambient.istio.io/waypoint-inbound-binding": g.of("PROXY/15088", "PROXY", "NONE/15008", "other")}),
			"spec":        Fields{"gatewayClassName": "custom", "listeners": []any{Fields{"name": "l", "port": 15008, "protocol": "HBONE", "allowedRoutes": Fields{"namespaces": from}}}},
			"status":      g.gatewayStatus(),
		})
	}
	for i := range 2 + g.IntN(5) {
		status := Fields{"phase": g.of("Running", "Running", "Pending", "Failed"), "podIP": g.ip(), "conditions": []any{Fields{"type": "Ready", "status": g.of("True", "False")}}}
		status = with(status, g.extra(2, Fields{"hostIP": g.of("192.0.2.1", "192.0.2.2"), "podIP": "10.8.0.1"}))
		g.add("Pod", fmt.Sprint(ns, "/p", i), Fields{"labels": g.workloadLabels(), "annotations": g.annotations(), "status": status, "spec": Fields{
			"nodeName": g.of("n0", "n1", "n2", "unknown"), "serviceAccountName": g.of("default", "robot"),
			"containers": []any{Fields{"ports": []any{Fields{"name": g.of("web", "http", "other"), "containerPort": 8000 + g.IntN(3)}}}},
		}})
	}
	for i := range g.IntN(4) {
		g.service(ns, fmt.Sprint("s", i))
	}
	for i := range g.IntN(3) {
		g.add("WorkloadEntry", fmt.Sprint(ns, "/vm", i), Fields{"labels": g.some(3, g.selector()), "annotations": g.annotations(), "spec": g.endpoint()})
	}
	if g.oneIn(2) {
		g.serviceEntry(ns+"/entry", ns+".example.com", false)
	}
	for i := range g.IntN(3) {
		g.policy(fmt.Sprint(ns, "/policy", i))
	}
	g.peerAuthentications(ns, meshMode)
}

func (g *generator) service(ns, name string) {
	ports := []any{with(Fields{"name": "http", "port": 80, "targetPort": 8080}, g.extra(4, Fields{"nodePort": 30080})), Fields{"name": g.of("grpc-x", "db", "tls"), "port": 3306, "targetPort": "web"}}
	spec := with(Fields{"ports": ports[:1+g.IntN(2)]}, g.some(4, Fields{
		"clusterIP": "None", "publishNotReadyAddresses": true, "internalTrafficPolicy": "Local", "trafficDistribution": "PreferClose",
	}))
	if !g.oneIn(4) {
		spec["selector"] = g.selector()
	}
	g.add("Service", ns+"/"+name, Fields{"labels": g.useWaypoint(), "annotations": g.annotations(), "spec": spec})
	if g.oneIn(2) {
		const managedBy = "endpointslice.kubernetes.io/managed-by"
		pod := g.of("p0", "p1")
		g.add("EndpointSlice", ns+"/"+name, Fields{
			"labels":      with(Fields{"kubernetes.io/service-name": g.of(name, "s0"), managedBy: "endpointslice-controller.k8s.io"}, g.extra(2, Fields{managedBy: "hand"})),
			"addressType": "IPv4",
			"ports":       []any{Fields{"name": g.of("http", "db"), "port": 9090, "protocol": "TCP"}},
			"endpoints": []any{
				Fields{"addresses": []any{g.ip()}, "conditions": Fields{"ready": g.oneIn(2)}},
				with(Fields{"addresses": []any{g.ip()}, "targetRef": Fields{"kind": "Pod", "namespace": g.of(ns, "a"), "name": pod, "uid": g.of(pod, pod, "stale")}},
					g.extra(2, Fields{"addresses": []any{"10.8.0.1"}, "hints": Fields{"forZones": []any{Fields{"name": g.of("z1", "z2")}}}})),
			},
		})
	}
}

func (g *generator) endpoint() Fields {
	return with(Fields{"address": g.ip(), "labels": g.workloadLabels()}, g.some(3, Fields{
		"network": "west", "weight": 3, "locality": g.of("r", "r/z1/s"), "serviceAccount": "robot", "ports": Fields{g.of("http", "web"): 7070},
	}))
}

func (g *generator) serviceEntry(name, host string, newer bool) {
	spec := Fields{
		"hosts":      []any{host, "also." + host}[:1+g.IntN(2)],
		"resolution": g.of("STATIC", "DNS", "NONE"),
		"ports":      []any{with(Fields{"name": g.of("http", "web"), "number": 80, "protocol": g.of("HTTP", "TCP", "TLS")}, g.some(2, Fields{"targetPort": 81}))},
	}
	if g.oneIn(2) {
		spec["addresses"] = []any{g.ip()}
	}
	if spec["resolution"] != "NONE" && g.oneIn(2) {
		spec["endpoints"] = []any{g.endpoint()}
	} else if g.oneIn(2) {
		spec["workloadSelector"] = Fields{"labels": g.selector()}
	}
	spec = with(spec, g.extra(2, Fields{"exportTo": []any{g.of(".", "a", "b", "*", "~")}}))
	g.add("ServiceEntry", name, Fields{"newer": newer, "labels": with(g.useWaypoint(), g.selector()), "annotations": g.annotations(), "spec": spec})
}

func (g *generator) policy(name string) {
	patterns := func() []any { return []any{g.of("*", "a", "a*", "*a"), "b"}[:1+g.IntN(2)] }
	blocks := []any{g.of("10.0.0.0/8", "10.1.2.3", "fd00::/8")}
	var rules []any
	for range g.IntN(3) {
		source := with(Fields{g.of("principals", "notNamespaces"): patterns()}, g.some(4, Fields{"ipBlocks": blocks, "notIpBlocks": blocks, "requestPrincipals": patterns()}))
		rules = append(rules, g.some(2, Fields{
			"from": []any{Fields{"source": source}, Fields{"source": Fields{g.of("serviceAccounts", "notServiceAccounts"): []any{g.of("robot", "b/robot")}}}}[:1+g.IntN(2)],
			"to":   []any{Fields{"operation": with(Fields{g.of("ports", "notPorts"): []any{"80"}}, g.some(4, Fields{"methods": []any{"GET"}}))}},
			"when": []any{Fields{"key": g.of("source.ip", "destination.ip"), g.of("values", "notValues"): blocks}},
		}))
	}
	spec := with(Fields{"action": g.of("ALLOW", "ALLOW", "DENY", "AUDIT"), "rules": rules}, g.some(2, Fields{"selector": Fields{"matchLabels": g.selector()}}))
	g.add("AuthorizationPolicy", name, Fields{"labels": g.some(8, Fields{"istio.io/rev": "other"}), "spec": spec})
}

func (g *generator) peerAuthentications(ns, meshMode string) {
	namespaceMode := g.of("", "STRICT", "PERMISSIVE", "DISABLE")
	if namespaceMode != "" {
		g.add("PeerAuthentication", ns+"/wide", Fields{"spec": Fields{"mtls": Fields{"mode": namespaceMode}}})
	}
	for _, app := range []string{"x", "z"} {
		mode := g.of("UNSET", "STRICT", "PERMISSIVE")
		spec := Fields{"selector": Fields{"matchLabels": Fields{"app": app}}, "mtls": Fields{"mode": mode}}
		if istiodDiffers := meshMode == "STRICT" && namespaceMode == "" && mode == "PERMISSIVE"; !istiodDiffers && !g.oneIn(3) {
			spec["portLevelMtls"] = Fields{"80": Fields{"mode": g.of("STRICT", "PERMISSIVE")}, "81": Fields{"mode": g.of("STRICT", "PERMISSIVE", "UNSET")}}
		}
		if g.oneIn(2) {
			g.add("PeerAuthentication", ns+"/"+app, Fields{"spec": spec})
		}
	}
}

func with(base Fields, more ...Fields) Fields {
	for _, fields := range more {
		maps.Copy(base, fields)
	}
	return base
}
