package sandbox_test

import (
	"encoding/json"
	"fmt"
	"testing"

	"github.com/ambientd/ambientd/e2e/sandbox/harness"
	"github.com/ambientd/ambientd/internal/mesh/dump"
	"github.com/ambientd/ambientd/internal/sandbox"
	"github.com/ambientd/ambientd/internal/testkit/expect"
)

// Kubernetes deletes an outdated pod that is not ready, whatever the update strategy says.
func TestAProxyThatServesStaysReadyWithoutItsAgentOrControl(t *testing.T) {
	t.Parallel()
	m := harness.Up(t, harness.Options{Manifests: upgradeMesh})
	db := m.Echo("shop/db", upgradeEcho)
	reports := func(part sandbox.Part, connected float64) {
		t.Helper()
		m.Eventually(fmt.Sprint("the proxy to report on its ", part), func() error {
			if got := m.Metric("node-1", "ambientd_proxy_connected", fmt.Sprint("to=", part)); got != connected {
				return fmt.Errorf("the gauge is %v, want %v", got, connected)
			}
			return nil
		})
	}
	parts := []sandbox.Part{sandbox.Agent, sandbox.Control}
	for i, part := range parts {
		reports(part, 1)
		expect.NoError(t, m.Stop(t.Context(), part, ""))
		reports(part, 0)
		m.Get("proxy/node-1", "http://127.0.0.1:15021/healthz/ready")
		var held dump.Dump
		expect.NoError(t, json.Unmarshal([]byte(m.Get("proxy/node-1", "http://127.0.0.1:15000/config_dump")), &held))
		expect.Equal(t, "what the dump says", held.Disconnected, dump.Disconnected{Agent: true, Control: part == sandbox.Control})
		expect.NoError(t, m.Ping("shop/web", m.Addr("shop/db", upgradeEcho)))
		expect.Equal(t, "connections", len(db.Clients()), i+1)
	}
	expect.Equal(t, "tunnelled connections", m.Metric("node-1", "istio_tcp_connections_opened_total", "connection_security_policy=mutual_tls"), 2)
	for _, part := range parts {
		m.Restart(part, sandbox.RestartOptions{})
		reports(part, 1)
	}
}
