package telemetry

import (
	"fmt"
	"slices"
	"strings"
	"time"
)

// AccessFilter chooses the connections that the access log shows. The zero
// value shows all of them.
type AccessFilter struct {
	text         string
	alternatives [][]condition
}

type condition struct {
	// field is an index into filterFields, or one of the constants below.
	field           int
	negated, prefix bool
	value           string
	longerThan      time.Duration
}

const (
	failedField = -1 - iota
	durationField
)

var filterFields = [...]string{
	"direction", "src.workload", "src.namespace", "src.identity",
	"dst.service", "dst.workload", "dst.namespace", "dst.identity",
}

func (f *Facts) filterValues() [len(filterFields)]string {
	return [...]string{
		f.direction(), f.SourcePod, f.Source.Namespace, f.identity(&f.Source),
		f.Service.Hostname, f.DestinationPod, f.Destination.Namespace, f.identity(&f.Destination),
	}
}

// ParseAccessFilter reads alternatives that are separated by commas. Each is
// a list of conditions, separated by spaces, that must all hold:
//
//	error
//	duration>1s
//	FIELD=VALUE
//	FIELD!=VALUE
//
// A VALUE that ends in * is a prefix.
func ParseAccessFilter(text string) (AccessFilter, error) {
	filter := AccessFilter{text: text}
	for alternative := range strings.SplitSeq(text, ",") {
		var all []condition
		for word := range strings.FieldsSeq(alternative) {
			c, err := parseCondition(word)
			if err != nil {
				return AccessFilter{}, err
			}
			all = append(all, c)
		}
		if all != nil {
			filter.alternatives = append(filter.alternatives, all)
		}
	}
	return filter, nil
}

func parseCondition(word string) (c condition, err error) {
	if word == "error" {
		return condition{field: failedField}, nil
	}
	if limit, ok := strings.CutPrefix(word, "duration>"); ok {
		c.field = durationField
		c.longerThan, err = time.ParseDuration(limit)
		return c, err
	}
	name, value, ok := strings.Cut(word, "=")
	name, c.negated = strings.CutSuffix(name, "!")
	c.value, c.prefix = strings.CutSuffix(value, "*")
	c.field = slices.Index(filterFields[:], name)
	if !ok || c.field < 0 {
		return c, fmt.Errorf("%q is not error, duration>TIME, FIELD=VALUE or FIELD!=VALUE, where FIELD is one of %s",
			word, strings.Join(filterFields[:], ", "))
	}
	return c, nil
}

// MarshalText returns the text that the filter was parsed from.
func (a AccessFilter) MarshalText() ([]byte, error) { return []byte(a.text), nil }

func (a *AccessFilter) matches(f *Facts, failed bool, duration time.Duration) bool {
	if len(a.alternatives) == 0 {
		return true
	}
	values := f.filterValues()
	fails := func(c condition) bool {
		switch {
		case c.field == failedField:
			return !failed
		case c.field == durationField:
			return duration <= c.longerThan
		case c.prefix:
			return strings.HasPrefix(values[c.field], c.value) == c.negated
		}
		return (values[c.field] == c.value) == c.negated
	}
	return slices.ContainsFunc(a.alternatives, func(all []condition) bool { return !slices.ContainsFunc(all, fails) })
}
