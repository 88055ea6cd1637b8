package manifests

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"regexp"
	"strconv"
	"strings"

	"go.yaml.in/yaml/v3"
	"k8s.io/apimachinery/pkg/util/validation"
	kjson "sigs.k8s.io/json"

	"github.com/ambientd/ambientd/internal/kube/resource"
)

// Error tells where a manifest is broken.
type Error struct {
	File string
	Line int // 0 when the fault is with the whole file
	Err  error
}

func (e *Error) Error() string {
	if e.Line == 0 {
		return fmt.Sprintf("%s: %v", e.File, e.Err)
	}
	return fmt.Sprintf("%s:%d: %v", e.File, e.Line, e.Err)
}

func (e *Error) Unwrap() error { return e.Err }

// document is one object of a manifest, checked and with its defaults filled in.
type document struct {
	key  resource.Key
	file string
	line int
	json []byte

	node      string // a pod's
	clusterIP string // a Service's
	needsIP   bool   // a Service that the API server would give an address
}

// parseManifest returns the objects of known kinds in a file, or its first fault.
func parseManifest(file string, data []byte, how *applying) ([]*document, error) {
	p := manifestParser{file: file, applying: how, seen: map[resource.Key]int{}}
	data = bytes.TrimPrefix(data, []byte("\ufeff"))
	err := p.parseYAML(data)
	// JSON is nearly always YAML too, but several values in a row are not.
	if values, ok := jsonAsYAML(data); err != nil && ok && p.badSyntax {
		p = manifestParser{file: file, applying: how, seen: map[resource.Key]int{}}
		for _, value := range values {
			if err = p.parseYAML(value); err != nil {
				break
			}
		}
	}
	if err != nil {
		return nil, err
	}
	return p.documents, nil
}

// jsonAsYAML rewrites each value of a JSON stream in a form that YAML accepts,
// on the line where it began.
func jsonAsYAML(data []byte) (values [][]byte, ok bool) {
	const maxValues = 10_000 // The padding grows with the square of this.
	decoder := json.NewDecoder(bytes.NewReader(data))
	decoder.UseNumber()
	for len(values) < maxValues {
		rest := bytes.TrimLeft(data[decoder.InputOffset():], " \t\r\n")
		var value any
		if err := decoder.Decode(&value); err != nil {
			return values, errors.Is(err, io.EOF)
		}
		text, err := json.Marshal(value)
		if err != nil {
			return nil, false
		}
		lines := min(bytes.Count(data[:len(data)-len(rest)], []byte("\n")), maxValues)
		values = append(values, append(bytes.Repeat([]byte("\n"), lines), text...))
	}
	return nil, false
}

type manifestParser struct {
	values    valueReader
	file      string
	applying  *applying // nil unless for LoadApplied
	documents []*document
	seen      map[resource.Key]int
	badSyntax bool
}

func (p *manifestParser) errorf(line int, format string, args ...any) error {
	return &Error{File: p.file, Line: line, Err: fmt.Errorf(format, args...)}
}

var yamlErrorLine = regexp.MustCompile(`line (\d+): (.*)`)

func (p *manifestParser) yamlError(line int, err error) error {
	if m := yamlErrorLine.FindStringSubmatch(err.Error()); m != nil {
		line, _ = strconv.Atoi(m[1])
		return p.errorf(line, "%s", m[2])
	}
	return p.errorf(line, "%s", strings.TrimPrefix(err.Error(), "yaml: "))
}

// pointAtTab corrects the line of an error about a tab, for which the YAML
// library names the line where the value before it began.
func pointAtTab(err error, data []byte) error {
	if e, ok := errors.AsType[*Error](err); ok && strings.Contains(e.Err.Error(), "tab character") {
		for i, line := range bytes.Split(data, []byte("\n")) {
			if i+1 >= e.Line && bytes.HasPrefix(bytes.TrimLeft(line, " "), []byte("\t")) {
				e.Line = i + 1
				break
			}
		}
	}
	return err
}

