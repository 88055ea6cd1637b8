package telemetry

import (
	"bufio"
	"cmp"
	"fmt"
	"io"
	"strconv"
	"strings"

	"github.com/ambientd/ambientd/internal/sys/version"
)

// WriteMetrics writes the metrics in Prometheus's text format.
//
// A traffic series has 27 labels, for which a prometheus.Collector would
// allocate about 10 kB in each scrape. This streams them and allocates nothing
// for each.
func (t *Traffic) WriteMetrics(out io.Writer) error {
	e := exposition{bufio.NewWriterSize(out, 32<<10)}
	all, withheld := []*series(nil), 1
	if !t.withheld.Load() {
		all, withheld = t.list(t.series), 0
	}
	e.header("ambientd_proxy_traffic_withheld", "gauge", "1 while the traffic counters wait for those of the previous proxy.")
	fmt.Fprintf(e, "ambientd_proxy_traffic_withheld %d\n", withheld)
	for _, family := range []struct {
		name, help string
		value      func(*series) uint64
	}{
		{"istio_tcp_connections_opened_total", "TCP connections opened.", func(s *series) uint64 { return s.opened.Load() }},
		{"istio_tcp_received_bytes_total", "Bytes from client to server.", func(s *series) uint64 { return s.request.Load() }},
		{"istio_tcp_sent_bytes_total", "Bytes from server to client.", func(s *series) uint64 { return s.response.Load() }},
	} {
		e.header(family.name, "counter", family.help)
		for _, s := range all {
			e.traffic(family.name, &s.labels, NoFlag, family.value(s))
		}
	}
	e.closes("istio_tcp_connections_closed_total", "TCP connections closed.", all, NoFlag)
	e.closes("istio_tcp_connections_failed_total", "TCP connections that ended in an error.", all, NoFlag+1)

	var open [2]int64
	for _, s := range all {
		open[side(s.labels.Inbound)] += s.users.Load()
	}
	e.header("istio_tcp_sockets_open", "gauge", "TCP connections that are open now.")
	for i, reporter := range reporters {
		fmt.Fprintf(e, "istio_tcp_sockets_open{reporter=%q} %d\n", reporter, open[i])
	}
	e.header("istio_crl_policy_rejections_total", "counter", "Connections refused or closed for a revoked certificate.")
	for i, reporter := range reporters {
		fmt.Fprintf(e, "istio_crl_policy_rejections_total{reporter=%q} %d\n", reporter, t.revoked[i].Load())
	}
	e.header("istio_on_demand_dns_total", "counter", "Connections whose next hop was resolved by DNS.")
	for _, s := range t.list(t.lookups) {
		b := appendPeer(append(e.AvailableBuffer(), "istio_on_demand_dns_total{"...), "source_", &s.labels.Source)
		e.sample(appendLabel(b, "", "hostname", s.labels.Service.Hostname), s.opened.Load())
	}
	e.header("istio_build", "gauge", "The proxy's version.")
	b := appendLabel(append(e.AvailableBuffer(), "istio_build{"...), "", "component", "ztunnel")
	e.sample(appendLabel(b, "", "tag", "ambientd-"+version.String()), 1)
	e.header("ambientd_log_lines_dropped_total", "counter", "Log lines dropped because their reader was too slow.")
	fmt.Fprintf(e, "ambientd_log_lines_dropped_total %d\n", t.logs.sink.Dropped())
	return e.Flush()
}

var reporters = [2]string{"source", "destination"}

// exposition relies on bufio.Writer to keep the first error for Flush.
type exposition struct{ *bufio.Writer }

func (e exposition) header(name, kind, help string) {
	fmt.Fprintf(e, "# HELP %s %s\n# TYPE %s %s\n", name, help, name, kind)
}

func (e exposition) closes(name, help string, all []*series, first Flag) {
	e.header(name, "counter", help)
	for _, s := range all {
		for flag := first; flag < flagCount; flag++ {
			n := s.closed[flag].Load()
			if flag == NoFlag {
				n += s.given.Load()
			}
			if n > 0 {
				e.traffic(name, &s.labels, flag, n)
			}
		}
	}
}

func (e exposition) traffic(name string, l *Labels, flag Flag, value uint64) {
	security := ""
	if l.MutualTLS {
		security = "mutual_tls"
	}
	b := append(append(e.AvailableBuffer(), name...), '{')
	b = appendLabel(b, "", "reporter", reporters[side(l.Inbound)])
	b = appendPeer(b, "source_", &l.Source)
	b = appendLabel(b, "destination_", "service", l.Service.Hostname)
	b = appendLabel(b, "destination_", "service_namespace", l.Service.Namespace)
	b = appendLabel(b, "destination_", "service_name", l.Service.Name)
	b = appendPeer(b, "destination_", &l.Destination)
	b = appendLabel(b, "", "request_protocol", "tcp")
	b = appendLabel(b, "", "response_flags", flag.String())
	b = appendLabel(b, "", "connection_security_policy", security)
	b = appendLabel(b, "source_", "region", l.Source.Region)
	b = appendLabel(b, "source_", "zone", l.Source.Zone)
	b = appendLabel(b, "destination_", "region", l.Destination.Region)
	b = appendLabel(b, "destination_", "zone", l.Destination.Zone)
	e.sample(b, value)
}

// sample ends a line whose last label left a comma.
func (e exposition) sample(b []byte, value uint64) {
	b = strconv.AppendUint(append(b[:len(b)-1], "} "...), value, 10)
	_, _ = e.Write(append(b, '\n'))
}

func appendPeer(b []byte, prefix string, p *Peer) []byte {
	b = appendLabel(b, prefix, "workload", p.Workload)
	b = appendLabel(b, prefix, "canonical_service", p.App)
	b = appendLabel(b, prefix, "canonical_revision", p.Version)
	b = appendLabel(b, prefix, "workload_namespace", p.Namespace)
	b = appendLabel(b, prefix, "principal", p.Principal)
	b = appendLabel(b, prefix, "app", p.App)
	b = appendLabel(b, prefix, "version", p.Version)
	return appendLabel(b, prefix, "cluster", p.Cluster)
}

var labelEscapes = strings.NewReplacer(`\`, `\\`, `"`, `\"`, "\n", `\n`)

func appendLabel(b []byte, prefix, name, value string) []byte {
	b = append(append(append(b, prefix...), name...), '=', '"')
	b = append(b, labelEscapes.Replace(strings.ToValidUTF8(cmp.Or(value, "unknown"), "\uFFFD"))...)
	return append(b, '"', ',')
}
