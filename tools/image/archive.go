package image

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path"
	"path/filepath"

	"github.com/google/go-containerregistry/pkg/name"
	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/empty"
	"github.com/google/go-containerregistry/pkg/v1/layout"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/google/go-containerregistry/pkg/v1/tarball"
)

// An Archive is one image, for one or more architectures.
type Archive struct {
	// Names are full references, such as registry.example/ambientd:1.0.
	Names []string
	// Images has one entry for each architecture. A tool that knows only
	// manifest.json loads the first.
	Images       []Image
	Uncompressed bool
}

// Write writes the archive to w.
func (a Archive) Write(w io.Writer) error {
	if len(a.Names) == 0 || len(a.Images) == 0 {
		return errors.New("an image archive needs a name and an image")
	}
	dir, err := os.MkdirTemp("", "ambientd-image-")
	if err != nil {
		return err
	}
	defer os.RemoveAll(dir)
	if err := a.writeLayout(dir); err != nil {
		return err
	}
	files := map[string]string{}
	err = fs.WalkDir(os.DirFS(dir), ".", func(file string, entry fs.DirEntry, err error) error {
		if err == nil && !entry.IsDir() {
			files[file] = filepath.Join(dir, file)
		}
		return err
	})
	if err != nil {
		return err
	}
	return writeTar(w, files, 0o644)
}

func (a Archive) writeLayout(dir string) error {
	var images []v1.Image
	var platforms v1.ImageIndex = empty.Index
	for _, img := range a.Images {
		built, err := img.build(!a.Uncompressed)
		if err != nil {
			return err
		}
		images = append(images, built)
		platforms = mutate.AppendManifests(platforms, mutate.IndexAddendum{
			Add: built, Descriptor: v1.Descriptor{Platform: &v1.Platform{OS: "linux", Architecture: img.Arch}},
		})
	}
	var named v1.ImageIndex = empty.Index
	for _, reference := range a.Names {
		tag, err := name.NewTag(reference, name.WithDefaultTag(""))
		if err != nil {
			return fmt.Errorf("the image name %q: %w", reference, err)
		}
		if tag.TagStr() == "" {
			return fmt.Errorf("the image name %q has no tag", reference)
		}
		annotations := map[string]string{"io.containerd.image.name": reference, "org.opencontainers.image.ref.name": tag.TagStr()}
		named = mutate.AppendManifests(named, mutate.IndexAddendum{Add: platforms, Descriptor: v1.Descriptor{Annotations: annotations}})
	}
	oci, err := layout.Write(dir, named)
	if err != nil {
		return err
	}
	return writeDockerManifest(oci, images[0], a.Names)
}

// writeDockerManifest adds the manifest.json of `docker save`, which points at the layout's own blobs.
func writeDockerManifest(oci layout.Path, img v1.Image, names []string) error {
	manifest, err := img.Manifest()
	if err != nil {
		return err
	}
	data, err := json.Marshal(tarball.Manifest{{
		Config: blobPath(manifest.Config), RepoTags: names, Layers: []string{blobPath(manifest.Layers[0])},
	}})
	if err != nil {
		return err
	}
	return oci.WriteFile("manifest.json", data, 0o644)
}

func blobPath(blob v1.Descriptor) string {
	return path.Join("blobs", blob.Digest.Algorithm, blob.Digest.Hex)
}
