package proxy

import (
	"math/rand/v2"
	"slices"
	"strconv"
	"sync"

	"github.com/ambientd/ambientd/internal/datapath/tunnel"
	"github.com/ambientd/ambientd/internal/mesh"
	"github.com/ambientd/ambientd/internal/proxy/flows"
	"github.com/ambientd/ambientd/internal/proxy/handover"
	"github.com/ambientd/ambientd/internal/proxy/identity"
	"github.com/ambientd/ambientd/internal/proxy/telemetry"
	"github.com/ambientd/ambientd/netns"
)

// Between two pods of this proxy, only the CONNECT takes the tunnel, so the CNI, the certificates and policy decide
// as ever. The bytes then go from one application's socket to the other's:
//
//  1. The client's set-up calls a meeting, and names it in the request.
//  2. The server's set-up, once it has reached the application, leaves its half of the connection there and says so.
//  3. The client's loop takes that half into the server's pod, and relays between the two sockets.
//
// A server that finds no such meeting accepts the stream as usual. That is so in another process, and in a handover.

const meetingHeader = "x-ambientd-meeting"

// meetings are those that are called and not yet over, by a name that no peer can guess.
type meetings struct {
	mu   sync.Mutex
	open map[string]*meeting
}

// terms are what a request must have, besides the name, to be the one that called a meeting.
type terms struct{ client, server, authority string }

type meeting struct {
	name  string
	terms terms
	// half is set once, under the lock.
	half *serverHalf
}

// serverHalf is an inbound connection that is on no loop. Its pod still counts it.
type serverHalf struct {
	pod    *pod
	path   path
	ticket ticket
	record *telemetry.Record
	flow   *flows.Entry
	fd     int
	client identity.Peer
	// judged is what allowed it.
	judged *mesh.Snapshot
}

func (m *meetings) call(t terms) *meeting {
	called := &meeting{name: strconv.FormatUint(rand.Uint64(), 36), terms: t}
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.open == nil {
		m.open = map[string]*meeting{}
	}
	m.open[called.name] = called
	return called
}

// attend reports whether the meeting is there, and on these terms.
func (m *meetings) attend(name string, t terms, half *serverHalf) bool {
	m.mu.Lock()
	defer m.mu.Unlock()
	found := m.open[name]
	if found == nil || found.terms != t {
		return false
	}
	found.half = half
	delete(m.open, name)
	return true
}

// end admits nobody more, and returns what the server has left, or nil.
func (m *meetings) end(called *meeting) *serverHalf {
	if called == nil {
		return nil
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	delete(m.open, called.name)
	return called.half
}

// meetClient is step 2. If it reports false, nothing has changed.
func (in *inbound) meetClient() bool {
	if in.meeting == "" {
		return false
	}
	pod := in.shard.pod
	half := &serverHalf{pod, in.path, in.ticket, in.record, in.flow, in.app, in.link.Peer, in.judged}
	pod.keep(in.ticket)
	if !pod.proxy.meetings.attend(in.meeting, terms{in.link.Peer.ID, in.arrival.Destination.UID(), in.arrival.Authority}, half) {
		pod.release(in.ticket)
		return false
	}
	in.flow = nil
	in.forget()
	in.stream.Bypass()
	return true
}

// endMeeting is step 3, up to the wait for the client's socket.
func (o *outbound) endMeeting() {
	half := o.shard.pod.proxy.meetings.end(o.meeting)
	if o.meeting = nil; half == nil {
		return
	}
	server := half.pod.shardOn(o.shard.Worker).newConn(half.path, half.ticket)
	server.record, server.flow, o.remote = half.record, half.flow, half.fd
	o.joinWith(&joint{server: server, peers: []identity.Peer{half.client, o.link.Peer}, judged: half.judged})
}

// joint is a connection's two halves, each in its pod's shard on one loop. They share a carrier, which it observes.
type joint struct {
	client, server *conn
	// peers are the certificates that the tunnel's two ends had.
	peers  []identity.Peer
	judged *mesh.Snapshot
}

func (c *conn) joinWith(j *joint) {
	j.client, j.server.carrier = c, c.carrier
	c.joint, j.server.joint = j, j
}

// catchUp applies what the server's half has missed while it was on no loop. It may abort the carrier.
func (j *joint) catchUp() {
	sh := j.server.shard
	if sh.stopped {
		j.server.carrier.Abort(errPodStopped)
		return
	}
	if j.judged != sh.pod.proxy.store.Snapshot() {
		j.server.recheck()
	}
	j.judged = nil
	j.recheckPeers()
}

// recheckPeers does for a revocation what closing the tunnel would have done.
func (j *joint) recheckPeers() {
	if !j.server.over && slices.ContainsFunc(j.peers, j.server.shard.pod.proxy.certs.Revoked) {
		j.server.carrier.Abort(identity.ErrRevoked)
	}
}

// observer is what a relay that carries c reports to.
func (c *conn) observer() tunnel.Observer {
	if c.joint != nil {
		return c.joint
	}
	return c
}

// carryBy sets the carrier of both halves.
func (c *conn) carryBy(carrier carrier) {
	if c.carrier = carrier; c.joint != nil {
		c.joint.server.carrier = carrier
	}
}

// Carried implements tunnel.Observer.
func (j *joint) Carried(fromClient, toClient int) {
	j.client.Carried(fromClient, toClient)
	j.server.Carried(toClient, fromClient)
}

// ResetCanGo implements tunnel.Pacer.
func (j *joint) ResetCanGo() bool { return j.client.ResetCanGo() }

// Closed implements tunnel.Observer.
func (j *joint) Closed(err error) {
	j.client.Closed(err)
	j.server.Closed(err)
}

func (j *joint) export() *handover.Joint {
	pod, state := j.server.shard.pod, j.server.export()
	return &handover.Joint{
		Pod: pod.UID, Netns: handover.Netns(pod.ns.ID()), Path: state.Path, Record: state.Record, Flow: state.Flow, Peers: each(j.peers, packPeer),
	}
}

// resumeJoint brings the server's half, if there is one, onto the loop of the client's shard. If the server's pod has left
// the mesh it returns nil, and the client's half goes on alone.
func (sh *shard) resumeJoint(state *handover.Joint) *joint {
	if state == nil {
		return nil
	}
	pod := sh.pod.proxy.pod(state.Pod)
	if pod == nil || pod.ns.ID() != netns.ID(state.Netns) {
		return nil
	}
	return &joint{server: pod.shardOn(sh.Worker).resumeConn(new(state.Conn()), 1), peers: each(state.Peers, unpackPeer)}
}
