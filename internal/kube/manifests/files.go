package manifests

import (
	"bytes"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/ambientd/ambientd/internal/kube/resource"
	"github.com/ambientd/ambientd/internal/sys/atomicfile"
)

const (
	maxManifestSize = 64 << 20
	// Within timestampSlack of a change, a file can change again and keep its time.
	timestampSlack = 2 * time.Second
)

var errBeingWritten = errors.New("the file is still being written")

// manifestFiles is the user's directory, as of the last scan.
type manifestFiles struct {
	dir string
	// state is skipped if it lies within dir.
	state string
	// lastGood keeps a copy of each file that parsed, for a process that starts
	// while the file is broken. Empty means that no copies are kept or used.
	lastGood string
	applying *applying

	files     map[string]*manifestFile
	order     []string // of files
	dirs      []string
	documents map[resource.Key]*document
	clashes   []error
	dirError  error
}

type manifestFile struct {
	info      fs.FileInfo
	readAt    time.Time
	sum       [sha256.Size]byte
	documents []*document // from the last good version
	err       error
}

// isManifest leaves out hidden files, and with them most that editors make.
func isManifest(name string) bool {
	switch strings.ToLower(filepath.Ext(name)) {
	case ".yaml", ".yml", ".json":
		return !strings.ContainsAny(name[:1], ".#~")
	}
	return false
}

// scan reads what has changed on disk, and returns the objects that it affects.
func (m *manifestFiles) scan() (changed []resource.Key) {
	var paths []string
	m.dirs = nil
	if m.applying == nil {
		m.dirError = m.walk(m.dir, &paths)
		slices.Sort(paths)
	} else {
		m.dirError = m.walkApplied(&paths)
	}
	if m.dirError != nil {
		return nil
	}
	files := make(map[string]*manifestFile, len(paths))
	dirty := len(paths) != len(m.files)
	for _, path := range paths {
		file := m.files[path]
		if file == nil {
			file, dirty = &manifestFile{}, true
		}
		files[path] = file
		dirty = m.refresh(path, file) || dirty
	}
	for path := range m.files {
		if files[path] == nil && m.lastGood != "" {
			_ = os.Remove(m.lastGoodPath(path)) // Another reader may have been first.
		}
	}
	m.files, m.order = files, paths
	if !dirty {
		return nil
	}
	before := m.documents
	m.combine()
	for k, doc := range m.documents {
		if old := before[k]; old == nil || !bytes.Equal(old.json, doc.json) {
			changed = append(changed, k)
		}
	}
	for k := range before {
		if m.documents[k] == nil {
			changed = append(changed, k)
		}
	}
	return changed
}

func (m *manifestFiles) walk(dir string, paths *[]string) error {
	entries, err := os.ReadDir(dir)
	if err != nil {
		return fmt.Errorf("reading manifests: %w", err)
	}
	m.dirs = append(m.dirs, dir)
	for _, entry := range entries {
		path := filepath.Join(dir, entry.Name())
		if !entry.IsDir() {
			if isManifest(entry.Name()) {
				*paths = append(*paths, path)
			}
		} else if !strings.HasPrefix(entry.Name(), ".") && !sameFile(path, m.state) {
			if err := m.walk(path, paths); err != nil {
				return err
			}
		}
	}
	return nil
}

func (m *manifestFiles) walkApplied(paths *[]string) error {
	for _, path := range m.applying.paths {
		if info, err := os.Stat(path); err == nil && !info.IsDir() {
			*paths = append(*paths, path)
		} else if err := m.walk(path, paths); err != nil {
			return err
		}
	}
	return nil
}

func sameFile(a, b string) bool {
	infoA, errA := os.Stat(a)
	infoB, errB := os.Stat(b)
	return errA == nil && errB == nil && os.SameFile(infoA, infoB)
}

