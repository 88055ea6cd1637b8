package main

import (
	"bytes"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"strings"
)

type outcome string

const (
	passed  outcome = "passed"
	failed  outcome = "failed"
	skipped outcome = "skipped"
	notRun  outcome = "not run"
)

// A logDir holds a log for each case of one run. The logs are the only record of the results.
type logDir string

func (d logDir) path(name string) string {
	words := regexp.MustCompile(`\w+`).FindAllString(regexp.MustCompile(`\[.*?\]`).ReplaceAllString(name, ""), -1)
	return filepath.Join(string(d), fmt.Sprintf("%.120s-%.3x.log", strings.Join(words, "-"), sha256.Sum256([]byte(name))))
}

// forget removes the logs of cases, so that a run that is cut short leaves no stale result.
func (d logDir) forget(cases []string) error {
	for _, name := range cases {
		if err := os.Remove(d.path(name)); err != nil && !errors.Is(err, fs.ErrNotExist) {
			return err
		}
	}
	return os.MkdirAll(string(d), 0o755)
}

// outcome reads Ginkgo's summary, since a case that skips itself also exits with 0.
func (d logDir) outcome(name string) outcome {
	log, err := os.ReadFile(d.path(name))
	switch {
	case err != nil:
		return notRun
	case bytes.Contains(log, []byte("\nSUCCESS! -- 1 Passed | 0 Failed")):
		return passed
	case bytes.Contains(log, []byte("\nSUCCESS! -- 0 Passed | 0 Failed")):
		return skipped
	default:
		return failed
	}
}

// report prints each case that did not pass twice, and the counts. It returns
// an error if a case differs or lacks a result, or if none passes.
func report(w io.Writer, cases []string, without, with logDir) error {
	var pass, differ, neither, uncompared int
	for _, name := range cases {
		before, after := without.outcome(name), with.outcome(name)
		var verdict string
		switch {
		case before == notRun || after == notRun:
			uncompared++
			verdict = "NOT COMPARED"
		case before != after:
			differ++
			verdict = "DIFFERS"
		case before != passed:
			neither++
			verdict = "PROVES NOTHING"
		default:
			pass++
			continue
		}
		fmt.Fprintf(w, "\n%s: %s\n  %s without the mesh: %s\n  %s with the mesh: %s\n",
			verdict, name, before, without.path(name), after, with.path(name))
	}
	fmt.Fprintf(w, "\n%d cases: %d pass both ways, %d differ, %d pass neither way, %d not compared\n",
		len(cases), pass, differ, neither, uncompared)
	switch {
	case differ > 0:
		return errors.New("the results differ")
	case uncompared > 0:
		return errors.New("some cases lack a result")
	case pass == 0:
		return errors.New("no case passes without the mesh")
	}
	return nil
}
