package control

import (
	"context"
	"errors"
	"log/slog"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	coordinationv1 "k8s.io/api/coordination/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/ptr"

	"github.com/ambientd/ambientd/internal/kube"
	"github.com/ambientd/ambientd/internal/kube/resource"
	"github.com/ambientd/ambientd/internal/sys/pace"
)

const (
	leaseName = "ambientd-control"
	// A leader that cannot renew stops after renewDeadline. The others wait for
	// leaseDuration, so there is a gap between two leaders and never an overlap.
	leaseDuration = 15 * time.Second
	renewDeadline = 10 * time.Second
	renewInterval = 2 * time.Second
)

// elector holds a Lease in the way that client-go's leaderelection does. That
// package links every API group, which costs 7 MB of memory in each node's
// agent, since the agent shares this binary.
type elector struct {
	cluster   *kube.Client
	namespace string
	name      string
	leading   prometheus.Gauge
	log       *slog.Logger

	// A lease runs from when this replica saw it change, so clocks need not agree.
	seenVersion string
	seenAt      time.Time
	failing     bool
}

// run calls lead for each term of this replica, with a context that ends with the term.
func (e *elector) run(ctx context.Context, lead func(context.Context) error) error {
	for {
		start := time.Now()
		if err := e.claim(ctx); err == nil {
			if err := e.serveTerm(ctx, start, lead); err != nil {
				return err
			}
		}
		if !pace.Sleep(ctx, renewInterval) {
			return nil
		}
	}
}

func (e *elector) serveTerm(ctx context.Context, start time.Time, lead func(context.Context) error) error {
	e.log.Info("this replica is now the leader", "replica", e.name)
	e.leading.Set(1)
	defer e.leading.Set(0)
	term, end := context.WithCancel(ctx)
	expiry := time.AfterFunc(time.Until(start.Add(renewDeadline)), end)
	defer expiry.Stop()
	done := make(chan error, 1)
	go func() {
		defer end()
		done <- lead(term)
	}()
	for pace.Sleep(term, renewInterval) {
		start = time.Now()
		if err := e.claim(term); err == nil {
			expiry.Reset(time.Until(start.Add(renewDeadline)))
		} else if errors.Is(err, errLeaseTaken) {
			end()
		}
	}
	err := <-done
	if errors.Is(err, context.Canceled) {
		err = nil
	}
	if ctx.Err() != nil || err != nil {
		e.release(context.WithoutCancel(ctx))
	} else {
		e.log.Warn("this replica is no longer the leader; it goes on serving", "replica", e.name)
	}
	return err
}

var errLeaseTaken = errors.New("another replica holds the Lease")

// claim takes the lease if it is free, or renews it.
func (e *elector) claim(parent context.Context) error {
	ctx, cancel := context.WithTimeout(parent, renewDeadline/2)
	defer cancel()
	err := e.tryClaim(ctx)
	failing := err != nil && !errors.Is(err, errLeaseTaken) && !overtaken(err) && parent.Err() == nil
	if failing && !e.failing {
		e.log.Warn("cannot use the Lease; retrying", "lease", e.namespace+"/"+leaseName, "error", err)
	}
	e.failing = failing
	return err
}

func (e *elector) tryClaim(ctx context.Context) error {
	lease, err := kube.Get(ctx, e.cluster, resource.Leases, e.namespace, leaseName)
	write := kube.Update[*coordinationv1.Lease]
	if apierrors.IsNotFound(err) {
		lease = &coordinationv1.Lease{ObjectMeta: metav1.ObjectMeta{Namespace: e.namespace, Name: leaseName}}
		write = kube.Create[*coordinationv1.Lease]
	} else if err != nil {
		return err
	}
	if lease.ResourceVersion != e.seenVersion {
		e.seenVersion, e.seenAt = lease.ResourceVersion, time.Now()
	}
	spec, now := &lease.Spec, metav1.NowMicro()
	if holder := ptr.Deref(spec.HolderIdentity, ""); holder != e.name {
		duration := time.Duration(ptr.Deref(spec.LeaseDurationSeconds, 0)) * time.Second
		if holder != "" && time.Since(e.seenAt) < duration {
			return errLeaseTaken
		}
		spec.HolderIdentity, spec.AcquireTime = new(e.name), &now
		spec.LeaseTransitions = new(ptr.Deref(spec.LeaseTransitions, -1) + 1)
	}
	spec.RenewTime, spec.LeaseDurationSeconds = &now, new(int32(leaseDuration/time.Second))
	_, err = write(ctx, e.cluster, resource.Leases, lease)
	return err
}

// release lets another replica lead without waiting for the lease to run out.
func (e *elector) release(ctx context.Context) {
	ctx, cancel := context.WithTimeout(ctx, renewInterval)
	defer cancel()
	lease, err := kube.Get(ctx, e.cluster, resource.Leases, e.namespace, leaseName)
	if err == nil && ptr.Deref(lease.Spec.HolderIdentity, "") == e.name {
		lease.Spec.HolderIdentity = nil
		_, err = kube.Update(ctx, e.cluster, resource.Leases, lease)
	}
	if err != nil {
		e.log.Warn("cannot give up the Lease; it will run out", "error", err)
	}
}
