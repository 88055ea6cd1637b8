// Package cniinstall keeps the CNI plugin installed on a node: its binary in the
// runtime's plugin directory, and its entry in the configuration that the
// runtime uses.
//
// Every pass reads the directory (files.go), decides what it should hold
// (plan.go, which does no I/O) and writes the difference. File events and a
// timer start passes (watch.go). Stopping changes nothing on the node, so pods
// wait for the next agent through an upgrade or a reboot.
//
// Two rules protect the node. Nothing is deleted while something else may name
// it (wrappers.go, uninstall.go). And an owned copy does not outlive its
// original, whose absence is how a CNI says that the node has no network.
package cniinstall

import (
	"bytes"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/ambientd/ambientd/cniserver"
)

const (
	// stuckAfter is how long a pass may take before liveness fails.
	stuckAfter = time.Minute
	// orphanGrace is how long an owned copy outlasts its original, which a CNI may
	// delete only to write it again.
	orphanGrace = 5 * time.Second
	// multusStartTime is how long after copying its binary Multus may take to write its file.
	multusStartTime = 10 * time.Minute
)

var (
	errNotInstalled = errors.New("the CNI plugin is not installed yet")
	errUninstalled  = errors.New("the CNI plugin has been uninstalled")
)

// Installer installs the plugin and keeps it installed.
type Installer struct {
	config  Config
	entry   entry
	metrics metrics

	// The probes read these without mu, which is held during disk I/O.
	unready   atomic.Pointer[error]
	busySince atomic.Pointer[time.Time]

	// mu is held for a whole pass or uninstall, and guards what follows.
	mu          sync.Mutex
	binary      binary
	conflict    conflict
	installed   plan      // the last plan that was carried out
	orphanedAt  time.Time // when the owned copy was first seen without its original, or zero
	uninstalled bool
	warned      map[string]bool
}

// New checks the configuration. It changes nothing on the node.
func New(config Config) (*Installer, error) {
	config, err := config.withDefaults()
	if err != nil {
		return nil, err
	}
	e, err := newEntry(config.Plugin, config.NetworkConfig)
	if err != nil {
		return nil, err
	}
	if keys := e.unreadKeys(); len(keys) > 0 {
		config.Logger.Warn("CNI_NETWORK_CONFIG has keys that the plugin does not read", "keys", keys)
	}
	in := &Installer{
		config: config,
		entry:  e,
		binary: binary{source: config.BinarySource, target: filepath.Join(config.BinDir, cniserver.PluginType)},
	}
	in.unready.Store(&errNotInstalled)
	in.metrics = newMetrics(config.Metrics, in.Ready)
	return in, nil
}

// Ready returns nil while the runtime will call the plugin for new pods, and
// otherwise the reason.
func (in *Installer) Ready() error { return *in.unready.Load() }

// Rehearse returns what would keep Run from making the installer ready. It changes nothing on the node.
func (in *Installer) Rehearse() error {
	if _, err := os.Stat(in.binary.source); err != nil {
		return fmt.Errorf("reading the CNI plugin's binary: %w", err)
	}
	for _, dir := range []string{in.config.BinDir, in.config.ConfDir} {
		if err := unix.Access(dir, unix.W_OK); err != nil && !errors.Is(err, fs.ErrNotExist) {
			return fmt.Errorf("writing to %s: %w", dir, err)
		}
	}
	in.mu.Lock()
	defer in.mu.Unlock()
	n, err := in.readNode()
	if err != nil {
		return err
	}
	p, err := planInstall(in.config, in.entry, n)
	return errors.Join(err, p.bypassed)
}

// Healthy returns an error if the installer is stuck. A failing install is not
// that: a restart would not cure it, and Ready reports it.
func (in *Installer) Healthy() error {
	if since := in.busySince.Load(); since != nil && time.Since(*since) > stuckAfter {
		return fmt.Errorf("the CNI installer has been waiting for the disk for %v", time.Since(*since).Round(time.Second))
	}
	return nil
}

// pass brings the node to the wanted state. It returns a pause if it held off
// from writing and should be run again after that.
func (in *Installer) pass() (pause time.Duration) {
	in.mu.Lock()
	defer in.mu.Unlock()
	if in.uninstalled {
		return 0
	}
	now := time.Now()
	in.busySince.Store(&now)
	defer in.busySince.Store(nil)

	if pause := in.conflict.wait(now); pause > 0 {
		return pause
	}
	// The binary goes first: an entry without it would fail every pod.
	var skipped []error
	err := in.installBinary()
	if err == nil {
		skipped, err = in.installConfig()
	}
	if errors.Is(err, errChanged) {
		pause = settleTime
	}
	if fight := in.conflict.err(time.Now()); fight != nil {
		err = fight
	}
	in.report(err, skipped)
	return pause
}

func (in *Installer) installBinary() error {
	if exists(in.binary.marker()) {
		if err := os.Remove(in.binary.marker()); err != nil {
			return fmt.Errorf("putting the CNI plugin back in force: %w", err)
		}
	}
	if in.binary.current() {
		return nil
	}
	if err := in.binary.install(); err != nil {
		in.metrics.installs.WithLabelValues(resultBinaryFailure).Inc()
		return fmt.Errorf("installing the CNI plugin's binary: %w", err)
	}
	if in.installed.target != "" {
		in.undone(in.binary.target, "check for a second ambientd agent, or a program that manages this directory")
	}
	in.config.Logger.Info("installed the CNI plugin's binary", "path", in.binary.target)
	return nil
}

