package scenario

import (
	"cmp"
	"fmt"
	"strings"
)

// pod is enrolled and ready, has a service account of its own name, and greets
// on ports 8080 and 8081, unless a field says otherwise.
type pod struct {
	name, node string
	// labels, annotations and ports are the inside of YAML flow collections.
	labels, annotations, ports string
	// address names another pod, whose address this one takes.
	address, account string

	outside, unready, closed bool
}

func client() pod { return pod{name: "client", node: ClientNode} }

func server(name, labels string) pod { return pod{name: name, node: ServerNode, labels: labels} }

func outsider(name, labels string) pod {
	return pod{name: name, node: ServerNode, labels: labels, outside: true}
}

func (p pod) manifest(ipv6 bool) string {
	labels := "name: " + p.name
	if !p.outside {
		labels += ", istio.io/dataplane-mode: ambient"
	}
	owner, ready := cmp.Or(p.address, p.name), "True"
	if p.unready {
		ready = "False"
	}
	addresses := "{ip: ${" + owner + "}}"
	if ipv6 {
		addresses += ", {ip: '${" + owner + "/6}'}"
	}
	return object("v1", "Pod", fmt.Sprintf("%s, labels: {%s, %s}, annotations: {%s}", p.name, labels, p.labels, p.annotations),
		fmt.Sprintf("spec: {nodeName: %s, serviceAccountName: %s, containers: [{name: app, image: none, ports: [%s]}]}\n", p.node, cmp.Or(p.account, p.name), p.ports)+
			fmt.Sprintf("status: {phase: Running, podIP: ${%s}, podIPs: [%s], conditions: [{type: Ready, status: %q}]}", owner, addresses, ready))
}

// object returns a YAML document. Its metadata starts with the name.
func object(apiVersion, kind, metadata, body string) string {
	return fmt.Sprintf("---\napiVersion: %s\nkind: %s\nmetadata: {namespace: ${ns}, name: %s}\n%s\n", apiVersion, kind, metadata, body)
}

func node(name, zone string) string {
	return fmt.Sprintf("---\napiVersion: v1\nkind: Node\n"+
		"metadata: {name: %s, labels: {topology.kubernetes.io/region: earth, topology.kubernetes.io/zone: %s}}\n", name, zone)
}

// service maps port 80 to 8080, unless spec has ports.
func service(metadata, spec string) string {
	if !strings.Contains(spec, "ports:") {
		spec += ", ports: [{name: tcp, port: 80, targetPort: 8080}]"
	}
	return object("v1", "Service", metadata, "spec: {"+spec+"}")
}

func slice(service, endpoints string) string {
	return object("discovery.k8s.io/v1", "EndpointSlice", service+", labels: {kubernetes.io/service-name: "+service+"}",
		"addressType: IPv4\nports: [{name: tcp, port: 8080, protocol: TCP}]\nendpoints: ["+endpoints+"]")
}

// serviceEntry has the host NAME.${ns}.test, and maps port 80 to 8080.
func serviceEntry(name, spec string) string {
	return object("networking.istio.io/v1", "ServiceEntry", name,
		"spec: {hosts: ["+name+".${ns}.test], ports: [{name: tcp, number: 80, targetPort: 8080, protocol: TCP}], "+spec+"}")
}

func workloadEntry(metadata, spec string) string {
	return object("networking.istio.io/v1", "WorkloadEntry", metadata, "spec: {"+spec+"}")
}

func authorization(metadata, spec string) string {
	return object("security.istio.io/v1", "AuthorizationPolicy", metadata, "spec: {"+spec+"}")
}

func peerAuthentication(name, spec string) string {
	return object("security.istio.io/v1", "PeerAuthentication", name, "spec: {"+spec+"}")
}

func gateway(metadata, spec, address string) string {
	return object("gateway.networking.k8s.io/v1", "Gateway", metadata, "spec: {"+spec+"}\nstatus: {addresses: [{"+address+"}]}")
}

func selecting(pod string) string { return "selector: {matchLabels: {name: " + pod + "}}" }

func from(source string) string { return "rules: [{from: [{source: {" + source + "}}]}]" }

func identity(account string) string { return "spiffe://cluster.local/ns/${ns}/sa/" + account }
