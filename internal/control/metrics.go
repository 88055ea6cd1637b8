package control

import (
	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"

	"github.com/ambientd/ambientd/internal/kube"
)

type metrics struct {
	events      *prometheus.CounterVec
	translated  prometheus.Counter
	flushTime   prometheus.Histogram
	problems    prometheus.Gauge
	leader      prometheus.Gauge
	writeErrors *prometheus.CounterVec
}

func newMetrics(registerer prometheus.Registerer, c *kube.Client) *metrics {
	with := promauto.With(prometheus.WrapRegistererWithPrefix("ambientd_control_", registerer))
	with.NewGaugeFunc(prometheus.GaugeOpts{Name: "broken_manifests", Help: "Faults in the manifest directory now."},
		func() float64 { return float64(len(c.Problems())) })
	return &metrics{
		events:     with.NewCounterVec(prometheus.CounterOpts{Name: "object_changes_total", Help: "Changes seen to Kubernetes objects."}, []string{"kind"}),
		translated: with.NewCounter(prometheus.CounterOpts{Name: "resources_translated_total", Help: "xDS resources worked out anew, changed or not."}),
		flushTime: with.NewHistogram(prometheus.HistogramOpts{
			Name: "translation_seconds", Help: "Time to translate one batch of changes and hand it to the xDS server.",
			Buckets: prometheus.ExponentialBuckets(1e-5, 4, 11),
		}),
		problems:    with.NewGauge(prometheus.GaugeOpts{Name: "objects_with_problems", Help: "Objects that do not have the effect that they ask for."}),
		leader:      with.NewGauge(prometheus.GaugeOpts{Name: "leader", Help: "1 while this replica does the writing."}),
		writeErrors: with.NewCounterVec(prometheus.CounterOpts{Name: "write_errors_total", Help: "Failed writes to the API server."}, []string{"what"}),
	}
}
