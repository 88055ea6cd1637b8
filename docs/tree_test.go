package docs_test

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/ambientd/ambientd/internal/testkit/expect"
)

func TestArchitectureNamesEveryEntryOfInternal(t *testing.T) {
	page, err := os.ReadFile("architecture.md")
	expect.NoError(t, err)
	entries, err := os.ReadDir("../internal")
	expect.NoError(t, err)
	for _, entry := range entries {
		_, rest, found := strings.Cut(string(page), "\n| `internal/"+entry.Name()+"` |")
		if !found {
			t.Errorf("architecture.md has no row for internal/%s", entry.Name())
			continue
		}
		row, _, _ := strings.Cut(rest, "\n")
		for _, name := range packagesIn(t, filepath.Join("../internal", entry.Name())) {
			if !strings.Contains(row, "`"+name+"`") {
				t.Errorf("architecture.md does not name %s in the row for internal/%s", name, entry.Name())
			}
		}
	}
}

// packagesIn returns the subdirectories of dir, apart from testdata.
func packagesIn(t *testing.T, dir string) (names []string) {
	entries, err := os.ReadDir(dir)
	expect.NoError(t, err)
	for _, entry := range entries {
		if entry.IsDir() && entry.Name() != "testdata" {
			names = append(names, entry.Name())
		}
	}
	return names
}
