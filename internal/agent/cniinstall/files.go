package cniinstall

import (
	"bytes"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"time"

	"github.com/ambientd/ambientd/cniserver"
	"github.com/ambientd/ambientd/internal/sys/atomicfile"
)

const (
	maxConfigSize = 1 << 20
	// freshFor is how long a broken file is taken to be half written.
	freshFor = 2 * time.Second
)

var errChanged = errors.New("another program changed the file meanwhile")

func readBounded(path string) ([]byte, error) {
	// Without O_NONBLOCK, opening a named pipe would wait for a writer.
	f, err := os.OpenFile(path, os.O_RDONLY|syscall.O_NONBLOCK, 0)
	if err != nil {
		return nil, err
	}
	defer f.Close()
	if info, err := f.Stat(); err != nil || !info.Mode().IsRegular() {
		return nil, errors.Join(err, errors.New("it is not a regular file"))
	}
	data, err := io.ReadAll(io.LimitReader(f, maxConfigSize+1))
	if len(data) > maxConfigSize {
		return nil, fmt.Errorf("it is larger than %d bytes", maxConfigSize)
	}
	return data, err
}

// readConfigs returns the files in dir that a runtime or a wrapper would look at, in order.
func readConfigs(dir string) ([]file, error) {
	entries, err := os.ReadDir(dir)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	var files []file
	for _, entry := range entries {
		configName := strings.TrimSuffix(entry.Name(), backupSuffix)
		if entry.IsDir() || !isConfigName(configName) {
			continue
		}
		f, path := file{name: entry.Name()}, filepath.Join(dir, entry.Name())
		f.data, f.broken = readBounded(path)
		if f.broken == nil {
			f.list, f.broken = parseConfig(configName, f.data)
		}
		if info, err := os.Stat(path); err == nil {
			f.mode, f.fresh = info.Mode().Perm(), time.Since(info.ModTime()).Abs() < freshFor
		} else {
			// A file that has just vanished is probably being replaced.
			f.fresh = entry.Type().IsRegular()
		}
		files = append(files, f)
	}
	return files, nil
}

// writeConfig replaces a file that was read as old, which is nil if it was missing.
func writeConfig(path string, old, data []byte, perm fs.FileMode) error {
	// Renaming over a link would cut the file off from whoever maintains it.
	if target, err := filepath.EvalSymlinks(path); err == nil {
		path = target
	}
	return writeFile(path, bytes.NewReader(data), perm, func(temp, path string) error {
		if now, _ := readBounded(path); !bytes.Equal(now, old) {
			return errChanged
		}
		return os.Rename(temp, path)
	})
}

// writeFile makes the directory too, and moves the new file in with place. No runtime reads the temporary file's name.
func writeFile(path string, content io.Reader, perm fs.FileMode, place func(temp, path string) error) error {
	if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
		return err
	}
	// Without CAP_CHOWN the file becomes root's, which runtimes can read.
	return atomicfile.Writer{Mode: perm, KeepOwner: true, Place: place}.Write(path, content)
}

func exists(path string) bool {
	_, err := os.Stat(path)
	return err == nil
}

func removeIfPresent(path string) error {
	if err := os.Remove(path); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return nil
}

// removeTemporaries clears what a killed installer left in the directories.
func removeTemporaries(dirs ...string) {
	for _, dir := range dirs {
		entries, _ := os.ReadDir(dir)
		for _, entry := range entries {
			if strings.HasPrefix(entry.Name(), atomicfile.TempPrefix) {
				os.Remove(filepath.Join(dir, entry.Name()))
			}
		}
	}
}

// binary keeps a copy of the plugin in the runtime's directory.
type binary struct {
	source, target string
	// verified is the target as it was when it last matched the source.
	verified fs.FileInfo
}

// marker is the file that tells the plugin that no agent will come.
func (b *binary) marker() string { return b.target + cniserver.UninstalledSuffix }

// current reads the files only if the target has changed since the last call.
func (b *binary) current() bool {
	info, err := os.Stat(b.target)
	if err != nil || !info.Mode().IsRegular() || info.Mode()&0o100 == 0 {
		return false
	}
	if old := b.verified; old != nil && os.SameFile(old, info) && old.Size() == info.Size() && old.ModTime().Equal(info.ModTime()) {
		return true
	}
	want, errSource := digest(b.source)
	got, errTarget := digest(b.target)
	if errSource != nil || errTarget != nil || !bytes.Equal(want, got) {
		return false
	}
	b.verified = info
	return true
}

func (b *binary) install() error {
	source, err := os.Open(b.source)
	if err != nil {
		return err
	}
	defer source.Close()
	return writeFile(b.target, source, 0o755, os.Rename)
}

func digest(path string) ([]byte, error) {
	f, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer f.Close()
	hash := sha256.New()
	_, err = io.Copy(hash, f)
	return hash.Sum(nil), err
}
