package admin_test

import (
	"context"
	"errors"
	"io"
	"net"
	"net/http"
	"net/netip"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"

	"github.com/ambientd/ambientd/internal/mesh"
	"github.com/ambientd/ambientd/internal/mesh/dump"
	"github.com/ambientd/ambientd/internal/proxy/admin"
	"github.com/ambientd/ambientd/internal/proxy/env"
	"github.com/ambientd/ambientd/internal/proxy/telemetry"
)

func options(t *testing.T) admin.Options {
	t.Helper()
	config, err := env.Parse([]string{"AUTH_TOKEN=hunter2"})
	if err != nil {
		t.Fatal(err)
	}
	logs, err := telemetry.OpenLogs(io.Discard, config.Log)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(logs.Close)
	store, registry := mesh.NewStore(), prometheus.NewRegistry()
	promauto.With(registry).NewGauge(prometheus.GaugeOpts{Name: "pods"}).Set(3)
	cert := []dump.Certificate{{PEM: []byte("pem"), SerialNumber: "255", NotBefore: time.Now(), NotAfter: time.Now().Add(time.Hour)}}
	return admin.Options{
		Config: config, Store: store, Logs: logs, Traffic: telemetry.NewTraffic(config.Traffic, store, logs), Registry: registry,
		Certificates: func() []dump.Identity {
			return []dump.Identity{{Identity: "spiffe://cluster.local/ns/shop/sa/db", State: "Available", CertChain: cert, RootCerts: cert}}
		},
		Disconnected: func() dump.Disconnected { return dump.Disconnected{} },
		Pods: func() map[string]dump.Pod {
			return map[string]dump.Pod{"uid": {
				State: dump.Up, Info: dump.PodInfo{Name: "db-1", Namespace: "shop", ServiceAccount: "db"},
				Connections: dump.Connections{Outbound: []dump.Connection{{
					Source: netip.MustParseAddrPort("10.0.0.2:4000"), Original: "10.96.0.1:80",
					Actual: netip.MustParseAddrPort("10.0.0.2:15008"), Protocol: mesh.HBONE.String(),
				}}},
			}}
		},
	}
}

func listen(t *testing.T) net.Listener {
	t.Helper()
	l, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	return l
}

func serve(t *testing.T, opts admin.Options) (adminPort, metrics, health net.Listener) {
	t.Helper()
	adminPort, metrics, health = listen(t), listen(t), listen(t)
	done := make(chan error)
	go func() {
		done <- admin.New(opts).Run(t.Context(), admin.Listeners{Admin: []net.Listener{adminPort}, Metrics: metrics, Health: health})
	}()
	t.Cleanup(func() {
		if err := <-done; err != nil {
			t.Error(err)
		}
	})
	return adminPort, metrics, health
}

// expect makes a request such as "GET /", and returns the body.
func expect(t *testing.T, l net.Listener, request string, status int, text string, header ...string) string {
	t.Helper()
	method, path, _ := strings.Cut(request, " ")
	req, _ := http.NewRequestWithContext(t.Context(), method, "http://"+l.Addr().String()+path, nil)
	if len(header) > 0 {
		req.Header.Set(header[0], header[1])
	}
	response, err := new(http.Transport).RoundTrip(req)
	if err != nil {
		t.Fatal(err)
	}
	defer response.Body.Close()
	body, err := io.ReadAll(response.Body)
	if err != nil || response.StatusCode != status || !strings.Contains(string(body), text) {
		t.Errorf("%s = %d %.300q, %v; want %d %q", request, response.StatusCode, body, err, status, text)
	}
	return string(body)
}

func TestEndpoints(t *testing.T) {
	var well atomic.Bool
	opts := options(t)
	opts.Pending = func() []string {
		if well.Load() {
			return nil
		}
		return []string{"xds", "agent"}
	}
	opts.Live = func(context.Context) error {
		if well.Load() {
			return nil
		}
		return errors.New("a loop is stuck")
	}
	quit := make(chan struct{})
	opts.Quit = func() { close(quit) }
	adminPort, metrics, health := serve(t, opts)

	expect(t, health, "GET /healthz/ready", 500, "not ready, pending: agent, xds")
	expect(t, health, "GET /healthz/live", 500, "a loop is stuck")
	well.Store(true)
	expect(t, health, "GET /healthz/ready", 200, "ready")
	expect(t, health, "GET /healthz/live", 200, "live")

	expect(t, metrics, "GET /metrics", 200, "\npods 3\n")
	expect(t, metrics, "GET /stats/prometheus", 200, `istio_build{component="ztunnel"`)
	for _, open := range []net.Listener{metrics, health} {
		expect(t, open, "GET /config_dump", 404, "")
		expect(t, open, "GET /debug/pprof/", 404, "")
	}

	expect(t, adminPort, "GET /", 200, "/config_dump")
	expect(t, adminPort, "GET /debug/pprof/heap?debug=1", 200, "heap profile")
	expect(t, adminPort, "POST /logging?level=", 200, "current log level is info\n")
	expect(t, adminPort, "POST /logging?level=dns=debug,warn", 200, "current log level is dns=debug,warn\n")
	expect(t, adminPort, "POST /logging?level=loud", 400, "loud")
	expect(t, adminPort, "GET /logging?level=off", 405, "")
	expect(t, adminPort, "POST /logging?level=info&reset", 200, "current log level is info\n")
	expect(t, adminPort, "GET /quitquitquit", 405, "")
	expect(t, adminPort, "POST /quitquitquit", 403, "", "Sec-Fetch-Site", "cross-site")
	expect(t, adminPort, "POST /quitquitquit", 200, "shutdown now")
	<-quit
}

// elsewhere is a loopback listener that claims to be on every address.
type elsewhere struct{ net.Listener }

func (elsewhere) Addr() net.Addr { return &net.TCPAddr{IP: net.IPv4zero, Port: 15000} }

func TestAdminRefusesToServeOffLoopback(t *testing.T) {
	listeners := admin.Listeners{Admin: []net.Listener{elsewhere{listen(t)}}, Metrics: listen(t), Health: listen(t)}
	if err := admin.New(options(t)).Run(t.Context(), listeners); err == nil || !strings.Contains(err.Error(), "loopback") {
		t.Errorf("Run = %v", err)
	}
}
