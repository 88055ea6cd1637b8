//go:build e2e

// This test gives the chart's queries to a real Prometheus that scrapes a sandbox.
package monitoring_test

import (
	"encoding/json"
	"fmt"
	"net"
	"net/http"
	"net/http/httptest"
	"net/url"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"sigs.k8s.io/yaml"

	"github.com/ambientd/ambientd/integration/harness"
	"github.com/ambientd/ambientd/internal/sandbox"
)

func TestMain(m *testing.M) { harness.Main(m) }

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func render(t *testing.T, value string, into any) {
	t.Helper()
	out, err := exec.Command("helm", "template", "ambientd", "../../charts/ambientd", "-s", "templates/monitoring.yaml", "--set", value+"=true").Output()
	must(t, err)
	must(t, yaml.Unmarshal(out, into))
}

// startPrometheus returns a function that counts the series of a query.
func startPrometheus(t *testing.T, m *harness.Mesh) func(query string) (int, error) {
	config := "global: {scrape_interval: 1s}\nrule_files: [alerts.yaml]\nscrape_configs:\n- job_name: mesh\n  static_configs:\n"
	for _, part := range []struct{ name, target, port string }{
		{"agent", "node/node-1", "15024"}, {"proxy", "proxy/node-1", "15020"}, {"control", "control", "15014"},
	} {
		relay := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			page, err := m.Sandbox.Get(r.Context(), part.target, "http://127.0.0.1:"+part.port+"/metrics")
			if err != nil {
				w.WriteHeader(http.StatusBadGateway)
			}
			w.Header().Set("Content-Type", "text/plain; version=0.0.4")
			_, _ = w.Write(page)
		}))
		t.Cleanup(relay.Close)
		config += fmt.Sprintf("  - {targets: [%q], labels: {app_kubernetes_io_name: ambientd, app_kubernetes_io_component: %s}}\n", relay.Listener.Addr(), part.name)
	}
	dir := t.TempDir()
	alerts, err := os.ReadFile("../../charts/ambientd/files/alerts.yaml")
	must(t, err)
	must(t, os.WriteFile(filepath.Join(dir, "alerts.yaml"), alerts, 0o600))
	must(t, os.WriteFile(filepath.Join(dir, "prometheus.yml"), []byte(config), 0o600))
	// Older releases do not say which port they were given, so find a free one.
	free, err := net.Listen("tcp", "127.0.0.1:0")
	must(t, err)
	address := free.Addr().String()
	must(t, free.Close())
	cmd := exec.CommandContext(t.Context(), "prometheus", "--config.file=prometheus.yml", "--storage.tsdb.path=data",
		"--log.level=warn", "--web.listen-address="+address)
	cmd.Dir, cmd.Stderr = dir, t.Output()
	must(t, cmd.Start())
	t.Cleanup(func() { _ = cmd.Wait() })
	return func(query string) (int, error) {
		response, err := http.Get("http://" + address + "/api/v1/query?query=" + url.QueryEscape(query))
		if err != nil {
			return 0, err
		}
		defer response.Body.Close()
		var answer struct {
			Error string
			Data  struct{ Result []json.RawMessage }
		}
		if err := json.NewDecoder(response.Body).Decode(&answer); err != nil || answer.Error != "" {
			return 0, fmt.Errorf("%s: %s (%w)", response.Status, answer.Error, err)
		}
		return len(answer.Data.Result), nil
	}
}

func TestPanelsHaveDataAndAlertsFireOnlyForAFault(t *testing.T) {
	if _, err := exec.LookPath("prometheus"); err != nil {
		t.Skip("prometheus is not on PATH")
	}
	var rules struct {
		Spec struct {
			Groups []struct {
				Rules []struct{ Alert, Expr string }
			}
		}
	}
	var configMap struct{ Data map[string]string }
	var dashboard struct {
		Panels []struct{ Targets []struct{ Expr string } }
	}
	render(t, "monitoring.alerts", &rules)
	render(t, "monitoring.dashboard", &configMap)
	must(t, json.Unmarshal([]byte(configMap.Data["ambientd.json"]), &dashboard))

	m := harness.Up(t, harness.Options{Manifests: harness.Namespace("shop", true) + harness.Pod("shop/web", "node-1") + harness.Pod("shop/db", "node-1")})
	m.Echo("shop/db", 8080)
	must(t, m.Ping("shop/web", m.Addr("shop/db", 8080)))
	count := startPrometheus(t, m)
	expect := func(query string, data bool) {
		t.Helper()
		m.Eventually(query, func() error {
			n, err := count(query)
			if err == nil && (n > 0) != data {
				err = fmt.Errorf("it has %d series", n)
			}
			return err
		})
	}
	for _, panel := range dashboard.Panels {
		expect(strings.ReplaceAll(panel.Targets[0].Expr, "$__rate_interval", "1m"), true)
	}
	alerts := map[string]string{}
	for _, rule := range rules.Spec.Groups[0].Rules {
		// Without its threshold a rule has data, so its names and labels are real.
		expect(regexp.MustCompile(` (==|<=|<|>) .*`).ReplaceAllString(rule.Expr, ""), true)
		expect(rule.Expr, false)
		alerts[rule.Alert] = rule.Expr
	}
	must(t, m.Sandbox.Stop(t.Context(), sandbox.Proxy, "node-1"))
	expect(alerts["AmbientdPartDown"], true)
}
