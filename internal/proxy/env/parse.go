package env

import (
	"cmp"
	"errors"
	"math"
	"net/netip"
	"path/filepath"
	"runtime"
	"strconv"
	"strings"
	"time"

	"github.com/ambientd/ambientd/internal/mesh"
	"github.com/ambientd/ambientd/internal/proxy/flows"
	"github.com/ambientd/ambientd/internal/proxy/telemetry"
)

const (
	maxWorkers = 4096
	// The kernel's limits for TCP_KEEPIDLE and TCP_KEEPINTVL, and for TCP_KEEPCNT.
	maxKeepalive        = 32767 * time.Second
	maxKeepaliveRetries = 127
)

// Parse reads variables in the form of os.Environ. The error names every bad one.
func Parse(environ []string) (*Config, error) {
	return newReader(environ).config()
}

func (r *reader) config() (*Config, error) {
	file := r.proxyConfig()
	c := &Config{
		Dedicated:     r.choice("PROXY_MODE", "shared", "dedicated") == "dedicated",
		Self:          Workload{r.vars["POD_NAMESPACE"], r.vars["POD_NAME"], r.vars["SERVICE_ACCOUNT"]},
		Node:          r.vars["NODE_NAME"],
		InstanceIP:    r.vars["INSTANCE_IP"],
		Network:       r.vars["NETWORK"],
		Cluster:       r.text("ISTIO_META_CLUSTER_ID", r.text("CLUSTER_ID", "Kubernetes")),
		ClusterDomain: strings.ToLower(strings.Trim(r.text("CLUSTER_DOMAIN", "cluster.local"), ".")),
		TrustDomain:   r.text("TRUST_DOMAIN", "cluster.local"),
		AgentSocket:   r.text("INPOD_UDS", "/var/run/ztunnel/ztunnel.sock"),
		Proxy:         r.flag("ENABLE_PROXY", true),
		Workers:       r.workers(file.Concurrency),
		DrainTime:     r.drainTime(),
		WorkloadWait:  r.duration("WORKLOAD_WAIT_TIMEOUT", time.Minute, 0),
		AdminPort:     cmp.Or(file.AdminPort, 15000),
		MetricsPort:   cmp.Or(file.StatsPort, 15020),
		HealthPort:    15021,
		Decisions: mesh.Options{
			RefuseUnknown:      r.choice("OUTBOUND_TRAFFIC_POLICY", "ALLOW_ANY", "REGISTRY_ONLY") == "REGISTRY_ONLY",
			SOCKS5:             r.flag("UNSTABLE_ENABLE_SOCKS5", false),
			AppTunnelFromPodIP: !r.flag("LOCALHOST_APP_TUNNEL", true),
		},
		Tunnels: r.tunnels(),
		Limits:  r.limits(),
		DNS:     r.dns(),
		Certificates: Certificates{
			TTL:       r.duration("SECRET_TTL", 24*time.Hour, time.Second),
			CRLPath:   r.vars["CRL_PATH"],
			Dir:       r.vars["CERT_DIR"],
			SDSSocket: r.vars["SDS_SOCKET"],
			OutputDir: r.vars["OUTPUT_CERTS"],
		},
		Log: telemetry.LogOptions{
			JSON:   r.choice("LOG_FORMAT", "plain", "json") == "json",
			Filter: parsed(r, "RUST_LOG", "info", func(text string) (string, error) { return text, telemetry.CheckFilter(text) }),
		},
		Traffic: telemetry.TrafficOptions{
			AccessFilter: parsed(r, "ACCESS_LOG_FILTER", telemetry.AccessFilter{}, telemetry.ParseAccessFilter),
			Retention:    r.duration("METRICS_RETENTION", telemetry.DefaultRetention, time.Second),
			MaxSeries:    r.number("METRICS_MAX_SERIES", telemetry.DefaultMaxSeries, 1, math.MaxInt32),
		},
		Flows:              flows.Options{Limit: r.number("MAX_FLOWS", 100_000, 0, math.MaxInt32), Retention: r.duration("FLOW_RETENTION", 24*time.Hour, time.Second)},
		LogPolicyDecisions: r.flag("AUTHZ_POLICY_INFO_LOGGING", false),
		Warnings:           r.unsupported(),
	}
	c.Sockets = r.sockets(c.Dedicated)
	if r.flag("HANDOVER_ENABLED", true) {
		c.HandoverSocket = r.text("HANDOVER_SOCKET", filepath.Join(filepath.Dir(c.AgentSocket), "handover.sock"))
	}
	r.controlPlane(c, file.DiscoveryAddress)
	if c.Dedicated {
		parts := strings.Split(r.vars["PROXY_WORKLOAD_INFO"], "/")
		if len(parts) == 3 && parts[0] != "" && parts[1] != "" && parts[2] != "" {
			c.Workload = Workload{parts[0], parts[1], parts[2]}
		} else {
			r.fail("PROXY_WORKLOAD_INFO", "dedicated mode needs namespace/name/service-account")
		}
	}
	if _, err := netip.ParseAddr(c.InstanceIP); err != nil && c.InstanceIP != "" {
		r.fail("INSTANCE_IP", "want an IP address")
	}
	if !c.Proxy && !c.DNS.Enabled {
		r.fail("ENABLE_PROXY", "DNS capture is off too, so there is nothing to serve")
	}
	if err := errors.Join(r.faults...); err != nil {
		return nil, err
	}
	return c, nil
}

