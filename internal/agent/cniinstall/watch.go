package cniinstall

import (
	"context"
	"path/filepath"
	"time"

	"github.com/fsnotify/fsnotify"

	"github.com/ambientd/ambientd/cniserver"
	"github.com/ambientd/ambientd/internal/sys/pace"
)

const (
	// settleTime gathers the events of one rewrite into one pass.
	settleTime = 10 * time.Millisecond
	// pollInterval covers what inotify misses: a replaced directory, the target
	// of a link, and a node that has run out of watches.
	pollInterval = time.Second
)

// Run installs the plugin, and reinstalls it whenever that is undone, until ctx
// ends. It leaves the install in place. Failures are retried, and show in Ready.
func (in *Installer) Run(ctx context.Context) error {
	removeTemporaries(in.config.ConfDir, in.config.BinDir)

	var events <-chan fsnotify.Event
	var overflows <-chan error
	watcher, err := fsnotify.NewWatcher()
	if err != nil {
		in.config.Logger.Warn("cannot watch the CNI directories; polling them", "error", err)
	} else {
		defer watcher.Close()
		events, overflows = watcher.Events, watcher.Errors
	}

	timer, due := time.NewTimer(0), time.Now()
	defer timer.Stop()
	runWithin := func(d time.Duration) {
		if at := time.Now().Add(d); due.IsZero() || at.Before(due) {
			timer.Reset(d)
			due = at
		}
	}
	for {
		select {
		case <-ctx.Done():
			return nil
		case event := <-events:
			if name := filepath.Base(event.Name); isConfigName(name) || name == cniserver.PluginType || name == istioPlugin {
				runWithin(settleTime)
			}
		case <-overflows:
			runWithin(settleTime)
		case <-timer.C:
			due = time.Time{}
			if watcher != nil {
				// Adding again is harmless, and picks up a directory that is new.
				_ = watcher.Add(in.config.ConfDir)
				_ = watcher.Add(in.config.BinDir)
			}
			if pause := in.pass(); pause > 0 {
				runWithin(pause)
			}
			runWithin(pace.UntilBeat(pollInterval))
		}
	}
}
