package proxy

import (
	"context"
	"fmt"
	"log/slog"
	"net/http"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/ambientd/ambientd/internal/datapath/tunnel"
	"github.com/ambientd/ambientd/internal/mesh"
	"github.com/ambientd/ambientd/internal/proxy/telemetry"
)

// inbound sets up one connection to the pod, from a tunnel or in plaintext.
type inbound struct {
	*conn
	// The client is either a stream or a caller. app is the application's socket, while that waits for the caller's.
	stream *tunnel.Stream
	caller *caller
	app    int
	// link has the stream. request is kept only if it is not answered at once.
	link    *link
	request tunnel.Request
	// meeting is the name of the one that the request calls, if any.
	meeting string

	arrival     telemetry.Arrival
	foreign     bool // the client is on another network, so its IP means nothing here
	transparent bool
	target      mesh.Target
	verdict     mesh.Verdict
	judged      *mesh.Snapshot
	dial        dial
	// giveUp ends a wait for configuration. No limit would bound the waits of clients that have gone.
	giveUp func()
}

func (sh *shard) newPlaintext(c *caller, transparent bool, t ticket) *inbound {
	in := &inbound{
		conn: sh.newConn(path{Inbound: true, Source: c.client, Destination: c.destination}, t), caller: c, app: noSocket,
		arrival: telemetry.Arrival{From: c.client, To: c.destination}, transparent: transparent,
	}
	in.carrier = in
	c.serve(in)
	return in
}

func (sh *shard) startPlaintext(c *caller, transparent bool, t ticket) {
	in := sh.newPlaintext(c, transparent, t)
	if sh.stopped {
		in.Abort(errPodStopped)
	} else {
		in.decide(nil)
	}
}

// Connect implements tunnel.Owner.
func (l *link) Connect(s *tunnel.Stream, r tunnel.Request) {
	sh, t := l.shard, ticket{peer: l.Remote.Addr(), descriptors: 1}
	path := path{Inbound: true, Protocol: mesh.HBONE, Source: l.Remote, Destination: l.Local, Identity: l.Peer.ID}
	if !sh.pod.admit(t, path) {
		s.Refuse(http.StatusServiceUnavailable)
		return
	}
	config, network := sh.pod.proxy.config, r.Fields.Get(telemetry.NetworkHeader)
	path.Host = telemetry.ForwardedHost(r.Fields.Get(telemetry.ForwardedHeader))
	in := &inbound{
		conn: sh.newConn(path, t),
		link: l, stream: s, app: noSocket, meeting: r.Fields.Get(meetingHeader), transparent: l.Transparent, foreign: network != "" && network != config.Network,
		arrival: telemetry.Arrival{From: l.Remote, To: l.Local, Identity: l.Peer.ID, Authority: r.Authority},
	}
	if config.Tunnels.Baggage {
		in.arrival.Baggage = r.Fields.Get(telemetry.BaggageHeader)
	}
	in.carrier = in
	s.OnCancel(in.Abort)
	in.decide(nil)
	if in.carrier == in && !in.over {
		in.request = tunnel.Request{Authority: r.Authority, Fields: slices.Clone(r.Fields)}
	}
}

// decide authorizes and dials. err is that of a wait for configuration.
func (in *inbound) decide(err error) {
	if err != nil || in.over {
		in.Abort(err)
		return
	}
	sh, p, a := in.shard, in.shard.pod.proxy, &in.arrival
	snapshot := p.store.Snapshot()
	w := sh.pod.workload(snapshot)
	if w == nil {
		in.giveUp = sh.await("the record", sh.pod.known, in.decide)
		return
	}
	if in.stream != nil {
		in.target, err = snapshot.Accept(p.config.Decisions, mesh.Inbound{Workload: w, Local: a.To, Authority: a.Authority, ForwardedHost: in.Host})
	} else {
		in.target, err = snapshot.AcceptPlaintext(p.config.Decisions, w, a.To)
	}
	if err != nil {
		in.refuse(mesh.Status(err), err)
		return
	}
	a.Destination, a.Service, in.Destination = w, in.target.Service, in.target.Address
	if !in.foreign {
		a.Source = snapshot.WorkloadAt(w.Network, a.From.Addr())
	}
	in.verdict, in.judged = in.authorize(snapshot, w), snapshot
	switch verdict := &in.verdict; {
	case verdict.Reason == mesh.PolicyMissing:
		in.giveUp = sh.await("policy "+verdict.Policy, sh.pod.complete, in.decide)
	case !verdict.Allowed:
		in.refuse(http.StatusUnauthorized, verdict.Err())
	case in.app != noSocket: // A predecessor has dialled.
		in.Actual = in.target.Dial
		in.caller.accept()
	default:
		in.Actual = in.target.Dial
		in.dial.start(sh, in.dialFrom(), in.Actual, in.dialled)
	}
}

