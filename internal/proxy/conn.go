package proxy

import (
	"errors"
	"net/netip"
	"os"
	"time"

	"golang.org/x/sys/unix"

	"github.com/ambientd/ambientd/internal/datapath/tunnel"
	"github.com/ambientd/ambientd/internal/mesh"
	"github.com/ambientd/ambientd/internal/mesh/flow"
	"github.com/ambientd/ambientd/internal/proxy/flows"
	"github.com/ambientd/ambientd/internal/proxy/identity"
	"github.com/ambientd/ambientd/internal/proxy/telemetry"
)

// path is what policy and the config dump need to know about a connection.
type path struct {
	Source netip.AddrPort
	// Destination is what an outbound client dialled, or what an inbound
	// connection was authorized for.
	Destination netip.AddrPort
	// Actual is the next hop, or the application's address.
	Actual netip.AddrPort
	// Identity is an inbound peer's. Host is the service that it addressed, or the name of a destination that is Outside.
	Identity, Host   string
	Inbound, Outside bool
	Protocol         mesh.Protocol
}

// carrier is whatever holds a connection's sockets: first the attempt to set it
// up, then a tunnel.Stream or a tunnel.Relay.
type carrier interface{ Abort(error) }

// conn is one connection of a pod, for as long as it is open.
type conn struct {
	path
	shard      *shard
	prev, next *conn
	carrier    carrier
	// record is nil during set-up, and for the outer stream of double HBONE.
	record *telemetry.Record
	flow   *flows.Entry
	// joint is set if the other end is this proxy's too.
	joint  *joint
	ticket ticket
	over   bool
	// guarded says that a NetworkPolicy has a say in its tunnel.
	guarded bool
	// device is the interface by which its SYN would have left the pod.
	device int32
	// connectedBy is when an application in the pod has surely returned from its connect.
	connectedBy time.Duration
}

// newConn takes over a ticket that the pod has counted.
func (sh *shard) newConn(p path, t ticket) *conn {
	c := &conn{path: p, shard: sh, ticket: t, next: sh.first}
	if c.next != nil {
		c.next.prev = c
	}
	sh.first = c
	return c
}

// forget takes c out of its shard. c.next stays, so that a loop over conns can go on from c.
func (c *conn) forget() {
	c.over = true
	if c.next != nil {
		c.next.prev = c.prev
	}
	if c.prev != nil {
		c.prev.next = c.next
	} else {
		c.shard.first = c.next
	}
	c.shard.pod.release(c.ticket)
	c.shard.pod.proxy.flows.Close(c.flow)
}

// relay carries c between its application's socket and the remote one.
func (c *conn) relay(local, remote int) {
	pod := c.shard.pod
	held := c.ticket
	c.ticket.descriptors = 2
	if c.joint != nil { // The server's half counts the other.
		c.ticket.descriptors = 1
	}
	pod.keep(c.ticket)
	pod.release(held)
	if r := c.shard.NewRelay(local, remote, &pod.account, c.observer()); r != nil {
		c.carryBy(r)
	}
}

// Carried implements tunnel.Observer.
func (c *conn) Carried(fromApplication, toApplication int) {
	request, response := fromApplication, toApplication
	if c.Inbound {
		request, response = response, request
	}
	c.flow.AddBytes(request, response)
	if c.record != nil && request > 0 {
		c.record.AddRequest(request)
	}
	if c.record != nil && response > 0 {
		c.record.AddResponse(response)
	}
}

// ResetCanGo implements tunnel.Pacer. A reset that comes before connect has returned makes it fail, and takes the
// server's greeting with it. On a network the greeting is a round trip behind the handshake, but here it is already waiting.
func (c *conn) ResetCanGo() bool {
	if c.shard.Now() >= c.connectedBy {
		return true
	}
	own, _ := c.shard.pod.findSocket(c.Source, c.Destination, int(c.device))
	return own.Unread == 0
}

// Closed implements tunnel.Observer.
func (c *conn) Closed(err error) {
	// A reset is the applications' own business, and no failure of the mesh.
	_, tunnelLost := errors.AsType[*tunnel.ClosedError](err)
	reset := errors.Is(err, unix.ECONNRESET) || errors.Is(err, unix.EPIPE)
	if reset && !tunnelLost {
		err = nil
	}
	c.end(err)
}

func (c *conn) end(err error) {
	c.forget()
	if c.record != nil {
		c.record.Close(c.flag(err, c.guarded), err)
	}
}

// fail ends a connection that was never set up. facts is nil if it had no route.
func (c *conn) fail(facts *telemetry.Facts, k flow.Key, err error) {
	pod := c.shard.pod
	pod.proxy.countFailure(k, err)
	if facts != nil {
		c.record = pod.proxy.traffic.Open(facts)
	} else {
		pod.logRefusal(&c.path, err)
	}
	c.end(err)
}

// flag names a failure. guarded says that a NetworkPolicy has a say in the connection's tunnel.
func (p *path) flag(err error, guarded bool) telemetry.Flag {
	if err == nil {
		return telemetry.NoFlag
	}
	_, dialling := errors.AsType[*dialError](err)
	_, handshaking := errors.AsType[*handshakeError](err)
	switch {
	case errors.Is(err, identity.ErrRevoked):
		return telemetry.CertRevoked
	case errors.Is(err, identity.ErrWrongIdentity), errors.Is(err, identity.ErrUnavailable):
		return telemetry.IdentityError
	case handshaking:
		return telemetry.TLSFailure
	case dialling && (guarded || errors.Is(err, os.ErrDeadlineExceeded) || errors.Is(err, unix.EACCES)) && !p.Inbound && p.Protocol != mesh.TCP:
		return telemetry.NetworkPolicy
	}
	return telemetry.NoFlag
}
