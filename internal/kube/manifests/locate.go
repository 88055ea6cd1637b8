package manifests

import (
	"fmt"
	"regexp"
	"strconv"
	"strings"

	"go.yaml.in/yaml/v3"
)

// The decoders see JSON that was made from the manifest, so their positions mean
// nothing to its author. Their messages do name a field or a value, though.
var (
	wrongType     = regexp.MustCompile(`cannot unmarshal (.+) into Go struct field \w*\.(\S+) of type (\S+)`)
	quoted        = regexp.MustCompile(`"([^"]+)"`)
	pathSeparator = regexp.MustCompile(`[.\[\]]+`)
)

// locate finds the line within object that a decoding error is about, and words
// the error for the manifest's author.
func locate(object *yaml.Node, err error) (line int, message string) {
	message = err.Error()
	if m := wrongType.FindStringSubmatch(message); m != nil {
		message = fmt.Sprintf("%s needs a value of type %s, not %s", m[2], m[3], m[1])
		if m[3] == "string" {
			message += "; put the value in quotes"
		}
		return follow(object, m[2]).Line, message
	}
	if m := quoted.FindStringSubmatch(message); m != nil {
		if n := findText(object, m[1]); n != nil {
			return n.Line, message
		}
		return follow(object, m[1]).Line, message
	}
	return object.Line, message
}

// follow walks a path such as spec.ports[0].name as far as it leads.
func follow(n *yaml.Node, path string) *yaml.Node {
	for _, step := range pathSeparator.Split(path, -1) {
		n = descend(n, step)
	}
	return n
}

// descend returns a mapping's value or a sequence's item, or n if it has none such.
func descend(n *yaml.Node, step string) *yaml.Node {
	if i, err := strconv.Atoi(step); err == nil && n.Kind == yaml.SequenceNode && i >= 0 && i < len(n.Content) {
		return n.Content[i]
	}
	for i := 0; n.Kind == yaml.MappingNode && i+1 < len(n.Content); i += 2 {
		if n.Content[i].Value == step {
			return n.Content[i+1]
		}
	}
	return n
}

func findText(n *yaml.Node, text string) *yaml.Node {
	if n.Kind == yaml.ScalarNode && strings.TrimSpace(n.Value) == text {
		return n
	}
	for _, child := range n.Content {
		if found := findText(child, text); found != nil {
			return found
		}
	}
	return nil
}
