// Package promtext reads the metrics pages of ambientd's parts and of Istio's.
package promtext

import (
	"slices"
	"strconv"
	"strings"
)

// Sample is one series of a metrics page.
type Sample struct {
	Name   string
	Labels map[string]string
	Value  float64
}

// Metrics is a metrics page.
type Metrics []Sample

// Parse reads a page in Prometheus's text format or in OpenMetrics, which
// ztunnel writes. It skips the lines that it does not understand.
func Parse(page string) Metrics {
	var metrics Metrics
	for line := range strings.Lines(page) {
		if sample, ok := parseSample(line); ok {
			metrics = append(metrics, sample)
		}
	}
	return metrics
}

func parseSample(line string) (Sample, bool) {
	end := strings.IndexAny(line, "{ ")
	if end <= 0 || line[0] == '#' {
		return Sample{}, false
	}
	sample := Sample{Name: line[:end], Labels: map[string]string{}}
	rest, inLabels := strings.CutPrefix(line[end:], "{")
	for inLabels && !strings.HasPrefix(rest, "}") {
		key, after, _ := strings.Cut(rest, "=")
		quoted, err := strconv.QuotedPrefix(after)
		if err != nil {
			return Sample{}, false
		}
		sample.Labels[key], _ = strconv.Unquote(quoted)
		rest = strings.TrimPrefix(after[len(quoted):], ",")
	}
	fields := strings.Fields(strings.TrimPrefix(rest, "}"))
	if len(fields) == 0 {
		return Sample{}, false
	}
	var err error
	sample.Value, err = strconv.ParseFloat(fields[0], 64)
	return sample, err == nil
}

// Select returns the series that have a name and all the given labels, each as
// KEY=VALUE.
func (m Metrics) Select(name string, labels ...string) Metrics {
	return slices.DeleteFunc(slices.Clone(m), func(sample Sample) bool {
		return sample.Name != name || slices.ContainsFunc(labels, func(label string) bool {
			key, value, _ := strings.Cut(label, "=")
			return sample.Labels[key] != value
		})
	})
}

// Sum adds up what Select returns.
func (m Metrics) Sum(name string, labels ...string) (sum float64) {
	for _, sample := range m.Select(name, labels...) {
		sum += sample.Value
	}
	return sum
}
