package vm

import (
	"errors"
	"fmt"
	"regexp"
	"strings"
)

var assignment = regexp.MustCompile(`^(?:export[ \t]+)?([A-Za-z_][A-Za-z0-9_]*)=(.*)$`)

// ParseEnv reads NAME=value lines with a shell's quoting. Nothing is expanded or run.
// Its errors never quote a value, which may be a credential.
func ParseEnv(text string) (map[string]string, error) {
	vars := map[string]string{}
	for i, line := range strings.Split(strings.TrimPrefix(text, "\ufeff"), "\n") {
		line = strings.TrimSpace(line)
		if line == "" || line[0] == '#' {
			continue
		}
		match := assignment.FindStringSubmatch(line)
		if match == nil {
			return nil, fmt.Errorf("line %d: want NAME=value", i+1)
		}
		value, err := unquote(match[2])
		if err != nil {
			return nil, fmt.Errorf("line %d: %s: %w", i+1, match[1], err)
		}
		vars[match[1]] = value
	}
	return vars, nil
}

func unquote(text string) (string, error) {
	var value strings.Builder
	var quote byte
	for i := 0; i < len(text); i++ {
		switch c := text[i]; {
		case quote != 0 && c == quote:
			quote = 0
		case quote == '\'':
			value.WriteByte(c)
		case c == '$' || c == '`':
			return "", errors.New("variables and commands are not expanded; put the value in single quotes")
		case c == '\\' && i+1 < len(text) && (quote == 0 || strings.IndexByte("\"\\$`", text[i+1]) >= 0):
			i++
			value.WriteByte(text[i])
		case quote == 0 && (c == '\'' || c == '"'):
			quote = c
		case quote == 0 && (c == ' ' || c == '\t'):
			if !strings.HasPrefix(strings.TrimSpace(text[i:]), "#") {
				return "", errors.New("a value with spaces needs quotes")
			}
			return value.String(), nil
		default:
			value.WriteByte(c)
		}
	}
	if quote != 0 {
		return "", errors.New("a quote is not closed")
	}
	return value.String(), nil
}
