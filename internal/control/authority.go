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
func (p *TLSPort) openAuthority() error {
	o := p.options
	secret := kubeca.Store{Cluster: p.cluster, Namespace: o.Mesh.SystemNamespace, Secret: kubeca.SelfMadeSecret}
	p.store = secret
	if p.cluster.Manifests() {
		p.store = ca.StateDir(o.Cluster.StateDir)
	}
	if o.SignerName != "" {
		p.signer = &kubeca.Signer{Cluster: p.cluster, Name: o.SignerName, Approve: o.SignerApprove, Log: o.Log}
		p.authority = ca.NewAuthority(func() (ca.Files, error) {
			roots, err := os.ReadFile(o.SignerRoots)
			return ca.Files{ca.RootsFile: roots}, err
		}, p.signer.Sign, o.Log)
		if err := p.authority.Reload(); err != nil {
			return fmt.Errorf("--signer-roots %s: %w", o.SignerRoots, err)
		}
		return nil
	}
	if o.CACerts != "" {
		p.authority = ca.NewAuthority(func() (ca.Files, error) { return ca.ReadDir(o.CACerts) }, nil, o.Log)
		if err := p.authority.Reload(); err != nil {
			return fmt.Errorf("the CA in %s: %w", o.CACerts, err)
		}
		if bundle, _ := p.authority.Current(); bundle != nil {
			return nil
		}
	}
	load := ca.StateDir(o.Cluster.StateDir).Load
	if !p.cluster.Manifests() {
		load = secret.Watch()
	}
	p.selfMade, p.authority = true, ca.NewAuthority(load, nil, o.Log)
	return nil
}

// firstRoot makes a root, unless the mesh has been told to trust another.
func (p *TLSPort) firstRoot(ctx context.Context) (ca.Files, error) {
	where, err := p.publishedAt(ctx)
	if err != nil {
		return nil, fmt.Errorf("find out whether the mesh has a root: %w", err)
	}
	p.rootLost.Store(where != "")
	if where != "" {
		return nil, fmt.Errorf("there is no CA, but the mesh trusts the root in %[1]s, and a new one would split it: "+
			"restore %[2]s or your own CA; or, to start afresh, delete %[1]s and then restart every proxy", where, p.storeName())
	}
	return ca.NewRoot(p.options.Mesh.TrustDomain)
}

// Status says what keeps the CA from working. Only the leader finds out that the root is lost.
func (p *TLSPort) Status() ca.Status {
	bundle, _ := p.authority.Current()
	return ca.Status{RootLost: bundle == nil && p.rootLost.Load()}
}

// publishedAt names the place from which proxies take their roots, or returns "" if none are there.
func (p *TLSPort) publishedAt(ctx context.Context) (string, error) {
	if p.cluster.Manifests() {
		path := filepath.Join(p.options.Cluster.StateDir, ca.RootsFile)
		_, err := os.Stat(path)
		if errors.Is(err, fs.ErrNotExist) {
			return "", nil
		}
		return path, err
	}
	roots, err := kube.Get(ctx, p.cluster, resource.ConfigMaps, p.options.Mesh.SystemNamespace, kubeca.RootsConfigMap)
	if apierrors.IsNotFound(err) || err == nil && roots.Data[ca.RootsFile] == "" {
		return "", nil
	}
	return "ConfigMap " + p.options.Mesh.SystemNamespace + "/" + kubeca.RootsConfigMap, err
}

func (p *TLSPort) storeName() string {
	if p.cluster.Manifests() {
		return filepath.Join(p.options.Cluster.StateDir, ca.StateFile)
	}
	return "Secret " + p.options.Mesh.SystemNamespace + "/" + kubeca.SelfMadeSecret
}

// keepRoot puts a self-made root back if it is deleted. Every replica does so,
// because the leader may have started since and never seen it.
func (p *TLSPort) keepRoot(ctx context.Context) error {
	var fault pace.Fault
	for p.selfMade && pace.Sleep(ctx, time.Second) {
		if err := p.restoreRoot(ctx); fault.IsNew(ctx, err) {
			p.options.Log.Error("the root is deleted and cannot be restored; do not restart control, which has the last copy", "error", err)
		}
	}
	return nil
}

func (p *TLSPort) restoreRoot(ctx context.Context) error {
	files := p.authority.Lost()
	if files == nil {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, 10*time.Second)
	defer cancel()
	absent := false
	err := ca.Ensure(ctx, p.store, func() (ca.Files, error) {
		absent = true
		return files, nil
	})
	if absent && err == nil {
		p.options.Log.Warn("the root was deleted, and has been restored from memory", "to", p.storeName())
	}
	return err
}
