package tunnel

import (
	"errors"
	"io"
	"time"

	"golang.org/x/sys/unix"

	"github.com/ambientd/ambientd/internal/datapath/loop"
)

// Relay carries a connection between two sockets, with no tunnel.
type Relay struct {
	local, remote relayEnd
	w             *Worker
	observer      Observer
	ending        *ending
	effort        int
	scheduled     bool
	closed        bool
}

type relayEnd struct {
	socket
	bulk  bool // the last read was worth a splice
	spent bool // it was cut, and all that came before has been read
	quick bool // it answered its last message within loop.QuickAnswer
	// askedAt is when it was sent a message that it has not answered, or 0.
	askedAt time.Duration
	relay   *Relay
}

// NewRelay takes over two connected non-blocking stream sockets. It returns nil
// if it failed, and has then told the observer.
func (w *Worker) NewRelay(local, remote int, account *Account, observer Observer) *Relay {
	r := w.startRelay(socket{fd: int32(local)}, socket{fd: int32(remote)}, account, observer)
	if r != nil {
		r.local.startSmall()
		r.remote.startSmall()
	}
	return r
}

func (w *Worker) startRelay(local, remote socket, account *Account, observer Observer) *Relay {
	r := &Relay{w: w, observer: observer}
	r.local, r.remote = relayEnd{socket: local, relay: r}, relayEnd{socket: remote, relay: r}
	r.local.enter(w, account, r, maxBuffer)
	r.remote.enter(w, account, r, maxBuffer)
	if err := errors.Join(w.Watch(int(local.fd), &r.local), w.Watch(int(remote.fd), &r.remote)); err != nil {
		r.Abort(err)
		return nil
	}
	return r
}

// Observer returns the one that the relay was started with.
func (r *Relay) Observer() Observer { return r.observer }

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
		local.passed(remote, read)
		remote.passed(local, written)
	}
	switch {
	case local.Broken != 0:
		r.passReset(local, remote)
	case remote.Broken != 0:
		r.passReset(remote, local)
	case local.ReadEOF && remote.ReadEOF && local.undelivered()+remote.undelivered() == 0:
		r.close(nil, true)
	}
	if local.movable(&remote.socket)+remote.movable(&local.socket) > 0 {
		r.schedule()
	}
}

// passed follows n bytes from e to to. If that is a small message, to one who has answered at once before, the loop stays awake.
func (e *relayEnd) passed(to *relayEnd, n int) {
	if n == 0 {
		return
	}
	w := e.relay.w
	if e.askedAt != 0 {
		e.quick, e.askedAt = w.Now()-e.askedAt < loop.QuickAnswer, 0
	}
	if to.askedAt == 0 && !e.bulk {
		if to.askedAt = w.Now(); to.quick {
			w.ExpectAnswer()
		}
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

// movable returns how many bytes the next read may take.
func (e *relayEnd) movable(to *socket) int {
	if !e.readable || e.ReadEOF || e.spent {
		return 0
	}
	room := to.room(e.relay.w)
	if room == 0 {
		e.noteUnread(e.relay.w)
	}
	return room
}

// move makes one read. Nothing more is read until the kernel has taken all of it.
func (r *Relay) move(from *relayEnd, to *socket) int {
	most := min(from.movable(to), len(r.w.in))
	if most == 0 {
		return 0
	}
	n, err := r.carry(from, to, most)
	if n > 0 {
		from.bulk = n >= minSplice
		from.noteRead(r.w, n)
		r.w.effort.spendOnRelay(r, n)
	}
	from.spent = err != nil && !errors.Is(err, io.EOF)
	return n
}

// carry splices where that pays, and else copies. An error follows the bytes, and io.EOF has been passed on.
func (r *Relay) carry(from *relayEnd, to *socket, most int) (int, error) {
	buf := r.w.in[:most]
	if from.bulk {
		n := r.w.splice(&from.socket, to, most)
		if n > 0 {
			return n, nil
		}
	}
	n, err := from.readInto(r.w, buf)
	if n > 0 && n < most && from.thorough {
		var more int
		more, err = from.readInto(r.w, buf[n:])
		n += more
	}
	switch ended := errors.Is(err, io.EOF); {
	case n > 0 && ended:
		to.writeLast(r.w, [][]byte{buf[:n]})
	case n > 0:
		to.write(r.w, [][]byte{buf[:n]})
	case ended:
		to.finish(r.w)
	}
	return n, err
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
	r.observer.Closed(err)
}
