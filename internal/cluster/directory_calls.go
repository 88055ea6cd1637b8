package cluster

import (
	"context"
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"time"

	"golang.org/x/sys/unix"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
)

// current returns an object as the disk has it now, or nil.
func (d *directory) current(k key) []byte {
	if !d.running || d.objects[k.resource][k] == nil {
		d.scanManifests()
	}
	d.scanOverlays(overlayPrefix(k))
	return d.objects[k.resource][k]
}

func (d *directory) get(_ context.Context, k key) (object, error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	data := d.current(k)
	if data == nil {
		return nil, apierrors.NewNotFound(k.groupResource(), k.name)
	}
	return decodeStored(k, data)
}

func (d *directory) list(_ context.Context, r *resource, f Filter) (runtime.Object, error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if !d.running {
		d.scanManifests()
	}
	d.scanOverlays(r.plural + "_")
	return d.collect(r, f, func(key, []byte) {})
}

// collect makes a list, and calls listed for each object in it.
func (d *directory) collect(r *resource, f Filter, listed func(key, []byte)) (runtime.Object, error) {
	matches, err := f.matcher()
	if err != nil {
		return nil, err
	}
	var items []runtime.Object
	for _, k := range d.sortedKeys(r) {
		data := d.objects[r][k]
		if o, err := decodeStored(k, data); err != nil {
			d.log.Error("leaving out an object", "error", err)
		} else if matches(o) {
			items = append(items, o)
			listed(k, data)
		}
	}
	list := r.newList()
	return list, meta.SetList(list, items)
}

// write runs change on an object's present state, with other writers locked out.
func (d *directory) write(k key, change func(current []byte) error) error {
	lock, err := os.OpenFile(filepath.Join(d.overlayDir, ".lock"), os.O_CREATE|os.O_RDONLY, 0o600)
	if err != nil {
		return fmt.Errorf("writing %s: %w", k, err)
	}
	defer lock.Close()
	for err = unix.EINTR; errors.Is(err, unix.EINTR); {
		err = unix.Flock(int(lock.Fd()), unix.LOCK_EX)
	}
	if err != nil {
		return fmt.Errorf("writing %s: locking the state directory: %w", k, err)
	}
	// A child that is being forked shares the lock, so closing would not be enough.
	defer func() { _ = unix.Flock(int(lock.Fd()), unix.LOCK_UN) }()
	d.mu.Lock()
	defer d.mu.Unlock()
	return change(d.current(k))
}

// ownOverlay returns a copy of this writer's overlay on an object.
func (d *directory) ownOverlay(k key) overlay {
	if o := d.overlays[k][overlayName(k, d.writer)]; o != nil {
		return *o
	}
	return overlay{}
}

func (d *directory) save(k key, o overlay) error {
	o.Resource, o.Namespace, o.Name, o.Time = k.plural, k.namespace, k.name, time.Now()
	data, err := json.Marshal(o)
	if err != nil {
		return err
	}
	name := overlayName(k, d.writer)
	if err := writeAtomically(filepath.Join(d.overlayDir, name), data); err != nil {
		return fmt.Errorf("writing %s: %w", k, err)
	}
	d.readOverlay(name)
	return nil
}

// removeOverlays deletes the files about an object, except the one named keep.
func (d *directory) removeOverlays(k key, keep string) error {
	for name := range d.overlays[k] {
		if name == keep {
			continue
		}
		if err := os.Remove(filepath.Join(d.overlayDir, name)); err != nil && !os.IsNotExist(err) {
			return fmt.Errorf("removing %s: %w", k, err)
		}
		d.readOverlay(name)
	}
	return nil
}

// store makes o the whole of an object, and returns it as stored.
func (d *directory) store(k key, o object) (object, error) {
	if err := admit(k.resource, o); err != nil {
		return nil, apierrors.NewBadRequest(fmt.Sprintf("%s: %v", k, err))
	}
	data, err := json.Marshal(o)
	if err != nil {
		return nil, err
	}
	if err := d.save(k, overlay{Object: data}); err != nil {
		return nil, err
	}
	if err := d.removeOverlays(k, overlayName(k, d.writer)); err != nil {
		return nil, err
	}
	return decodeStored(k, d.objects[k.resource][k])
}

