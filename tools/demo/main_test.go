package main

import (
	"os"
	"os/exec"
	"regexp"
	"slices"
	"strings"
	"testing"
)

// output runs a program at the top of the tree.
func output(t *testing.T, program string, args ...string) string {
	t.Helper()
	var stderr strings.Builder
	cmd := exec.CommandContext(t.Context(), program, args...)
	cmd.Dir, cmd.Stderr = "../..", &stderr
	out, err := cmd.Output()
	if err != nil {
		t.Fatalf("%s: %v\n%s", cmd, err, &stderr)
	}
	return string(out)
}

func TestMakeDemoCompilesNoHelmAndNoClientset(t *testing.T) {
	recipe := output(t, "make", "--dry-run", "demo")
	programs := regexp.MustCompile(`\./\S+`).FindAllString(recipe, -1)
	list := func(format string) string {
		return output(t, "go", slices.Concat([]string{"list", "-deps", "-f", format}, programs)...)
	}
	compiled := strings.Fields(list("{{.ImportPath}}"))

	const module = "github.com/ambientd/ambientd/"
	for _, program := range []string{"tools/demo", "cmd/ambientd", "cmd/ambient-proxy", "cmd/ambient-cni"} {
		if !slices.Contains(compiled, module+program) {
			t.Errorf("%s is not built by:\n%s", program, recipe)
		}
	}
	for _, unwanted := range []string{
		module + "internal/ctl/", "helm.sh/", "k8s.io/kubectl/", "k8s.io/cli-runtime/", "sigs.k8s.io/kustomize/",
		"k8s.io/client-go/kubernetes", "k8s.io/client-go/applyconfigurations", "k8s.io/client-go/discovery", "k8s.io/client-go/dynamic",
	} {
		if i := slices.IndexFunc(compiled, func(path string) bool { return strings.HasPrefix(path, unwanted) }); i >= 0 {
			t.Errorf("make demo compiles %s", compiled[i])
		}
	}

	// "go test" keeps a result until something that the test itself opened changes.
	_, _ = os.Stat("../../Makefile")
	for dir := range strings.Lines(list("{{if and .Module .Module.Main}}{{.Dir}}{{end}}")) {
		_, _ = os.ReadDir(strings.TrimSpace(dir))
	}
}
