package script

import "math/rand/v2"

// buffered is how many unread bytes surely fit in a receiver's buffer. How much
// more gets through before a reset depends on timing.
const buffered = 16 << 10

// generator follows the connection as it writes the script.
type generator struct {
	*rand.Rand
	steps []step
	// unread is what each side has been sent and has not received.
	unread [2]int
	// filled says that a side has at some time had more than buffered to receive.
	filled, shut [2]bool
}

// Generate returns the script that follows from a seed.
func Generate(seed uint64) Script {
	g := generator{Rand: rand.New(rand.NewPCG(seed, 0))}
	s := Script{
		seed:    seed,
		listen:  pick(g.Rand, onBothFamilies, onOneFamily, onAddress, onInterface),
		bind:    pick(g.Rand, toNothing, toNothing, toAddress, toPort, toInterface),
		backlog: hasRoom,
	}
	switch g.IntN(20) {
	case 0, 1:
		s.listen = pick(g.Rand, onLoopback, onNothing)
		return s
	case 2:
		s.backlog = pick(g.Rand, fullThenGone, fullForGood)
		return s
	case 3:
		s.backlog, s.steps = neverAccepts, []step{{side: client, verb: drain}}
		return s
	case 4:
		s.backlog = fullThenRoom
	}
	for range g.IntN(12) {
		g.converse(pick(g.Rand, client, server))
	}
	g.finish(pick(g.Rand, client, server))
	s.steps = g.steps
	return s
}

func pick[T any](r *rand.Rand, options ...T) T { return options[r.IntN(len(options))] }

func (g *generator) add(s side, v verb, n int) { g.steps = append(g.steps, step{s, v, n}) }

// converse adds a step that leaves the socket open, if the one that it draws is possible.
func (g *generator) converse(s side) {
	switch v := pick(g.Rand, send, send, send, send, receive, receive, pause, poll, shutdown, drain); {
	case v == send && !g.shut[s]:
		n := 1 + g.IntN(pick(g.Rand, 1, 100, 100, 4000, 4000, 100_000, 1_500_000))
		g.send(s, n)
	case v == receive && g.unread[s] > 0:
		g.leaveUnread(s, pick(g.Rand, 0, g.IntN(g.unread[s])))
	case v == pause:
		g.add(s, pause, 1+g.IntN(pick(g.Rand, 5, 50, 300)))
	case v == poll && g.unread[s] == 0 && !g.shut[s.peer()]:
		g.add(s, poll, 0)
	case v == shutdown && !g.shut[s]:
		g.shut[s] = true
		g.add(s, shutdown, 0)
	case v == drain && g.shut[s.peer()]:
		g.unread[s] = 0
		g.add(s, drain, 0)
	}
}

func (g *generator) send(s side, n int) {
	to := s.peer()
	g.unread[to] += n
	g.filled[to] = g.filled[to] || g.unread[to] > buffered
	g.add(s, send, n)
}

// makeRoom leaves a side only unread bytes that can all arrive. The rest of a large packet
// keeps all of its memory, and so may keep a window shut, until the buffer has been emptied.
func (g *generator) makeRoom(s side) {
	if !g.filled[s] {
		return
	}
	left := min(g.unread[s], buffered)
	g.leaveUnread(s, 0)
	if left > 0 && !g.shut[s.peer()] {
		g.send(s.peer(), left)
	}
}

// leaveUnread has a side receive until at most so many bytes are left.
func (g *generator) leaveUnread(s side, most int) {
	if g.unread[s] > most {
		g.add(s, receive, g.unread[s]-most)
		g.unread[s] = most
	}
}

// finish has one side close, and the other find out.
func (g *generator) finish(s side) {
	v, peer := pick(g.Rand, closing, linger, reset, abandon), s.peer()
	if v == reset || v == abandon {
		g.makeRoom(s)
	}
	if v == abandon && g.unread[s] == 0 {
		v = closing
	}
	abortive := v == reset || v == abandon
	// To write to a closed socket draws a reset too.
	writesFirst := !g.shut[peer] && g.IntN(4) == 0
	if abortive {
		// A write or a shutdown that is under way would take the error that a read is to get.
		g.add(peer, flush, 0)
	} else {
		g.leaveUnread(s, 0)
	}
	if abortive || writesFirst {
		// A reset discards what has not been sent.
		g.makeRoom(peer)
		g.add(s, flush, 0)
	}
	g.add(s, v, 0)
	if g.IntN(3) == 0 {
		g.add(peer, pause, 1+g.IntN(300))
	}
	if writesFirst {
		g.add(peer, insist, 0)
	}
	g.add(peer, drain, 0)
	if !g.shut[peer] && g.IntN(2) == 0 {
		g.add(peer, insist, 0)
	}
}
