package manifests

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
	jsonpatch "gopkg.in/evanphx/json-patch.v4"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"

	"github.com/ambientd/ambientd/internal/kube/resource"
)

// current returns an object as the disk has it now, or nil.
func (d *Directory) current(k resource.Key) []byte {
	if !d.running || d.objects[k.Type][k] == nil {
		d.scanManifests()
	}
	d.scanOverlays(overlayPrefix(k))
	return d.objects[k.Type][k]
}

func (d *Directory) Get(_ context.Context, k resource.Key) (resource.Instance, error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	data := d.current(k)
	if data == nil {
		return nil, apierrors.NewNotFound(k.GroupResource(), k.Name)
	}
	return decodeStored(k, data)
}

func (d *Directory) List(_ context.Context, r *resource.Type, f resource.Filter) (runtime.Object, error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if !d.running {
		d.scanManifests()
	}
	d.scanOverlays(r.Plural + "_")
	return d.collect(r, f, func(resource.Key, []byte) {})
}

// collect makes a list, and calls listed for each object in it.
func (d *Directory) collect(r *resource.Type, f resource.Filter, listed func(resource.Key, []byte)) (runtime.Object, error) {
	matches, err := f.Matcher()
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
	list := r.NewList()
	return list, meta.SetList(list, items)
}

// write runs change on an object's present state, with other writers locked out.
func (d *Directory) write(k resource.Key, change func(current []byte) error) error {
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
func (d *Directory) ownOverlay(k resource.Key) overlay {
	if o := d.overlays[k][overlayName(k, d.writer)]; o != nil {
		return *o
	}
	return overlay{}
}

func (d *Directory) save(k resource.Key, o overlay) error {
	o.Resource, o.Namespace, o.Name, o.Time = k.Plural, k.Namespace, k.Name, time.Now()
	data, err := json.Marshal(o)
	if err != nil {
		return err
	}
	name := overlayName(k, d.writer)
	if err := writeState(filepath.Join(d.overlayDir, name), data); err != nil {
		return fmt.Errorf("writing %s: %w", k, err)
	}
	d.readOverlay(name)
	return nil
}

// removeOverlays deletes the files about an object, except the one named keep.
func (d *Directory) removeOverlays(k resource.Key, keep string) error {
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
func (d *Directory) store(k resource.Key, o resource.Instance) (resource.Instance, error) {
	if err := admit(k.Type, o); err != nil {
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
	return decodeStored(k, d.objects[k.Type][k])
}

func (d *Directory) Create(_ context.Context, r *resource.Type, o resource.Instance) (stored resource.Instance, err error) {
	if r == resource.TokenReviews.Type {
		return nil, apierrors.NewMethodNotSupported(r.GroupResource(), "create")
	}
	o = o.DeepCopyObject().(resource.Instance)
	if o.GetName() == "" && o.GetGenerateName() != "" {
		o.SetName(o.GetGenerateName() + strings.ToLower(rand.Text()[:8]))
	}
	if r.Namespaced && o.GetNamespace() == "" {
		return nil, apierrors.NewBadRequest(fmt.Sprintf("the %s has no namespace", r))
	}
	o.SetUID(deriveUID(rand.Text()))
	o.SetCreationTimestamp(metav1.Now())
	k := resource.KeyOf(r, o)
	err = d.write(k, func(current []byte) error {
		if current != nil {
			return apierrors.NewAlreadyExists(k.GroupResource(), k.Name)
		}
		stored, err = d.store(k, o)
		return err
	})
	return stored, err
}

func (d *Directory) Update(_ context.Context, r *resource.Type, o resource.Instance) (stored resource.Instance, err error) {
	k := resource.KeyOf(r, o)
	err = d.write(k, func(current []byte) error {
		if err := checkPreconditions(k, current, identity{UID: o.GetUID(), ResourceVersion: o.GetResourceVersion()}); err != nil {
			return err
		}
		if err := d.checkNotInManifest(k); err != nil {
			return err
		}
		o = o.DeepCopyObject().(resource.Instance)
		o.SetUID(preconditions(current).UID)
		stored, err = d.store(k, o)
		return err
	})
	return stored, err
}

func (d *Directory) Delete(_ context.Context, k resource.Key) error {
	return d.write(k, func(current []byte) error {
		if err := d.checkNotInManifest(k); err != nil {
			return err
		}
		// An object that has left the manifests is not found, but still has overlays to remove.
		if err := d.removeOverlays(k, ""); err != nil {
			return err
		}
		return checkPreconditions(k, current, identity{})
	})
}

func (d *Directory) Patch(_ context.Context, k resource.Key, _ string, patch []byte) error {
	return d.write(k, func(current []byte) error {
		if err := checkPreconditions(k, current, preconditions(patch)); err != nil {
			return err
		}
		if _, err := decodeStored(k, mergeJSON(current, patch)); err != nil {
			return apierrors.NewBadRequest(err.Error())
		}
		own := d.ownOverlay(k)
		if uid := preconditions(current).UID; own.UID != uid || own.Patch == nil {
			own.UID, own.Patch = uid, []byte("{}")
		}
		// The version is a precondition, and no part of what is stored.
		for _, next := range [][]byte{patch, []byte(`{"metadata":{"resourceVersion":null}}`)} {
			var err error
			if own.Patch, err = jsonpatch.MergeMergePatches(own.Patch, next); err != nil {
				return apierrors.NewBadRequest(err.Error())
			}
		}
		return d.save(k, own)
	})
}

func (d *Directory) Evict(_ context.Context, k resource.Key, uid types.UID) error {
	return d.write(k, func(current []byte) error {
		if err := checkPreconditions(k, current, identity{UID: uid}); err != nil {
			return err
		}
		return d.save(k, overlay{Object: d.ownOverlay(k).Object, Evicted: time.Now()})
	})
}

func checkPreconditions(k resource.Key, current []byte, want identity) error {
	switch {
	case current == nil:
		return apierrors.NewNotFound(k.GroupResource(), k.Name)
	case want.UID != "" && want.UID != preconditions(current).UID:
		return resource.Replaced(k)
	case want.ResourceVersion != "" && want.ResourceVersion != storedVersion(current):
		return apierrors.NewConflict(k.GroupResource(), k.Name, errors.New("the object has changed since it was read"))
	}
	return nil
}

func (d *Directory) checkNotInManifest(k resource.Key) error {
	if doc := d.manifests.documents[k]; doc != nil {
		return apierrors.NewForbidden(k.GroupResource(), k.Name, fmt.Errorf("it comes from the manifests in %s; change it there", d.manifests.dir))
	}
	return nil
}
