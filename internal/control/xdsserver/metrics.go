package xdsserver

import (
	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
)

type metrics struct {
	responses, resources, nacks, refused prometheus.Counter
}

func newMetrics(s *Server, registerer prometheus.Registerer) metrics {
	factory := promauto.With(registerer)
	gauge := func(name, help string, read func() int) {
		factory.NewGaugeFunc(prometheus.GaugeOpts{Name: name, Help: help}, func() float64 { return float64(read()) })
	}
	counter := func(name, help string) prometheus.Counter {
		return factory.NewCounter(prometheus.CounterOpts{Name: name, Help: help})
	}
	gauge("ambientd_xds_proxies", "Connected proxies.", func() int {
		s.mu.RLock()
		defer s.mu.RUnlock()
		return len(s.streams)
	})
	gauge("ambientd_xds_proxies_lagging", "Connected proxies that have not answered the latest change.", s.lagging)
	return metrics{
		responses: counter("ambientd_xds_responses_total", "Responses sent."),
		resources: counter("ambientd_xds_resources_sent_total", "Resources and removals sent."),
		nacks:     counter("ambientd_xds_nacks_total", "Responses in which a proxy refused a resource."),
		refused:   counter("ambientd_xds_refused_streams_total", "Streams refused for their credentials or their node."),
	}
}
