// Package manifests lets a directory of YAML files stand in for an API server. It reads them as people
// write them, never changes them, and keeps what programs write in overlays under a state directory.
package manifests

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"time"

	"github.com/fsnotify/fsnotify"

	"github.com/ambientd/ambientd/internal/kube/resource"
	"github.com/ambientd/ambientd/internal/sys/pace"
)

const (
	// settleTime lets an editor finish saving, which can take several steps.
	settleTime = 50 * time.Millisecond
	// rescanInterval catches what inotify does not report, such as a change
	// behind a symbolic link.
	rescanInterval = time.Second
	writerPatience = 5 * time.Second
)

// Directory is a manifest directory that is followed and written to. An object is its manifest
// with every writer's overlay laid over it. Each process works that out alone
// from the files, and they agree because the result depends on nothing else.
type Directory struct {
	overlayDir string
	writer     string
	log        *slog.Logger

	mu        sync.Mutex
	running   bool
	manifests manifestFiles
	overlays  map[resource.Key]map[string]*overlay // by file name
	overlaid  map[string]resource.Key              // the object that each file is about
	objects   map[*resource.Type]map[resource.Key][]byte
	watches   []*directoryWatch
	reported  []string
}

func newDirectory(files manifestFiles, log *slog.Logger) *Directory {
	files.dir = filepath.Clean(files.dir)
	d := &Directory{
		log:       log,
		manifests: files,
		overlays:  map[resource.Key]map[string]*overlay{},
		overlaid:  map[string]resource.Key{},
		objects:   map[*resource.Type]map[resource.Key][]byte{},
	}
	for _, r := range resource.All {
		d.objects[r] = map[resource.Key][]byte{}
	}
	return d
}

// Open reads dir. Writer names this program's overlays.
func Open(dir, stateDir, writer string, log *slog.Logger) (*Directory, error) {
	d := newDirectory(manifestFiles{dir: dir, state: stateDir, lastGood: filepath.Join(stateDir, "last-good")}, log)
	d.writer, d.overlayDir = writer, filepath.Join(stateDir, "overlay")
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
func (d *Directory) firstScan() {
	deadline := time.Now().Add(writerPatience)
	for d.scanManifests(); d.manifests.beingWritten() && time.Now().Before(deadline); d.scanManifests() {
		time.Sleep(settleTime)
	}
}

func (d *Directory) Run(ctx context.Context) error {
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
			missed, settling = err != nil, d.manifests.beingWritten()
			if settling {
				timer.Reset(2 * settleTime)
			} else {
				timer.Reset(pace.UntilBeat(interval))
			}
			d.mu.Unlock()
		}
	}
}

func (d *Directory) locked(f func()) {
	d.mu.Lock()
	defer d.mu.Unlock()
	f()
}

// Problems lists the files that are broken now.
func (d *Directory) Problems() []error {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.manifests.problems()
}

func (d *Directory) scanManifests() {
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
func (d *Directory) dropOrphan(k resource.Key) {
	if name := overlayName(k, d.writer); d.objects[k.Type][k] == nil && d.overlays[k][name] != nil {
		_ = os.Remove(filepath.Join(d.overlayDir, name)) // If it stays, the next start tries again.
		d.readOverlay(name)
	}
}

// rebuild works out an object anew, and tells the watches if it has changed.
func (d *Directory) rebuild(k resource.Key) {
	var base []byte
	if doc := d.manifests.documents[k]; doc != nil {
		base = doc.json
	}
	data := applyOverlays(base, d.overlays[k])
	if bytes.Equal(data, d.objects[k.Type][k]) {
		return
	}
	if data == nil {
		delete(d.objects[k.Type], k)
	} else {
		d.objects[k.Type][k] = data
	}
	for _, w := range d.watches {
		w.notify(k)
	}
}

func (d *Directory) sortedKeys(r *resource.Type) []resource.Key {
	return slices.SortedFunc(maps.Keys(d.objects[r]), func(a, b resource.Key) int {
		return cmp.Or(cmp.Compare(a.Namespace, b.Namespace), cmp.Compare(a.Name, b.Name))
	})
}
