package main

import (
	"cmp"
	"context"
	"fmt"
	"os/exec"
	"slices"
	"strings"
)

// allSections lists the sections in the order in which they run.
func allSections(o *options) []section {
	return []section{
		bulkSection(),
		plainSection(),
		roundTripSection(),
		pacedSection(),
		mixedSection(),
		connectSection(),
		httpSection(),
		idleSection(o),
		upgradeSection(o),
		restSection(o),
		scaleSection(o),
		controlSection(o),
		agentSection(o),
	}
}

// section is a family of trials.
type section struct {
	name, about string
	// needs names the outside programs that it runs.
	needs []string
	// missing is any other reason why it cannot run here.
	missing error
	// suits, if set, says which subjects it applies to.
	suits  func(subject) bool
	trials []trial
	// finish, if set, undoes what the trials did to a testbed.
	finish func(context.Context, *testbed) error
	// alone, if set, runs the whole section, which then uses no testbed.
	alone func(context.Context, *options, []subject, *report) error
}

// trial is one load. It runs once in each round on each subject.
type trial struct {
	name string
	run  func(context.Context, *testbed) (readings, error)
}

type readings map[measure]float64

type measure struct {
	Name           string `json:"measure"`
	Unit           string `json:"unit"`
	HigherIsBetter bool   `json:"higherIsBetter"`
	// Added makes the ratio one of what each subject adds to having no mesh.
	Added bool `json:"ratioOfAdded,omitempty"`
}

// onBothPaths makes a trial for each path and each count of connections.
func onBothPaths(counts []int, run func(context.Context, *testbed, path, int) (readings, error)) []trial {
	var trials []trial
	for _, p := range paths {
		for _, n := range counts {
			trials = append(trials, trial{
				name: fmt.Sprintf("%s/%d", p.name, n),
				run:  func(ctx context.Context, t *testbed) (readings, error) { return run(ctx, t, p, n) },
			})
		}
	}
	return trials
}

// chooseSections keeps the trials that -sections names.
func chooseSections(o *options) ([]section, error) {
	unused := slices.Clone(o.sections)
	var chosen []section
	for _, s := range allSections(o) {
		s.trials = slices.DeleteFunc(s.trials, func(t trial) bool {
			names := func(prefix string) bool { return strings.HasPrefix(s.name+"/"+t.name+"/", prefix+"/") }
			unused = slices.DeleteFunc(unused, names)
			return len(o.sections) > 0 && !slices.ContainsFunc(o.sections, names)
		})
		if len(s.trials) == 0 {
			continue
		}
		if err := cmp.Or(s.missing, findPrograms(s.needs...)); err == nil {
			chosen = append(chosen, s)
		} else if len(o.sections) > 0 {
			return nil, fmt.Errorf("section %s: %w", s.name, err)
		} else {
			note("Leaving out the section %s: %v.", s.name, err)
		}
	}
	if len(unused) > 0 {
		return nil, fmt.Errorf("there is no section or trial %q: see -list", unused[0])
	}
	return chosen, nil
}

func findPrograms(names ...string) error {
	for _, name := range names {
		if _, err := exec.LookPath(name); err != nil {
			return fmt.Errorf("%s is not on PATH", name)
		}
	}
	return nil
}
