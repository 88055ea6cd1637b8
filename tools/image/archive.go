package image

import (
	"archive/tar"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"slices"
	"strings"
)

const (
	indexType    = "application/vnd.oci.image.index.v1+json"
	manifestType = "application/vnd.oci.image.manifest.v1+json"
	configType   = "application/vnd.oci.image.config.v1+json"
	layerType    = "application/vnd.oci.image.layer.v1.tar"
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

type platform struct {
	Architecture string `json:"architecture"`
	OS           string `json:"os"`
}

type descriptor struct {
	MediaType   string            `json:"mediaType"`
	Digest      string            `json:"digest"`
	Size        int               `json:"size"`
	Platform    *platform         `json:"platform,omitempty"`
	Annotations map[string]string `json:"annotations,omitempty"`
}

func (d descriptor) path() string { return "blobs/" + strings.Replace(d.Digest, ":", "/", 1) }

type index struct {
	SchemaVersion int          `json:"schemaVersion"`
	MediaType     string       `json:"mediaType"`
	Manifests     []descriptor `json:"manifests"`
}

type manifest struct {
	SchemaVersion int          `json:"schemaVersion"`
	MediaType     string       `json:"mediaType"`
	Config        descriptor   `json:"config"`
	Layers        []descriptor `json:"layers"`
}

type config struct {
	platform
	Config struct {
		Env        []string
		Entrypoint []string          `json:",omitempty"`
		Labels     map[string]string `json:",omitempty"`
	} `json:"config"`
	RootFS struct {
		Type    string   `json:"type"`
		DiffIDs []string `json:"diff_ids"`
	} `json:"rootfs"`
}

type dockerManifest struct {
	Config   string
	RepoTags []string
	Layers   []string
}

// layout holds an archive's files by name.
type layout map[string][]byte

func (l layout) addBlob(mediaType string, data []byte) descriptor {
	d := descriptor{MediaType: mediaType, Digest: fmt.Sprintf("sha256:%x", sha256.Sum256(data)), Size: len(data)}
	l[d.path()] = data
	return d
}

func (l layout) addImage(img Image, compress bool) (manifest, error) {
	data, diffID, err := img.layer(compress)
	if err != nil {
		return manifest{}, err
	}
	mediaType := layerType
	if compress {
		mediaType += "+gzip"
	}
	c := config{platform: platform{img.Arch, "linux"}}
	c.Config.Env = []string{"PATH=/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"}
	c.Config.Entrypoint, c.Config.Labels = img.Entrypoint, img.Labels
	c.RootFS.Type, c.RootFS.DiffIDs = "layers", []string{diffID}
	return manifest{2, manifestType, l.addBlob(configType, marshal(c)), []descriptor{l.addBlob(mediaType, data)}}, nil
}

// Write writes the archive to w.
func (a Archive) Write(w io.Writer) error {
	if len(a.Names) == 0 || len(a.Images) == 0 {
		return errors.New("an image archive needs a name and an image")
	}
	files := layout{"oci-layout": []byte(`{"imageLayoutVersion":"1.0.0"}`)}
	platforms := index{SchemaVersion: 2, MediaType: indexType}
	for i, img := range a.Images {
		m, err := files.addImage(img, !a.Uncompressed)
		if err != nil {
			return err
		}
		d := files.addBlob(manifestType, marshal(m))
		d.Platform = &platform{img.Arch, "linux"}
		platforms.Manifests = append(platforms.Manifests, d)
		if i == 0 {
			files["manifest.json"] = marshal([]dockerManifest{{m.Config.path(), a.Names, []string{m.Layers[0].path()}}})
		}
	}
	top := index{SchemaVersion: 2, MediaType: indexType}
	for _, name := range a.Names {
		colon := strings.LastIndex(name, ":")
		if colon <= strings.LastIndex(name, "/") || colon == len(name)-1 {
			return fmt.Errorf("the image name %q has no tag", name)
		}
		d := files.addBlob(indexType, marshal(platforms))
		d.Annotations = map[string]string{"io.containerd.image.name": name, "org.opencontainers.image.ref.name": name[colon+1:]}
		top.Manifests = append(top.Manifests, d)
	}
	files["index.json"] = marshal(top)

	tw := tar.NewWriter(w)
	if err := writeDir(tw, map[string]bool{".": true}, "blobs/sha256"); err != nil {
		return err
	}
	for _, name := range slices.Sorted(maps.Keys(files)) {
		if err := writeFile(tw, name, 0o644, files[name]); err != nil {
			return err
		}
	}
	return tw.Close()
}

func marshal[T index | manifest | config | []dockerManifest](v T) []byte {
	data, _ := json.Marshal(v) // these types hold only strings and numbers
	return data
}
