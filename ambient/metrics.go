package ambient

import (
	"strconv"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"

	"github.com/ambientd/ambientd/ambient/status"
)

// metrics has no label that a user's text can reach, so the series are few and fixed.
type metrics struct {
	enrollments   *prometheus.CounterVec
	unenrollments prometheus.Counter
	failures      *prometheus.CounterVec
	repairs       *prometheus.CounterVec
	resets        prometheus.Counter
	cniDuration   *prometheus.HistogramVec

	// These carry istio-cni's names, for the dashboards and alerts that exist.
	events, pluginRequests, istioRepairs *prometheus.CounterVec
}

func newMetrics(args *AmbientArgs, pods *podTable, dataplane *MeshDataplane) *metrics {
	auto := promauto.With(args.Metrics)
	counter := func(name, help string, labels ...string) *prometheus.CounterVec {
		return auto.NewCounterVec(prometheus.CounterOpts{Name: name, Help: help}, labels)
	}
	gauge := func(name, help string, labels prometheus.Labels, value func() int) {
		auto.NewGaugeFunc(prometheus.GaugeOpts{Name: name, Help: help, ConstLabels: labels}, func() float64 { return float64(value()) })
	}

	for _, state := range status.States() {
		gauge("ambientd_agent_pods", "Pods on the node, by state.", prometheus.Labels{"state": string(state)}, func() (n int) {
			for _, p := range pods.all() {
				if p.last().state == state {
					n++
				}
			}
			return n
		})
	}
	gauge("ambientd_agent_plaintext_connections", "Open connections that predate their pod's enrolment.", nil, func() (n int) {
		for _, p := range pods.all() {
			n += p.last().plaintext
		}
		return n
	})
	gauge("ambientd_agent_info", "The backend and repair mode in use.",
		prometheus.Labels{"backend": string(dataplane.Backend()), "repair_mode": string(args.RepairMode)}, func() int { return 1 })
	gauge("ztunnel_connected", "Proxies connected over ZDS.", nil, dataplane.Proxies)

	return &metrics{
		enrollments:   counter("ambientd_agent_enrollments_total", "Sandboxes captured, at CNI ADD or while running.", "trigger"),
		unenrollments: counter("ambientd_agent_unenrollments_total", "Running pods taken out of the mesh.").WithLabelValues(),
		failures:      counter("ambientd_agent_failures_total", "Attempts that failed, by reason.", "reason"),
		repairs:       counter("ambientd_agent_repairs_total", "Attempts to deal with drift.", "mode", "cause", "result"),
		resets:        counter("ambientd_agent_connections_reset_total", "Connections reset for predating enrolment.").WithLabelValues(),
		cniDuration: auto.NewHistogramVec(prometheus.HistogramOpts{
			Name:    "ambientd_agent_cni_duration_seconds",
			Help:    "Time taken to answer the CNI plugin.",
			Buckets: []float64{.001, .0025, .005, .01, .025, .05, .1, .5, 2.5, 10},
		}, []string{"command", "code"}),
		events:         counter("nodeagent_reconcile_events_total", "Pod events from the watch.", "type"),
		pluginRequests: counter("istio_cni_plugin_requests_total", "Answers to CNI ADD: 200 for success, else 500.", "response_code"),
		istioRepairs:   counter("istio_cni_repair_pods_repaired_total", "Attempts to deal with a pod's drift.", "type", "result"),
	}
}

func (m *metrics) countEnrollment(atAdd bool) {
	trigger := "running"
	if atAdd {
		trigger = "cni"
	}
	m.enrollments.WithLabelValues(trigger).Inc()
}

func (m *metrics) countRepair(mode RepairMode, cause cause, err error) {
	result := "success"
	if err != nil {
		result = "fail"
	}
	m.repairs.WithLabelValues(string(mode), string(cause), result).Inc()
	if cause != causeHost {
		m.istioRepairs.WithLabelValues(string(mode), result).Inc()
	}
}

func (m *metrics) observeCNI(command string, code uint, took time.Duration) {
	m.cniDuration.WithLabelValues(command, strconv.FormatUint(uint64(code), 10)).Observe(took.Seconds())
	if command == "ADD" {
		response := "200"
		if code != 0 {
			response = "500"
		}
		m.pluginRequests.WithLabelValues(response).Inc()
	}
}
