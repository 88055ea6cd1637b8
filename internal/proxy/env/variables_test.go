package env

import (
	"maps"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
)

func TestEveryVariableThatIsReadIsDescribed(t *testing.T) {
	r := newReader(nil)
	if _, err := r.config(); err != nil {
		t.Fatal(err)
	}
	// These names are put together from parts.
	read := []string{"ALT_XDS_HOSTNAME", "ALT_CA_HOSTNAME", "XDS_HEADER_*", "CA_HEADER_*", "ISTIO_META_*", "ISTIO_METAJSON_*"}
	read = slices.AppendSeq(read, maps.Keys(r.defaults))
	literal := regexp.MustCompile(`"([A-Z][A-Z0-9_]+[A-Z0-9])"`)
	notSettings := []string{"ALLOW_ANY", "REGISTRY_ONLY", "XDS", "KUBERNETES_SERVICE_HOST"}
	files, _ := filepath.Glob("*.go")
	for _, file := range files {
		if file == "variables.go" || strings.HasSuffix(file, "_test.go") {
			continue
		}
		source, err := os.ReadFile(file)
		if err != nil {
			t.Fatal(err)
		}
		for _, match := range literal.FindAllSubmatch(source, -1) {
			if name := string(match[1]); !slices.Contains(notSettings, name) {
				read = append(read, name)
			}
		}
	}
	var described []string
	for _, group := range Describe() {
		for _, v := range group.Variables {
			described = append(described, v.Name)
		}
	}
	slices.Sort(read)
	slices.Sort(described)
	if diff := cmp.Diff(slices.Compact(read), described); diff != "" {
		t.Errorf("variables.go does not match the parser (-read +described):\n%s", diff)
	}
}
