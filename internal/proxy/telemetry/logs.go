package telemetry

import (
	"context"
	"fmt"
	"io"
	"log/slog"
	"slices"
	"sync"
	"time"

	"github.com/ambientd/ambientd/internal/sys/logsink"
)

// LogOptions configure Logs.
type LogOptions struct {
	JSON bool
	// Filter is in RUST_LOG's syntax, such as "info,access=off,dns=debug". A
	// scope that it does not name is logged at info.
	Filter string
}

// Logs is the proxy's log stream. Logging never blocks: if the reader falls
// far behind, lines are dropped and counted.
type Logs struct {
	json bool
	sink *logsink.Sink

	mu               sync.Mutex
	initial, current filter
	levels           map[string]*slog.LevelVar
}

// OpenLogs starts writing to out. Close it before the process exits.
func OpenLogs(out io.Writer, opts LogOptions) (*Logs, error) {
	initial, err := filter{"": slog.LevelInfo}.with(opts.Filter)
	if err != nil {
		return nil, fmt.Errorf("log filter: %w", err)
	}
	l := &Logs{json: opts.JSON, sink: logsink.New(out), initial: initial, current: initial, levels: map[string]*slog.LevelVar{}}
	go l.sink.Run(func(dropped uint64) {
		ln := l.begin(time.Now(), slog.LevelWarn, "log", "lines were dropped because the log's reader is too slow")
		ln.number("lines", dropped)
		l.end(ln)
	})
	return l, nil
}

// Close writes what is pending. Later lines are lost.
func (l *Logs) Close() { l.sink.Close() }

// Logger returns the logger of a scope, such as "proxy" or "xds".
func (l *Logs) Logger(scope string) *slog.Logger {
	return slog.New(&handler{logs: l, scope: scope, level: l.level(scope)})
}

func (l *Logs) level(scope string) *slog.LevelVar {
	l.mu.Lock()
	defer l.mu.Unlock()
	level := l.levels[scope]
	if level == nil {
		level = new(slog.LevelVar)
		level.Set(l.current.level(scope))
		l.levels[scope] = level
	}
	return level
}

// Filter returns the filter in force.
func (l *Logs) Filter() string {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.current.String()
}

// ChangeFilter adds directives to the filter in force or, with reset, to the
// initial one. After an error nothing has changed.
func (l *Logs) ChangeFilter(reset bool, directives string) error {
	l.mu.Lock()
	defer l.mu.Unlock()
	base := l.current
	if reset {
		base = l.initial
	}
	next, err := base.with(directives)
	if err != nil {
		return err
	}
	l.current = next
	for scope, level := range l.levels {
		level.Set(next.level(scope))
	}
	return nil
}

// handler is the slog.Handler of one scope. Groups become dotted key prefixes.
type handler struct {
	logs   *Logs
	scope  string
	level  *slog.LevelVar
	prefix string
	attrs  []slog.Attr
}

func (h *handler) Enabled(_ context.Context, level slog.Level) bool { return level >= h.level.Level() }

func (h *handler) Handle(_ context.Context, r slog.Record) error {
	ln := h.logs.begin(r.Time, r.Level, h.scope, r.Message)
	for _, a := range h.attrs {
		ln.attr("", a)
	}
	r.Attrs(func(a slog.Attr) bool {
		ln.attr(h.prefix, a)
		return true
	})
	h.logs.end(ln)
	return nil
}

func (h *handler) WithAttrs(attrs []slog.Attr) slog.Handler {
	next := *h
	next.attrs = slices.Clip(h.attrs)
	for _, a := range attrs {
		next.attrs = append(next.attrs, slog.Attr{Key: h.prefix + a.Key, Value: a.Value})
	}
	return &next
}

func (h *handler) WithGroup(name string) slog.Handler {
	next := *h
	next.prefix += name + "."
	return &next
}
