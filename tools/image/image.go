// Package image writes container images with no container engine.
//
// An archive is an OCI image layout in a tar file. It also holds the
// manifest.json of `docker save`, so that every common tool can load it. The
// same files always give the same bytes.
package image

import (
	"bytes"
	"compress/gzip"
	"io"
	"path/filepath"

	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/empty"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/google/go-containerregistry/pkg/v1/static"
	"github.com/google/go-containerregistry/pkg/v1/tarball"
	"github.com/google/go-containerregistry/pkg/v1/types"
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

func (img Image) build(compress bool) (v1.Image, error) {
	layer, err := img.layer(compress)
	if err != nil {
		return nil, err
	}
	base, err := mutate.ConfigFile(empty.Image, &v1.ConfigFile{
		OS: "linux", Architecture: img.Arch, RootFS: v1.RootFS{Type: "layers"},
		Config: v1.Config{
			Env:        []string{"PATH=/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"},
			Entrypoint: img.Entrypoint,
			Labels:     img.Labels,
		},
	})
	if err != nil {
		return nil, err
	}
	base = mutate.ConfigMediaType(mutate.MediaType(base, types.OCIManifestSchema1), types.OCIConfigJSON)
	return mutate.AppendLayers(base, layer)
}

func (img Image) layer(compress bool) (v1.Layer, error) {
	var files bytes.Buffer
	if err := writeTar(&files, img.Files, 0o755); err != nil {
		return nil, err
	}
	if !compress {
		return static.NewLayer(files.Bytes(), types.OCIUncompressedLayer), nil
	}
	open := func() (io.ReadCloser, error) { return io.NopCloser(bytes.NewReader(files.Bytes())), nil }
	return tarball.LayerFromOpener(open, tarball.WithMediaType(types.OCILayer),
		tarball.WithCompressionLevel(gzip.DefaultCompression), tarball.WithCompressedCaching)
}
