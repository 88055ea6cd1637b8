package live

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"net/url"
	"time"

	"sigs.k8s.io/yaml"

	"github.com/ambientd/ambientd/internal/control/ca"
	"github.com/ambientd/ambientd/internal/mesh/dump"
	"github.com/ambientd/ambientd/internal/mesh/flow"
	"github.com/ambientd/ambientd/internal/sys/promtext"
)

// The ports on which the parts answer HTTP, unless their pods say otherwise.
const (
	proxyAdminPort   = 15000
	controlPort      = 15014
	proxyMetricsPort = 15020
	proxyHealthPort  = 15021
	agentPort        = 15024
)

// ports returns where an instance serves its metrics and its other pages.
func (in Instance) ports() (metrics, pages int) {
	if in.Part == Proxy {
		var config struct{ StatsPort, ProxyAdminPort int }
		_ = yaml.Unmarshal([]byte(in.variable("PROXY_CONFIG")), &config) // A proxy does not start with a bad one.
		return cmp.Or(config.StatsPort, proxyMetricsPort), cmp.Or(config.ProxyAdminPort, proxyAdminPort)
	}
	for _, port := range in.container().Ports {
		// The first name is our chart's, and the second istio-cni's.
		if port.Name == "http" || port.Name == "metrics" {
			return int(port.ContainerPort), int(port.ContainerPort)
		}
	}
	if in.Part == Agent && !in.Istio {
		// It declares no port, so that two can share a node.
		if probe := in.container().ReadinessProbe; probe != nil && probe.HTTPGet != nil {
			return probe.HTTPGet.Port.IntValue(), probe.HTTPGet.Port.IntValue()
		}
		return agentPort, agentPort
	}
	return controlPort, controlPort
}

func (m *Mesh) get(ctx context.Context, in Instance, port int, path string) ([]byte, error) {
	return call(ctx, in, 0, func(ctx context.Context) ([]byte, error) { return m.Access.Get(ctx, in, port, path) })
}

func getJSON[T any](ctx context.Context, m *Mesh, in Instance, path string) (T, error) {
	var value, none T
	_, port := in.ports()
	page, err := m.get(ctx, in, port, path)
	if err != nil {
		return none, err
	}
	if err := json.Unmarshal(page, &value); err != nil {
		return none, fmt.Errorf("reading %s of %s: %w", path, in, err)
	}
	return value, nil
}

// MetricsPage returns an instance's metrics as it wrote them.
func (m *Mesh) MetricsPage(ctx context.Context, in Instance) ([]byte, error) {
	port, _ := in.ports()
	return m.get(ctx, in, port, "/metrics")
}

// Metrics returns an instance's metrics.
func (m *Mesh) Metrics(ctx context.Context, in Instance) (promtext.Metrics, error) {
	page, err := m.MetricsPage(ctx, in)
	return promtext.Parse(string(page)), err
}

// ConfigDump returns what a proxy, ours or ztunnel, holds.
func (m *Mesh) ConfigDump(ctx context.Context, proxy Instance) (dump.Dump, error) {
	return getJSON[dump.Dump](ctx, m, proxy, "/config_dump")
}

// CAStatus returns what a replica of our control says of its CA.
func (m *Mesh) CAStatus(ctx context.Context, control Instance) (ca.Status, error) {
	return getJSON[ca.Status](ctx, m, control, "/debug/ca")
}

// Subscriber is a proxy as a replica of control sees it. A Refusal is the reason of its last NACK.
type Subscriber struct {
	ID, Node            string
	Addresses, Policies struct{ Refusal string }
}

// Subscribers lists the proxies that are connected to one replica of control.
// For istiod the error is ErrIstio.
func (m *Mesh) Subscribers(ctx context.Context, control Instance) ([]Subscriber, error) {
	if control.Istio {
		return nil, ErrIstio
	}
	return getJSON[[]Subscriber](ctx, m, control, "/debug/proxies")
}

// Flows returns a proxy's flows that have an end in a namespace and were open within a time. "" and 0 ask for all.
// For a proxy that has no such page, as ztunnel, the error is errors.ErrUnsupported.
func (m *Mesh) Flows(ctx context.Context, proxy Instance, namespace string, within time.Duration) (flow.Table, error) {
	return getJSON[flow.Table](ctx, m, proxy, "/flows?"+url.Values{"namespace": {namespace}, "within": {within.String()}}.Encode())
}
