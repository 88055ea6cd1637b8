package env

import "regexp"

// A Variable is one setting, as the reference lists it. Default and Meaning are Markdown.
type Variable struct{ Name, Default, Meaning string }

// A Group is the variables of one subject.
type Group struct {
	Title     string
	Variables []Variable
}

// Describe lists every variable, with the default that Parse gives it.
func Describe() []Group {
	r := newReader(nil)
	_, _ = r.config() // only the fallbacks matter, and an empty environment has no fault
	zeroUnits := regexp.MustCompile(`([hm])(0m)?0s$`)
	groups := descriptions()
	for _, group := range groups {
		for i, v := range group.Variables {
			if fallback := r.defaults[v.Name]; v.Default == "" && fallback != "" {
				group.Variables[i].Default = "`" + zeroUnits.ReplaceAllString(fallback, "$1") + "`"
			}
		}
	}
	return groups
}

// descriptions gives a Default only where the parser has no fallback to show.
func descriptions() []Group {
	return []Group{
		{"Mode and place", []Variable{
			{"PROXY_MODE", "", "`shared` serves the pods that the agent sends. `dedicated` serves one workload in the proxy's own network namespace"},
			{"PROXY_WORKLOAD_INFO", "", "That workload, as `namespace/name/service-account`"},
			{"INPOD_UDS", "", "The agent's socket"},
			{"NODE_NAME", "", "The proxy's node, from the downward API"},
			{"POD_NAME", "", "The proxy's own pod"},
			{"POD_NAMESPACE", "", "Its namespace"},
			{"SERVICE_ACCOUNT", "", "Its account"},
			{"INSTANCE_IP", "", "Its address"},
			{"NETWORK", "", "The node's network, in a mesh of several"},
			{"CLUSTER_ID", "", "The cluster's name"},
			{"ISTIO_META_CLUSTER_ID", "`CLUSTER_ID`", "The same, and wins over it"},
			{"CLUSTER_DOMAIN", "", "The DNS domain of services"},
			{"TRUST_DOMAIN", "", "Shown in the config dump. Identities come from each workload's record"},
			{"ZTUNNEL_WORKER_THREADS", "a quarter of the cores, and at least 2", "Event loops: a count, a percentage of the cores, or 0 for all"},
			{"ZTUNNEL_RESOURCE_CPU_LIMIT", "none", "The pod's CPU limit. If set, it is the number of cores and the default number of loops"},
			{"ZTUNNEL_RESOURCE_CPU_REQUEST", "none", "The pod's CPU request. The default number of loops is never less"},
			{"ZTUNNEL_CPU_LIMIT", "the machine's", "The number of cores"},
			{"HANDOVER_ENABLED", "", "[Passes open connections](operate.md#the-handover) to the proxy's successor"},
			{"HANDOVER_SOCKET", "`handover.sock` beside `INPOD_UDS`", "Where the proxies of a node meet"},
			{"CONNECTION_TERMINATION_DEADLINE", "", "How long connections may drain at exit"},
			{"TERMINATION_GRACE_PERIOD_SECONDS", "none", "If set, that deadline's default is this less 5 seconds, or less 1 for a period of up to 10"},
			{"PROXY_CONFIG", "", "YAML with `discoveryAddress`, `proxyAdminPort`, `statsPort`, `concurrency` and `proxyMetadata`"},
		}},
		{"Traffic", []Variable{
			{"ENABLE_PROXY", "", "`false` serves only DNS"},
			{"OUTBOUND_TRAFFIC_POLICY", "", "`REGISTRY_ONLY` refuses a destination that is no known service or workload"},
			{"IPV6_ENABLED", "", "`false` listens on IPv4 alone and answers no AAAA records"},
			{"ENABLE_ORIG_SRC", "if possible", "Whether applications see their client's address. `true` makes it an error if they cannot"},
			{"LOCALHOST_APP_TUNNEL", "", "`false` sends PROXY protocol connections to the pod's address"},
			{"UNSTABLE_ENABLE_SOCKS5", "", "Also takes outbound connections by SOCKS5 on `127.0.0.1:15080`"},
			{"PACKET_MARK", "", "The mark that exempts the proxy's sockets from capture. In dedicated mode the default is none"},
			{"INPOD_PORT_REUSE", "", "Lets an old and a new proxy listen at once"},
			{"KEEPALIVE_ENABLED", "", "TCP keepalive"},
			{"KEEPALIVE_TIME", "", "Silence before the first probe. Under istio-cni, 60 s or more lets conntrack forget a silent half-closed connection, which then hangs"},
			{"KEEPALIVE_INTERVAL", "", "Time between probes"},
			{"KEEPALIVE_RETRIES", "", "Probes before giving up"},
			{"USER_TIMEOUT_ENABLED", "", "Sets `TCP_USER_TIMEOUT` to the keepalive's total time"},
			{"POOL_MAX_STREAMS_PER_CONNECTION", "", "Connections in one outbound tunnel"},
			{"POOL_UNUSED_RELEASE_TIMEOUT", "", "How long an unused outbound tunnel is kept"},
			{"POOL_MAX_AGE", "", "How long an outbound tunnel takes new connections. The CNI then [judges](security.md#networkpolicy) the next"},
			{"HTTP2_STREAM_WINDOW_SIZE", "", "A stream's largest receive window, in bytes"},
			{"HTTP2_CONNECTION_WINDOW_SIZE", "", "A tunnel's receive window, in bytes"},
			{"HTTP2_FRAME_SIZE", "", "The largest frame that a peer may send, in bytes"},
			{"COMPLIANCE_POLICY", "", "`pqc` allows only the X25519MLKEM768 key exchange"},
			{"ISTIO_META_DNS_CAPTURE", "", "Any other value turns the DNS proxy off"},
			{"ISTIO_META_DNS_PROXY_ADDR", "`localhost:15053`", "Where it listens in each pod"},
			{"PREFERED_SERVICE_NAMESPACE", "", "In DNS, this namespace's service ranks just after the canonical one. The spelling is ztunnel's"}, //nolint:misspell // ztunnel's spelling
		}},
		{"Limits", []Variable{
			{"MAX_DESCRIPTORS", "the hard limit", "Open descriptors, with a reserve of up to 256. Beyond it, new connections are refused (`descriptors`)"},
			{"MAX_CONNECTIONS_PER_POD", "", "Connections and tunnels of one pod. Beyond it, new ones are refused (`pod_connections`)"},
			{"MAX_HANDSHAKES_PER_POD", "", "Inbound handshakes of one pod at once. Further ones are reset (`handshakes`)"},
			{"MAX_HELD_SYNS_PER_POD", "", "[Connects](traffic.md#connecting) of one pod that wait for their server, in each direction. Further ones succeed at once, and are reset if they fail (`held_syns`). 0 holds none"},
			{"MAX_BUFFERED_BYTES_PER_POD", "", "[Bytes that wait](traffic.md#memory) for one pod's slow readers, kernel buffers included. Towards it, windows shrink to a minimum. Beyond it, a stream that its peer resets drops its queue (`buffered_bytes`)"},
			{"MAX_BUFFERED_BYTES", "half of the cgroup's memory limit, and at most a quarter of the machine's memory", "The same for all pods together. Beyond it, the pods that hold the most have stalled connections reset (`total_buffered_bytes`)"},
			{"HTTP2_MAX_STREAMS", "", "Streams of an inbound tunnel. Further ones get `REFUSED_STREAM` (`streams`)"},
			{"HTTP2_MAX_HEADER_BYTES", "", "Size of a header list, and of any frame but DATA. Beyond it, the answer is 431 or the tunnel is closed (`header_size`)"},
			{"HTTP2_CONTROL_FRAME_BURST", "", "[Frames that carry nothing](traffic.md#limits), in a row. Beyond it, the tunnel is closed with `ENHANCE_YOUR_CALM` (`control_frames`)"},
			{"CONNECT_ATTEMPTS", "", "Endpoints that one connection may try before it fails"},
			{"CONNECT_TIMEOUT", "", "Time for a TCP connect. The answer to a CONNECT has 5 s more. Then another endpoint is tried (`connect_timeout`)"},
			{"HANDSHAKE_TIMEOUT", "", "Time for a TLS handshake, and again for the exchange of SETTINGS. Then the connection is closed (`handshake_timeout`)"},
			{"HTTP2_PING_INTERVAL", "", "Silence on a tunnel before a ping"},
			{"HTTP2_PING_TIMEOUT", "", "Further silence before the tunnel takes no new connections (`ping_timeout`)"},
			{"HTTP2_DEAD_TIMEOUT", "", "Silence before its open ones are reset, unless its peer is deleted or unready sooner (`dead_timeout`)"},
			{"HTTP2_IDLE_TIMEOUT", "", "How long an inbound tunnel without streams is kept (`idle_timeout`, as for `POOL_UNUSED_RELEASE_TIMEOUT`)"},
			{"WORKLOAD_WAIT_TIMEOUT", "", "How long a connection is held for its pod's record, certificate and policies. Then it is refused (`workload_wait`)"},
		}},
		{"Control plane", []Variable{
			{"XDS_ADDRESS", "`istiod.istio-system.svc:15012`, or `localhost:15012` outside Kubernetes", "The discovery server. Empty turns discovery off"},
			{"CA_ADDRESS", "the same", "The CA"},
			{"XDS_ROOT_CA", "", "Verifies the discovery server: a file, inline PEM or `SYSTEM`"},
			{"CA_ROOT_CA", "", "The same for the CA"},
			{"ALT_XDS_HOSTNAME", "", "Another name to accept in the discovery server's certificate"},
			{"ALT_CA_HOSTNAME", "", "The same for the CA"},
			{"AUTH_TOKEN", "`" + defaultToken + "`", "A file, or the token itself"},
			{"XDS_HEADER_*", "", "Adds a header, named by the rest, to each discovery call"},
			{"CA_HEADER_*", "", "The same for the CA"},
			{"ISTIO_META_*", "", "Adds text to the xDS node metadata"},
			{"ISTIO_METAJSON_*", "", "Adds JSON to it"},
			{"SECRET_TTL", "", "The certificate lifetime to ask for"},
			{"CRL_PATH", "", "A watched file of [revocation lists](certificates.md#revocation)"},
			{"CERT_DIR", "", "Takes certificates from files instead of the CA"},
			{"SDS_SOCKET", "", "Takes certificates from an SDS server instead of the CA"},
			{"OUTPUT_CERTS", "", "Where a virtual machine keeps its certificate"},
			{"TOKEN_EXCHANGE_URL", "", "[Trades the token](vms.md#token-exchange) for another (RFC 8693) before using it"},
			{"TOKEN_EXCHANGE_ROOT_CA", "the system's roots", "Verifies that endpoint"},
			{"TOKEN_EXCHANGE_AUDIENCE", "`istio-ca`", "The audience of the token wanted"},
			{"TOKEN_EXCHANGE_SCOPE", "", "Its scope"},
			{"TOKEN_EXCHANGE_SUBJECT_TYPE", "a JWT", "The type of the token given"},
		}},
		{"Telemetry", []Variable{
			{"RUST_LOG", "", "The [log filter](telemetry.md#logs)"},
			{"LOG_FORMAT", "", "Or `json`"},
			{"ACCESS_LOG_FILTER", "all", "[Which connections are logged](telemetry.md#access-log)"},
			{"AUTHZ_POLICY_INFO_LOGGING", "", "Logs every policy decision at `info`"},
			{"ENABLE_RESPONSE_BAGGAGE", "", "`false` neither reads a client's baggage nor sends any back"},
			{"METRICS_RETENTION", "", "[How long a series outlives its workload](telemetry.md#expiry)"},
			{"METRICS_MAX_SERIES", "", "Label sets of the traffic metrics"},
			{"MAX_FLOWS", "", "The size of the [table of flows](telemetry.md#flows). 0 records none"},
			{"FLOW_RETENTION", "", "How long a flow outlives its last connection"},
		}},
		{"Not supported", []Variable{
			{"LOCAL_XDS", "", "Stops the start. Serve the files with `ambientd control --manifests`"},
			{"LOCAL_XDS_PATH", "", "The same"},
			{"FAKE_CA", "", "`true` stops the start. Set `CERT_DIR` or `CA_ADDRESS`"},
			{"TLS12_ENABLED", "", "Ignored with a warning: tunnels use TLS 1.3 only"},
			{"XDS_ON_DEMAND", "", "Ignored with a warning: the proxy holds the whole mesh"},
		}},
	}
}
