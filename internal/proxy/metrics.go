package proxy

import (
	"log/slog"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/client_golang/prometheus/promauto"
	"golang.org/x/time/rate"

	"github.com/ambientd/ambientd/internal/datapath/tunnel"
)

// limitLogInterval is the least time between two warnings about one limit.
const limitLogInterval = 10 * time.Second

type limitCounter struct {
	prometheus.Counter
	warn rate.Sometimes
}

// metrics are the proxy's own. Those of traffic are package telemetry's.
type metrics struct {
	log                      *slog.Logger
	limits                   map[tunnel.Limit]*limitCounter
	podsStarted, podsStopped prometheus.Counter
	retries, moved           prometheus.Counter
	given, adopted           prometheus.Counter
	sayNoIPv6                func()
	noQueue                  sync.Once
}

func newMetrics(p *Proxy) *metrics {
	p.registry.MustRegister(collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}), collectors.NewGoCollector())
	auto := promauto.With(p.registry)
	counter := func(name, help string) prometheus.Counter {
		return auto.NewCounter(prometheus.CounterOpts{Name: name, Help: help})
	}
	gauge := func(name, help string, value func() int) {
		auto.NewGaugeFunc(prometheus.GaugeOpts{Name: name, Help: help}, func() float64 { return float64(value()) })
	}
	m := &metrics{
		log: p.log, limits: map[tunnel.Limit]*limitCounter{},
		podsStarted: counter("workload_manager_proxies_started_total", "Pods that the proxy has begun to serve."),
		podsStopped: counter("workload_manager_proxies_stopped_total", "Pods that the proxy has ceased to serve."),
		retries:     counter("ambientd_proxy_connect_retries_total", "Connections sent to another endpoint after one failed."),
		moved:       counter("ambientd_proxy_tunnel_moves_total", "Tunnels moved between worker threads."),
		given:       counter("ambientd_proxy_handover_given_total", "Connections handed over to another proxy."),
		adopted:     counter("ambientd_proxy_handover_adopted_total", "Connections taken over from the previous proxy."),
		sayNoIPv6:   sync.OnceFunc(func() { p.log.Info("the kernel has no IPv6, so the proxy listens on IPv4 alone") }),
	}
	gauge("workload_manager_active_proxy_count", "Pods that the proxy serves.", func() int { return len(p.agentPods()) })
	gauge("workload_manager_pending_proxy_count", "Pods in which the proxy could not listen yet.", func() int {
		if agent := p.agent.Load(); agent != nil {
			return len(agent.Failed())
		}
		return 0
	})
	gauge("ambientd_proxy_connections", "Open connections and tunnels.", p.connections)
	gauge("ambientd_proxy_flows", "Flows in the table.", p.flows.Len)
	gauge("ambientd_proxy_flows_forgotten", "Flows within the retention that the table had no room for.", func() (n int) {
		for _, c := range p.flows.Coverage() {
			n += int(c.Forgotten)
		}
		return n
	})
	gauge("ambientd_proxy_buffered_bytes", "Bytes that wait for slow applications, in the proxy and in its sockets.", func() int { return int(p.budget.Buffered()) })
	gauge("ambientd_proxy_buffered_bytes_limit", "The most bytes that may wait for all pods together.", func() int { return int(p.budget.MaxBuffered) })
	connected := func(to string, is func() bool) {
		auto.NewGaugeFunc(prometheus.GaugeOpts{
			Name: "ambientd_proxy_connected", Help: "1 while the proxy is connected to that part.", ConstLabels: prometheus.Labels{"to": to},
		}, func() float64 {
			if is() {
				return 1
			}
			return 0
		})
	}
	if !p.config.Dedicated {
		connected("agent", p.agentConnected)
	}
	if p.config.XDS.Address != "" {
		connected("control", func() bool { return p.xds.Connected() })
	}
	reached := auto.NewCounterVec(prometheus.CounterOpts{
		Name: "ambientd_proxy_limit_reached_total", Help: "Times that a limit or a time-out was reached.",
	}, []string{"limit"})
	for _, limit := range []tunnel.Limit{
		limitDescriptors, limitConnections, limitPeer, limitHandshakes, limitHeldSYNs, limitConnectTime, limitWorkloadWait,
		tunnel.LimitStreams, tunnel.LimitHeaderSize, tunnel.LimitBufferedBytes, tunnel.LimitTotalBytes, tunnel.LimitControlFrames,
		tunnel.LimitUnsentFrames, tunnel.LimitHandshakeTime, tunnel.LimitPingTime, tunnel.LimitDeadTime, tunnel.LimitIdleTime,
	} {
		m.limits[limit] = &limitCounter{reached.WithLabelValues(string(limit)), rate.Sometimes{Interval: limitLogInterval}}
	}
	return m
}

func (m *metrics) reached(pod *pod, limit tunnel.Limit) {
	c := m.limits[limit]
	c.Inc()
	if limit != tunnel.LimitIdleTime { // which is routine
		c.warn.Do(func() { m.log.Warn("a limit was reached", "limit", string(limit), "pod", pod.String()) })
	}
}

func (m *metrics) sayNoQueue(err error) {
	m.noQueue.Do(func() {
		m.log.Warn("SYNs cannot be held, so connect() succeeds before the server is reached", "error", err)
	})
}
