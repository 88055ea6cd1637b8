package proxy

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"net/http"
	"net/netip"
	"os"
	"time"

	"github.com/ambientd/ambientd/internal/datapath/loop"
	"github.com/ambientd/ambientd/internal/datapath/sock"
	"github.com/ambientd/ambientd/internal/datapath/tunnel"
	"github.com/ambientd/ambientd/internal/mesh"
	"github.com/ambientd/ambientd/internal/proxy/telemetry"
	"github.com/ambientd/ambientd/internal/sys/wellknown"
)

const (
	// answerGrace is how much longer than its own dial a peer may take to answer.
	answerGrace = 5 * time.Second
	// connectGrace is how long an application may take to wake up from its connect.
	connectGrace = 200 * time.Millisecond
	// redialAfter is how old a tunnel's unanswered SYN may be for a new client to wait on it.
	redialAfter = 2 * time.Second
	// maxStale is how many pooled tunnels may turn out to be dead or draining
	// before the next hop counts as having failed.
	maxStale = 3
)

var errNoAnswer = errors.New("the peer did not answer the CONNECT request")

// outbound sets up one connection that the pod makes. No payload is read until
// the next hop has accepted it, so a failed hop can be replaced by another.
type outbound struct {
	*conn
	caller  *caller
	source  *mesh.Workload
	egress  mesh.Egress
	route   mesh.Route
	routed  bool
	tried   []*mesh.Workload
	failure error // of the last hop that was tried
	stale   int
	// standsIn says that port 15008 is tried for a port that gave no greeting.
	standsIn bool
	// searched says that the destination's name has been looked for.
	searched bool
	// offered says that the dial under way offers a tunnel, and plainOnly that none may.
	offered, plainOnly bool
	// addresses are those of the next hop's hostname that have not been tried.
	addresses  []netip.Addr
	unresolved *mesh.Route

	dial    dial
	key     poolKey // of the last tunnel that was asked for
	link    *link
	meeting *meeting
	// stream waits for its answer. Once the server is reached, it or remote waits for the client's socket.
	stream  *tunnel.Stream
	remote  int
	baggage string // of a server behind a gateway
	timer   loop.Timer
}

func (sh *shard) newOutbound(c *caller, p path, t ticket) *outbound {
	o := &outbound{conn: sh.newConn(p, t), caller: c, remote: noSocket}
	o.carrier = o
	c.serve(o)
	return o
}

func (sh *shard) startOutbound(c *caller, t ticket) {
	o := sh.newOutbound(c, path{Source: c.client, Destination: c.destination}, t)
	switch {
	case sh.stopped:
		o.Abort(errPodStopped)
	case c.destination.Port() == wellknown.OutboundPort && c.destination.Addr() == c.client.Addr():
		o.Abort(mesh.ErrProxyPort) // the proxy would dial itself for ever
	default:
		o.decide(nil)
	}
}

// decide chooses a next hop. err is that of a wait for configuration.
func (o *outbound) decide(err error) {
	if err != nil || o.over {
		o.Abort(err)
		return
	}
	sh, p := o.shard, o.shard.pod.proxy
	snapshot := p.store.Snapshot()
	source := sh.pod.workload(snapshot)
	if source == nil {
		sh.await("the record", sh.pod.known, o.decide)
		return
	}
	c := o.from(source)
	if !o.mayLeave(snapshot, c) {
		return
	}
	route, err := snapshot.Route(p.config.Decisions, c)
	if err != nil {
		if o.failure != nil {
			err = o.failure
		}
		o.Abort(err)
		return
	}
	o.source, o.route, o.routed, o.addresses = source, route, true, nil
	if route.SessionPort != 0 {
		sh.pod.sessions.keep(sessionKey{route.Service.Key, route.SessionPort}, session{route.Chosen.UID(), time.Now()})
	}
	if route.Resolve == "" {
		o.connect()
		return
	}
	o.unresolved = new(route)
	p.traffic.CountLookup(source, route.Resolve)
	like := o.Destination.Addr()
	if o.addresses = p.resolver.Cached(route.Resolve, like); o.addresses != nil {
		o.nextAddress()
		return
	}
	sh.offload(func(ctx context.Context) func() {
		addresses, err := p.resolver.Resolve(ctx, route.Resolve, like)
		return func() {
			if err != nil || o.over {
				o.hopFailed(err)
				return
			}
			// No recheck reaches a set-up that has no address yet.
			now := p.store.Snapshot()
			if o.mayLeave(now, o.from(cmp.Or(sh.pod.workload(now), source))) {
				o.addresses = addresses
				o.nextAddress()
			}
		}
	})
}

func (o *outbound) from(source *mesh.Workload) mesh.Outbound {
	c := o.shard.pod.outboundFrom(source, o.Source.Addr(), o.Destination)
	c.Tried = o.tried
	return c
}

