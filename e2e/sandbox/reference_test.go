package sandbox_test

import (
	"flag"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/ambientd/ambientd/charts"
	"github.com/ambientd/ambientd/e2e/sandbox/harness"
	"github.com/ambientd/ambientd/internal/proxy/env"
)

var updateReference = flag.Bool("update-reference", false, "write docs/reference.md")

func TestReferenceMatchesTheProgramsAndTheChart(t *testing.T) {
	t.Parallel()
	var page strings.Builder
	page.WriteString("# Reference\n\n`make generate-reference` writes this page from the source. It covers [ambientctl](#ambientctl), " +
		"[ambientd](#ambientd),\n[ambient-proxy](#ambient-proxy) and the [chart's values](#chart-values).\n")
	describeCommand(t, &page, "ambientctl")
	describeCommand(t, &page, "ambientd")
	describeCommand(t, &page, "ambient-proxy")
	describeVariables(&page)
	values, err := fs.ReadFile(charts.Ambientd(), "values.yaml")
	if err != nil {
		t.Fatal(err)
	}
	fmt.Fprintf(&page, "\n## Chart values\n\n```yaml\n%s```\n", values)

	const path = "../../docs/reference.md"
	if *updateReference {
		if err := os.WriteFile(path, []byte(page.String()), 0o644); err != nil {
			t.Fatal(err)
		}
	}
	got, err := os.ReadFile(path)
	if err != nil {
		t.Fatal(err)
	}
	if diff := cmp.Diff(page.String(), string(got)); diff != "" {
		t.Errorf("docs/reference.md is stale; run `make generate-reference` (-want +got):\n%s", diff)
	}
}

func describeCommand(t *testing.T, page *strings.Builder, words ...string) {
	cmd := exec.Command(filepath.Join(harness.Binaries(t), words[0]), append(words[1:len(words):len(words)], "--help")...)
	cmd.Env = []string{} // Some defaults come from the environment.
	help, err := cmd.Output()
	if err != nil {
		t.Fatalf("%v: %v", words, err)
	}
	own, _, _ := strings.Cut(string(help), "\nGlobal Flags:")
	fmt.Fprintf(page, "\n%s %s\n\n```text\n%s\n```\n", strings.Repeat("#", min(len(words), 2)+1), strings.Join(words, " "), strings.TrimSpace(own))
	_, list, _ := strings.Cut(own, "Available Commands:\n")
	list, _, _ = strings.Cut(list, "\n\n")
	for _, match := range regexp.MustCompile(`(?m)^  (\S+)`).FindAllStringSubmatch(list, -1) {
		if name := match[1]; name != "help" && name != "completion" {
			describeCommand(t, page, append(words[:len(words):len(words)], name)...)
		}
	}
}

func describeVariables(page *strings.Builder) {
	page.WriteString("\nThe proxy takes ztunnel's variables, so ztunnel's chart can start it. In ambientd's chart, set them in `proxy.env`. An\n" +
		"empty variable counts as unset, except for `XDS_ADDRESS` and `CA_ADDRESS`. A bad value stops the start, and the error\n" +
		"names every bad variable. A duration is written `500ms`, `30s`, `5m`, `1d` or as bare seconds.\n")
	for _, group := range env.Describe() {
		fmt.Fprintf(page, "\n### %s\n\n| Variable | Default | Meaning |\n|---|---|---|\n", group.Title)
		for _, v := range group.Variables {
			fmt.Fprintf(page, "| `%s` | %s | %s |\n", v.Name, v.Default, v.Meaning)
		}
	}
}
