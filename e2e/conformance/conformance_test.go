package main

import (
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"
)

func TestPickCases(t *testing.T) {
	specs := []string{"DNS works", "DNS works [Provider:GCE]", "ports ", "twin", "twin"}
	for _, test := range []struct {
		name, list, filter string
		want               []string // nil for an error
	}{
		{"a name is no prefix", "# comment\n\nDNS works\nports\n", "", []string{"DNS works", "ports"}},
		{"the filter adds nothing", "DNS works\nports\n", "DNS", []string{"DNS works"}},
		{"the filter leaves nothing", "DNS works\n", "GCE", nil},
		{"part of a name", "DNS\n", "", nil},
		{"two specs", "twin\n", "", nil},
		{"listed twice", "ports\nports\n", "", nil},
	} {
		t.Run(test.name, func(t *testing.T) {
			got, err := pickCases(test.list, specs, test.filter)
			if !slices.Equal(got, test.want) || (err != nil) != (test.want == nil) {
				t.Errorf("got %q and %v, want %q", got, err, test.want)
			}
		})
	}
}

func TestReport(t *testing.T) {
	logs := map[outcome]string{
		passed:  "\nSUCCESS! -- 1 Passed | 0 Failed | 0 Pending | 9 Skipped\n",
		skipped: "\nSUCCESS! -- 0 Passed | 0 Failed | 0 Pending | 10 Skipped\n",
		failed:  "\nFAIL! -- 0 Passed | 1 Failed | 0 Pending | 9 Skipped\n",
	}
	for _, test := range []struct {
		without, with outcome
		want          string
		ok            bool
	}{
		{passed, passed, "2 pass both ways", true},
		{passed, failed, "1 pass both ways, 1 differ", false},
		{failed, passed, "1 pass both ways, 1 differ", false},
		{passed, skipped, "1 pass both ways, 1 differ", false},
		{failed, failed, "1 pass both ways, 0 differ, 1 pass neither way", true},
		{skipped, skipped, "1 pass both ways, 0 differ, 1 pass neither way", true},
		{passed, notRun, "1 not compared", false},
	} {
		t.Run(fmt.Sprint(test.without, " then ", test.with), func(t *testing.T) {
			run := func(second outcome) logDir {
				dir := logDir(t.TempDir())
				for name, result := range map[string]outcome{"case": passed, "case [Slow]": second} {
					if result == notRun {
						continue
					}
					if err := os.WriteFile(dir.path(name), []byte(logs[result]), 0o600); err != nil {
						t.Fatal(err)
					}
				}
				return dir
			}
			var out strings.Builder
			err := report(&out, []string{"case", "case [Slow]"}, run(test.without), run(test.with))
			if !strings.Contains(out.String(), test.want) || (err == nil) != test.ok {
				t.Errorf("got %v after %s", err, &out)
			}
		})
	}
}
