package cniserver

import (
	"bytes"
	"context"
	"encoding/json"
	"io"
	"log/slog"
	"maps"
	"os"
	"slices"
	"syscall"
)

// The plugin's records reach the agent inside its request. Those that no agent
// took are appended to a spool file beside the socket, which the agent empties
// into its log when it starts and at each call.
const (
	spoolSuffix = ".log"
	maxSpool    = 256 << 10
	// maxRecords bounds what one request or one spool adds to the agent's log.
	maxRecords    = 1000
	maxRecordSize = 8 << 10
)

// records collects the output of a JSON log handler, which writes one record at
// a time.
type records []json.RawMessage

func (r *records) Write(line []byte) (int, error) {
	*r = append(*r, bytes.Clone(bytes.TrimSpace(line)))
	return len(line), nil
}

// spool keeps records for the next agent. Logging must never fail a pod, so
// they are dropped if the file is full or cannot be written.
func (r records) spool(socket string) {
	file, err := openSpool(socket, os.O_WRONLY|os.O_APPEND|os.O_CREATE)
	if err != nil {
		return
	}
	defer file.Close()
	var lines []byte
	for _, record := range r {
		lines = append(append(lines, record...), '\n')
	}
	if info, err := file.Stat(); err == nil && info.Size()+int64(len(lines)) <= maxSpool {
		_, _ = file.Write(lines)
	}
}

// openSpool returns the spool, locked until it is closed.
func openSpool(socket string, flags int) (*os.File, error) {
	file, err := os.OpenFile(socket+spoolSuffix, flags|syscall.O_NOFOLLOW, 0o600)
	if err != nil {
		return nil, err
	}
	if err := syscall.Flock(int(file.Fd()), syscall.LOCK_EX); err != nil {
		file.Close()
		return nil, err
	}
	return file, nil
}

func (s *Server) replaySpool(ctx context.Context) {
	if info, err := os.Lstat(s.config.Path + spoolSuffix); err != nil || info.Size() == 0 {
		return
	}
	file, err := openSpool(s.config.Path, os.O_RDWR)
	if err != nil {
		return
	}
	data, err := io.ReadAll(io.LimitReader(file, maxSpool))
	if err == nil {
		err = file.Truncate(0)
	}
	file.Close()
	if err != nil {
		s.config.Logger.Warn("cannot collect the CNI plugin's log", "error", err)
		return
	}
	var spooled records
	for line := range bytes.Lines(data) {
		spooled = append(spooled, line)
	}
	s.replay(ctx, spooled)
}

// replay writes the plugin's records to the agent's log. Their attributes go in
// a group, so that none can pose as one of the agent's.
func (s *Server) replay(ctx context.Context, logs records) {
	for _, raw := range logs[:min(len(logs), maxRecords)] {
		var fields map[string]json.RawMessage
		if len(raw) > maxRecordSize || json.Unmarshal(raw, &fields) != nil {
			continue
		}
		var level slog.Level
		if level.UnmarshalJSON(fields[slog.LevelKey]) != nil {
			level = slog.LevelInfo
		}
		message := fieldText(fields[slog.MessageKey])
		delete(fields, slog.LevelKey)
		delete(fields, slog.MessageKey)
		var attrs []slog.Attr
		for _, key := range slices.Sorted(maps.Keys(fields)) {
			attrs = append(attrs, slog.String(key, fieldText(fields[key])))
		}
		s.config.Logger.LogAttrs(ctx, level, message, slog.String("scope", "cni-plugin"), slog.GroupAttrs("plugin", attrs...))
	}
}

func fieldText(raw json.RawMessage) string {
	var text string
	if json.Unmarshal(raw, &text) != nil {
		return string(raw)
	}
	return text
}
