package manifests

import (
	"errors"
	"log/slog"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/ambientd/ambientd/internal/kube/resource"
)

// Snapshot is the objects of a manifest directory at one moment.
type Snapshot []metav1.Object

// Load reads a manifest directory once. The error names every broken file.
func Load(dir string) (Snapshot, error) { return load(manifestFiles{dir: dir}) }

func load(files manifestFiles) (Snapshot, error) {
	d := newDirectory(files, slog.New(slog.DiscardHandler))
	d.firstScan()
	if err := errors.Join(d.manifests.problems()...); err != nil {
		return nil, err
	}
	var s Snapshot
	for _, r := range resource.All {
		for _, k := range d.sortedKeys(r) {
			o, err := decodeStored(k, d.objects[r][k])
			if err != nil {
				return nil, err
			}
			s = append(s, o)
		}
	}
	return s, nil
}

// Objects returns the snapshot's objects of one kind, ordered by namespace and name.
func Objects[T resource.Object](s Snapshot, _ resource.Kind[T]) []T {
	var out []T
	for _, o := range s {
		if o, ok := o.(T); ok {
			out = append(out, o)
		}
	}
	return out
}