// nextAddress goes through a hostname's addresses, as the application would have.
func (o *outbound) nextAddress() {
	route, err := o.shard.pod.proxy.store.Snapshot().Resolved(o.from(o.source), *o.unresolved, o.addresses[0])
	o.addresses = o.addresses[1:]
	if err != nil {
		o.hopFailed(err)
		return
	}
	o.route = route
	o.connect()
}

func (o *outbound) connect() {
	sh, onAppPort := o.shard, o.choosePort()
	o.Protocol, o.Actual = o.route.Protocol, o.route.NextHop
	if o.Protocol == mesh.TCP {
		sh.plainDials[o] = struct{}{}
		from := o.dialFrom()
		o.offered = o.mayOffer()
		from.offer = o.offered
		o.dial.start(sh, from, o.route.NextHop, o.dialled)
		return
	}
	key := newPoolKey(o.source, &o.route)
	key.AppPort, o.guarded = onAppPort, mesh.Guarded(o.source, o.route.Workload)
	// The kernel repeats a SYN ever more rarely, while this client's own would go at once.
	if d := sh.dialling[key]; d != nil && sh.Now()-d.began > redialAfter {
		d.again()
	}
	o.key = key
	sh.pool.Get(key, o.request)
}

func (o *outbound) dialled(fd int, err error) {
	delete(o.shard.plainDials, o)
	switch {
	case (err == nil || isRefusal(err)) && o.hasLearntOfPod():
		dropServer(fd, nil, nil)
		o.decide(nil)
	case o.offered && isRefusal(err):
		o.offerRefused(err)
	case err != nil:
		o.hopFailed(err)
	default:
		if o.offered {
			_ = setClass(fd, sock.Family(o.Actual.Addr()), 0) // Only the SYN needs it.
		}
		o.remote = fd
		o.caller.accept()
	}
}

// hasLearntOfPod reports whether a plain dial's address has turned out to be an enrolled pod's. Nothing has been sent yet.
func (o *outbound) hasLearntOfPod() bool {
	w := o.shard.pod.proxy.store.Snapshot().WorkloadAt(o.source.Network, o.Actual.Addr())
	return w != nil && w.HBONE && w.Audience.Includes(o.source.Namespace)
}

// reconsiderDials sends by tunnel the plain dials that were begun before their pod was known.
func (sh *shard) reconsiderDials() {
	for o := range maps.Clone(sh.plainDials) {
		if o.dial.done != nil && o.hasLearntOfPod() {
			o.stopWaiting()
			o.decide(nil)
		}
	}
}

func (o *outbound) join() {
	facts := o.facts()
	o.connectedBy, o.device = o.shard.Now()+connectGrace, int32(o.caller.origin.Device)
	if o.stream != nil && o.Protocol == mesh.DoubleHBONE && o.link != nil {
		facts.ReachedThroughGateway(o.link.Peer.ID, o.baggage)
	}
	p := o.shard.pod.proxy
	o.record, o.flow = p.traffic.Open(&facts), p.flows.Open(new(o.flowKey()))
	if o.stream == nil {
		o.relay(o.caller.fd, o.remote)
		return
	}
	o.carrier = o.stream
	o.stream.Attach(o.caller.fd, o.conn)
}

func (o *outbound) facts() telemetry.Facts {
	return telemetry.OutboundFacts(o.source, o.Source, &o.route)
}

// request sends the CONNECT.
func (o *outbound) request(t *tunnel.Tunnel, err error) {
	sh := o.shard
	outdated := errors.Is(err, errGuardChanged)
	if errors.Is(err, errNoGreeting) {
		sh.decline(o.route.NextHop)
		outdated = true
	} else if err != nil && o.standsIn {
		delete(sh.declined, netip.AddrPortFrom(o.route.NextHop.Addr(), o.route.TargetPort))
		outdated = true
	}
	if outdated && o.stale < maxStale {
		o.stale++
		o.decide(nil)
		return
	}
	if err != nil || o.over {
		o.hopFailed(err)
		return
	}
	o.link = t.Owner().(*link)
	fields := append(make(tunnel.Fields, 0, 4),
		tunnel.Field{Name: telemetry.BaggageHeader, Value: sh.describe(o.source)},
		tunnel.Field{Name: telemetry.ForwardedHeader, Value: telemetry.Forwarded(o.Source, o.route.Service)},
		tunnel.Field{Name: telemetry.TraceparentHeader, Value: telemetry.Traceparent()})
	if o.link.Inner {
		fields = append(fields, tunnel.Field{Name: telemetry.NetworkHeader, Value: o.source.Network})
	}
	if o.Protocol == mesh.HBONE && !o.route.Waypoint && mesh.Joins(o.source, o.route.Workload) {
		o.meeting = sh.pod.proxy.meetings.call(terms{o.source.Identity, o.route.Workload.UID(), o.route.Authority})
		fields = append(fields, tunnel.Field{Name: meetingHeader, Value: o.meeting.name})
	}
	o.stream = t.Open(tunnel.Request{Authority: o.route.Authority, Fields: fields}, o.answered)
	o.startTimer()
}