func (in *Installer) installConfig() (skipped []error, err error) {
	n, err := in.readAndRepoint()
	if err != nil {
		return nil, err
	}
	p, err := planInstall(in.config, in.entry, n)
	if err != nil {
		return nil, errors.Join(err, in.removeOrphans(n))
	}
	in.orphanedAt = time.Time{}
	path := in.path(p.target)
	current, _ := n.file(p.target)
	first := in.installed.target == ""
	write := !sameJSON(current.data, p.data) || first && current.mode != in.permissions(p)
	// Following a change in the primary's file is no conflict, since ours was
	// intact. A single-plugin file that keeps coming back is one.
	damaged := write && !sameJSON(current.data, in.installed.data)
	if p.target == in.installed.target && (damaged || p.mode == Chained && len(p.remove) > 0) {
		in.undone(path, suspect(in.config, n, p))
	}
	if write {
		err = writeConfig(path, current.data, p.data, in.permissions(p))
	}
	if err == nil {
		err = in.removeFiles(p.remove)
	}
	for _, f := range p.unchain {
		if err == nil {
			err = in.removeEntry(n, f)
		}
	}
	if err != nil {
		in.metrics.installs.WithLabelValues(resultConfigFailure).Inc()
		return p.skipped, fmt.Errorf("installing the CNI configuration %s: %w", path, err)
	}
	if write || first {
		in.metrics.installs.WithLabelValues(resultSuccess).Inc()
		in.config.Logger.Info("installed the CNI configuration", "path", path, "mode", p.mode.String())
	}
	if p.mode != in.config.Mode {
		p.skipped = append(p.skipped, fmt.Errorf("chained into %s, since an owned copy cannot take that file's place; "+
			"pods can start uncaptured when its CNI rewrites it", p.target))
	}
	in.installed = p
	return p.skipped, p.bypassed
}

func (in *Installer) path(name string) string { return filepath.Join(in.config.ConfDir, name) }

func (in *Installer) removeFiles(names []string) error {
	for _, name := range names {
		if err := removeIfPresent(in.path(name)); err != nil {
			return err
		}
	}
	return nil
}

func (in *Installer) removeOrphans(n node) error {
	orphans := n.orphans()
	switch {
	case len(orphans) == 0:
		in.orphanedAt = time.Time{}
	case in.orphanedAt.IsZero():
		in.orphanedAt = time.Now()
	case time.Since(in.orphanedAt) >= orphanGrace:
		in.config.Logger.Warn("removing the owned CNI configuration, since the primary CNI has removed its own", "files", orphans)
		in.installed = plan{}
		return in.removeFiles(orphans)
	}
	return nil
}

// readAndRepoint makes every file that names an owned copy name the original, so
// that the copy can be deleted at any time. It returns the node as it then is.
func (in *Installer) readAndRepoint() (node, error) {
	n, err := in.readNode()
	if err != nil {
		return node{}, err
	}
	originals, changed := n.originals(in.config), false
	for _, f := range n.files {
		data := f.data
		for owned, original := range originals {
			data = bytes.ReplaceAll(data, pathEnd(owned), pathEnd(original))
		}
		if f.broken != nil || bytes.Equal(data, f.data) {
			continue
		}
		if err := writeConfig(in.path(f.name), f.data, data, f.mode); err != nil {
			return node{}, fmt.Errorf("pointing %s away from the owned copy: %w", f.name, err)
		}
		in.config.Logger.Info("pointed a CNI configuration at the primary CNI's file in place of the owned copy", "file", f.name)
		changed = true
	}
	if changed {
		return in.readNode()
	}
	return n, nil
}

func (in *Installer) readNode() (node, error) {
	files, err := readConfigs(in.config.ConfDir)
	if err != nil {
		return node{}, fmt.Errorf("reading the CNI configuration: %w", err)
	}
	n := node{files: files, istioBinary: exists(filepath.Join(in.config.BinDir, istioPlugin))}
	n.shimBinary = exists(filepath.Join(in.config.BinDir, multusShim))
	if info, err := os.Stat(filepath.Join(in.config.BinDir, "multus")); err == nil {
		n.thinBinary, n.thinStarting = true, time.Since(info.ModTime()) < multusStartTime
	}
	if in.installed.mode != Chained {
		n.wrote = in.installed.target
	}
	return n, nil
}

func (in *Installer) permissions(p plan) fs.FileMode {
	switch {
	case p.perm != 0:
		return p.perm
	case in.config.GroupRead:
		return 0o640
	default:
		return 0o600
	}
}

func (in *Installer) undone(path, suspect string) {
	in.metrics.undone.Inc()
	in.conflict.record(time.Now(), path, suspect)
}

// report sets readiness, and logs each problem once for as long as it lasts.
func (in *Installer) report(unready error, warnings []error) {
	if unready == nil && in.Ready() != nil {
		in.config.Logger.Info("the CNI plugin is ready")
	}
	in.unready.Store(&unready)
	warned := map[string]bool{}
	warn := func(message string, err error) {
		if !in.warned[err.Error()] {
			in.config.Logger.Warn(message, "reason", err)
		}
		warned[err.Error()] = true
	}
	if unready != nil {
		warn("the CNI plugin is not ready", unready)
	}
	for _, err := range warnings {
		warn("unusual CNI configuration", err)
	}
	in.warned = warned
}
