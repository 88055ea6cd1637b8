package main

import (
	_ "embed"
	"fmt"
	"regexp"
	"slices"
	"strings"
)

//go:embed cases.txt
var allowList string

// focus returns the expression by which Ginkgo runs one case. Ginkgo matches it
// against the suite's description, which is empty, a space and the spec's name.
func focus(name string) string { return `^\s*` + regexp.QuoteMeta(name) + `\s*$` }

// pickCases returns the names in list that match filter. It refuses a list with
// a name that would run anything but one spec.
func pickCases(list string, specs []string, filter string) ([]string, error) {
	wanted, err := regexp.Compile(filter)
	if err != nil {
		return nil, fmt.Errorf("reading -run: %w", err)
	}
	var cases []string
	for line := range strings.Lines(list) {
		name := strings.TrimSpace(line)
		if name == "" || strings.HasPrefix(name, "#") {
			continue
		}
		focused, matches := regexp.MustCompile(focus(name)), 0
		for _, spec := range specs {
			if focused.MatchString(spec) {
				matches++
			}
		}
		switch {
		case matches != 1:
			return nil, fmt.Errorf("cases.txt: %d specs are named %q", matches, name)
		case slices.Contains(cases, name):
			return nil, fmt.Errorf("cases.txt: %q is there twice", name)
		case wanted.MatchString(name):
			cases = append(cases, name)
		}
	}
	if len(cases) == 0 {
		return nil, fmt.Errorf("no case in cases.txt matches %q", filter)
	}
	return cases, nil
}
