package main

import (
	"encoding/json"
	"encoding/xml"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/ambientd/ambientd/e2e/sandbox/harness"
)

func TestMain(m *testing.M) {
	if os.Getenv(roleVariable) != "" {
		main()
		return
	}
	harness.Main(m)
}

func TestEverySectionMeasures(t *testing.T) {
	if err := findPrograms("iperf3", "wrk", "haproxy"); err != nil {
		t.Skip(err)
	}
	// Whether wrk completes a request within its second depends on the machine's
	// load, so its report is tested apart.
	sections := []string{"bulk/across/1", "plain", "roundtrip/local/1", "connect/across", "idle/20", "upgrade", "rest", "scale"}
	out := t.TempDir()
	if err := run(t.Context(), []string{
		"-bin", harness.Binaries(t), "-out", out, "-sections", strings.Join(sections, ","), "-subjects", "none,relay,haproxy,ambientd",
		"-rounds", "1", "-duration", "50ms", "-connections", "20", "-pods", "5", "-workloads", "500",
	}); err != nil {
		t.Fatal(err)
	}

	text, err := os.ReadFile(filepath.Join(out, "results.json"))
	if err != nil {
		t.Fatal(err)
	}
	var saved report
	if err := json.Unmarshal(text, &saved); err != nil {
		t.Fatal(err)
	}
	measured := map[string]bool{}
	for _, r := range saved.Results {
		measured[r.Section] = measured[r.Section] || r.Subjects["ambientd"] != nil
		chart, err := os.ReadFile(filepath.Join(out, fileName(r.Section, r.Name)+".svg"))
		if err != nil || xml.Unmarshal(chart, new(struct{})) != nil {
			t.Errorf("%s %s has no well-formed chart: %v", r.Section, r.Name, err)
		}
	}
	if len(measured) != len(sections) {
		t.Errorf("measured only %v", measured)
	}
}

func TestUnknownChoicesAreRefused(t *testing.T) {
	for _, args := range [][]string{{"-sections", "bulky"}, {"-sections", "roundtrip/across/6"}, {"-sections", "connect", "-subjects", "envoy"}} {
		if err := run(t.Context(), args); err == nil || !strings.Contains(err.Error(), args[len(args)-1]) {
			t.Errorf("%q gave %v", args, err)
		}
	}
}

func TestRatiosCompareMediansWithZtunnels(t *testing.T) {
	r := new(report)
	for subject, samples := range map[string][]float64{"none": {10, 10, 10}, "ztunnel": {100, 110, 500}, "ambientd": {70, 50, 60}} {
		for _, sample := range samples {
			r.add("section", "trial", subject, readings{latencyP50: sample, throughput: sample})
		}
	}
	r.summarize()
	for i, want := range []string{"0.50 added, better", "0.55, worse"} {
		if got := r.Results[i].verdict(r.Results[i].Subjects["ambientd"]); got != want {
			t.Errorf("%s: got %q, want %q", r.Results[i].Name, got, want)
		}
	}
	if got, want := r.Results[0].Subjects["ambientd"].String(), "60 ±17%"; got != want {
		t.Errorf("got %q, want %q", got, want)
	}
}

const wrkReport = `Running 1s test @ http://10.244.2.2:8080/
  1 threads and 64 connections
  Thread Stats   Avg      Stdev     Max   +/- Stdev
    Latency     1.21ms    0.90ms  12.00ms   80.00%
  Latency Distribution
     50%  950.00us
     75%    1.50ms
     90%    2.00ms
     99%    4.25ms
  51234 requests in 1.00s, 55.00MB read
Requests/sec:  51200.50
Transfer/sec:     55.00MB
`

func TestWrkReportIsRead(t *testing.T) {
	values, requests, err := parseWrk(wrkReport)
	if err != nil || requests != 51234 || values[latencyP50] != 950 || values[latencyP99] != 4250 || values[requestRate] != 51200.5 {
		t.Errorf("got %v, %v, %v", values, requests, err)
	}
	if _, _, err := parseWrk(wrkReport + "  Socket errors: connect 0, read 3, write 0, timeout 0\n"); err == nil {
		t.Error("a run with errors counted as a result")
	}
}

func FuzzParseWrk(f *testing.F) {
	f.Add(wrkReport)
	f.Fuzz(func(t *testing.T, report string) {
		if values, _, err := parseWrk(report); err == nil && len(values) != 3 {
			t.Errorf("accepted %v", values)
		}
	})
}