func (d *directory) create(_ context.Context, r *resource, o object) (stored object, err error) {
	if r == TokenReviews.resource {
		return nil, apierrors.NewMethodNotSupported(r.groupResource(), "create")
	}
	o = o.DeepCopyObject().(object)
	if o.GetName() == "" && o.GetGenerateName() != "" {
		o.SetName(o.GetGenerateName() + strings.ToLower(rand.Text()[:8]))
	}
	if r.is(namespaced) && o.GetNamespace() == "" {
		return nil, apierrors.NewBadRequest(fmt.Sprintf("the %s has no namespace", r))
	}
	o.SetUID(deriveUID(rand.Text()))
	o.SetCreationTimestamp(metav1.Now())
	k := keyOf(r, o)
	err = d.write(k, func(current []byte) error {
		if current != nil {
			return apierrors.NewAlreadyExists(k.groupResource(), k.name)
		}
		stored, err = d.store(k, o)
		return err
	})
	return stored, err
}

func (d *directory) update(_ context.Context, r *resource, o object) (stored object, err error) {
	k := keyOf(r, o)
	err = d.write(k, func(current []byte) error {
		if err := checkPreconditions(k, current, patchMetadata{UID: o.GetUID(), ResourceVersion: o.GetResourceVersion()}); err != nil {
			return err
		}
		if err := d.checkNotInManifest(k); err != nil {
			return err
		}
		o = o.DeepCopyObject().(object)
		o.SetUID(preconditions(current).UID)
		stored, err = d.store(k, o)
		return err
	})
	return stored, err
}

func (d *directory) delete(_ context.Context, k key) error {
	return d.write(k, func(current []byte) error {
		if current == nil {
			// An object that has left the manifests leaves its overlays behind.
			if err := d.removeOverlays(k, ""); err != nil {
				return err
			}
		}
		if err := checkPreconditions(k, current, patchMetadata{}); err != nil {
			return err
		}
		if err := d.checkNotInManifest(k); err != nil {
			return err
		}
		return d.removeOverlays(k, "")
	})
}

func (d *directory) patch(_ context.Context, k key, _ string, patch []byte) error {
	return d.write(k, func(current []byte) error {
		if err := checkPreconditions(k, current, preconditions(patch)); err != nil {
			return err
		}
		patch = mergeJSON(patch, []byte(`{"metadata":{"resourceVersion":null}}`))
		if _, err := decodeStored(k, mergeJSON(current, patch)); err != nil {
			return apierrors.NewBadRequest(err.Error())
		}
		own := d.ownOverlay(k)
		if uid := preconditions(current).UID; own.UID != uid {
			own.UID, own.Patch = uid, nil
		}
		own.Patch = mergeJSON(own.Patch, patch)
		return d.save(k, own)
	})
}

func (d *directory) evict(_ context.Context, k key, uid types.UID) error {
	return d.write(k, func(current []byte) error {
		if err := checkPreconditions(k, current, patchMetadata{UID: uid}); err != nil {
			return err
		}
		return d.save(k, overlay{Object: d.ownOverlay(k).Object, Evicted: time.Now()})
	})
}

func checkPreconditions(k key, current []byte, want patchMetadata) error {
	switch {
	case current == nil:
		return apierrors.NewNotFound(k.groupResource(), k.name)
	case want.UID != "" && want.UID != preconditions(current).UID:
		return replacedError(k)
	case want.ResourceVersion != "" && want.ResourceVersion != storedVersion(current):
		return apierrors.NewConflict(k.groupResource(), k.name, errors.New("the object has changed since it was read"))
	}
	return nil
}

func (d *directory) checkNotInManifest(k key) error {
	if doc := d.manifests.documents[k]; doc != nil {
		return apierrors.NewForbidden(k.groupResource(), k.name, fmt.Errorf("it comes from the manifests in %s; change it there", d.manifests.dir))
	}
	return nil
}
