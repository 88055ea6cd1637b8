package proxy

import (
	"context"
	"log/slog"
	"net/netip"
	"testing"
	"time"

	"github.com/ambientd/ambientd/internal/datapath/loop"
	"github.com/ambientd/ambientd/internal/datapath/tunnel"
	"github.com/ambientd/ambientd/internal/mesh"
	"github.com/ambientd/ambientd/internal/mesh/xds/security"
	"github.com/ambientd/ambientd/internal/mesh/xds/workload"
	"github.com/ambientd/ambientd/internal/proxy/env"
	"github.com/ambientd/ambientd/internal/proxy/flows"
	"github.com/ambientd/ambientd/internal/testkit/expect"
	"github.com/ambientd/ambientd/internal/testkit/setup"
	"github.com/ambientd/ambientd/ztunnelapi"
)

// recheckRig is a proxy with connections and no sockets. The test stands in for its loop, and for followChanges.
type recheckRig struct {
	t       *testing.T
	proxy   *Proxy
	checker *rechecker
	views   map[*pod]podView
	// judged counts inbound verdicts, and aborted the connections that were closed.
	judged, aborted int
}

func newRecheckRig(t *testing.T) *recheckRig {
	l, err := loop.New()
	expect.NoError(t, err)
	t.Cleanup(func() { _ = l.Run(t.Context()) }) // The context has ended, so this closes the descriptors.
	r := &recheckRig{t: t, checker: newRechecker(l), views: map[*pod]podView{}}
	r.checker.turn = 0
	config := &env.Config{}
	r.proxy = &Proxy{config: config, store: mesh.NewStore(), changes: newChanges(), flows: flows.NewTable(config.Flows)}
	r.proxy.log = slog.New(verdictCounter{slog.DiscardHandler, &r.judged})
	t.Cleanup(r.proxy.store.Subscribe(r.proxy.changes.publish))
	return r
}

// verdictCounter relies on each verdict asking once whether to log it.
type verdictCounter struct {
	slog.Handler
	count *int
}

func (v verdictCounter) Enabled(context.Context, slog.Level) bool {
	*v.count++
	return false
}

type countedCarrier struct {
	rig  *recheckRig
	conn *conn
}

func (c countedCarrier) Abort(err error) {
	c.rig.aborted++
	c.conn.end(err)
}

// addPod returns a pod with one shard. Its UID spares it a certificate.
func (r *recheckRig) addPod(record *workload.Workload, p path, connections int) *pod {
	pod := &pod{proxy: r.proxy, Workload: ztunnelapi.Workload{UID: ownUID, Namespace: record.Namespace, Name: record.Name}}
	sh := &shard{pod: pod}
	pod.shards, r.views[pod] = []*shard{sh}, podView{}
	r.edit(func(tx *mesh.Tx) error { return tx.PutWorkload("", record) })
	r.finish()
	for range connections {
		c := sh.newConn(p, ticket{})
		c.carrier = countedCarrier{r, c}
	}
	return pod
}

func (r *recheckRig) edit(f func(*mesh.Tx) error) {
	r.proxy.store.Update(func(tx *mesh.Tx) { expect.NoError(r.t, f(tx)) })
	news := r.proxy.changes.take()
	for pod, view := range r.views {
		view, stale := pod.follow(r.proxy.store.Snapshot(), view, &news.reach)
		r.views[pod] = view
		if stale != (sides{}) {
			r.checker.addShard(pod.shards[0], stale)
		}
	}
}

func (r *recheckRig) putPolicy(namespace, name string, action security.Action) {
	r.edit(func(tx *mesh.Tx) error {
		return tx.PutPolicy("", &security.Authorization{Namespace: namespace, Name: name, Scope: security.Scope_NAMESPACE, Action: action, Groups: []*security.Group{{}}})
	})
}

// turn takes a turn whose time is over from the start, so it must end after one connection.
func (r *recheckRig) turn() {
	before := r.judged
	r.checker.Turn()
	if r.judged > before+1 {
		r.t.Fatalf("a turn went on for %d connections after its time", r.judged-before)
	}
}

