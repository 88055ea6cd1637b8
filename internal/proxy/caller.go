package proxy

import (
	"errors"
	"time"

	"golang.org/x/sys/unix"

	"github.com/ambientd/ambientd/internal/datapath/loop"
	"github.com/ambientd/ambientd/internal/sys/nfqueue"
)

const (
	// callerLook is how often a set-up looks whether its client is still waiting. One that stops sends nothing.
	callerLook = 500 * time.Millisecond
	// arrivalWait is how long a SYN that has passed may take to become a socket.
	// It covers two lost packets. A socket that comes later starts a new set-up.
	arrivalWait = 4 * time.Second
)

var errClientLeft = errors.New("the client stopped connecting")

// caller is the TCP client of a connection that is being set up: an accepted
// socket, or a SYN at the gate that will become one. It belongs to its shard's loop.
type caller struct {
	ends
	shard *shard
	fd    int
	syn   *heldSYN // nil once there is a socket
	// origin is the SYN, if it was held.
	origin nfqueue.SYN

	setup joiner // nil once that is over
	due   bool   // the server has been reached
	timer loop.Timer
	// outcome, if set, has room for one, and hears what a connect would return.
	outcome chan<- error
}

// joiner is a set-up: an inbound or an outbound.
type joiner interface {
	carrier
	// join starts to carry bytes, now that there is a client's socket and a server.
	join()
}

// serve ties c to its set-up.
func (c *caller) serve(s joiner) {
	c.setup = s
	if c.syn != nil {
		c.timer.Fire = c.look
		c.shard.Start(&c.timer, callerLook)
	}
}

// accept completes the client's connect, and has the set-up join as soon as there is a socket.
func (c *caller) accept() {
	c.due = true
	c.tell(nil)
	if c.syn == nil {
		c.setup.join()
	} else if !c.shard.pod.gate.pass(c.syn) {
		c.setup.Abort(errClientLeft)
	}
}

func (c *caller) arrived(fd int) {
	if c.setup == nil {
		unix.Close(fd)
		return
	}
	c.shard.Stop(&c.timer)
	c.fd, c.syn = fd, nil
	if c.due {
		c.setup.join()
	}
}

// refuse fails the client's connect as err calls for. If that has completed, the client is reset.
func (c *caller) refuse(err error) {
	c.tell(err)
	c.leave()
	if c.syn != nil {
		c.shard.pod.gate.fail(c.syn, answerTo(err))
	} else {
		unix.Close(c.fd)
	}
}

// tell passes on only the first outcome.
func (c *caller) tell(err error) {
	if c.outcome != nil {
		c.outcome <- err
		c.outcome = nil
	}
}

func (c *caller) leave() {
	c.tell(nil) // A successor goes on with it.
	c.setup = nil
	c.shard.Stop(&c.timer)
}

func (c *caller) look() {
	if c.hasLeft() {
		c.setup.Abort(errClientLeft)
	} else {
		c.shard.Start(&c.timer, callerLook)
	}
}

func (c *caller) hasLeft() bool {
	pod := c.shard.pod
	h := pod.gate.look(c.syn)
	quiet := time.Since(h.last)
	switch {
	case h.state == synOver:
		return h.fd == noSocket
	case h.state == synPassed:
		if h.Local() && quiet >= callerLook { // Its handshake takes no time, so another listener may have had it.
			pod.reviewGate()
		}
		return quiet > arrivalWait
	case h.state != synWaiting:
		return c.due && quiet > arrivalWait
	case h.Local():
		// The kernel does not retransmit a packet that is still in a queue, so only the socket can tell.
		socket, err := pod.findSocket(c.client, c.destination, h.Device)
		return err == nil && socket.State != unix.BPF_TCP_SYN_SENT
	}
	// A client's next wait is at most a second longer than all its earlier ones.
	return quiet > h.last.Sub(h.first)+2*time.Second
}
