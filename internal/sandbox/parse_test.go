package sandbox

import (
	"encoding/hex"
	"fmt"
	"strings"
	"testing"
)

const metricsPage = `# HELP opened Connections {opened}.
# TYPE opened counter
opened_total{app="web",note="a \"b\", c} d\\"} 2
opened_total{app="db",note=""} 3.5 1700000000
opened_total{app="cut
up 1
# EOF
`

func TestMetricsAreSummedByNameAndLabels(t *testing.T) {
	metrics := ParseMetrics(metricsPage)
	for _, test := range []struct {
		query []string
		want  float64
	}{
		{[]string{"opened_total"}, 5.5},
		{[]string{"opened_total", "app=db"}, 3.5},
		{[]string{"opened_total", "app=web", `note=a "b", c} d\`}, 2},
		{[]string{"opened_total", "app=cut"}, 0},
		{[]string{"up"}, 1},
	} {
		if got := metrics.Sum(test.query[0], test.query[1:]...); got != test.want {
			t.Errorf("%q sums to %v, want %v", test.query, got, test.want)
		}
	}
}

func FuzzParseMetrics(f *testing.F) {
	f.Add(metricsPage)
	f.Fuzz(func(t *testing.T, page string) {
		for _, sample := range ParseMetrics(page) {
			if sample.Name == "" || !strings.Contains(page, sample.Name) {
				t.Errorf("invented the name %q", sample.Name)
			}
		}
	})
}

func packet(header string) []byte {
	const tcp = "04d2005000000000000000005018000000000000" + "6869"
	data, _ := hex.DecodeString(header + tcp)
	return data
}

var (
	packet4 = packet("4500002a000000004006" + "0000" + "0a000001" + "0a000002")
	packet6 = packet("6000000000160640" + "fd000000000000000000000000000001" + "fd000000000000000000000000000002")
)

func TestSegmentsOfBothFamiliesAreRead(t *testing.T) {
	for want, data := range map[string][]byte{"10.0.0.1:1234 10.0.0.2:80 hi": packet4, "[fd00::1]:1234 [fd00::2]:80 hi": packet6} {
		s, _ := parseSegment(data)
		if got := fmt.Sprintf("%s %s %s", s.From, s.To, s.Payload); got != want {
			t.Errorf("got %q, want %q", got, want)
		}
	}
}

func FuzzParseSegment(f *testing.F) {
	f.Add(packet4)
	f.Add(packet6)
	f.Fuzz(func(t *testing.T, data []byte) {
		if s, ok := parseSegment(data); ok && (!s.From.IsValid() || !strings.HasSuffix(string(data), string(s.Payload))) {
			t.Errorf("read %+v", s)
		}
	})
}
