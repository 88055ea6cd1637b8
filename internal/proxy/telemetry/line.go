package telemetry

import (
	"log/slog"
	"net/netip"
	"strconv"
	"sync"
	"time"
	"unicode/utf8"
)

// line builds one log line in the plain or the JSON format.
type line struct {
	buf    []byte
	json   bool
	fields int
}

var lines = sync.Pool{New: func() any { return &line{buf: make([]byte, 0, 1024)} }}

func (l *Logs) begin(at time.Time, level slog.Level, scope, message string) *line {
	const layout = "2006-01-02T15:04:05.000000Z"
	ln := lines.Get().(*line)
	b := ln.buf[:0]
	if l.json {
		b = append(append(b, `{"level":"`...), levelName(level)...)
		b = at.UTC().AppendFormat(append(b, `","time":"`...), layout)
		b = appendEscaped(append(b, `","scope":"`...), scope, true)
		b = append(appendEscaped(append(b, `","message":"`...), message, true), '"')
	} else {
		b = append(at.UTC().AppendFormat(b, layout), '\t')
		b = append(append(b, levelName(level)...), '\t')
		b = append(appendEscaped(b, scope, false), '\t')
		b = append(appendEscaped(b, message, false), '\t')
	}
	*ln = line{buf: b, json: l.json}
	return ln
}

func (l *Logs) end(ln *line) {
	if ln.json {
		ln.buf = append(ln.buf, '}')
	}
	ln.buf = append(ln.buf, '\n')
	_, _ = l.sink.Write(ln.buf)
	if cap(ln.buf) <= keptLineBuffer {
		lines.Put(ln)
	}
}

func (ln *line) key(key string) {
	if ln.json {
		ln.buf = append(appendEscaped(append(ln.buf, ',', '"'), key, true), '"', ':')
		return
	}
	ln.fields++
	if ln.fields > 1 {
		ln.buf = append(ln.buf, ' ')
	}
	ln.buf = append(appendEscaped(ln.buf, key, false), '=')
}

func (ln *line) text(key, value string) {
	ln.key(key)
	ln.buf = append(appendEscaped(append(ln.buf, '"'), value, true), '"')
}

func (ln *line) known(key, value string) {
	if value != "" {
		ln.text(key, value)
	}
}

// word leaves out the quotes in the plain format, if the value is safe without them.
func (ln *line) word(key, value string) {
	if ln.json || !isToken(value) {
		ln.known(key, value)
		return
	}
	ln.key(key)
	ln.buf = append(ln.buf, value...)
}

func (ln *line) address(key string, value netip.AddrPort) {
	if !value.IsValid() {
		return
	}
	value = netip.AddrPortFrom(value.Addr().Unmap().WithZone(""), value.Port())
	ln.key(key)
	if ln.json {
		ln.buf = append(value.AppendTo(append(ln.buf, '"')), '"')
	} else {
		ln.buf = value.AppendTo(ln.buf)
	}
}

func (ln *line) number(key string, value uint64) {
	ln.key(key)
	ln.buf = strconv.AppendUint(ln.buf, value, 10)
}

func (ln *line) attr(prefix string, a slog.Attr) {
	switch v := a.Value.Resolve(); v.Kind() {
	case slog.KindGroup:
		if a.Key != "" {
			prefix += a.Key + "."
		}
		for _, member := range v.Group() {
			ln.attr(prefix, member)
		}
	case slog.KindInt64, slog.KindUint64, slog.KindBool:
		ln.key(prefix + a.Key)
		ln.buf = append(ln.buf, v.String()...)
	case slog.KindTime:
		ln.text(prefix+a.Key, v.Time().UTC().Format(time.RFC3339Nano))
	default:
		if a.Key != "" {
			ln.text(prefix+a.Key, v.String())
		}
	}
}

// appendEscaped keeps a value on its line, and if quoted, between its quotes.
// The escapes are JSON's.
func appendEscaped(b []byte, s string, quoted bool) []byte {
	const hex = "0123456789abcdef"
	start := 0
	for i := 0; i < len(s); {
		c := s[i]
		if plainByte[c] || !quoted && (c == '"' || c == '\\') {
			i++
			continue
		}
		r, size := utf8.DecodeRuneInString(s[i:])
		if r > 0x9f && r != utf8.RuneError && r != '\u2028' && r != '\u2029' {
			i += size
			continue
		}
		b = append(b, s[start:i]...)
		switch c {
		case '"', '\\':
			b = append(b, '\\', c)
		case '\n':
			b = append(b, `\n`...)
		case '\t':
			b = append(b, `\t`...)
		default:
			b = append(b, '\\', 'u', hex[r>>12], hex[r>>8&15], hex[r>>4&15], hex[r&15])
		}
		i += size
		start = i
	}
	return append(b, s[start:]...)
}

var plainByte = func() (table [256]bool) {
	for c := ' '; c <= '~'; c++ {
		table[c] = c != '"' && c != '\\'
	}
	return table
}()

// keptLineBuffer is the largest buffer that is used again for another line.
const keptLineBuffer = 256 << 10
