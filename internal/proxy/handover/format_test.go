package handover

import (
	"fmt"
	"os"
	"reflect"
	"slices"
	"strings"
	"testing"

	"github.com/ambientd/ambientd/internal/testkit/expect"
)

// The file lists every field that a release has written. Lines may be added to
// it, and none changed or removed.
const pinnedFields = "testdata/fields.txt"

// fields describes each field that can be reached from t, once.
func fields(t *testing.T, name string, of reflect.Type, lines map[string]bool) {
	for of.Kind() == reflect.Pointer || of.Kind() == reflect.Slice || of.Kind() == reflect.Array {
		of = of.Elem()
	}
	if pkg := of.PkgPath(); pkg != "" && pkg != reflect.TypeFor[Parcel]().PkgPath() {
		if !slices.Contains([]string{"net/netip", "syscall", "time"}, pkg) {
			t.Errorf("%s has a type of package %s", name, pkg)
		}
		return
	}
	if of.Kind() != reflect.Struct {
		if of.Name() != of.Kind().String() {
			lines[fmt.Sprintln(of.Name(), of.Kind())] = true
		}
		return
	}
	for f := range of.Fields() {
		name := of.Name() + "." + f.Name
		lines[fmt.Sprintln(name, strings.ReplaceAll(f.Type.String(), "handover.", ""))] = true
		fields(t, name, f.Type, lines)
	}
}

func TestTheFormatsNamesAndTypesArePinned(t *testing.T) {
	pinned, err := os.ReadFile(pinnedFields)
	expect.NoError(t, err)
	lines := map[string]bool{}
	fields(t, "Parcel", reflect.TypeFor[Parcel](), lines)
	for line := range strings.Lines(string(pinned)) {
		if !lines[line] {
			t.Errorf("other releases read and write a field that is gone: %s", line)
		}
		delete(lines, line)
	}
	for line := range lines {
		t.Errorf("%s lacks the new field: %s", pinnedFields, line)
	}
}