func (p *manifestParser) parseYAML(data []byte) error {
	decoder := yaml.NewDecoder(bytes.NewReader(data))
	p.values = valueReader{asKubectl: p.applying != nil, room: maxExpansion*len(data) + freeExpansion}
	for {
		var root yaml.Node
		if err := decoder.Decode(&root); errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			p.badSyntax = true
			return pointAtTab(p.yamlError(1, err), data)
		}
		value, err := p.values.read(root.Content[0], 0)
		if err != nil {
			return p.yamlError(root.Line, err)
		}
		if err := p.add(value, root.Content[0], nil); err != nil {
			return err
		}
	}
}

// add takes an object or a list of them. n is value's place in the file. The
// items of a typed list, such as a PodList, take their kind from implied.
func (p *manifestParser) add(value any, n *yaml.Node, implied map[string]string) error {
	switch value := value.(type) {
	case nil:
		return nil
	case []any:
		for i, item := range value {
			if err := p.add(item, descend(n, strconv.Itoa(i)), implied); err != nil {
				return err
			}
		}
		return nil
	case map[string]any:
		kind, _ := value["kind"].(string)
		apiVersion, _ := value["apiVersion"].(string)
		kind, apiVersion = cmp.Or(kind, implied["kind"]), cmp.Or(apiVersion, implied["apiVersion"])
		if kind == "" {
			return p.errorf(n.Line, "the object has no kind")
		}
		if items, ok := value["items"]; ok && strings.HasSuffix(kind, "List") {
			return p.add(items, descend(n, "items"), map[string]string{"kind": strings.TrimSuffix(kind, "List"), "apiVersion": apiVersion})
		}
		if p.applying != nil && templatePath(apiVersion, kind) != nil {
			return p.addController(apiVersion, kind, value, n)
		}
		if apiVersion == "v1" && kind == "Endpoints" {
			return p.addEndpoints(value, n)
		}
		r, err := resourceOf(apiVersion, kind)
		if err != nil {
			return p.errorf(n.Line, "%w", err)
		} else if r == nil || p.applying != nil && !bearsOnTraffic(r) {
			return nil
		}
		value["kind"], value["apiVersion"] = kind, r.GVK.GroupVersion().String()
		return p.addObject(r, value, n)
	default:
		return p.errorf(n.Line, "expected a Kubernetes object, found plain text")
	}
}

func (p *manifestParser) addObject(r *resource.Type, value map[string]any, n *yaml.Node) error {
	data, err := json.Marshal(value)
	if err != nil {
		return p.errorf(n.Line, "%s: %w", r, err)
	}
	o := r.NewObject()
	unknown, err := kjson.UnmarshalStrict(data, o)
	if err == nil && len(unknown) > 0 && !r.Custom {
		err = unknown[0]
	}
	if istio, ok := o.(interface{ Invalid() error }); ok && err == nil {
		err = cmp.Or(istio.Invalid(), checkTopLevel(value))
	}
	if p.applying != nil && o.GetNamespace() == "" {
		o.SetNamespace(p.applying.namespace)
	}
	if p.applying != nil && o.GetName() == "" && o.GetGenerateName() != "" {
		o.SetName(fmt.Sprint(o.GetGenerateName(), n.Line))
	}
	if err == nil {
		err = admit(r, o)
	}
	if err != nil {
		line, message := locate(n, err)
		subject := r.GVK.Kind
		if name := descend(descend(n, "metadata"), "name").Value; len(validation.IsDNS1123Subdomain(name)) == 0 {
			subject += " " + name
		}
		return p.errorf(line, "%s: %s", subject, message)
	}
	doc, err := newDocument(r, o)
	if err != nil {
		return p.errorf(n.Line, "%s: %w", r, err)
	}
	doc.file, doc.line = p.file, n.Line
	if first, ok := p.seen[doc.key]; ok && p.applying == nil {
		return p.errorf(n.Line, "%s is already defined on line %d", doc.key, first)
	}
	p.seen[doc.key] = n.Line
	p.documents = append(p.documents, doc)
	return nil
}

// checkTopLevel catches a spec's field that has lost its indentation.
func checkTopLevel(value map[string]any) error {
	for field := range value {
		switch field {
		case "apiVersion", "kind", "metadata", "spec", "status":
		default:
			return fmt.Errorf("unknown field %q", field)
		}
	}
	return nil
}
