package ambient

import (
	"go/ast"
	"go/parser"
	"go/token"
	"path/filepath"
	"reflect"
	"strings"
	"testing"

	"github.com/ambientd/ambientd/internal/testkit/expect"
)

// inspectSource visits the syntax of the package's own files.
func inspectSource(t *testing.T, visit func(file string, node ast.Node)) {
	files, err := filepath.Glob("*.go")
	expect.NoError(t, err)
	for _, name := range files {
		if strings.HasSuffix(name, "_test.go") {
			continue
		}
		file, err := parser.ParseFile(token.NewFileSet(), name, nil, 0)
		expect.NoError(t, err)
		for node := range ast.Preorder(file) {
			visit(name, node)
		}
	}
}

// constantsOf returns the values of a string type's constants.
func constantsOf(t *testing.T, typeName string) (values []string) {
	inspectSource(t, func(_ string, node ast.Node) {
		if spec, ok := node.(*ast.ValueSpec); ok && len(spec.Values) == 1 {
			if name, ok := spec.Type.(*ast.Ident); ok && name.Name == typeName {
				values = append(values, strings.Trim(spec.Values[0].(*ast.BasicLit).Value, `"`))
			}
		}
	})
	return values
}

func TestOnlyTheDataplaneTouchesItsFields(t *testing.T) {
	uses := 0
	inspectSource(t, func(file string, node ast.Node) {
		member, ok := node.(*ast.SelectorExpr)
		if !ok {
			return
		}
		if owner, ok := member.X.(*ast.SelectorExpr); ok && strings.EqualFold(owner.Sel.Name, "dataplane") {
			uses++
			if _, isField := reflect.TypeFor[MeshDataplane]().FieldByName(member.Sel.Name); isField {
				t.Errorf("%s reaches into MeshDataplane.%s; give it a method", file, member.Sel.Name)
			}
		}
	})
	expect.Equal(t, "uses of the data plane were found", uses > 0, true)
}
