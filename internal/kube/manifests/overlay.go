package manifests

import (
	"bytes"
	"cmp"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"net/url"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	jsonpatch "gopkg.in/evanphx/json-patch.v4"
	"k8s.io/apimachinery/pkg/types"

	"github.com/ambientd/ambientd/internal/kube/resource"
)

// overlay is what one writer has written to one object. It is a file format:
// add fields, and never change one.
type overlay struct {
	Resource  string    `json:"resource"`
	Namespace string    `json:"namespace,omitempty"`
	Name      string    `json:"name"`
	Time      time.Time `json:"time"`
	// Object is the whole of an object that no manifest holds.
	Object json.RawMessage `json:"object,omitempty"`
	// Patch is a JSON merge patch, which applies while the object has UID.
	Patch json.RawMessage `json:"patch,omitempty"`
	UID   types.UID       `json:"uid,omitempty"`
	// Evicted is when this writer last replaced the pod, which changes its UID.
	Evicted time.Time `json:"evicted,omitzero"`
}

func overlayPrefix(k resource.Key) string {
	return fileNamePart(k.Plural+"_"+k.Namespace+"_"+k.Name, 160) + "@"
}

func overlayName(k resource.Key, writer string) string {
	return overlayPrefix(k) + fileNamePart(writer, 80) + ".json"
}

func fileNamePart(text string, limit int) string {
	text = url.QueryEscape(text)
	if len(text) > limit {
		sum := sha256.Sum256([]byte(text))
		return fmt.Sprintf("%s-%x", text[:limit-17], sum[:8])
	}
	return text
}

// scanOverlays reads again the overlay files whose names have a prefix.
func (d *Directory) scanOverlays(prefix string) {
	var names []string
	if dir, err := os.Open(d.overlayDir); err == nil {
		names, _ = dir.Readdirnames(0)
		dir.Close()
	}
	names = slices.AppendSeq(names, maps.Keys(d.overlaid))
	names = slices.DeleteFunc(names, func(name string) bool { return !strings.HasPrefix(name, prefix) })
	slices.Sort(names)
	for _, name := range slices.Compact(names) {
		d.readOverlay(name)
	}
}

// readOverlay takes in the present content, or the absence, of one file.
func (d *Directory) readOverlay(name string) {
	if !strings.HasSuffix(name, ".json") {
		return
	}
	path := filepath.Join(d.overlayDir, name)
	data, err := os.ReadFile(path)
	if errors.Is(err, fs.ErrNotExist) {
		if k, ok := d.overlaid[name]; ok {
			delete(d.overlaid, name)
			delete(d.overlays[k], name)
			if len(d.overlays[k]) == 0 {
				delete(d.overlays, k)
			}
			d.rebuild(k)
		}
		return
	}
	o := new(overlay)
	if err == nil {
		err = json.Unmarshal(data, o)
	}
	if err != nil {
		d.log.Error("cannot read an overlay; its last good version stays in force", "file", path, "error", err)
		return
	}
	r := resource.Find(func(r *resource.Type) bool { return r.Plural == o.Resource })
	if r == nil {
		return // A later release wrote it.
	}
	k := resource.Key{Type: r, Namespace: o.Namespace, Name: o.Name}
	if d.overlays[k] == nil {
		d.overlays[k] = map[string]*overlay{}
	}
	d.overlays[k][name], d.overlaid[name] = o, k
	d.rebuild(k)
}

// applyOverlays returns an object as readers see it, or nil if there is none.
// Where two writers set one field, the later write wins.
func applyOverlays(manifest []byte, byName map[string]*overlay) []byte {
	if len(byName) == 0 {
		return manifest
	}
	overlays := slices.SortedFunc(maps.Values(byName), func(a, b *overlay) int {
		return cmp.Or(a.Time.Compare(b.Time), bytes.Compare(a.Patch, b.Patch))
	})
	data := manifest
	var evicted time.Time
	for _, o := range overlays {
		if manifest == nil && o.Object != nil {
			data = o.Object
		}
		if o.Evicted.After(evicted) {
			evicted = o.Evicted
		}
	}
	if data == nil {
		return nil
	}
	uid := preconditions(data).UID
	if !evicted.IsZero() {
		uid = deriveUID(fmt.Sprint(uid, evicted.UnixNano()))
		data = mergeJSON(data, fmt.Appendf(nil, `{"metadata":{"uid":%q}}`, uid))
	}
	for _, o := range overlays {
		if o.Patch != nil && o.UID == uid {
			data = mergeJSON(data, o.Patch)
		}
	}
	return data
}

// identity is the part of an object's metadata that a write can make a precondition.
type identity struct {
	UID             types.UID `json:"uid"`
	ResourceVersion string    `json:"resourceVersion"`
}

// preconditions returns the metadata of an object or a patch.
func preconditions(data []byte) identity {
	var p struct{ Metadata identity }
	_ = json.Unmarshal(data, &p) // Then there are none.
	return p.Metadata
}

// mergeJSON applies a merge patch (RFC 7386) to an object. One that is not JSON changes nothing.
func mergeJSON(data, patch []byte) []byte {
	if merged, err := jsonpatch.MergePatch(data, patch); err == nil {
		return merged
	}
	return data
}

// decodeStored returns a fresh copy of a stored object.
func decodeStored(k resource.Key, data []byte) (resource.Instance, error) {
	o := k.NewObject()
	if err := json.Unmarshal(data, o); err != nil {
		return nil, fmt.Errorf("decoding %s with its overlays: %w", k, err)
	}
	o.SetResourceVersion(storedVersion(data))
	return o, nil
}

func storedVersion(data []byte) string {
	sum := sha256.Sum256(data)
	return fmt.Sprintf("%x", sum[:8])
}
