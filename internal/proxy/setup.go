package proxy

import (
	"net/netip"

	"golang.org/x/sys/unix"

	"github.com/ambientd/ambientd/internal/datapath/tunnel"
	"github.com/ambientd/ambientd/internal/mesh"
	"github.com/ambientd/ambientd/internal/proxy/handover"
)

// A connection that is still being set up moves to the next proxy in one of
// four ways. None of its bytes have been read. Its client is a socket, or a SYN
// that has gone ahead with the gate.
//
//   - A CONNECT that we sent moves with its tunnel, answered or not. To send it
//     again could open two connections to the application.
//   - A CONNECT that we received is parked in its tunnel, and served anew.
//   - A socket to a server that has been reached moves with its client.
//   - Any other client moves alone, and its set-up starts afresh.
//
// A dial in progress is given up, and so is a meeting (joint.go) that no server has come to.

// finishDial completes c's set-up if its dial has succeeded since the loop last
// looked. The server has then seen the connection, so it must not be given up.
func (c *conn) finishDial() {
	switch carrier := c.carrier.(type) {
	case *outbound:
		carrier.dial.poll()
	case *inbound:
		carrier.dial.poll()
	}
}

// parkRequests gives the requests that are being served back to a server's tunnel.
func (l *link) parkRequests() {
	for c := range l.shard.conns() {
		in, ok := c.carrier.(*inbound)
		if !ok || in.link != l {
			continue
		}
		c.finishDial()
		if c.carrier == in && !c.over {
			in.stopWaiting()
			in.stream.Park(in.request)
			in.forget()
		}
	}
}

// requests returns the set-ups that have a stream in a client's tunnel, by stream.
func (l *link) requests() map[uint32]*outbound {
	if l.tunnel.Setups() == 0 {
		return nil
	}
	waiting := map[uint32]*outbound{}
	for c := range l.shard.conns() {
		if o, ok := c.carrier.(*outbound); ok && o.link == l && o.stream != nil {
			waiting[o.stream.ID] = o
		}
	}
	return waiting
}

// canMove reports whether a successor could serve the client. A SYN must have gone ahead with the gate.
func (c *caller) canMove(revision int) bool {
	if c.syn == nil {
		return revision >= takesSetups
	}
	return c.shard.pod.gate.look(c.syn).state == synGiven
}

func (c *caller) export(server int) *handover.Setup {
	c.leave()
	state := &handover.Setup{FD: c.fd}
	if server != noSocket {
		state.Server = &handover.Dialled{FD: server}
	}
	return state
}

// export is for a plaintext client.
func (in *inbound) export() handover.Conn {
	in.stopWaiting()
	state := in.conn.export()
	state.Setup = in.caller.export(in.app)
	state.Setup.Transparent = in.transparent
	return state
}

func (o *outbound) export() handover.Conn {
	o.stopWaiting()
	state := o.conn.export()
	state.Setup = o.caller.export(o.remote)
	state.Setup.Tried = each(o.tried, uidOf)
	if r := &o.route; o.stream != nil || o.remote != noSocket {
		state.Setup.Route = &handover.Route{
			Authority: r.Authority, Workload: uidOf(r.Workload), Identities: r.Identities, InnerIdentities: r.InnerIdentities, Retry: r.Retry,
		}
		if r.Service != nil {
			state.Setup.Route.Service = r.Service.Key
		}
	}
	return state
}

func uidOf(w *mesh.Workload) string {
	if w == nil {
		return ""
	}
	return w.UID()
}

// importCaller returns nil if the client's SYN is no longer held.
func (sh *shard) importCaller(state *handover.Conn) *caller {
	f := ends{client: state.Path.Source, destination: state.Path.Destination, inbound: state.Path.Inbound}
	if state.Setup.FD == noSocket {
		return sh.pod.gate.claim(f, sh)
	}
	return &caller{ends: f, fd: state.Setup.FD, shard: sh}
}

// restart begins the set-up of a client that has been counted nowhere.
func (sh *shard) restart(c *caller, transparent bool) {
	if t := sh.pod.keepCaller(c); c.inbound {
		sh.startPlaintext(c, transparent, t)
	} else {
		sh.startOutbound(c, t)
	}
}

func (pod *pod) keepCaller(c *caller) ticket {
	t := c.ticket()
	pod.keep(t)
	return t
}

// resumeSetup takes over a set-up. s is its stream, if it has one, and l that stream's tunnel, unless it has left it.
func (sh *shard) resumeSetup(state *handover.Conn, l *link, s *tunnel.Stream) {
	setup, server := state.Setup, noSocket
	if setup.Server != nil {
		server = setup.Server.FD
	}
	j := sh.resumeJoint(state.Joint)
	c := sh.importCaller(state)
	switch {
	case c == nil:
		dropServer(server, s, errClientLeft)
		if j != nil {
			j.server.Closed(errClientLeft)
		}
	case c.inbound:
		in := sh.newPlaintext(c, setup.Transparent, sh.pod.keepCaller(c))
		in.app = server
		in.decide(nil)
	default:
		o := sh.newOutbound(c, unpackPath(state.Path), sh.pod.keepCaller(c))
		o.link, o.stream, o.remote = l, s, server
		if j != nil {
			o.joinWith(j)
		}
		o.resume(setup)
	}
}

func dropServer(fd int, s *tunnel.Stream, why error) {
	if fd != noSocket {
		unix.Close(fd)
	}
	if s != nil {
		s.Abort(why)
	}
}

func (o *outbound) resume(setup *handover.Setup) {
	snapshot, r := o.shard.pod.proxy.store.Snapshot(), setup.Route
	o.tried, o.source = each(setup.Tried, snapshot.Workload), o.shard.pod.workload(snapshot)
	// Like a new connection, this one has to wait for the pod's record, and may be denied by now.
	if r == nil || o.source == nil || !snapshot.Egress(o.from(o.source)).Allowed {
		o.dropServer(errNoAnswer)
		o.decide(nil)
		return
	}
	o.egress = snapshot.Egress(o.from(o.source))
	o.routed, o.route = true, mesh.Route{
		Protocol: o.Protocol, NextHop: o.Actual, Authority: r.Authority, Identities: r.Identities, InnerIdentities: r.InnerIdentities,
		Workload: snapshot.Workload(r.Workload), Service: snapshot.Service(r.Service), Retry: r.Retry,
		TargetPort: targetPort(r.Authority, o.Actual),
	}
	o.route.Chosen = o.route.Workload
	switch {
	case o.joint != nil:
		o.acceptJoined()
	case o.stream == nil || !o.stream.Asked():
		o.caller.accept()
	default:
		o.stream.OnAnswer(o.answered)
		o.startTimer()
	}
}

// targetPort returns the server's port: that of the CONNECT, or else of the dial.
func targetPort(authority string, nextHop netip.AddrPort) uint16 {
	if target, err := netip.ParseAddrPort(authority); err == nil {
		return target.Port()
	}
	return nextHop.Port()
}
