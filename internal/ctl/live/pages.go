package live

import (
	"context"
	"encoding/json"
	"fmt"
	"time"

	"github.com/ambientd/ambientd/internal/mesh/dump"
	"github.com/ambientd/ambientd/internal/sys/promtext"
)

// The ports on which the parts answer HTTP.
const (
	proxyAdminPort   = 15000
	controlPort      = 15014
	istioAgentPort   = 15014
	proxyMetricsPort = 15020
	proxyHealthPort  = 15021
	agentPort        = 15024
)

func getJSON[T any](ctx context.Context, m *Mesh, in Instance, port int, path string) (value T, err error) {
	page, err := m.Get(ctx, in, port, path)
	if err != nil {
		return value, err
	}
	if err := json.Unmarshal(page, &value); err != nil {
		return value, fmt.Errorf("reading %s of %s: %w", path, in, err)
	}
	return value, nil
}

// MetricsPage returns an instance's metrics as it wrote them.
func (m *Mesh) MetricsPage(ctx context.Context, in Instance) ([]byte, error) {
	port := map[Part]int{Agent: agentPort, Proxy: proxyMetricsPort, Control: controlPort}[in.Part]
	if in.Part == Agent && in.Istio {
		port = istioAgentPort
	}
	return m.Get(ctx, in, port, "/metrics")
}

// Metrics returns an instance's metrics.
func (m *Mesh) Metrics(ctx context.Context, in Instance) (promtext.Metrics, error) {
	page, err := m.MetricsPage(ctx, in)
	return promtext.Parse(string(page)), err
}

// ConfigDump returns what a proxy, ours or ztunnel, holds.
func (m *Mesh) ConfigDump(ctx context.Context, proxy Instance) (*dump.Dump, error) {
	held, err := getJSON[dump.Dump](ctx, m, proxy, proxyAdminPort, "/config_dump")
	if err != nil {
		return nil, err
	}
	return &held, nil
}

// Subscriber is a proxy as a replica of control sees it.
type Subscriber struct {
	ID        string    `json:"id"`
	Node      string    `json:"node,omitempty"`
	Connected time.Time `json:"connected"`
	Addresses Progress  `json:"addresses"`
	Policies  Progress  `json:"policies"`
}

// Progress says how far a subscriber has got with one type of resource.
type Progress struct {
	Synced bool `json:"synced"`
	// Refusal is the reason of its last NACK.
	Refusal string `json:"refusal,omitempty"`
}

// Subscribers lists the proxies that are connected to one replica of control.
// For istiod the error is ErrIstio.
func (m *Mesh) Subscribers(ctx context.Context, control Instance) ([]Subscriber, error) {
	if control.Istio {
		return nil, ErrIstio
	}
	return getJSON[[]Subscriber](ctx, m, control, controlPort, "/debug/proxies")
}
