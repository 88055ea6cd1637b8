// Package script makes random scripts of socket operations, and plays them between two pods.
//
// A script is about one connection. Under plain TCP, what its two ends observe
// does not depend on timing, so any difference in another run is the network's.
//
//  1. script.go is the language.
//  2. generate.go writes a script, and keeps races out of it.
//  3. open.go listens and connects.
//  4. play.go takes the steps in order, and end.go does each on a socket.
package script

import (
	"fmt"
	"strings"
)

// Script is all that the two ends of a connection do.
type Script struct {
	seed    uint64
	listen  listening
	bind    binding
	backlog backlog
	steps   []step
}

// listening is what the server listens on.
type listening string

const (
	onBothFamilies listening = "on every address"
	onOneFamily    listening = "on every address of the family"
	onAddress      listening = "on the pod's address"
	onInterface    listening = "on eth0"
	onLoopback     listening = "on the loopback address"
	onNothing      listening = "on nothing"
)

// binding is what the client binds to before it connects.
type binding string

const (
	toNothing   binding = "to nothing"
	toAddress   binding = "to the pod's address"
	toPort      binding = "to a port"
	toInterface binding = "to eth0"
)

// backlog is the state of the listener's queue when the client connects, and what comes of it.
type backlog string

const (
	hasRoom      backlog = "has room"
	neverAccepts backlog = "has room, but the listener closes without accepting"
	fullThenRoom backlog = "is full, until the server accepts"
	fullThenGone backlog = "is full, until the listener closes"
	fullForGood  backlog = "is full, until the client gives up"
)

type side int

const (
	client side = iota
	server
)

func (s side) peer() side { return 1 - s }

func (s side) String() string { return [...]string{"client", "server"}[s] }

// verb is an operation. The server accepts just before its first one.
type verb string

const (
	// These four may block, so they run in order behind the script's back.
	send     verb = "send"
	shutdown verb = "shutdown"
	closing  verb = "close"
	linger   verb = "close with SO_LINGER"

	reset   verb = "reset"
	abandon verb = "close with unread data"
	receive verb = "receive"
	drain   verb = "read to the end"
	poll    verb = "look for input"
	insist  verb = "write until it fails"
	flush   verb = "wait until all is sent"
	pause   verb = "pause"
)

type step struct {
	side side
	verb verb
	// n is in bytes, or for a pause in milliseconds.
	n int
}

func (s step) String() string {
	if s.n == 0 {
		return fmt.Sprintf("%s: %s", s.side, s.verb)
	}
	return fmt.Sprintf("%s: %s %d", s.side, s.verb, s.n)
}

func (s Script) String() string {
	var text strings.Builder
	fmt.Fprintf(&text, "server: listen %s; the backlog %s\nclient: bind %s, and connect\n", s.listen, s.backlog, s.bind)
	for _, step := range s.steps {
		fmt.Fprintln(&text, step)
	}
	return text.String()
}
