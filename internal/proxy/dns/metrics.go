package dns

import (
	"cmp"
	"strings"
	"sync"

	"github.com/miekg/dns"
	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"

	"github.com/ambientd/ambientd/internal/mesh"
)

var labelNames = [...]string{"request_query_type", "request_protocol", "source_canonical_service", "source_canonical_revision"}

type labels [len(labelNames)]string

type source struct{ app, version string }

type metrics struct {
	requests, upstream, failures *prometheus.CounterVec
	duration                     *prometheus.HistogramVec

	mu sync.Mutex
	// pods counts the attachments that use a source's series, which go with the last.
	pods map[source]int
}

func newMetrics(registerer prometheus.Registerer) *metrics {
	factory := promauto.With(registerer)
	counter := func(name, help string) *prometheus.CounterVec {
		return factory.NewCounterVec(prometheus.CounterOpts{Name: name, Help: help}, labelNames[:])
	}
	return &metrics{
		requests: counter("istio_dns_requests_total", "DNS queries received."),
		upstream: counter("istio_dns_upstream_requests_total", "DNS queries forwarded."),
		failures: counter("istio_dns_upstream_failures_total", "Forwarded DNS queries that got no reply."),
		duration: factory.NewHistogramVec(prometheus.HistogramOpts{
			Name: "istio_dns_upstream_request_duration_seconds", Help: "Time taken by forwarded DNS queries.",
			Buckets: []float64{0.0005, 0.001, 0.01, 0.1, 1, 5},
		}, labelNames[:]),
		pods: map[source]int{},
	}
}

func (m *metrics) count(a *Attachment, w *mesh.Workload, q query) labels {
	from := source{"unknown", "unknown"}
	if w != nil {
		from = source{cmp.Or(w.CanonicalName, from.app), cmp.Or(w.CanonicalRevision, from.version)}
	}
	m.mu.Lock()
	if !a.sources[from] {
		a.sources[from] = true
		m.pods[from]++
	}
	m.mu.Unlock()

	l := labels{"unknown", "udp", from.app, from.version}
	if q.msg != nil {
		l[0] = cmp.Or(strings.ToLower(dns.TypeToString[q.msg.Question[0].Qtype]), l[0])
	}
	if q.tcp {
		l[1] = "tcp"
	}
	m.requests.WithLabelValues(l[:]...).Inc()
	return l
}

func (m *metrics) forget(a *Attachment) {
	m.mu.Lock()
	defer m.mu.Unlock()
	for from := range a.sources {
		m.pods[from]--
		if m.pods[from] > 0 {
			continue
		}
		delete(m.pods, from)
		for _, vec := range []*prometheus.MetricVec{m.requests.MetricVec, m.upstream.MetricVec, m.failures.MetricVec, m.duration.MetricVec} {
			vec.DeletePartialMatch(prometheus.Labels{labelNames[2]: from.app, labelNames[3]: from.version})
		}
	}
}
