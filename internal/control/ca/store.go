package ca

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"syscall"

	"github.com/ambientd/ambientd/internal/sys/atomicfile"
)

// Store is what control's replicas and a rotation share: a Secret and ConfigMaps, or a state directory.
type Store interface {
	// Update replaces the CA's files, atomically, with what change makes of them. It may call change more than once.
	// change gets nil if there are no files, and returns nil to leave them as they are.
	Update(ctx context.Context, change func(Files) (Files, error)) error

	// PutReport saves one replica's progress in a rotation, or removes it if data is nil.
	PutReport(ctx context.Context, replica string, data []byte) error
	// Reports returns them all, by replica.
	Reports(ctx context.Context) (map[string][]byte, error)
}

// Ensure stores what create returns, unless there is a CA.
func Ensure(ctx context.Context, store Store, create func() (Files, error)) error {
	return store.Update(ctx, func(f Files) (Files, error) {
		if len(f) > 0 {
			return nil, nil
		}
		return create()
	})
}

// Status is what a replica of control reports at /debug/ca.
type Status struct {
	// RootLost is true while the store is empty and the mesh still trusts a root, so that none is made.
	RootLost bool `json:"rootLost"`
}

// ReadDir reads a plugged-in CA from a directory, such as a mounted Secret. It returns nil if there is none.
func ReadDir(dir string) (Files, error) {
	// A mounted Secret changes by one swap of this link. Reading through its target sees one version.
	if version, err := filepath.EvalSymlinks(filepath.Join(dir, "..data")); err == nil {
		dir = version
	}
	var files Files
	for _, name := range []string{CertFile, KeyFile, ChainFile, RootsFile, CRLFile, bridgeFile, stepFile, "tls.crt", "tls.key", "ca.crt"} {
		data, err := os.ReadFile(filepath.Join(dir, name))
		if errors.Is(err, fs.ErrNotExist) {
			continue
		} else if err != nil {
			return nil, err
		}
		if files == nil {
			files = Files{}
		}
		files[name] = data
	}
	return files, nil
}

// StateDir is the Store of manifest mode.
type StateDir string

// StateFile holds the CA in a StateDir.
const StateFile = "ca.json"

const reportPrefix = "ca-report-"

func (d StateDir) path(name string) string { return filepath.Join(string(d), name) }

// Load returns the CA's files, or nil. They are kept in one JSON file so that they change together.
func (d StateDir) Load() (Files, error) {
	data, err := os.ReadFile(d.path(StateFile))
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	} else if err != nil {
		return nil, err
	}
	var texts map[string]string
	if json.Unmarshal(data, &texts) != nil {
		return nil, fmt.Errorf("%s is not a JSON object of strings", d.path(StateFile))
	}
	files := Files{}
	for name, text := range texts {
		files[name] = []byte(text)
	}
	return files, nil
}

// Update implements Store.
func (d StateDir) Update(_ context.Context, change func(Files) (Files, error)) error {
	if err := os.MkdirAll(string(d), 0o700); err != nil {
		return err
	}
	lock, err := os.OpenFile(d.path("ca.lock"), os.O_CREATE|os.O_RDWR, 0o600)
	if err != nil {
		return err
	}
	defer lock.Close()
	if err := syscall.Flock(int(lock.Fd()), syscall.LOCK_EX); err != nil {
		return fmt.Errorf("lock %s: %w", lock.Name(), err)
	}
	files, err := d.Load()
	if err != nil {
		return err
	}
	if files, err = change(files); err != nil || files == nil {
		return err
	}
	texts := map[string]string{}
	for name, data := range files {
		texts[name] = string(data)
	}
	data, err := json.MarshalIndent(texts, "", "  ")
	if err != nil {
		return err
	}
	return atomicfile.Write(d.path(StateFile), data, 0o600)
}

// PutReport implements Store.
func (d StateDir) PutReport(_ context.Context, replica string, data []byte) error {
	if data != nil {
		return atomicfile.Write(d.path(reportPrefix+replica), data, 0o600)
	}
	if err := os.Remove(d.path(reportPrefix + replica)); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return nil
}

// Reports implements Store.
func (d StateDir) Reports(context.Context) (map[string][]byte, error) {
	entries, err := os.ReadDir(string(d))
	reports := map[string][]byte{}
	for _, entry := range entries {
		if replica, ok := strings.CutPrefix(entry.Name(), reportPrefix); ok {
			// A report that has just been removed is no error.
			if data, err := os.ReadFile(d.path(entry.Name())); err == nil {
				reports[replica] = data
			}
		}
	}
	return reports, err
}
