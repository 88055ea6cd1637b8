package main

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"maps"
	"math"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"text/tabwriter"
	"time"
	"unicode"
)

// report is the content of results.json.
type report struct {
	Time     time.Time `json:"time"`
	Command  []string  `json:"command"`
	CPU      string    `json:"cpu"`
	Cores    int       `json:"cores"`
	Kernel   string    `json:"kernel"`
	Go       string    `json:"go"`
	Rounds   int       `json:"rounds"`
	Seconds  float64   `json:"seconds"`
	Threads  int       `json:"threads"`
	LogLevel string    `json:"logLevel"`
	Subjects []string  `json:"subjects"`
	Results  []*result `json:"results"`
	Failures []string  `json:"failures,omitempty"`
}

// result is one measure of one trial.
type result struct {
	Section string `json:"section"`
	Trial   string `json:"trial"`
	measure
	Subjects map[string]*summary `json:"subjects"`
}

// reference returns the figures of Istio's part, if it was measured.
func (r *result) reference() *summary {
	return cmp.Or(r.Subjects[referenceSubject], r.Subjects[referenceAgent])
}

type summary struct {
	Samples []float64 `json:"samples"`
	Median  float64   `json:"median"`
	Min     float64   `json:"min"`
	Max     float64   `json:"max"`
	Ratio   *float64  `json:"ratioToIstio,omitempty"`
}

func newReport(o *options) *report {
	kernel, _ := os.ReadFile("/proc/sys/kernel/osrelease")
	cpus, _ := os.ReadFile("/proc/cpuinfo")
	_, model, _ := strings.Cut(string(cpus), "model name\t: ")
	model, _, _ = strings.Cut(model, "\n")
	return &report{
		Time: time.Now().UTC().Truncate(time.Second), Command: append([]string{"bench"}, os.Args[1:]...),
		CPU: cmp.Or(model, runtime.GOARCH), Cores: runtime.NumCPU(), Kernel: strings.TrimSpace(string(kernel)), Go: runtime.Version(),
		Rounds: o.rounds, Seconds: o.duration.Seconds(), Threads: o.threads, LogLevel: o.logLevel,
	}
}

// fail records a failure, unless it is only the result of an interrupt.
func (r *report) fail(ctx context.Context, what string, err error) {
	if ctx.Err() == nil {
		note("Failed: %s: %v", what, err)
		r.Failures = append(r.Failures, fmt.Sprintf("%s: %v", what, err))
	}
}

func (r *report) add(section, trial, subject string, values readings) {
	for _, m := range slices.SortedFunc(maps.Keys(values), func(a, b measure) int { return strings.Compare(a.Name, b.Name) }) {
		i := slices.IndexFunc(r.Results, func(have *result) bool {
			return have.Section == section && have.Trial == trial && have.measure == m
		})
		if i < 0 {
			i = len(r.Results)
			r.Results = append(r.Results, &result{Section: section, Trial: trial, measure: m, Subjects: map[string]*summary{}})
		}
		s := cmp.Or(r.Results[i].Subjects[subject], new(summary))
		s.Samples = append(s.Samples, values[m])
		r.Results[i].Subjects[subject] = s
	}
}

func (r *report) summarize() {
	for _, result := range r.Results {
		for _, s := range result.Subjects {
			sorted := slices.Sorted(slices.Values(s.Samples))
			s.Min, s.Median, s.Max = sorted[0], quantile(sorted, 0.5), sorted[len(sorted)-1]
		}
		var base float64
		if none := result.Subjects[baselineSubject]; result.Added && none != nil {
			base = none.Median
		} else {
			result.Added = false
		}
		if reference := result.reference(); reference != nil && reference.Median > base {
			for _, s := range result.Subjects {
				s.Ratio = new((s.Median - base) / (reference.Median - base))
			}
		}
	}
}

// quantile interpolates between the two nearest of the sorted values.
func quantile(sorted []float64, q float64) float64 {
	whole, fraction := math.Modf(q * float64(len(sorted)-1))
	i := int(whole)
	return sorted[i] + fraction*(sorted[min(i+1, len(sorted)-1)]-sorted[i])
}

func (r *report) printTable(w io.Writer) error {
	fmt.Fprintf(w, "\n%s, %d cores, Linux %s. Medians of %d rounds, ± half their range.\n\n", r.CPU, r.Cores, r.Kernel, r.Rounds)
	table := tabwriter.NewWriter(w, 0, 0, 2, ' ', 0)
	compared := slices.ContainsFunc(r.Results, func(r *result) bool { return r.reference() != nil }) && slices.Contains(r.Subjects, "ambientd")
	header := append([]string{"trial", "measure"}, r.Subjects...)
	if compared {
		header = append(header, "ambientd/Istio")
	}
	fmt.Fprintln(table, strings.Join(header, "\t"))
	for _, result := range r.Results {
		cells := []string{result.Section + "/" + result.Trial, result.Name + ", " + result.Unit}
		for _, subject := range r.Subjects {
			cells = append(cells, result.Subjects[subject].String())
		}
		if compared {
			cells = append(cells, result.verdict(result.Subjects["ambientd"]))
		}
		fmt.Fprintln(table, strings.Join(cells, "\t"))
	}
	return table.Flush()
}

func (s *summary) String() string {
	switch {
	case s == nil:
		return "-"
	case s.Max == s.Min || s.Median == 0:
		return formatNumber(s.Median)
	}
	return fmt.Sprintf("%s ±%.0f%%", formatNumber(s.Median), 50*(s.Max-s.Min)/math.Abs(s.Median))
}

// verdict calls a subject better or worse only if no round says otherwise.
func (r *result) verdict(s *summary) string {
	if s == nil || s.Ratio == nil {
		return "-"
	}
	text := fmt.Sprintf("%.2f", *s.Ratio)
	if r.Added {
		text += " added"
	}
	reference := r.reference()
	switch above, below := s.Min > reference.Max, s.Max < reference.Min; {
	case !above && !below:
		return text + ", within the spread"
	case above == r.HigherIsBetter:
		return text + ", better"
	}
	return text + ", worse"
}

// formatNumber gives three significant digits, or all the whole ones.
func formatNumber(value float64) string {
	if value == math.Trunc(value) {
		return strconv.FormatFloat(value, 'f', 0, 64)
	}
	return strconv.FormatFloat(value, 'f', min(3, max(0, 2-int(math.Floor(math.Log10(math.Abs(value)))))), 64)
}

func (r *report) save(dir string) error {
	text, err := json.MarshalIndent(r, "", "  ")
	if err != nil {
		return err
	}
	if err := os.WriteFile(filepath.Join(dir, "results.json"), append(text, '\n'), 0o644); err != nil {
		return err
	}
	charts := map[string][]*result{}
	for _, result := range r.Results {
		name := fileName(result.Section, result.Name) + ".svg"
		charts[name] = append(charts[name], result)
	}
	for name, results := range charts {
		if err := os.WriteFile(filepath.Join(dir, name), drawChart(results, r.Subjects), 0o644); err != nil {
			return err
		}
	}
	note("Wrote results.json and %d charts to %s.", len(charts), dir)
	return nil
}

func fileName(parts ...string) string {
	words := strings.FieldsFunc(strings.Join(parts, "-"), func(r rune) bool { return !unicode.IsLetter(r) && !unicode.IsDigit(r) })
	return strings.ToLower(strings.Join(words, "-"))
}
