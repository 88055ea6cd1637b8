package membership

import (
	"fmt"
	"strings"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"sigs.k8s.io/yaml"
)

const defaultSelectors = `
- podSelector:
    matchLabels: {istio.io/dataplane-mode: ambient}
- podSelector:
    matchExpressions:
    - {key: istio.io/dataplane-mode, operator: NotIn, values: [none]}
  namespaceSelector:
    matchLabels: {istio.io/dataplane-mode: ambient}
`

// Selectors is a list of pairs of a pod selector and a namespace selector.
// The zero value matches nothing.
type Selectors struct {
	entries []selector
	// text is what they were parsed from.
	text string
}

// MarshalJSON writes the list that ParseSelectors reads.
func (s Selectors) MarshalJSON() ([]byte, error) { return yaml.YAMLToJSON([]byte(s.text)) }

// UnmarshalJSON is ParseSelectors.
func (s *Selectors) UnmarshalJSON(data []byte) (err error) {
	*s, err = ParseSelectors(string(data))
	return err
}

type selector struct {
	pod, namespace labels.Selector
	description    string
}

// DefaultSelectors match a pod that has ModeLabel set to ModeAmbient, and a
// pod in a namespace so labelled unless the pod's own label is ModeNone.
func DefaultSelectors() Selectors {
	selectors, err := ParseSelectors(defaultSelectors)
	if err != nil {
		panic(err)
	}
	return selectors
}

// ParseSelectors reads a YAML or JSON list whose entries have a podSelector
// and a namespaceSelector. Both must match, and a missing one matches
// everything. An unknown key is an error, because a misspelt selector would
// otherwise match every pod.
func ParseSelectors(text string) (Selectors, error) {
	var entries []*struct {
		Pod       metav1.LabelSelector `json:"podSelector"`
		Namespace metav1.LabelSelector `json:"namespaceSelector"`
	}
	if err := yaml.UnmarshalStrict([]byte(text), &entries); err != nil {
		return Selectors{}, fmt.Errorf("want a list of podSelector and namespaceSelector pairs: %w", err)
	}
	parsed := Selectors{text: text}
	for i, entry := range entries {
		if entry == nil {
			return Selectors{}, fmt.Errorf("entry %d is blank; write {} to select every pod", i+1)
		}
		pod, err := metav1.LabelSelectorAsSelector(&entry.Pod)
		if err != nil {
			return Selectors{}, fmt.Errorf("entry %d: podSelector: %w", i+1, err)
		}
		namespace, err := metav1.LabelSelectorAsSelector(&entry.Namespace)
		if err != nil {
			return Selectors{}, fmt.Errorf("entry %d: namespaceSelector: %w", i+1, err)
		}
		parsed.entries = append(parsed.entries, selector{pod, namespace, describe(pod, namespace)})
	}
	return parsed, nil
}

func describe(pod, namespace labels.Selector) string {
	var parts []string
	if !namespace.Empty() {
		parts = append(parts, "the namespace matches "+namespace.String())
	}
	if !pod.Empty() {
		parts = append(parts, "the pod matches "+pod.String())
	}
	if len(parts) == 0 {
		return "a selector matches every pod"
	}
	return strings.Join(parts, " and ")
}

func (s Selectors) match(pod, namespace labels.Set) (selector, bool) {
	for _, entry := range s.entries {
		if entry.pod.Matches(pod) && entry.namespace.Matches(namespace) {
			return entry, true
		}
	}
	return selector{}, false
}
