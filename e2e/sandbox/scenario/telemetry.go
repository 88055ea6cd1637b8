package scenario

import (
	"encoding/json"
	"errors"
	"io"
	"net"
	"net/http"
	"strings"
	"syscall"

	"github.com/ambientd/ambientd/internal/sandbox"
)

const accessLogFilter = "src.workload!=quiet"

// transfer sends 1000 bytes to a greeting server, and reads to the end.
func (r *run) transfer(from, to, greeting string) {
	r.Helper()
	conn := r.open(from, to, greeting)
	_, err := conn.Write(make([]byte, 1000))
	r.must(errors.Join(err, conn.CloseWrite()))
	if n, err := io.Copy(io.Discard, conn); n != 1000 || err != nil {
		r.Fatalf("read %d bytes: %v", n, err)
	}
}

func telemetry() []scenario {
	return []scenario{{
		name: "both ends count and log a connection with Istio's names", namespace: "counted",
		pods:      []pod{client(), server("api", "app: shop, version: v2")},
		manifests: service("api", "clusterIP: ${vip}.1, selector: {name: api}"),
		check: func(r *run) {
			r.transfer("client", "${vip}.1:80", "api")
			for node, reporter := range map[string]string{ClientNode: "source", ServerNode: "destination"} {
				for name, want := range map[string]float64{
					"istio_tcp_connections_opened_total": 1, "istio_tcp_connections_closed_total": 1,
					"istio_tcp_received_bytes_total": 1000, "istio_tcp_sent_bytes_total": 1004,
				} {
					r.awaitMetric(node, name, want, "reporter="+reporter, "connection_security_policy=mutual_tls", "request_protocol=tcp", "response_flags=-",
						"source_workload=client", "source_workload_namespace=${ns}", "source_principal="+identity("client"), "source_zone=a",
						"destination_workload=api", "destination_principal="+identity("api"), "destination_zone=b", "destination_cluster=Kubernetes",
						"destination_app=shop", "destination_version=v2", "destination_canonical_service=shop", "destination_canonical_revision=v2",
						"destination_service=api.${ns}.svc.cluster.local", "destination_service_name=api", "destination_service_namespace=${ns}")
				}
			}
			common := []string{
				"\tinfo\taccess\tconnection complete\t", `src.workload="client" src.namespace="${ns}" src.identity="` + identity("client"),
				`dst.addr=${api}:15008 dst.hbone_addr=${api}:8080 dst.service="api.${ns}.svc.cluster.local" dst.workload="api"`,
			}
			r.awaitLog(ClientNode, append(common, `direction="outbound" bytes_sent=1000 bytes_recv=1004`)...)
			r.awaitLog(ServerNode, append(common, `direction="inbound" bytes_sent=1004 bytes_recv=1000`)...)
		},
	}, {
		name: "the access log can be JSON and filtered, and series expire", namespace: "logged",
		pods: []pod{{name: "loud", node: TunedNode}, {name: "quiet", node: TunedNode}}, later: []pod{server("api", "")},
		check: func(r *run) {
			r.replace(server("api", "").manifest(false))
			r.greet("api")
			r.transfer("quiet", "${api}:8080", "api")
			r.awaitMetric(TunedNode, "istio_tcp_connections_closed_total", 1, "source_workload_namespace=${ns}")
			r.transfer("loud", "${api}:8080", "api")
			r.awaitLog(TunedNode, `"src.namespace":"${ns}"`, `"src.workload":"loud"`, `"bytes_sent":1000`, `"message":"connection complete"`)
			for line := range strings.Lines(r.mesh.Log(r.mesh.Node(TunedNode).Proxy)) {
				if strings.Contains(line, `"src.namespace":"`+r.namespace) && strings.HasSuffix(line, "\n") &&
					(!json.Valid([]byte(line)) || strings.Contains(line, "quiet")) {
					r.Errorf("logged %s", line)
				}
			}
			r.replace("")
			r.awaitMetric(TunedNode, "istio_tcp_connections_closed_total", 0, "source_workload_namespace=${ns}")
		},
	}, {
		name: "the admin port shows connections and is on loopback only", namespace: "admin",
		pods: []pod{client(), server("api", "")},
		check: func(r *run) {
			conn := r.open("client", "${api}:8080", "api")
			r.awaitDump(ClientNode, conn.LocalAddr().String(), true)
			r.awaitDump(ServerNode, identity("api"), true)

			const proxy = "proxy/" + ClientNode
			client := http.Client{Transport: &http.Transport{DialContext: r.mesh.Sandbox.Dialer(proxy).DialContext, DisableKeepAlives: true}}
			response, err := client.Post(sandbox.ProxyAdminURL+"/logging?level=dns=warn", "", nil)
			r.must(err)
			defer response.Body.Close()
			if body, _ := io.ReadAll(response.Body); response.StatusCode != http.StatusOK || !strings.Contains(string(body), "dns=warn") {
				r.Errorf("setting a log level: %s: %s", response.Status, body)
			}
			r.mesh.Get(proxy, "http://127.0.0.1:15021/healthz/ready")
			if !r.has(ZtunnelClient) {
				r.mesh.Get(proxy, "http://127.0.0.1:15021/healthz/live")
				r.mesh.Get(proxy, sandbox.ProxyAdminURL+"/debug/pprof/heap")
			}

			route, err := r.mesh.Sandbox.Dial(r.Context(), proxy, "udp", sandbox.DNSAddr)
			r.must(err)
			defer route.Close()
			own := "http://" + route.LocalAddr().(*net.UDPAddr).IP.String()
			r.mesh.Get("node/"+ClientNode, own+":15020/stats/prometheus")
			if _, err := r.mesh.Sandbox.Get(r.Context(), "node/"+ClientNode, own+":15000/config_dump"); !errors.Is(err, syscall.ECONNREFUSED) {
				r.Errorf("the admin port from the node: %v", err)
			}
		},
	}}
}