func (r *reader) sockets(dedicated bool) Sockets {
	mark := 1337
	if dedicated {
		mark = 0
	}
	s := Sockets{
		IPv6:           r.flag("IPV6_ENABLED", true),
		ReusePort:      r.flag("INPOD_PORT_REUSE", true),
		Mark:           r.number("PACKET_MARK", mark, 0, math.MaxInt32),
		OriginalSource: IfPossible,
		Keepalive:      r.flag("KEEPALIVE_ENABLED", true),
		// Conntrack forgets a half-closed connection after 60 seconds of silence,
		// and one that nftables has captured cannot go on without its entry.
		KeepaliveTime:     min(r.duration("KEEPALIVE_TIME", 45*time.Second, time.Second), maxKeepalive),
		KeepaliveInterval: min(r.duration("KEEPALIVE_INTERVAL", 180*time.Second, time.Second), maxKeepalive),
		KeepaliveRetries:  r.number("KEEPALIVE_RETRIES", 9, 1, maxKeepaliveRetries),
	}
	if r.vars["ENABLE_ORIG_SRC"] != "" {
		s.OriginalSource = Requirement(strconv.FormatBool(r.flag("ENABLE_ORIG_SRC", true)))
	}
	if r.flag("USER_TIMEOUT_ENABLED", false) {
		s.UserTimeout = s.KeepaliveTime + time.Duration(s.KeepaliveRetries)*s.KeepaliveInterval
	}
	return s
}

func (r *reader) tunnels() Tunnels {
	// The ranges are HTTP/2's. A window cannot start below its default.
	return Tunnels{
		MaxStreams:       r.number("POOL_MAX_STREAMS_PER_CONNECTION", 100, 1, math.MaxUint16),
		IdleTimeout:      r.duration("POOL_UNUSED_RELEASE_TIMEOUT", 5*time.Minute, time.Millisecond),
		MaxAge:           r.duration("POOL_MAX_AGE", time.Minute, time.Millisecond),
		StreamWindow:     r.number("HTTP2_STREAM_WINDOW_SIZE", 4<<20, 1<<16-1, math.MaxInt32),
		ConnectionWindow: r.number("HTTP2_CONNECTION_WINDOW_SIZE", 16<<20, 1<<16-1, math.MaxInt32),
		FrameSize:        r.number("HTTP2_FRAME_SIZE", 1<<20, 1<<14, 1<<24-1),
		PostQuantum:      r.vars["COMPLIANCE_POLICY"] == "pqc",
		Baggage:          r.flag("ENABLE_RESPONSE_BAGGAGE", true),
	}
}

