package control

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/ambientd/ambientd/internal/control/ca"
	"github.com/ambientd/ambientd/internal/control/ca/kubeca"
	"github.com/ambientd/ambientd/internal/kube"
	"github.com/ambientd/ambientd/internal/kube/resource"
	"github.com/ambientd/ambientd/internal/sys/pace"
)

// openAuthority chooses, for the life of the process, an outside signer, a plugged-in CA or a self-made root.
// What the user supplied must be usable: falling back to a self-made root would split the mesh.
func (s *CAServer) openAuthority() error {
	o := s.o
	secret := kubeca.Store{Cluster: o.Cluster, Namespace: o.Namespace, Secret: kubeca.SelfMadeSecret}
	if s.store = secret; o.Cluster.Manifests() {
		s.store = ca.StateDir(o.StateDir)
	}
	if o.SignerName != "" {
		s.signer = &kubeca.Signer{Cluster: o.Cluster, Name: o.SignerName, Approve: o.SignerApprove, Log: o.Log}
		s.authority = ca.NewAuthority(func() (ca.Files, error) {
			roots, err := os.ReadFile(o.SignerRoots)
			return ca.Files{ca.RootsFile: roots}, err
		}, s.signer.Sign, o.Log)
		if err := s.authority.Reload(); err != nil {
			return fmt.Errorf("--signer-roots %s: %w", o.SignerRoots, err)
		}
		return nil
	}
	if o.CACerts != "" {
		s.authority = ca.NewAuthority(func() (ca.Files, error) { return ca.ReadDir(o.CACerts) }, nil, o.Log)
		if err := s.authority.Reload(); err != nil {
			return fmt.Errorf("the CA in %s: %w", o.CACerts, err)
		}
		if bundle, _ := s.authority.Current(); bundle != nil {
			return nil
		}
	}
	load := ca.StateDir(o.StateDir).Load
	if !o.Cluster.Manifests() {
		load = secret.Watch()
	}
	s.selfMade, s.authority = true, ca.NewAuthority(load, nil, o.Log)
	return nil
}

// firstRoot makes a root, unless the mesh has been told to trust another.
func (s *CAServer) firstRoot(ctx context.Context) (ca.Files, error) {
	where, err := s.publishedAt(ctx)
	if err != nil {
		return nil, fmt.Errorf("find out whether the mesh has a root: %w", err)
	}
	if where != "" {
		return nil, fmt.Errorf("there is no CA, but the mesh trusts the root in %[1]s, and a new one would split it: "+
			"restore %[2]s or your own CA; or, to start afresh, delete %[1]s and then restart every proxy", where, s.storeName())
	}
	return ca.NewRoot(s.o.TrustDomain)
}

// publishedAt names the place from which proxies take their roots, or returns "" if none are there.
func (s *CAServer) publishedAt(ctx context.Context) (string, error) {
	if s.o.Cluster.Manifests() {
		path := filepath.Join(s.o.StateDir, ca.RootsFile)
		_, err := os.Stat(path)
		if errors.Is(err, fs.ErrNotExist) {
			return "", nil
		}
		return path, err
	}
	roots, err := kube.Get(ctx, s.o.Cluster, resource.ConfigMaps, s.o.Namespace, kubeca.RootsConfigMap)
	if apierrors.IsNotFound(err) || err == nil && roots.Data[ca.RootsFile] == "" {
		return "", nil
	}
	return "ConfigMap " + s.o.Namespace + "/" + kubeca.RootsConfigMap, err
}

func (s *CAServer) storeName() string {
	if s.o.Cluster.Manifests() {
		return filepath.Join(s.o.StateDir, ca.StateFile)
	}
	return "Secret " + s.o.Namespace + "/" + kubeca.SelfMadeSecret
}

// keepRoot puts a self-made root back if it is deleted. Every replica does so,
// because the leader may have started since and never seen it.
func (s *CAServer) keepRoot(ctx context.Context) error {
	var fault pace.Fault
	for s.selfMade && pace.Sleep(ctx, time.Second) {
		if err := s.restoreRoot(ctx); fault.IsNew(ctx, err) {
			s.o.Log.Error("the root is deleted and cannot be restored; do not restart control, which has the last copy", "error", err)
		}
	}
	return nil
}

func (s *CAServer) restoreRoot(ctx context.Context) error {
	files := s.authority.Lost()
	if files == nil {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, 10*time.Second)
	defer cancel()
	absent := false
	err := ca.Ensure(ctx, s.store, func() (ca.Files, error) {
		absent = true
		return files, nil
	})
	if absent && err == nil {
		s.o.Log.Warn("the root was deleted, and has been restored from memory", "to", s.storeName())
	}
	return err
}
