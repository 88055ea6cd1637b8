package telemetry

import (
	"fmt"
	"log/slog"
	"maps"
	"slices"
	"strings"
)

const (
	levelTrace = slog.LevelDebug - 4
	levelOff   = slog.LevelError + 100

	maxFilterScopes = 256
)

func levelName(level slog.Level) string {
	switch {
	case level >= levelOff:
		return "off"
	case level >= slog.LevelError:
		return "error"
	case level >= slog.LevelWarn:
		return "warn"
	case level >= slog.LevelInfo:
		return "info"
	case level >= slog.LevelDebug:
		return "debug"
	}
	return "trace"
}

func parseLevel(name string) (slog.Level, bool) {
	for _, level := range []slog.Level{levelOff, slog.LevelError, slog.LevelWarn, slog.LevelInfo, slog.LevelDebug, levelTrace} {
		if strings.EqualFold(name, levelName(level)) {
			return level, true
		}
	}
	return 0, false
}

// filter maps a scope prefix to the lowest level logged. The empty prefix is the default.
type filter map[string]slog.Level

// with returns f plus directives such as "info,access=off".
func (f filter) with(directives string) (filter, error) {
	next := maps.Clone(f)
	for directive := range strings.SplitSeq(directives, ",") {
		directive = strings.TrimSpace(directive)
		if directive == "" {
			continue
		}
		scope, name, scoped := strings.Cut(directive, "=")
		if !scoped {
			scope, name = "", directive
		}
		level, ok := parseLevel(name)
		if !ok || scoped && !isToken(scope) {
			return nil, fmt.Errorf("%q is not LEVEL or SCOPE=LEVEL, where LEVEL is off, error, warn, info, debug or trace", directive)
		}
		// A filter that was written for ztunnel names its crate.
		for strings.HasPrefix(scope, "ztunnel::") {
			scope = strings.TrimPrefix(scope, "ztunnel::")
		}
		if scope == "ztunnel" {
			scope = ""
		}
		next[scope] = level
		if len(next) > maxFilterScopes {
			return nil, fmt.Errorf("the filter names more than %d scopes", maxFilterScopes)
		}
	}
	return next, nil
}

func (f filter) level(scope string) slog.Level {
	for {
		if level, ok := f[scope]; ok || scope == "" {
			return level
		}
		scope = scope[:len(scope)-1]
	}
}

func (f filter) String() string {
	var b strings.Builder
	for _, scope := range slices.Sorted(maps.Keys(f)) {
		if scope != "" {
			b.WriteString(scope + "=" + levelName(f[scope]) + ",")
		}
	}
	return b.String() + levelName(f[""])
}

// CheckFilter reports what is wrong with the text of a log filter.
func CheckFilter(directives string) error {
	_, err := filter{}.with(directives)
	return err
}
