package tunnel

import (
	"errors"
	"io"

	"golang.org/x/sys/unix"
)

// Relay carries a connection between two sockets, with no tunnel.
type Relay struct {
	local, remote relayEnd
	w             *Worker
	account       *Account
	observer      Observer
	ending        *ending
	charged       int
	scheduled     bool
	closed        bool
}

type relayEnd struct {
	socket
	bulk  bool // the last read was worth a splice
	spent bool // it was cut, and all that came before has been read
	relay *Relay
}

// NewRelay takes over two connected non-blocking stream sockets. It returns nil
// if it failed, and has then told the observer.
func (w *Worker) NewRelay(local, remote int, account *Account, observer Observer) *Relay {
	return w.startRelay(socket{fd: int32(local)}, socket{fd: int32(remote)}, account, observer)
}

func (w *Worker) startRelay(local, remote socket, account *Account, observer Observer) *Relay {
	r := &Relay{w: w, account: account, observer: observer}
	r.local, r.remote = relayEnd{socket: local, relay: r}, relayEnd{socket: remote, relay: r}
	if err := errors.Join(w.Watch(int(local.fd), &r.local), w.Watch(int(remote.fd), &r.remote)); err != nil {
		r.Abort(err)
		return nil
	}
	return r
}

func (e *relayEnd) Ready(events uint32) {
	e.notice(e.relay.w, events)
	if !e.relay.scheduled {
		e.relay.Turn()
	}
}

// Turn implements loop.Task.
func (r *Relay) Turn() {
	r.scheduled = false
	if r.closed {
		return
	}
	local, remote := &r.local, &r.remote
	read := r.move(local, &remote.socket)
	written := r.move(remote, &local.socket)
	if read+written > 0 {
		r.observer.Carried(read, written)
	}
	r.recount()
	switch {
	case local.Broken != 0:
		r.passReset(local, remote)
	case remote.Broken != 0:
		r.passReset(remote, local)
	case local.ReadEOF && remote.ReadEOF && local.undelivered()+remote.undelivered() == 0:
		r.close(nil, true)
	}
	if local.canMove(&remote.socket) || remote.canMove(&local.socket) {
		r.schedule()
	}
}

func (r *Relay) schedule() {
	if !r.scheduled && !r.closed {
		r.scheduled = true
		r.w.Later(r)
	}
}

// passReset resets to, once it has what from sent before it broke.
func (r *Relay) passReset(from, to *relayEnd) {
	left := to.undelivered()
	if !from.spent && !from.ReadEOF && to.Broken == 0 {
		left += 1 + from.unread()
	}
	if r.ending == nil {
		r.ending = new(ending)
	}
	switch {
	case left > 0 && !r.ending.deaf(r.w, left, from.takeSpurned()):
		r.ending.lookAgain(r.w, r.schedule)
	case to == &r.local && to.Broken == 0 && !to.ReadEOF && holdsReset(r.w, r.observer, r.schedule):
	case from.gone() && left == 0:
		r.close(nil, to.ReadEOF)
	default:
		r.close(from.Broken, false)
	}
}

func (e *relayEnd) canMove(to *socket) bool {
	return e.readable && !e.ReadEOF && !e.spent && to.queue.size == 0
}

// move makes one read. Nothing more is read until all of it has been written.
func (r *Relay) move(from *relayEnd, to *socket) int {
	if !from.canMove(to) {
		return 0
	}
	n, err := r.carry(from, to)
	switch {
	case n > 0:
		from.bulk = n >= minSplice
		r.w.effort.spend(nil, n)
	case errors.Is(err, io.EOF):
		to.finish(r.w)
	case err != nil:
		from.spent = true
	}
	return n
}

// carry splices where that pays, and else copies.
func (r *Relay) carry(from *relayEnd, to *socket) (int, error) {
	buf := r.w.in
	if r.account.full() {
		buf = buf[:chunkSize]
	} else if from.bulk {
		n := r.w.splice(&from.socket, to)
		if n > 0 {
			return n, nil
		}
	}
	n, err := from.readInto(r.w, buf)
	if n > 0 {
		to.write(r.w, [][]byte{buf[:n]})
	}
	return n, err
}

func (r *Relay) recount() {
	if change := r.local.queue.size + r.remote.queue.size - r.charged; change != 0 {
		r.charged += change
		r.account.buffered.Add(int64(change))
	}
}

// Abort resets both connections.
func (r *Relay) Abort(err error) {
	if err == nil {
		err = unix.ECONNABORTED
	}
	r.close(err, false)
}

func (r *Relay) close(err error, clean bool) {
	if r.closed {
		return
	}
	r.closed = true
	r.local.close(r.w, clean)
	r.remote.close(r.w, clean)
	r.recount()
	r.observer.Closed(err)
}
