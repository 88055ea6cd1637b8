//go:build e2e

package monitoring_test

import (
	"context"
	"encoding/json"
	"fmt"
	"net"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/ambientd/ambientd/e2e/sandbox/harness"
	"github.com/ambientd/ambientd/internal/testkit/expect"
)

type labels = map[string]string

// A prometheus is the address of a running one.
type prometheus string

// startPrometheus scrapes the targets in the sandbox, and evaluates the rules with no delay.
func startPrometheus(t *testing.T, m *harness.Mesh, targets []target, rules []rule) prometheus {
	places := map[string]string{"agent": "node/node-1", "proxy": "proxy/node-1", "control": "control"}
	config := "global: {scrape_interval: 1s, evaluation_interval: 1s}\nrule_files: [alerts.yaml]\nscrape_configs:\n"
	for i, target := range targets {
		relay := httputil.NewSingleHostReverseProxy(&url.URL{Scheme: "http", Host: fmt.Sprint("127.0.0.1:", target.port)})
		relay.Transport = &http.Transport{DisableKeepAlives: true, DialContext: func(ctx context.Context, network, address string) (net.Conn, error) {
			return m.Sandbox.Dial(ctx, places[target.part], network, address)
		}}
		relay.ErrorHandler = func(w http.ResponseWriter, _ *http.Request, _ error) { w.WriteHeader(http.StatusBadGateway) }
		server := httptest.NewServer(relay)
		t.Cleanup(server.Close)
		targetLabels, err := json.Marshal(target.labels)
		expect.NoError(t, err)
		config += fmt.Sprintf("- {job_name: job%d, metrics_path: %q, static_configs: [{targets: [%q], labels: %s}]}\n",
			i, target.path, server.Listener.Addr(), targetLabels)
	}
	alerts, err := json.Marshal(rules)
	expect.NoError(t, err)
	dir := t.TempDir()
	expect.NoError(t, os.WriteFile(filepath.Join(dir, "alerts.yaml"), fmt.Appendf(nil, "groups: [{name: mesh, rules: %s}]", alerts), 0o600))
	expect.NoError(t, os.WriteFile(filepath.Join(dir, "prometheus.yml"), []byte(config), 0o600))
	// Older releases do not say which port they were given, so find a free one.
	free, err := net.Listen("tcp", "127.0.0.1:0")
	expect.NoError(t, err)
	address := free.Addr().String()
	expect.NoError(t, free.Close())
	cmd := exec.CommandContext(t.Context(), "prometheus", "--config.file=prometheus.yml", "--storage.tsdb.path=data",
		"--log.level=warn", "--web.listen-address="+address)
	cmd.Dir, cmd.Stderr = dir, t.Output()
	expect.NoError(t, cmd.Start())
	t.Cleanup(func() { _ = cmd.Wait() })
	return prometheus(address)
}

// query returns the labels of each series.
func (p prometheus) query(query string) (series []labels, err error) {
	response, err := http.Get("http://" + string(p) + "/api/v1/query?query=" + url.QueryEscape(query))
	if err != nil {
		return nil, err
	}
	defer response.Body.Close()
	var answer struct {
		Error string
		Data  struct{ Result []struct{ Metric labels } }
	}
	if err := json.NewDecoder(response.Body).Decode(&answer); err != nil || answer.Error != "" {
		return nil, fmt.Errorf("%s: %s (%w)", response.Status, answer.Error, err)
	}
	for _, result := range answer.Data.Result {
		series = append(series, result.Metric)
	}
	return series, nil
}