func (r *recheckRig) finish() {
	for r.checker.scheduled {
		r.turn()
	}
}

func recordIn(namespace string) *workload.Workload {
	return &workload.Workload{Uid: namespace, Namespace: namespace, Name: "db"}
}

func inboundPath() path {
	local := netip.MustParseAddrPort(echoAddress)
	return path{Inbound: true, Source: netip.MustParseAddrPort(remoteIP + ":1000"), Destination: local, Actual: local}
}

func TestAPolicyEditRechecksOnlyThePodsThatItSelects(t *testing.T) {
	r := newRecheckRig(t)
	r.addPod(recordIn("shop"), inboundPath(), 2000)
	r.addPod(recordIn("bank"), inboundPath(), 7)

	r.putPolicy("elsewhere", "p", security.Action_DENY)
	expect.Equal(t, "work for another namespace's policy", r.checker.scheduled, false)
	r.putPolicy("bank", "p", security.Action_DENY)
	r.finish()
	expect.Equal(t, "judged and closed", [2]int{r.judged, r.aborted}, [2]int{7, 7})
}

func TestAWalkMissesNothingThatChangesBetweenItsTurns(t *testing.T) {
	r := newRecheckRig(t)
	sh := r.addPod(recordIn("shop"), inboundPath(), 20).shards[0]
	r.putPolicy("shop", "allow", security.Action_ALLOW)
	for r.judged < 5 {
		r.turn()
	}
	// The walk's next two connections end, and a denial comes that the five behind it have not met.
	r.checker.next.end(nil)
	r.checker.next.next.end(nil)
	r.putPolicy("shop", "deny", security.Action_DENY)
	r.finish()
	expect.Equal(t, "closed", r.aborted, 18)
	expect.Equal(t, "none is left", sh.first == nil, true)
}

func TestAMissingPolicyClosesConnectionsOnlyAfterItsGrace(t *testing.T) {
	r, record := newRecheckRig(t), recordIn("shop")
	pod := r.addPod(record, inboundPath(), 3)
	record.AuthorizationPolicies = []string{"shop/late"}
	r.edit(func(tx *mesh.Tx) error { return tx.PutWorkload("", record) })
	r.finish()
	expect.Equal(t, "closed at once", r.aborted, 0)

	r.views[pod] = podView{r.views[pod].workload, time.Now().Add(-2 * policyGrace)}
	r.edit(func(*mesh.Tx) error { return nil })
	r.finish()
	expect.Equal(t, "closed after the grace", r.aborted, 3)

	r.putPolicy("shop", "late", security.Action_ALLOW)
	expect.Equal(t, "the grace is over once the policy is there", pod.graceOver.Load(), false)
}

func TestEgressIsRecheckedWhenWhatAllowedItGoes(t *testing.T) {
	const endpoint = "Kubernetes/networking.istio.io/ServiceEntry/infra/api/192.0.2.1"
	outside := netip.MustParseAddrPort("192.0.2.1:443")
	ports := []*workload.Port{{ServicePort: 443, TargetPort: 443}}
	gate := func(action security.Action) *security.Authorization {
		return &security.Authorization{Namespace: "infra", Name: "gate", Scope: security.Scope_WORKLOAD_SELECTOR, Action: action, Groups: []*security.Group{{}}}
	}
	for name, withdraw := range map[string]func(*mesh.Tx) error{
		"the entry":          func(tx *mesh.Tx) error { tx.RemoveAddress("infra/api.example"); return nil },
		"the endpoint":       func(tx *mesh.Tx) error { tx.RemoveAddress(endpoint); return nil },
		"the entry's policy": func(tx *mesh.Tx) error { return tx.PutPolicy("", gate(security.Action_DENY)) },
	} {
		t.Run(name, func(t *testing.T) {
			r, record := newRecheckRig(t), recordIn("shop")
			record.Extensions = workload.Extend(nil, workload.WorkloadExtension, &workload.WorkloadExtras{EgressMode: workload.EgressMode_EGRESS_RESTRICT})
			r.addPod(record, path{Outside: true, Host: "looked-up.example", Source: netip.MustParseAddrPort(echoAddress), Destination: outside, Actual: outside}, 2)
			r.edit(func(tx *mesh.Tx) error {
				extras := &workload.ServiceExtras{Parts: []*workload.ServiceExtras_Part{{Ports: []uint32{443}, Policies: []string{"infra/gate"}}}}
				expect.NoError(t, tx.PutPolicy("", gate(security.Action_ALLOW)))
				expect.NoError(t, tx.PutService("", &workload.Service{
					Namespace: "infra", Hostname: "api.example", Ports: ports, Extensions: workload.Extend(nil, workload.ServiceExtension, extras),
				}))
				return tx.PutWorkload("", &workload.Workload{
					Uid: endpoint, Namespace: "infra", Addresses: [][]byte{outside.Addr().AsSlice()}, Services: map[string]*workload.PortList{"infra/api.example": {Ports: ports}},
				})
			})
			r.finish()
			expect.Equal(t, "closed while declared", r.aborted, 0)
			r.edit(withdraw)
			r.finish()
			expect.Equal(t, "closed", r.aborted, 2)
		})
	}
}

