package suggest

import (
	"maps"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"unicode"

	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/util/sets"
)

// The output is laid out by hand, because it is for people to read and has comments.

// plainWord is what no YAML reader takes for a number, a date, a boolean or syntax. The booleans are all short.
var plainWord = regexp.MustCompile(`^[a-z][-a-z0-9./]*$`)

// scalar relies on YAML having all of Go's escapes.
func scalar(text string) string {
	if plainWord.MatchString(text) && !slices.Contains([]string{"y", "n", "yes", "no", "on", "off", "true", "false", "null"}, text) {
		return text
	}
	return strconv.QuoteToASCII(text)
}

func list(items []string) string {
	quoted := make([]string, len(items))
	for i, item := range items {
		quoted[i] = scalar(item)
	}
	return "[" + strings.Join(quoted, ", ") + "]"
}

func portList(ports sets.Set[uint16]) string {
	var numbers []string
	for _, port := range sets.List(ports) {
		numbers = append(numbers, strconv.Itoa(int(port)))
	}
	return list(numbers)
}

// mapping writes a field of the metadata, or nothing if it is empty.
func mapping(field string, pairs map[string]string) (text string) {
	for _, key := range slices.Sorted(maps.Keys(pairs)) {
		text += "    " + scalar(key) + ": " + scalar(pairs[key]) + "\n"
	}
	if text == "" {
		return ""
	}
	return "  " + field + ":\n" + text
}

func matchLabels(selector labels.Set) string {
	var pairs []string
	for _, key := range slices.Sorted(maps.Keys(selector)) {
		pairs = append(pairs, scalar(key)+": "+scalar(selector[key]))
	}
	if pairs == nil {
		return ""
	}
	return "  selector: {matchLabels: {" + strings.Join(pairs, ", ") + "}}\n"
}

// comment keeps each line on its own, whatever names are in it.
func comment(indent string, lines ...string) (text string) {
	for _, line := range lines {
		text += indent + "# " + strings.Map(func(r rune) rune {
			if unicode.IsPrint(r) {
				return r
			}
			return ' '
		}, line) + "\n"
	}
	return text
}