func (c *conn) authorize(snapshot *mesh.Snapshot, w *mesh.Workload) mesh.Verdict {
	verdict := snapshot.Authorize(w, mesh.Connection{Source: c.Source.Addr(), Identity: c.Identity, Destination: c.Destination})
	p, level := c.shard.pod.proxy, slog.LevelDebug
	if p.config.LogPolicyDecisions || verdict.HasDryRun && verdict.DryRun.Allowed != verdict.Allowed {
		level = slog.LevelInfo
	}
	if ctx := context.Background(); p.log.Enabled(ctx, level) {
		log := p.log.With("src.addr", c.Source, "src.identity", c.Identity, "dst.addr", c.Destination)
		if verdict.HasDryRun {
			log = log.With("dry_run.allowed", verdict.DryRun.Allowed, "dry_run.reason", verdict.DryRun.String())
		}
		log.Log(ctx, level, "authorization", "allowed", verdict.Allowed, "reason", verdict.String())
	}
	return verdict
}

func (in *inbound) dialled(fd int, err error) {
	if err == nil && in.target.Proxy {
		err = in.sendProxyHeader(fd)
	}
	if err != nil {
		in.Abort(err)
		return
	}
	in.app = fd
	if in.caller != nil {
		in.caller.accept()
	} else {
		in.join()
	}
}

func (in *inbound) join() {
	p, facts := in.shard.pod.proxy, in.arrival.Facts()
	in.record, in.flow = p.traffic.Open(&facts), p.flows.Open(new(in.flowKey()))
	if in.stream == nil {
		in.relay(in.app, in.caller.fd)
		return
	}
	if in.meetClient() {
		return
	}
	var fields tunnel.Fields
	if p.config.Tunnels.Baggage {
		fields = tunnel.Fields{{Name: telemetry.BaggageHeader, Value: in.shard.describe(in.arrival.Destination)}}
	}
	in.carrier = in.stream
	in.stream.Accept(in.app, fields, in.conn)
}

// sendProxyHeader closes fd if it fails. A new socket always has room for the header.
func (in *inbound) sendProxyHeader(fd int) error {
	header := telemetry.AppendProxyHeader(nil, in.Source, in.target.ProxyDestination, in.Identity)
	n, err := unix.SendmsgN(fd, header, nil, nil, unix.MSG_NOSIGNAL)
	if err == nil && n < len(header) {
		err = unix.ENOBUFS
	}
	if err != nil {
		unix.Close(fd)
		return fmt.Errorf("sending the PROXY header to %s: %w", in.Actual, err)
	}
	return nil
}

func (in *inbound) stopWaiting() {
	in.dial.cancel()
	if in.giveUp != nil {
		in.giveUp()
	}
}

// Abort refuses the client.
func (in *inbound) Abort(err error) { in.refuse(http.StatusServiceUnavailable, err) }

func (in *inbound) refuse(status int, err error) {
	if in.over {
		return
	}
	in.stopWaiting()
	if in.stream != nil {
		in.stream.Refuse(status, proxyStatus(err)...)
	} else {
		in.caller.refuse(err)
	}
	if in.app != noSocket {
		unix.Close(in.app)
	}
	if in.arrival.Destination != nil {
		facts := in.arrival.Facts()
		in.fail(&facts, in.flowKey(), err)
	} else {
		in.fail(nil, in.flowKey(), err)
	}
}
