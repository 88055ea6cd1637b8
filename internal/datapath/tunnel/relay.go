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
	charged       int
	scheduled     bool
	closed        bool
}

type relayEnd struct {
	socket
	bulk  bool // the last read was worth a splice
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
		r.close(err)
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
	local, remote := &r.local.socket, &r.remote.socket
	read, err := r.move(&r.local, remote)
	written := 0
	if err == nil {
		written, err = r.move(&r.remote, local)
	}
	if read+written > 0 {
		r.observer.Carried(read, written)
	}
	r.recount()
	finished := local.ReadEOF && remote.ReadEOF && r.charged == 0
	if err == nil && !finished {
		finished = local.gone() && remote.linger(r.w) || remote.gone() && local.linger(r.w)
	}
	switch {
	case err != nil:
		r.close(err)
	case finished:
		r.close(nil)
	case canMove(local, remote) || canMove(remote, local):
		r.scheduled = true
		r.w.Later(r)
	}
}

func canMove(from, to *socket) bool { return from.readable && !from.ReadEOF && to.queue.size == 0 }

// move makes one read. Nothing more is read until all of it has been written.
func (r *Relay) move(from *relayEnd, to *socket) (int, error) {
	if !canMove(&from.socket, to) {
		if from.cut() && (to.queue.size > 0 || from.ReadEOF) {
			return 0, from.Broken
		}
		return 0, nil
	}
	n, err := r.carry(from, to)
	if n > 0 {
		from.bulk = n >= minSplice
		r.w.effort.spend(nil, n)
	} else if errors.Is(err, io.EOF) {
		to.finish(r.w)
		err = nil
	}
	return n, err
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
	r.close(err)
}

func (r *Relay) close(err error) {
	if r.closed {
		return
	}
	r.closed = true
	r.local.close(r.w, err == nil)
	r.remote.close(r.w, err == nil)
	r.recount()
	r.observer.Closed(err)
}
