package promtext

import (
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
	metrics := Parse(metricsPage)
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
		for _, sample := range Parse(page) {
			if sample.Name == "" || !strings.Contains(page, sample.Name) {
				t.Errorf("invented the name %q", sample.Name)
			}
		}
	})
}