func TestChoresDoNotHoldUpAWalk(t *testing.T) {
	r := newRecheckRig(t)
	r.addPod(recordIn("shop"), inboundPath(), 5)
	var endless func()
	endless = func() { r.checker.addChore(endless) }
	endless()
	r.putPolicy("shop", "deny", security.Action_DENY)
	for range 12 {
		r.turn()
	}
	expect.Equal(t, "closed", r.aborted, 5)
}

func TestARecheckKeepsOnlyANameThatIsTrusted(t *testing.T) {
	outside := netip.MustParseAddrPort("192.0.2.1:443")
	for trusted, want := range map[bool]string{true: "api.example", false: ""} {
		r := newRecheckRig(t)
		pod := r.addPod(recordIn("shop"), path{Outside: true, Source: netip.MustParseAddrPort(echoAddress), Destination: outside, Actual: outside}, 1)
		pod.lookups.Add(outside.Addr(), mesh.Name{Host: "api.example", Trusted: trusted})
		c := pod.shards[0].first
		c.recheck()
		expect.Equal(t, "the connection's name", c.Host, want)
	}
}

func TestAnOutboundConnectionWaitsForItsEntrysPolicy(t *testing.T) {
	outside := netip.MustParseAddrPort("192.0.2.1:443")
	for action, closed := range map[security.Action]int{security.Action_ALLOW: 0, security.Action_DENY: 1} {
		r := newRecheckRig(t)
		pod := r.addPod(recordIn("shop"), path{Outside: true, Source: netip.MustParseAddrPort(echoAddress), Destination: outside, Actual: outside}, 1)
		sh := pod.shards[0]
		sh.Worker, pod.ctx, r.proxy.config.WorkloadWait = expect.Must(tunnel.NewWorker()), t.Context(), time.Hour
		setup.Start(t, sh.Run)
		r.edit(func(tx *mesh.Tx) error {
			extras := &workload.ServiceExtras{Parts: []*workload.ServiceExtras_Part{{Ports: []uint32{443}, Policies: []string{"infra/gate"}}}}
			return tx.PutService("", &workload.Service{
				Namespace: "infra", Hostname: "api.example", Ports: []*workload.Port{{ServicePort: 443}},
				Addresses:  []*workload.NetworkAddress{{Address: outside.Addr().AsSlice()}},
				Extensions: workload.Extend(nil, workload.ServiceExtension, extras),
			})
		})
		r.finish()
		expect.Equal(t, "closed while the policy is missing", r.aborted, 0)

		// No walk follows this, so only the wait can act on it.
		r.proxy.store.Update(func(tx *mesh.Tx) {
			expect.NoError(t, tx.PutPolicy("", &security.Authorization{
				Namespace: "infra", Name: "gate", Scope: security.Scope_WORKLOAD_SELECTOR, Action: action, Groups: []*security.Group{{}},
			}))
		})
		r.proxy.offloaded.Wait()
		expect.Equal(t, "closed by "+action.String(), r.aborted, closed)
	}
}
