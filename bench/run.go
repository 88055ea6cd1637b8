package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"text/tabwriter"
	"time"
)

// trialAllowance is how much longer than its load a trial may take.
const trialAllowance = 3 * time.Minute

func run(ctx context.Context, args []string) error {
	o, err := parseOptions(args)
	if err != nil {
		return err
	}
	if o.list {
		return printList(o)
	}
	sections, err := chooseSections(o)
	if err != nil {
		return err
	}
	subjects, err := chooseSubjects(o)
	if err != nil {
		return err
	}
	if err := os.MkdirAll(o.out, 0o755); err != nil {
		return err
	}

	report := newReport(o)
	var testbeds []*testbed
	for _, s := range subjects {
		if !slices.ContainsFunc(sections, func(section section) bool { return section.alone == nil && section.appliesTo(s) }) {
			continue
		}
		t, err := newTestbed(ctx, o, s)
		if err != nil {
			report.fail(ctx, "starting "+s.name, err)
			continue
		}
		defer t.close()
		testbeds = append(testbeds, t)
		report.Subjects = append(report.Subjects, s.name)
	}
	for _, s := range sections {
		if s.alone == nil {
			runSection(ctx, o, s, testbeds, report)
			continue
		}
		suited := slices.DeleteFunc(slices.Clone(subjects), func(subject subject) bool { return !s.appliesTo(subject) })
		if err := s.alone(ctx, o, suited, report); err != nil {
			report.fail(ctx, s.name, err)
		}
	}

	report.summarize()
	err = errors.Join(context.Cause(ctx), report.printTable(os.Stdout), report.save(o.out))
	if len(report.Failures) > 0 {
		err = errors.Join(err, fmt.Errorf("these failed:\n%s", strings.Join(report.Failures, "\n")))
	}
	return err
}

func (s section) appliesTo(subject subject) bool {
	return (s.alone != nil || !subject.onlyAgent) && (s.suits == nil || s.suits(subject))
}

// runSection measures the subjects back to back in each round, and starts each
// round with another, so that a drift in the machine's speed favours none.
func runSection(ctx context.Context, o *options, s section, testbeds []*testbed, report *report) {
	testbeds = slices.DeleteFunc(slices.Clone(testbeds), func(t *testbed) bool { return !s.appliesTo(t.subject) })
	for _, trial := range s.trials {
		name := s.name + "/" + trial.name
		for round := range o.rounds {
			if ctx.Err() != nil {
				return
			}
			note("%s: round %d of %d", name, round+1, o.rounds)
			for i := range testbeds {
				t := testbeds[(i+round)%len(testbeds)]
				t.trial = name
				bounded, cancel := context.WithTimeout(ctx, 3*o.duration+trialAllowance)
				values, err := trial.run(bounded, t)
				cancel()
				if err != nil {
					report.fail(ctx, name+" on "+t.name, err)
					continue
				}
				report.add(s.name, trial.name, t.name, values)
			}
		}
	}
	if s.finish == nil {
		return
	}
	for _, t := range testbeds {
		if err := s.finish(ctx, t); err != nil {
			report.fail(ctx, "finishing "+s.name+" on "+t.name, err)
		}
	}
}

func printList(o *options) error {
	table := tabwriter.NewWriter(os.Stdout, 0, 0, 2, ' ', 0)
	fmt.Fprintln(table, "SECTION\tMEASURES\tTRIALS")
	for _, s := range allSections(o) {
		var trials []string
		for _, t := range s.trials {
			trials = append(trials, t.name)
		}
		fmt.Fprintf(table, "%s\t%s\t%s\n", s.name, s.about, strings.Join(trials, " "))
	}
	fmt.Fprintln(table, "\nSUBJECT\tIS")
	for _, s := range allSubjects(o) {
		fmt.Fprintf(table, "%s\t%s\n", s.name, s.about)
	}
	return table.Flush()
}
