// Package atomicfile writes files so that a reader, or a machine that loses power, sees all or nothing.
package atomicfile

import (
	"bytes"
	"errors"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"syscall"
)

// TempPrefix begins the name of a file that is being written. A writer that is killed leaves one behind.
const TempPrefix = ".ambientd-tmp-"

// Write replaces the file at path.
func Write(path string, data []byte, mode fs.FileMode) error {
	return Writer{Mode: mode}.Write(path, bytes.NewReader(data))
}

// Writer is Write with options.
type Writer struct {
	Mode fs.FileMode
	// KeepOwner gives the new file to the old one's owner, if the process may.
	KeepOwner bool
	// NoSync is for a file that need not outlive the machine's boot.
	NoSync bool
	// Place moves the finished temporary file to its path. The default is os.Rename.
	// With os.Link, Write fails with fs.ErrExist if the file is there, and of several racing writers one wins.
	Place func(temp, path string) error
}

// Write puts content at path.
func (w Writer) Write(path string, content io.Reader) error {
	temp, err := os.CreateTemp(filepath.Dir(path), TempPrefix)
	if err != nil {
		return err
	}
	defer os.Remove(temp.Name())
	if old, err := os.Stat(path); w.KeepOwner && err == nil {
		owner := old.Sys().(*syscall.Stat_t)
		_ = temp.Chown(int(owner.Uid), int(owner.Gid))
	}
	_, err = io.Copy(temp, content)
	if err := errors.Join(err, temp.Chmod(w.Mode), w.syncAndClose(temp)); err != nil {
		return err
	}
	if w.Place == nil {
		w.Place = os.Rename
	}
	if err := w.Place(temp.Name(), path); err != nil {
		return err
	}
	dir, err := os.Open(filepath.Dir(path))
	if err != nil {
		return err
	}
	return w.syncAndClose(dir)
}

func (w Writer) syncAndClose(f *os.File) error {
	if w.NoSync {
		return f.Close()
	}
	return errors.Join(f.Sync(), f.Close())
}
