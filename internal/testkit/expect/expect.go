// Package expect has the checks that tests share. Each that takes a test ends it on failure.
package expect

import (
	"strings"
	"testing"
)

// NoError wants err to be nil.
func NoError(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// Must returns v. It panics on an error, so it is for those that only a broken test can cause.
func Must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

// Error wants err to mention text. For tables of cases, an empty text wants no error.
func Error(t testing.TB, err error, text string) {
	t.Helper()
	if text == "" {
		NoError(t, err)
	} else if err == nil || !strings.Contains(err.Error(), text) {
		t.Fatalf("got error %v, want one with %q", err, text)
	}
}

// Equal wants got to be want.
func Equal[T comparable](t testing.TB, what string, got, want T) {
	t.Helper()
	if got != want {
		t.Fatalf("%s: got %v, want %v", what, got, want)
	}
}
