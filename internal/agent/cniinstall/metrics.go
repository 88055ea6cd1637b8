package cniinstall

import (
	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
)

// The istio_cni_ names and these results are istio-cni's, so that its
// dashboards and alerts go on working.
const (
	resultSuccess       = "SUCCESS"
	resultBinaryFailure = "COPY_BINARIES_FAILURE"
	resultConfigFailure = "CREATE_CNI_CONFIG_FAILURE"
)

type metrics struct {
	installs *prometheus.CounterVec
	undone   prometheus.Counter
}

func newMetrics(registry prometheus.Registerer, ready func() error) metrics {
	with := promauto.With(registry)
	with.NewGaugeFunc(prometheus.GaugeOpts{
		Name: "istio_cni_install_ready",
		Help: "1 while the container runtime will call the CNI plugin for new pods.",
	}, func() float64 {
		if ready() != nil {
			return 0
		}
		return 1
	})
	return metrics{
		installs: with.NewCounterVec(prometheus.CounterOpts{
			Name: "istio_cni_installs_total",
			Help: "Attempts to install the CNI plugin, by result.",
		}, []string{"result"}),
		undone: with.NewCounter(prometheus.CounterOpts{
			Name: "ambientd_cni_reinstalls_total",
			Help: "Times that another program removed or changed the CNI plugin's binary or entry.",
		}),
	}
}
