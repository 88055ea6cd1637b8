package manifests

import (
	"fmt"
	"strings"

	"go.yaml.in/yaml/v3"
)

const (
	// A file's aliases may expand it to so many times its size, plus a little.
	maxExpansion, freeExpansion = 4, 4 << 20
	maxNesting                  = 1000
)

// valueReader turns YAML nodes into what encoding/json would give. The YAML library's own decoder compares every
// two keys of a mapping, and counts an alias as one node however long its text is.
type valueReader struct {
	// asKubectl lets a repeated key replace the first, and reads YAML 1.1's booleans.
	asKubectl bool
	room      int
}

type valueError struct {
	line int
	text string
}

func (e *valueError) Error() string { return fmt.Sprintf("line %d: %s", e.line, e.text) }

func (r *valueReader) read(n *yaml.Node, depth int) (any, error) {
	if r.room -= len(n.Value) + 1; r.room < 0 {
		return nil, &valueError{n.Line, fmt.Sprintf("aliases make the file over %d times as large", maxExpansion)}
	}
	if depth > maxNesting {
		return nil, &valueError{n.Line, fmt.Sprintf("values are nested over %d deep, or an anchor contains itself", maxNesting)}
	}
	switch n.Kind {
	case yaml.AliasNode:
		return r.read(n.Alias, depth+1)
	case yaml.MappingNode:
		return r.readMapping(n, depth)
	case yaml.SequenceNode:
		items := make([]any, len(n.Content))
		for i, child := range n.Content {
			var err error
			if items[i], err = r.read(child, depth+1); err != nil {
				return nil, err
			}
		}
		return items, nil
	}
	return r.readScalar(n)
}

func (r *valueReader) readScalar(n *yaml.Node) (value any, err error) {
	if tag := n.ShortTag(); tag != "!!str" && tag != "!!timestamp" {
		err = n.Decode(&value)
		return value, err
	}
	if r.asKubectl && n.Style == 0 {
		switch strings.ToLower(n.Value) {
		case "y", "yes", "on":
			return true, nil
		case "n", "no", "off":
			return false, nil
		}
	}
	return n.Value, nil
}

func (r *valueReader) readMapping(n *yaml.Node, depth int) (map[string]any, error) {
	fields, lines := map[string]any{}, map[string]int{}
	var merged []any
	for i := 0; i+1 < len(n.Content); i += 2 {
		key := n.Content[i]
		if key.Kind == yaml.AliasNode {
			key = key.Alias
		}
		r.room -= len(key.Value)
		value, err := r.read(n.Content[i+1], depth+1)
		list, isList := value.([]any)
		switch first, repeated := lines[key.Value]; {
		case err != nil:
			return nil, err
		case key.Kind != yaml.ScalarNode:
			return nil, &valueError{key.Line, "a key must be text; is this a template?"}
		case key.Tag == "!!merge" && isList:
			merged = append(merged, list...)
		case key.Tag == "!!merge":
			merged = append(merged, value)
		case repeated && !r.asKubectl:
			return nil, &valueError{key.Line, fmt.Sprintf("mapping key %q already defined at line %d", key.Value, first)}
		default:
			fields[key.Value], lines[key.Value] = value, key.Line
		}
	}
	for _, source := range merged {
		defaults, ok := source.(map[string]any)
		if !ok {
			return nil, &valueError{n.Line, "<< needs a mapping, or a list of them"}
		}
		for key, value := range defaults {
			if _, set := fields[key]; !set {
				fields[key] = value
			}
		}
	}
	return fields, nil
}
