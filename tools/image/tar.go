package image

import (
	"archive/tar"
	"fmt"
	"io"
	"maps"
	"os"
	"path"
	"slices"
	"strings"
)

// writeTar writes local files, by their names in the archive, and the directories
// that hold them. It records no time and no owner, so the bytes depend only on
// the names and the contents.
func writeTar(w io.Writer, files map[string]string, mode int64) error {
	tw := tar.NewWriter(w)
	written := map[string]bool{".": true}
	for _, name := range slices.Sorted(maps.Keys(files)) {
		content, err := os.ReadFile(files[name])
		if err != nil {
			return fmt.Errorf("reading the image's %s: %w", name, err)
		}
		name = strings.TrimPrefix(path.Clean("/"+name), "/")
		if err := writeDir(tw, written, path.Dir(name)); err != nil {
			return err
		}
		if err := tw.WriteHeader(&tar.Header{Name: name, Mode: mode, Size: int64(len(content))}); err != nil {
			return err
		}
		if _, err := tw.Write(content); err != nil {
			return err
		}
	}
	return tw.Close()
}

// writeDir writes dir and its parents, except those already in written.
func writeDir(tw *tar.Writer, written map[string]bool, dir string) error {
	if written[dir] {
		return nil
	}
	written[dir] = true
	if err := writeDir(tw, written, path.Dir(dir)); err != nil {
		return err
	}
	return tw.WriteHeader(&tar.Header{Typeflag: tar.TypeDir, Name: dir + "/", Mode: 0o755})
}
