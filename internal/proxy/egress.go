package proxy

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/ambientd/ambientd/internal/mesh"
)

const (
	// nameSearchTime and maxSearchedHosts bound the search for the entry that an address belongs to.
	nameSearchTime, maxSearchedHosts = 2 * time.Second, 256
	// auditSearchTime is shorter, since the search then decides only what is recorded.
	auditSearchTime = 50 * time.Millisecond
	// newPodWait is how long an address that may be a new pod's has to become known, before it counts as outside.
	newPodWait = 2 * time.Second
)

// mayLeave judges a connection by the client's egress. If it reports false, the set-up has ended, or will decide again.
func (o *outbound) mayLeave(snapshot *mesh.Snapshot, c mesh.Outbound) bool {
	sh, e := o.shard, snapshot.Egress(c)
	o.egress, o.Outside, o.Host = e, e.Outside, e.Name
	switch {
	case e.Reason == mesh.PolicyMissing:
		sh.awaitEgressPolicy(e.Policy, c, o.decide)
	case e.Undeclared() && !o.searched && lacksTrustedName(c):
		o.searched = true
		sh.offload(func(ctx context.Context) func() {
			if e.Allowed {
				sh.pod.searchName(ctx, c, auditSearchTime)
			} else if sh.pod.searchName(ctx, c, nameSearchTime); mesh.MayBePod(c.SourceIP, c.Destination.Addr()) {
				sh.pod.awaitDeclaration(ctx, c)
			}
			return func() { o.decide(nil) }
		})
	case !e.Allowed && e.Name != "":
		o.Abort(fmt.Errorf("%s: %w", e.Name, e.Err()))
	case !e.Allowed:
		o.Abort(e.Err())
	default:
		return true
	}
	return false
}

func (sh *shard) awaitEgressPolicy(key string, c mesh.Outbound, then func(error)) {
	sh.await("policy "+key, func(s *mesh.Snapshot) bool { return s.Egress(c).Reason != mesh.PolicyMissing }, then)
}

func lacksTrustedName(c mesh.Outbound) bool {
	return !slices.ContainsFunc(c.Names, func(n mesh.Name) bool { return n.Trusted })
}

// searchName looks for the destination among the addresses of the hosts that are declared on its port. The client
// may have looked one of them up before it was enrolled, or elsewhere. Lookups that outlast the limit go on, for the next search.
func (pod *pod) searchName(ctx context.Context, c mesh.Outbound, limit time.Duration) (inTime bool) {
	p, ip := pod.proxy, c.Destination.Addr()
	hosts := p.store.Snapshot().HostsOn(c.Source.Namespace, c.Destination.Port())
	hosts = slices.DeleteFunc(hosts, func(host string) bool { return strings.HasPrefix(host, "*") })
	ctx, found := context.WithTimeout(ctx, limit)
	defer found()
	var lookups errgroup.Group
	lookups.SetLimit(16)
	for _, host := range hosts[:min(len(hosts), maxSearchedHosts)] {
		lookups.Go(func() error {
			if p.resolver.Has(ctx, host, ip) {
				pod.lookups.Add(ip, mesh.Name{Host: host, Trusted: true})
				found()
			}
			return ctx.Err()
		})
	}
	return !errors.Is(lookups.Wait(), context.DeadlineExceeded)
}

// awaitDeclaration gives the mesh a moment to learn of an address, which a client can hear of before its proxy does.
func (pod *pod) awaitDeclaration(ctx context.Context, c mesh.Outbound) {
	ctx, cancel := context.WithTimeout(ctx, newPodWait)
	defer cancel()
	c.Names = pod.lookups.At(c.Destination.Addr())
	for ctx.Err() == nil {
		changed := pod.proxy.changes.next()
		if pod.proxy.store.Snapshot().Egress(c).Reason != mesh.NotDeclared {
			return
		}
		select {
		case <-changed:
		case <-ctx.Done():
		}
	}
}

// outboundFrom describes a connection of the pod's for the mesh's decisions.
func (pod *pod) outboundFrom(source *mesh.Workload, client netip.Addr, destination netip.AddrPort) mesh.Outbound {
	return mesh.Outbound{Source: source, SourceIP: client, Destination: destination, Names: pod.lookups.At(destination.Addr()), Sessions: pod}
}

// leaving describes an open connection. The pod may have forgotten the name by which it was let out.
func (c *conn) leaving(w *mesh.Workload) mesh.Outbound {
	o := c.shard.pod.outboundFrom(w, c.Source.Addr(), c.Destination)
	if c.Host != "" && !slices.ContainsFunc(o.Names, func(n mesh.Name) bool { return n.Host == c.Host }) {
		o.Names = append(slices.Clip(o.Names), mesh.Name{Host: c.Host, Trusted: c.flow == nil || !c.flow.Key().Unverified})
	}
	return o
}

// waited says what a recheck has already waited for.
type waited struct{ name, policy bool }

// recheckEgress gives an open connection the same waits for its name and for a missing policy that a new one would get.
func (c *conn) recheckEgress(snapshot *mesh.Snapshot, w *mesh.Workload, had waited) {
	sh, o := c.shard, c.leaving(w)
	switch e := snapshot.Egress(o); {
	case e.Reason == mesh.PolicyMissing && !had.policy:
		had.policy = true
		sh.awaitEgressPolicy(e.Policy, o, func(error) { c.judgeAgain(had) })
	case e.Undeclared() && !had.name && lacksTrustedName(o):
		had.name = true
		sh.offload(func(ctx context.Context) func() {
			sh.pod.searchName(ctx, o, nameSearchTime)
			return func() { c.judgeAgain(had) }
		})
	default:
		// The flow does not say that a name which came later is unverified, so leaving would trust it.
		if e.Allowed && slices.Contains(o.Names, mesh.Name{Host: e.Name, Trusted: true}) {
			c.Host = e.Name
		}
		c.obey(e.Verdict, had.policy)
	}
}