func (o *outbound) startTimer() {
	o.timer.Fire = o.timedOut
	o.shard.Start(&o.timer, o.shard.pod.proxy.config.Limits.ConnectTimeout+answerGrace)
}

func (o *outbound) timedOut() {
	pod := o.shard.pod
	pod.proxy.metrics.reached(pod, limitConnectTime)
	o.stream.Abort(errNoAnswer)
	o.stream = nil
	o.dropServer(errNoAnswer)
	o.hopFailed(errNoAnswer)
}

func (o *outbound) answered(s *tunnel.Stream, r tunnel.Response, err error) {
	o.stream = nil
	o.shard.Stop(&o.timer)
	if o.endMeeting(); o.joint != nil && r.Status == tunnel.StatusBypassed {
		o.link.proven = true
		o.acceptJoined()
		return
	}
	o.dropServer(err)
	_, closed := errors.AsType[*tunnel.ClosedError](err)
	wasStale := errors.Is(err, tunnel.ErrRefused) || closed && o.link.proven
	switch {
	case wasStale && o.stale < maxStale && !o.shard.stopped:
		o.stale++
		o.decide(nil)
	case err != nil:
		o.hopFailed(err)
	case r.Status == http.StatusUnauthorized: // every endpoint has the same policy
		o.Abort(newStatusError(r))
	case r.Status != http.StatusOK:
		o.hopFailed(newStatusError(r))
	case o.Protocol == mesh.DoubleHBONE && !o.link.Inner:
		o.link.proven = true
		o.tunnelThrough(s)
	default:
		o.link.proven = true
		if o.link.Inner {
			o.baggage = r.Fields.Get(telemetry.BaggageHeader)
		}
		o.stream = s
		o.caller.accept()
	}
}

func (o *outbound) acceptJoined() {
	if o.joint.catchUp(); !o.over {
		o.caller.accept()
	}
}

// dropServer lets go of a server that has been reached, or that a request is still to reach.
func (o *outbound) dropServer(why error) {
	o.endMeeting()
	dropServer(o.remote, o.stream, why)
	if o.joint != nil {
		o.joint.server.Closed(why)
	}
	o.remote, o.stream, o.joint = noSocket, nil, nil
}

// tunnelThrough runs a second tunnel, to the destination, inside a stream to
// its network's gateway.
func (o *outbound) tunnelThrough(outer *tunnel.Stream) {
	sh := o.shard
	pair, err := tunnel.SocketPair()
	if err != nil {
		outer.Abort(err)
		o.Abort(err)
		return
	}
	t := ticket{descriptors: 1}
	sh.pod.keep(t)
	under := sh.newConn(path{Protocol: mesh.DoubleHBONE}, t)
	under.carrier = outer
	outer.Attach(pair[0], under)
	state := linkState{Key: poolKey{Source: o.source.Identity, Identities: joinIdentities(o.route.InnerIdentities)}, Inner: true}
	sh.secureLink(pair[1], state, func(inner *tunnel.Tunnel, err error) {
		o.request(inner, err)
		if inner != nil {
			inner.Drain()
		}
	})
}

// hopFailed tries another next hop, if there may be one.
func (o *outbound) hopFailed(err error) {
	p := o.shard.pod.proxy
	o.stale = 0
	if len(o.addresses) > 0 && !o.over && !o.shard.stopped {
		o.nextAddress()
		return
	}
	if o.over || !o.route.Retry || len(o.tried)+1 >= p.config.Limits.ConnectAttempts || o.shard.stopped {
		o.Abort(err)
		return
	}
	p.metrics.retries.Inc()
	p.log.Debug("trying another endpoint", "pod", o.shard.pod.String(), "failed", o.route.NextHop, "error", err)
	o.tried, o.failure = append(o.tried, o.route.Chosen), err
	o.decide(nil)
}

func (o *outbound) stopWaiting() {
	delete(o.shard.plainDials, o)
	o.dial.cancel()
	o.shard.Stop(&o.timer)
}

func (o *outbound) awaitsUnansweredDial() bool {
	return o.Protocol != mesh.TCP && o.stream == nil && !o.caller.due && o.shard.dialling[o.key] != nil
}

// Abort refuses the client.
func (o *outbound) Abort(err error) {
	if o.over {
		return
	}
	if errors.Is(err, errClientLeft) && o.awaitsUnansweredDial() {
		// Few clients wait for as long as the dial does, and the path is no less blocked.
		err = fmt.Errorf("the client stopped waiting: %w", &dialError{o.key.Address, os.ErrDeadlineExceeded})
	}
	o.stopWaiting()
	o.dropServer(err)
	o.caller.refuse(err)
	if o.routed {
		facts := o.facts()
		o.fail(&facts, o.flowKey(), err)
	} else {
		o.fail(nil, o.flowKey(), err)
	}
}
