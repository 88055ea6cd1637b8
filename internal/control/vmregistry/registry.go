// Package vmregistry keeps a WorkloadEntry for each VM that is connected to control.
package vmregistry

import (
	"cmp"
	"context"
	"fmt"
	"log/slog"
	"maps"
	"slices"
	"sync"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/ambientd/ambientd/internal/control/authn"
	"github.com/ambientd/ambientd/internal/control/xdsserver"
	"github.com/ambientd/ambientd/internal/kube"
	"github.com/ambientd/ambientd/internal/kube/crd"
	"github.com/ambientd/ambientd/internal/kube/resource"
	"github.com/ambientd/ambientd/internal/sys/pace"
)

const (
	// Grace is how long an entry outlasts its VM's connection, so that a restart changes nothing for its peers.
	Grace = 30 * time.Second
	// abandoned is longer than any xDS stream lasts. An entry this old was held by a replica that died.
	abandoned = 45 * time.Minute
	// maxPerGroup bounds what one credential can create on one replica.
	maxPerGroup = 5000
)

// Registry registers the VMs that connect to this replica.
type Registry struct {
	cluster *kube.Client
	groups  *kube.Informer[*crd.WorkloadGroup]
	entries *kube.Informer[*crd.WorkloadEntry]
	written *kube.Informer[*crd.WorkloadEntry] // by users
	log     *slog.Logger
	wake    pace.Signal

	mu sync.Mutex
	// vms can hold two connections for one entry, so that the end of the newer does not unregister the older.
	vms map[*connection]struct{}
}

type connection struct {
	xdsserver.Proxy
	name     string
	hasEnded func() bool
	fault    pace.Fault // only Run uses it
}

// New returns a registry. It adds informers to c.
func New(c *kube.Client, log *slog.Logger) *Registry {
	return &Registry{
		cluster: c,
		groups:  kube.Watch(c, resource.WorkloadGroups, resource.Filter{}),
		entries: kube.Watch(c, resource.WorkloadEntries, resource.Filter{Labels: registeredLabel}),
		written: kube.Watch(c, resource.WorkloadEntries, resource.Filter{Labels: "!" + registeredLabel}),
		log:     log,
		wake:    pace.NewSignal(),
		vms:     map[*connection]struct{}{},
	}
}

