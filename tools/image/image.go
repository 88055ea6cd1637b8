// Package image writes container images with no container engine.
//
// An archive is an OCI image layout in a tar file. It also holds the
// manifest.json of `docker save`, so that every common tool can load it. The
// same files always give the same bytes.
package image

import (
	"archive/tar"
	"bytes"
	"compress/gzip"
	"crypto/sha256"
	"fmt"
	"io"
	"maps"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"
)

// An Image is one layer of programs, for Linux on one architecture.
type Image struct {
	// Arch is a GOARCH.
	Arch string
	// Files maps a path in the image to the local file that goes there, with mode 0755.
	Files      map[string]string
	Entrypoint []string
	Labels     map[string]string
}

// Ambientd returns the product's image, made from the programs in binDir.
func Ambientd(binDir, arch, version string) Image {
	img := Image{
		Arch:       arch,
		Files:      map[string]string{},
		Entrypoint: []string{"/usr/local/bin/ambientd"},
		Labels: map[string]string{
			"org.opencontainers.image.title":    "ambientd",
			"org.opencontainers.image.version":  version,
			"org.opencontainers.image.licenses": "Apache-2.0",
		},
	}
	for _, program := range []string{"ambientd", "ambient-proxy", "ambient-cni"} {
		img.Files["/usr/local/bin/"+program] = filepath.Join(binDir, program)
	}
	return img
}

// layer returns the image's files as a tar stream, and that stream's digest
// before compression.
func (img Image) layer(compress bool) (data []byte, diffID string, err error) {
	var buf bytes.Buffer
	var out io.Writer = &buf
	zw := gzip.NewWriter(&buf)
	if compress {
		out = zw
	}
	sum := sha256.New()
	tw := tar.NewWriter(io.MultiWriter(out, sum))
	dirs := map[string]bool{".": true}
	for _, name := range slices.Sorted(maps.Keys(img.Files)) {
		content, err := os.ReadFile(img.Files[name])
		if err != nil {
			return nil, "", fmt.Errorf("reading the image's %s: %w", name, err)
		}
		name = strings.TrimPrefix(path.Clean("/"+name), "/")
		if err := writeDir(tw, dirs, path.Dir(name)); err != nil {
			return nil, "", err
		}
		if err := writeFile(tw, name, 0o755, content); err != nil {
			return nil, "", err
		}
	}
	if err := tw.Close(); err != nil {
		return nil, "", err
	}
	if compress {
		err = zw.Close()
	}
	return buf.Bytes(), fmt.Sprintf("sha256:%x", sum.Sum(nil)), err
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

func writeFile(tw *tar.Writer, name string, mode int64, content []byte) error {
	if err := tw.WriteHeader(&tar.Header{Name: name, Mode: mode, Size: int64(len(content))}); err != nil {
		return err
	}
	_, err := tw.Write(content)
	return err
}