func (r *reader) dns() DNS {
	listen := parsed(r, "ISTIO_META_DNS_PROXY_ADDR", netip.AddrPortFrom(netip.Addr{}, 15053), func(text string) (netip.AddrPort, error) {
		if digits, ok := strings.CutPrefix(text, "localhost:"); ok {
			if port, err := strconv.ParseUint(digits, 10, 16); err == nil && port != 0 {
				return netip.AddrPortFrom(netip.Addr{}, uint16(port)), nil
			}
		} else if address, err := netip.ParseAddrPort(text); err == nil && address.Port() != 0 {
			return address, nil
		}
		return netip.AddrPort{}, errors.New("want localhost:PORT or IP:PORT")
	})
	return DNS{
		Enabled: strings.EqualFold(r.text("ISTIO_META_DNS_CAPTURE", "true"), "true"),
		Address: listen.Addr(), Port: listen.Port(),
		PreferredNamespace: r.vars["PREFERED_SERVICE_NAMESPACE"], //nolint:misspell // ztunnel's spelling
	}
}

func (r *reader) drainTime() time.Duration {
	seconds := 5
	switch grace := r.number("TERMINATION_GRACE_PERIOD_SECONDS", -1, 0, math.MaxInt32); {
	case grace > 10:
		seconds = grace - 5
	case grace >= 0:
		seconds = max(grace-1, 1)
	}
	return r.duration("CONNECTION_TERMINATION_DEADLINE", time.Duration(seconds)*time.Second, 0)
}

func (r *reader) workers(concurrency *uint16) int {
	limit, request := r.cores("ZTUNNEL_RESOURCE_CPU_LIMIT"), r.cores("ZTUNNEL_RESOURCE_CPU_REQUEST")
	cores := cmp.Or(limit, r.cores("ZTUNNEL_CPU_LIMIT"), runtime.GOMAXPROCS(0))
	workers := max(cmp.Or(limit, max((cores+3)/4, 2)), request)
	if concurrency != nil {
		workers = cmp.Or(min(int(*concurrency), maxWorkers), cores)
	}
	return parsed(r, "ZTUNNEL_WORKER_THREADS", workers, func(text string) (int, error) {
		if digits, ok := strings.CutSuffix(text, "%"); ok {
			if percent, err := strconv.ParseFloat(digits, 64); err == nil && percent > 0 && percent <= 100 {
				return max(int(math.Ceil(float64(cores)*percent/100)), 1), nil
			}
		} else if count, err := strconv.Atoi(text); err == nil && count >= 0 && count <= maxWorkers {
			return cmp.Or(count, cores), nil
		}
		return 0, errors.New("want a count up to 4096, a percentage of the cores, or 0 for all of them")
	})
}

// unsupported refuses the ztunnel settings that the proxy cannot work without
// honouring, and returns a warning for each that it can.
func (r *reader) unsupported() (warnings []string) {
	for _, name := range []string{"LOCAL_XDS_PATH", "LOCAL_XDS"} {
		if r.vars[name] != "" {
			r.faults = append(r.faults, errors.New(name+" is not supported: serve the files with `ambientd control --manifests`"))
		}
	}
	if r.flag("FAKE_CA", false) {
		r.fail("FAKE_CA", "not supported: set CERT_DIR or CA_ADDRESS")
	}
	if policy := r.vars["COMPLIANCE_POLICY"]; policy != "" && policy != "pqc" {
		warnings = append(warnings, "COMPLIANCE_POLICY is ignored: the only policy is pqc")
	}
	if r.flag("TLS12_ENABLED", false) {
		warnings = append(warnings, "TLS12_ENABLED is ignored: tunnels use TLS 1.3 only")
	}
	if r.flag("XDS_ON_DEMAND", false) {
		warnings = append(warnings, "XDS_ON_DEMAND is ignored: the proxy holds the whole mesh")
	}
	return warnings
}