// Admit checks a proxy that asks to join a WorkloadGroup, and keeps it registered until ctx ends.
// It reads only caches, so a VM can reconnect while the API server is down.
func (r *Registry) Admit(ctx context.Context, p xdsserver.Proxy) error {
	if p.Group == "" {
		return nil
	}
	if !r.groups.HasSynced() || !r.entries.HasSynced() || !r.written.HasSynced() {
		return status.Error(codes.Unavailable, "control has not loaded the WorkloadGroups yet")
	}
	group, err := r.groupOf(p)
	if err != nil {
		return err
	}
	name, err := entryName(p)
	if err != nil {
		return status.Errorf(codes.InvalidArgument, "cannot register in WorkloadGroup %s/%s: %v", group.Namespace, group.Name, err)
	}
	if err := r.checkAddress(newEntry(group, p, name)); err != nil {
		return status.Errorf(codes.PermissionDenied, "cannot register in WorkloadGroup %s/%s: %v", group.Namespace, group.Name, err)
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	members := 0
	for c := range r.vms {
		switch {
		case c.Group != p.Group || c.Caller.Namespace != group.Namespace:
		case c.name == name && c.hasEnded():
			delete(r.vms, c)
		default:
			members++
		}
	}
	if members >= maxPerGroup {
		return status.Errorf(codes.ResourceExhausted, "WorkloadGroup %s/%s already has %d VMs here", group.Namespace, group.Name, maxPerGroup)
	}
	r.vms[&connection{Proxy: p, name: name, hasEnded: func() bool { return ctx.Err() != nil }}] = struct{}{}
	r.wake.Raise()
	return nil
}

// CheckAccount returns an error unless a WorkloadGroup or a WorkloadEntry gives the caller's account to VMs.
func (r *Registry) CheckAccount(caller authn.Caller) error {
	is := func(namespace, account string) bool {
		return namespace == caller.Namespace && cmp.Or(account, "default") == caller.ServiceAccount
	}
	inGroup := func(g *crd.WorkloadGroup) bool { return is(g.Namespace, g.Spec.GetTemplate().GetServiceAccount()) }
	inEntry := func(e *crd.WorkloadEntry) bool { return is(e.Namespace, e.Spec.GetServiceAccount()) }
	if slices.ContainsFunc(r.groups.List(), inGroup) || slices.ContainsFunc(r.written.List(), inEntry) {
		return nil
	}
	return fmt.Errorf("only a VM may renew with it, and no WorkloadGroup or WorkloadEntry has the account %s", caller.Account())
}

func (r *Registry) groupOf(p xdsserver.Proxy) (*crd.WorkloadGroup, error) {
	group, ok := r.groups.Get(p.Caller.Namespace, p.Group)
	if !ok {
		return nil, status.Errorf(codes.FailedPrecondition, "WorkloadGroup %s/%s does not exist", p.Caller.Namespace, p.Group)
	}
	if group.SpecError != nil {
		return nil, status.Errorf(codes.FailedPrecondition, "WorkloadGroup %s/%s is invalid: %v", group.Namespace, group.Name, group.SpecError)
	}
	if account := cmp.Or(group.Spec.GetTemplate().GetServiceAccount(), "default"); account != p.Caller.ServiceAccount {
		return nil, status.Errorf(codes.PermissionDenied, "WorkloadGroup %s/%s is for service account %s, not %s", group.Namespace, group.Name, account, p.Caller.ServiceAccount)
	}
	return group, nil
}

// Run writes the entries of this replica's VMs until ctx ends. It leaves them in place when it stops,
// since the VMs are about to connect to another replica.
func (r *Registry) Run(ctx context.Context) error {
	ticker := time.NewTicker(time.Second)
	defer ticker.Stop()
	for {
		select {
		case <-ctx.Done():
			return nil
		case <-r.wake:
		case <-ticker.C:
		}
		r.mu.Lock()
		vms := slices.Collect(maps.Keys(r.vms))
		r.mu.Unlock()
		for _, c := range vms {
			// A conflict means that the cache is behind. The next round sees the truth.
			if err := r.reconcile(ctx, c); !apierrors.IsConflict(err) && c.fault.IsNew(ctx, err) {
				r.log.Warn("cannot write a VM's WorkloadEntry; retrying", "namespace", c.Caller.Namespace, "name", c.name, "error", err)
			}
		}
	}
}

func (r *Registry) reconcile(ctx context.Context, c *connection) error {
	ctx, cancel := context.WithTimeout(ctx, 10*time.Second)
	defer cancel()
	current, exists := r.entries.Get(c.Caller.Namespace, c.name)
	if c.hasEnded() {
		return r.disconnect(ctx, c)
	}
	group, err := r.groupOf(c.Proxy)
	if err != nil {
		return nil // Sweep removes the entry, and Admit refuses the VM's next stream.
	}
	wanted := newEntry(group, c.Proxy, c.name)
	switch {
	case !exists:
		if err := r.checkAddress(wanted); err != nil {
			return err
		}
		if _, err = kube.Create(ctx, r.cluster, resource.WorkloadEntries, wanted); err == nil {
			r.log.Info("VM registered", "namespace", wanted.Namespace, "name", wanted.Name)
		}
	case timeOf(current, connectedAt).After(c.Connected) && timeOf(current, disconnectedAt).IsZero():
		// A newer connection, on another replica, has taken over.
	case !proto.Equal(current.Spec, wanted.Spec) || !maps.Equal(current.Labels, wanted.Labels) || !maps.Equal(current.Annotations, wanted.Annotations):
		wanted.UID, wanted.ResourceVersion = current.UID, current.ResourceVersion
		_, err = kube.Update(ctx, r.cluster, resource.WorkloadEntries, wanted)
	}
	return err
}

func (r *Registry) disconnect(ctx context.Context, c *connection) error {
	entry, err := kube.Get(ctx, r.cluster, resource.WorkloadEntries, c.Caller.Namespace, c.name)
	if err == nil && entry.Labels[registeredLabel] != "" && entry.Annotations != nil && !timeOf(entry, connectedAt).After(c.Connected) {
		entry.Annotations[disconnectedAt] = time.Now().UTC().Format(time.RFC3339Nano)
		_, err = kube.Update(ctx, r.cluster, resource.WorkloadEntries, entry)
	}
	if err != nil && !apierrors.IsNotFound(err) {
		return err
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	delete(r.vms, c)
	return nil
}

// Sweep deletes the entries of VMs that have gone, of groups that have, and those
// whose address is another account's. The leader calls it.
func (r *Registry) Sweep(ctx context.Context, now time.Time) error {
	if !r.groups.HasSynced() {
		return nil
	}
	gone := func(entry *crd.WorkloadEntry) bool {
		_, hasGroup := r.groups.Get(entry.Namespace, entry.Annotations[groupAnnotation])
		left := timeOf(entry, disconnectedAt)
		return !hasGroup || !left.IsZero() && now.Sub(left) > Grace || now.Sub(timeOf(entry, connectedAt)) > abandoned
	}
	registered := r.entries.List()
	losers := outranked(r.written.List(), registered)
	for _, cached := range registered {
		if !gone(cached) && !losers[cached] {
			continue
		}
		// After an outage of the API server the cache can be well behind.
		entry, err := kube.Get(ctx, r.cluster, resource.WorkloadEntries, cached.Namespace, cached.Name)
		if err == nil && (gone(entry) || losers[cached] && entry.UID == cached.UID) {
			if err = kube.Delete(ctx, r.cluster, resource.WorkloadEntries, entry.Namespace, entry.Name); err == nil {
				r.log.Info("VM unregistered", "namespace", entry.Namespace, "name", entry.Name, "outranked", losers[cached])
			}
		}
		if err != nil && !apierrors.IsNotFound(err) {
			return err
		}
	}
	return nil
}
