package env

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"slices"
	"strconv"
	"strings"
	"time"
)

// reader collects every fault, so that one start reports them all. A variable
// that is empty counts as unset, as charts often render one.
type reader struct {
	vars   map[string]string
	faults []error
	// defaults holds the fallback of each variable that was read with one.
	defaults map[string]string
}

func newReader(environ []string) *reader {
	r := &reader{vars: map[string]string{}, defaults: map[string]string{}}
	for _, entry := range environ {
		name, value, _ := strings.Cut(entry, "=")
		r.vars[name] = value
	}
	return r
}

func (r *reader) fail(name, want string) {
	r.faults = append(r.faults, fmt.Errorf("%s=%q: %s", name, r.vars[name], want))
}

func (r *reader) text(name, fallback string) string {
	r.defaults[name] = fallback
	return cmp.Or(r.vars[name], fallback)
}

func parsed[T any](r *reader, name string, fallback T, parse func(string) (T, error)) T {
	r.defaults[name] = fmt.Sprint(fallback)
	text := strings.TrimSpace(r.vars[name])
	if text == "" {
		return fallback
	}
	value, err := parse(text)
	if err != nil {
		r.fail(name, err.Error())
		return fallback
	}
	return value
}

func (r *reader) flag(name string, fallback bool) bool {
	return parsed(r, name, fallback, func(text string) (bool, error) {
		value, err := strconv.ParseBool(text)
		if err != nil {
			return false, errors.New("want true or false")
		}
		return value, nil
	})
}

// choice returns one of the options, and by default the first.
func (r *reader) choice(name string, options ...string) string {
	return parsed(r, name, options[0], func(text string) (string, error) {
		if !slices.Contains(options, text) {
			return "", errors.New("want " + strings.Join(options, " or "))
		}
		return text, nil
	})
}

func (r *reader) number(name string, fallback, lowest, highest int) int {
	return parsed(r, name, fallback, func(text string) (int, error) {
		base := 10
		if digits, ok := strings.CutPrefix(text, "0x"); ok {
			text, base = digits, 16
		}
		value, err := strconv.ParseInt(text, base, 0)
		if err != nil || int(value) < lowest || int(value) > highest {
			return 0, fmt.Errorf("want a whole number from %d to %d", lowest, highest)
		}
		return int(value), nil
	})
}

func (r *reader) duration(name string, fallback, lowest time.Duration) time.Duration {
	return parsed(r, name, fallback, func(text string) (time.Duration, error) {
		value, ok := parseDuration(text)
		if !ok || value < lowest {
			return 0, fmt.Errorf("want a duration such as 30s, 5m or 1d, of at least %s", lowest)
		}
		return value, nil
	})
}

// parseDuration also takes days and bare seconds, as ztunnel does.
func parseDuration(text string) (time.Duration, bool) {
	unit := time.Second
	digits, days := strings.CutSuffix(text, "d")
	if days {
		unit = 24 * time.Hour
	}
	if count, err := strconv.ParseUint(digits, 10, 63); err == nil {
		return time.Duration(count) * unit, count <= uint64(math.MaxInt64/unit)
	}
	value, err := time.ParseDuration(text)
	return value, err == nil
}

// cores reads a Kubernetes CPU quantity, rounded up. It returns 0 if unset.
func (r *reader) cores(name string) int {
	return parsed(r, name, 0, func(text string) (int, error) {
		digits, milli := strings.CutSuffix(text, "m")
		value, err := strconv.ParseFloat(digits, 64)
		if milli {
			value /= 1000
		}
		if err != nil || !(value >= 0 && value <= maxWorkers) {
			return 0, errors.New("want a CPU quantity such as 2 or 500m")
		}
		return int(math.Ceil(value)), nil
	})
}

// withPrefix returns the variables that start with prefix, without it.
func (r *reader) withPrefix(prefix string) map[string]string {
	found := map[string]string{}
	for name, value := range r.vars {
		if key, ok := strings.CutPrefix(name, prefix); ok && key != "" {
			found[key] = value
		}
	}
	return found
}
