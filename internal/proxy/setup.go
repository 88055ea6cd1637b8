package proxy

import (
	"github.com/ambientd/ambientd/internal/datapath/tunnel"
	"github.com/ambientd/ambientd/internal/mesh"
	"github.com/ambientd/ambientd/internal/proxy/handover"
)

// A connection that is still being set up moves to the next proxy in one of
// three ways. None of its bytes have been read, and no application has seen it.
//
//   - A CONNECT that we sent moves with its tunnel, and is answered there. To
//     send it again could open two connections to the application.
//   - A CONNECT that we received is parked in its tunnel, and served anew.
//   - Any other client's socket moves alone, and its set-up starts afresh.
//
// A dial in progress is given up in the last two cases.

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

// unansweredRequests returns the set-ups that wait for an answer on a client's tunnel, by stream.
func (l *link) unansweredRequests() map[uint32]*outbound {
	waiting := map[uint32]*outbound{}
	for c := range l.shard.conns() {
		if o, ok := c.carrier.(*outbound); ok && o.link == l && o.stream != nil {
			waiting[o.stream.ID] = o
		}
	}
	return waiting
}

// export is for a plaintext client.
func (in *inbound) export() handover.Conn {
	in.stopWaiting()
	state := in.conn.export()
	state.Setup = &handover.Setup{FD: in.fd, Transparent: in.transparent}
	return state
}

func (o *outbound) export() handover.Conn {
	o.stopWaiting()
	state := o.conn.export()
	state.Setup = &handover.Setup{FD: o.fd, Tried: each(o.tried, uidOf)}
	if r := &o.route; o.stream != nil {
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

// restartSetup takes over a client that has no request outstanding.
func (sh *shard) restartSetup(state *handover.Conn) {
	if !state.Path.Inbound {
		sh.importOutbound(state).decide(nil)
		return
	}
	t := ticket{peer: state.Path.Source.Addr(), descriptors: 1}
	sh.pod.keep(t)
	sh.startPlaintext(state.Setup.FD, state.Path.Source, state.Setup.Transparent, t)
}

func (sh *shard) importOutbound(state *handover.Conn) *outbound {
	t := ticket{descriptors: 1}
	sh.pod.keep(t)
	o := &outbound{conn: sh.newConn(unpackPath(state.Path), t), fd: state.Setup.FD}
	o.carrier, o.tried = o, each(state.Setup.Tried, sh.pod.proxy.store.Snapshot().Workload)
	return o
}

// resumeRequest waits on for the answer on s.
func (l *link) resumeRequest(s *tunnel.Stream, state *handover.Conn) {
	o, r := l.shard.importOutbound(state), state.Setup.Route
	snapshot := l.shard.pod.proxy.store.Snapshot()
	o.source = l.shard.pod.workload(snapshot)
	if o.source == nil { // Like a new connection, this one has to wait for the pod's record.
		s.Abort(errNoAnswer)
		o.decide(nil)
		return
	}
	o.routed, o.route = true, mesh.Route{
		Protocol: o.Protocol, NextHop: o.Actual, Authority: r.Authority, Identities: r.Identities, InnerIdentities: r.InnerIdentities,
		Workload: snapshot.Workload(r.Workload), Service: snapshot.Service(r.Service), Retry: r.Retry,
	}
	o.link, o.stream = l, s
	s.OnAnswer(o.answered)
	o.startTimer()
}
