//go:build e2e

// This test gives the chart's PodMonitor, alerts and dashboard to a real
// Prometheus that scrapes a sandbox.
package monitoring_test

import (
	"crypto/x509"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"regexp"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/ambientd/ambientd/e2e/sandbox/harness"
	"github.com/ambientd/ambientd/internal/sandbox"
	"github.com/ambientd/ambientd/internal/testkit/certificates"
	"github.com/ambientd/ambientd/internal/testkit/expect"
	"github.com/ambientd/ambientd/internal/testkit/setup"
)

func TestMain(m *testing.M) { harness.Main(m) }

// placeholder matches a label in a legend or in an alert's text.
var placeholder = regexp.MustCompile(`\{\{ ?(?:\$labels\.)?(\w+) ?\}\}`)

// awaitData waits until a query has series, each with the labels that text shows.
func awaitData(m *harness.Mesh, p prometheus, query, text string) {
	m.Eventually(query, func() error {
		series, err := p.query(query)
		if err == nil && len(series) == 0 {
			return errors.New("it has no series")
		}
		for _, s := range series {
			for _, match := range placeholder.FindAllStringSubmatch(text, -1) {
				if s[match[1]] == "" {
					return fmt.Errorf("%v lacks the label %s", s, match[1])
				}
			}
		}
		return err
	})
}

func httpPolicy(name string) string {
	return fmt.Sprintf(`{apiVersion: security.istio.io/v1, kind: AuthorizationPolicy, metadata: {namespace: shop, name: %s},
  spec: {rules: [{to: [{operation: {methods: [GET]}}]}]}}`, name)
}

func TestPanelsHaveDataAndEachAlertFiresOnlyForItsFault(t *testing.T) {
	if _, err := exec.LookPath("prometheus"); err != nil {
		t.Skip("prometheus is not on PATH")
	}
	targets, rules, queries := renderChart(t)
	root := certificates.NewRoot("corporate")
	caDir := setup.WriteFiles(t, t.TempDir(), root.Intermediate("mesh").Files())
	m := harness.Up(t, harness.Options{
		Manifests: harness.Namespace("shop", true) + harness.Pod("shop/web", "node-1") + harness.Pod("shop/db", "node-1") +
			harness.Pod("late/web", "node-1") + harness.Pod("late/db", "node-1") + harness.Pod("late/clash", "node-1"),
		Control: sandbox.Program{Args: []string{"--cacerts", caDir}},
		Proxy:   sandbox.Program{Env: []string{"SECRET_TTL=8s"}},
	})
	p := startPrometheus(t, m, targets, rules)
	m.Echo("shop/db", 8080)
	m.Eventually("a connection", func() error { return m.Ping("shop/web", m.Addr("shop/db", 8080)) })

	awaitData(m, p, "sum(up) == 3", "")
	for _, q := range queries {
		awaitData(m, p, strings.ReplaceAll(q.Expr, "$__rate_interval", "1m"), q.LegendFormat)
	}
	unfired := map[string]rule{}
	for _, r := range rules {
		unfired[r.Alert] = r
		awaitData(m, p, "absent("+r.Expr+")", "")
	}
	fires := func(names ...string) {
		for _, name := range names {
			awaitData(m, p, fmt.Sprintf(`ALERTS{alertname=%q, alertstate="firing"}`, name), unfired[name].Annotations["summary"])
			delete(unfired, name)
		}
	}

	m.Echo("late/db", 8080)
	expect.NoError(t, harness.Exchange(m.Dial("late/web", m.Addr("late/db", 8080)), 1, 64))
	m.Listen("late/clash", 15001)
	m.Write("late.yaml", harness.Namespace("late", true))
	m.Write("first.yaml", httpPolicy("first"))
	setup.WriteFiles(t, caDir, root.Issue(&x509.Certificate{
		IsCA: true, BasicConstraintsValid: true, KeyUsage: x509.KeyUsageCertSign,
		NotBefore: time.Now().Add(-time.Hour), NotAfter: time.Now().Add(7 * 24 * time.Hour),
	}).Files())
	fires("AmbientdPlaintextConnections", "AmbientdPodsNotCaptured", "AmbientdObjectsIgnored", "AmbientdCAExpiring")

	proxy, err := os.FindProcess(m.Node("node-1").Proxy.PID)
	expect.NoError(t, err)
	expect.NoError(t, proxy.Signal(syscall.SIGSTOP))
	defer func() { _ = proxy.Signal(syscall.SIGCONT) }() // for a test that fails while it is stopped
	m.Write("second.yaml", httpPolicy("second"))
	fires("AmbientdProxiesLagging")
	expect.NoError(t, proxy.Signal(syscall.SIGCONT))

	expect.NoError(t, m.Stop(t.Context(), sandbox.Control, ""))
	fires("AmbientdCertificateMissing", "AmbientdPartDown")

	for name := range unfired {
		t.Errorf("no fault makes %s fire", name)
	}
	manual, err := os.ReadFile("../../docs/operate.md")
	expect.NoError(t, err)
	for _, r := range rules {
		if !strings.Contains(string(manual), "`"+r.Alert+"`") {
			t.Errorf("docs/operate.md does not say what to do about %s", r.Alert)
		}
	}
}
