package manifests

import (
	"errors"
	"log/slog"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/ambientd/ambientd/internal/kube/resource"
)

// Snapshot is the objects of a manifest directory at one moment.
type Snapshot struct {
	objects map[*resource.Type][]resource.Instance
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
	s := &Snapshot{objects: map[*resource.Type][]resource.Instance{}}
	for _, r := range resource.All {
		for _, k := range d.sortedKeys(r) {
			o, err := decodeStored(k, d.objects[r][k])
			if err != nil {
				return nil, err
			}
			s.objects[r] = append(s.objects[r], o)
		}
	}
	return s, nil
}

// Objects returns the snapshot's objects of one kind, ordered by namespace and name.
func Objects[T resource.Object](s *Snapshot, kind resource.Kind[T]) []T {
	var out []T
	for _, o := range s.objects[kind.Type] {
		out = append(out, o.(T))
	}
	return out
}

// All returns the snapshot's objects of every kind.
func (s *Snapshot) All() []metav1.Object {
	var out []metav1.Object
	for _, r := range resource.All {
		for _, o := range s.objects[r] {
			out = append(out, o)
		}
	}
	return out
}