// refresh brings file up to date, and reports whether its objects may have changed.
func (m *manifestFiles) refresh(path string, file *manifestFile) bool {
	now := time.Now()
	info, err := os.Stat(path)
	if err == nil && file.info != nil && os.SameFile(info, file.info) && info.Size() == file.info.Size() &&
		info.ModTime().Equal(file.info.ModTime()) && file.readAt.Sub(info.ModTime()) > timestampSlack {
		return false
	}
	var data []byte
	if err == nil {
		data, err = readManifest(path, info)
	}
	if err != nil {
		if pathError, ok := errors.AsType[*fs.PathError](err); ok {
			err = pathError.Err
		}
		file.info, file.sum, file.err = nil, [sha256.Size]byte{}, &Error{File: path, Err: err}
		return m.restore(path, file)
	}
	sum := sha256.Sum256(data)
	file.info, file.readAt = info, now
	if sum == file.sum {
		return false
	}
	file.sum = sum
	if len(data) == 0 {
		m.restore(path, file)
	}
	if len(data) == 0 && len(file.documents) > 0 {
		// This is what a failed `command > file` leaves.
		file.err = &Error{File: path, Err: errors.New("the file has become empty; to remove its objects, delete it or leave a comment in it")}
		return true
	}
	documents, err := parseManifest(path, data, m.applying)
	file.err = err
	if err != nil {
		return m.restore(path, file)
	}
	file.documents = append([]*document{}, documents...)
	if m.lastGood != "" {
		// Without the copy, only a restart during a later fault loses the file.
		_ = writeState(m.lastGoodPath(path), data)
	}
	return true
}

// restore falls back on the stored copy of a file that this process has never seen whole.
func (m *manifestFiles) restore(path string, file *manifestFile) bool {
	if file.documents != nil || m.lastGood == "" {
		return false
	}
	if data, err := os.ReadFile(m.lastGoodPath(path)); err == nil {
		file.documents, _ = parseManifest(path, data, m.applying)
	}
	return file.documents != nil
}

func (m *manifestFiles) lastGoodPath(path string) string {
	return filepath.Join(m.lastGood, fmt.Sprintf("%x", sha256.Sum256([]byte(strings.TrimPrefix(path, m.dir)))))
}

func readManifest(path string, info fs.FileInfo) ([]byte, error) {
	if !info.Mode().IsRegular() {
		return nil, errors.New("not a regular file")
	}
	f, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer f.Close()
	release, err := excludeWriters(f)
	if err != nil {
		return nil, err
	}
	defer release()
	data, err := io.ReadAll(io.LimitReader(f, maxManifestSize+1))
	if len(data) > maxManifestSize {
		return nil, fmt.Errorf("the file is larger than %d MiB; split it", maxManifestSize>>20)
	}
	return data, err
}

// combine makes one set of objects out of all files.
func (m *manifestFiles) combine() {
	m.documents, m.clashes = map[resource.Key]*document{}, nil
	var all []*document
	taken := map[string]bool{}
	for _, path := range m.order {
		for _, doc := range m.files[path].documents {
			if first := m.documents[doc.key]; first != nil && m.applying == nil {
				m.clashes = append(m.clashes, &Error{doc.file, doc.line, fmt.Errorf("%s is already defined at %s:%d", doc.key, first.file, first.line)})
				continue
			}
			m.documents[doc.key], taken[doc.clusterIP] = doc, true
			all = append(all, doc)
		}
	}
	for _, doc := range all {
		if doc.needsIP && m.documents[doc.key] == doc {
			m.documents[doc.key] = withClusterIP(doc, taken)
		}
		for _, k := range []resource.Key{{Type: resource.Namespaces.Type, Name: doc.key.Namespace}, {Type: resource.Nodes.Type, Name: doc.node}} {
			if k.Name != "" && m.documents[k] == nil {
				m.documents[k] = impliedDocument(k)
			}
		}
	}
}

func (m *manifestFiles) problems() []error {
	var out []error
	if m.dirError != nil {
		out = append(out, m.dirError)
	}
	for _, path := range slices.Sorted(maps.Keys(m.files)) {
		if err := m.files[path].err; err != nil {
			out = append(out, err)
		}
	}
	return append(out, m.clashes...)
}

func (m *manifestFiles) beingWritten() bool {
	return errors.Is(errors.Join(m.problems()...), errBeingWritten)
}

// writeState does not sync: a state directory need not outlive its machine's boot.
func writeState(path string, data []byte) error {
	return atomicfile.Writer{Mode: 0o600, NoSync: true}.Write(path, bytes.NewReader(data))
}
