package cluster

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"time"

	"github.com/fsnotify/fsnotify"
)

const (
	// settleTime lets an editor finish saving, which can take several steps.
	settleTime = 50 * time.Millisecond
	// rescanInterval catches what inotify does not report, such as a change
	// behind a symbolic link.
	rescanInterval = time.Second
	writerPatience = 5 * time.Second
)

// directory is the backend for a manifest directory. An object is its manifest
// with every writer's overlay laid over it. Each process works that out alone
// from the files, and they agree because the result depends on nothing else.
type directory struct {
	overlayDir string
	writer     string
	log        *slog.Logger

	mu        sync.Mutex
	running   bool
	manifests manifestFiles
	overlays  map[key]map[string]*overlay // by file name
	overlaid  map[string]key              // the object that each file is about
	objects   map[*resource]map[key][]byte
	watches   []*directoryWatch
	reported  []string
}

func newDirectory(dir, stateDir string, log *slog.Logger) *directory {
	d := &directory{
		log:       log,
		manifests: manifestFiles{dir: filepath.Clean(dir), state: stateDir},
		overlays:  map[key]map[string]*overlay{},
		overlaid:  map[string]key{},
		objects:   map[*resource]map[key][]byte{},
	}
	if stateDir != "" {
		d.overlayDir = filepath.Join(stateDir, "overlay")
	}
	for _, r := range resources {
		d.objects[r] = map[key][]byte{}
	}
	return d
}

func openDirectory(dir, stateDir, writer string, log *slog.Logger) (*directory, error) {
	d := newDirectory(dir, stateDir, log)
	d.writer, d.manifests.lastGood = writer, filepath.Join(stateDir, "last-good")
	if err := errors.Join(os.MkdirAll(d.overlayDir, 0o700), os.MkdirAll(d.manifests.lastGood, 0o700)); err != nil {
		return nil, fmt.Errorf("preparing the state directory: %w", err)
	}
	if sameFile(dir, stateDir) {
		return nil, errors.New("--state-dir must differ from --manifests")
	}
	d.firstScan()
	if err := d.manifests.dirError; err != nil {
		return nil, err
	}
	d.scanOverlays("")
	for k := range d.overlays {
		d.dropOrphan(k)
	}
	return d, nil
}

// firstScan gives writers time to finish, since there is no earlier version to use meanwhile.
func (d *directory) firstScan() {
	deadline := time.Now().Add(writerPatience)
	for d.scanManifests(); d.manifests.beingWritten() && time.Now().Before(deadline); d.scanManifests() {
		time.Sleep(settleTime)
	}
}

func (d *directory) run(ctx context.Context) error {
	interval := rescanInterval
	var events <-chan fsnotify.Event
	var failures <-chan error
	watcher, err := fsnotify.NewWatcher()
	if err == nil {
		defer watcher.Close()
		events, failures = watcher.Events, watcher.Errors
		err = watcher.Add(d.overlayDir)
	}
	if err != nil {
		interval = 2 * settleTime
		d.log.Warn("cannot use inotify; polling the manifests instead", "error", err)
	}
	d.locked(func() { d.running = true })
	defer d.locked(func() { d.running = false })

	// Overlay files are replaced whole, so they are read at once, and all of
	// them only when events may have been missed.
	missed := true
	timer, settling := time.NewTimer(0), false
	defer timer.Stop()
	for {
		select {
		case <-ctx.Done():
			return nil
		case <-failures:
			missed = true
		case event := <-events:
			if filepath.Dir(event.Name) == d.overlayDir {
				d.locked(func() { d.readOverlay(filepath.Base(event.Name)) })
			} else if !settling || isManifest(filepath.Base(event.Name)) && event.Has(fsnotify.Remove|fsnotify.Rename) {
				settling = true
				timer.Reset(settleTime)
			}
		case <-timer.C:
			d.mu.Lock()
			if watcher != nil {
				for _, dir := range d.manifests.dirs {
					_ = watcher.Add(dir) // The periodic scan covers a directory that cannot be watched.
				}
			}
			d.scanManifests()
			if missed {
				d.scanOverlays("")
			}
			// No event tells when a writer closes its file.
			if missed, settling = err != nil, d.manifests.beingWritten(); settling {
				timer.Reset(2 * settleTime)
			} else {
				timer.Reset(interval)
			}
			d.mu.Unlock()
		}
	}
}

func (d *directory) locked(f func()) {
	d.mu.Lock()
	defer d.mu.Unlock()
	f()
}

func (d *directory) problems() []error {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.manifests.problems()
}

func (d *directory) scanManifests() {
	for _, k := range d.manifests.scan() {
		d.rebuild(k)
		d.dropOrphan(k)
	}
	var now []string
	for _, problem := range d.manifests.problems() {
		if errors.Is(problem, errBeingWritten) {
			continue
		}
		now = append(now, problem.Error())
		if !slices.Contains(d.reported, problem.Error()) {
			d.log.Error("broken manifest; its last good version stays in force", "error", problem)
		}
	}
	if len(now) == 0 && len(d.reported) > 0 {
		d.log.Info("all manifests are good again")
	}
	d.reported = now
}

// dropOrphan removes this writer's overlay on an object that is gone. A UID
// comes from the name, so the overlay would otherwise apply to a successor.
func (d *directory) dropOrphan(k key) {
	if name := overlayName(k, d.writer); d.objects[k.resource][k] == nil && d.overlays[k][name] != nil {
		_ = os.Remove(filepath.Join(d.overlayDir, name)) // If it stays, the next start tries again.
		d.readOverlay(name)
	}
}

// rebuild works out an object anew, and tells the watches if it has changed.
func (d *directory) rebuild(k key) {
	var base []byte
	if doc := d.manifests.documents[k]; doc != nil {
		base = doc.json
	}
	data := applyOverlays(base, d.overlays[k])
	if bytes.Equal(data, d.objects[k.resource][k]) {
		return
	}
	if data == nil {
		delete(d.objects[k.resource], k)
	} else {
		d.objects[k.resource][k] = data
	}
	for _, w := range d.watches {
		w.notify(k)
	}
}

func (d *directory) sortedKeys(r *resource) []key {
	keys := make([]key, 0, len(d.objects[r]))
	for k := range d.objects[r] {
		keys = append(keys, k)
	}
	slices.SortFunc(keys, func(a, b key) int { return cmp.Or(cmp.Compare(a.namespace, b.namespace), cmp.Compare(a.name, b.name)) })
	return keys
}
