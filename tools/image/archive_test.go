package image

import (
	"archive/tar"
	"bytes"
	"compress/gzip"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"
	"testing"

	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/tarball"
)

func programs(t *testing.T, arch string) Image {
	dir := t.TempDir()
	for _, name := range []string{"ambientd", "ambient-proxy", "ambient-cni"} {
		if err := os.WriteFile(filepath.Join(dir, name), []byte(name+" for "+arch), 0o600); err != nil {
			t.Fatal(err)
		}
	}
	return Ambientd(dir, arch, "1.0")
}

func untar(t *testing.T, data []byte) map[string][]byte {
	files := map[string][]byte{}
	for r := tar.NewReader(bytes.NewReader(data)); ; {
		header, err := r.Next()
		if errors.Is(err, io.EOF) {
			return files
		}
		if err == nil {
			files[header.Name], err = io.ReadAll(r)
		}
		if err != nil {
			t.Fatal(err)
		}
	}
}

func decode[T any](t *testing.T, data []byte) (v T) {
	if err := json.Unmarshal(data, &v); err != nil {
		t.Fatal(err)
	}
	return v
}

func TestArchiveLeadsByDigestToEachArchitecturesPrograms(t *testing.T) {
	write := func() []byte {
		var buf bytes.Buffer
		archive := Archive{Names: []string{"registry.test:5000/ambientd:1.0"}, Images: []Image{programs(t, "amd64"), programs(t, "arm64")}}
		if err := archive.Write(&buf); err != nil {
			t.Fatal(err)
		}
		return buf.Bytes()
	}
	data := write()
	if !bytes.Equal(data, write()) {
		t.Error("the same programs gave two different archives")
	}
	files := untar(t, data)
	digest := func(data []byte) string { return fmt.Sprintf("sha256:%x", sha256.Sum256(data)) }
	blob := func(d v1.Descriptor) []byte {
		data := files[blobPath(d)]
		if digest(data) != d.Digest.String() || int64(len(data)) != d.Size {
			t.Fatalf("the blob does not match %+v", d)
		}
		return data
	}
	top := decode[v1.IndexManifest](t, files["index.json"]).Manifests[0]
	if tag := top.Annotations["org.opencontainers.image.ref.name"]; tag != "1.0" {
		t.Errorf("the tag is %q", tag)
	}
	for i, arch := range []string{"amd64", "arm64"} {
		d := decode[v1.IndexManifest](t, blob(top)).Manifests[i]
		m := decode[v1.Manifest](t, blob(d))
		c := decode[v1.ConfigFile](t, blob(m.Config))
		zr, err := gzip.NewReader(bytes.NewReader(blob(m.Layers[0])))
		if err != nil {
			t.Fatal(err)
		}
		layer, err := io.ReadAll(zr)
		if err != nil {
			t.Fatal(err)
		}
		if d.Platform.Architecture != arch || c.Architecture != arch || c.RootFS.DiffIDs[0].String() != digest(layer) {
			t.Errorf("%s is described as %+v with the config %+v", arch, d.Platform, c)
		}
		if got := string(untar(t, layer)["usr/local/bin/ambient-cni"]); got != "ambient-cni for "+arch {
			t.Errorf("the plugin for %s holds %q", arch, got)
		}
	}

	saved, err := tarball.Image(func() (io.ReadCloser, error) { return io.NopCloser(bytes.NewReader(data)), nil }, nil)
	if err != nil {
		t.Fatalf("reading it as the output of docker save: %v", err)
	}
	if c, err := saved.ConfigFile(); err != nil || c.Architecture != "amd64" {
		t.Errorf("manifest.json leads to %+v, %v", c, err)
	}
}

func TestBadArchiveIsRefusedWithTheCause(t *testing.T) {
	for want, archive := range map[string]Archive{
		"has no tag":   {Names: []string{"registry.test:5000/ambientd"}, Images: []Image{programs(t, "amd64")}},
		"ambient-cni":  {Names: []string{"a:b"}, Images: []Image{Ambientd(t.TempDir(), "amd64", "")}},
		"needs a name": {},
	} {
		if err := archive.Write(io.Discard); !strings.Contains(fmt.Sprint(err), want) {
			t.Errorf("got %v, want an error with %q", err, want)
		}
	}
}
