package manifests

import (
	"errors"
	"log/slog"
	"slices"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/ambientd/ambientd/internal/kube/resource"
)

// Snapshot is the objects of a manifest directory at one moment.
type Snapshot struct {
	objects []metav1.Object
}

// Load reads a manifest directory once. The error names every broken file.
func Load(dir string) (*Snapshot, error) { return LoadWithState(dir, "") }

// LoadWithState is Load with the overlays in stateDir laid over the manifests. It writes nothing.
func LoadWithState(dir, stateDir string) (*Snapshot, error) {
	return newDirectory(dir, stateDir, slog.New(slog.DiscardHandler)).snapshot()
}

func (d *Directory) snapshot() (*Snapshot, error) {
	d.firstScan()
	if err := errors.Join(d.manifests.problems()...); err != nil {
		return nil, err
	}
	if d.overlayDir != "" {
		d.scanOverlays("")
	}
	s := &Snapshot{}
	for _, r := range resource.All {
		for _, k := range d.sortedKeys(r) {
			o, err := decodeStored(k, d.objects[r][k])
			if err != nil {
				return nil, err
			}
			s.objects = append(s.objects, o)
		}
	}
	return s, nil
}

// Objects returns the snapshot's objects of one kind, ordered by namespace and name.
func Objects[T resource.Object](s *Snapshot, _ resource.Kind[T]) []T {
	var out []T
	for _, o := range s.objects {
		if o, ok := o.(T); ok {
			out = append(out, o)
		}
	}
	return out
}

// All returns the snapshot's objects of every kind.
func (s *Snapshot) All() []metav1.Object { return slices.Clone(s.objects) }
