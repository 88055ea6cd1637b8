package tunnel

import (
	"io"

	"golang.org/x/sys/unix"
)

const noSocket = -1

// Ends records how far each direction of a socket has come.
type Ends struct {
	ReadEOF   bool
	FinQueued bool // the write side is shut down once the queue is empty
	FinSent   bool
	// Broken is the error that ended the write side. The kernel reports a reset
	// only once, and later reads look like a clean end, so it is kept here.
	// EPIPE means that the peer did finish sending before it went away.
	Broken unix.Errno
}

// socket is a non-blocking stream socket under edge-triggered epoll.
type socket struct {
	Ends
	holding
	queue    queue
	fd       int32
	readable bool
	// thorough makes reading go on until EAGAIN. A short read usually proves that
	// nothing is left, but an end, an error or urgent data may follow it.
	thorough bool
	// spurned says that data came for the socket after it broke.
	spurned bool
}

// notice takes in epoll events, and writes out what the socket has room for.
func (s *socket) notice(w *Worker, events uint32) {
	const unusual = unix.EPOLLRDHUP | unix.EPOLLHUP | unix.EPOLLERR | unix.EPOLLPRI
	s.thorough = s.thorough || events&unusual != 0
	s.readable = s.readable || events&(unix.EPOLLIN|unusual) != 0
	if events&unix.EPOLLERR != 0 {
		if code, _ := unix.GetsockoptInt(int(s.fd), unix.SOL_SOCKET, unix.SO_ERROR); code != 0 {
			s.breakDown(unix.Errno(code))
		}
	}
	if events&unix.EPOLLOUT != 0 {
		s.flush(w)
	}
	s.recount(w)
}

func (s *socket) breakDown(errno unix.Errno) {
	if s.Broken == 0 {
		s.Broken = errno
	}
	s.readable, s.thorough = true, true
	s.queue.drop(s.queue.size)
}

// cut reports whether the peer went away without finishing what it was sending.
func (s *socket) cut() bool { return s.Broken != 0 && s.Broken != unix.EPIPE }

// gone reports whether the peer has finished sending, and takes nothing more.
func (s *socket) gone() bool { return s.Broken != 0 && s.ReadEOF }

// read fills pieces. It returns 0 and no error if nothing is there, and io.EOF
// only for a clean end.
func (s *socket) read(w *Worker, pieces [][]byte) (int, error) {
	n, errno := w.recv(s.fd, pieces)
	switch {
	case errno == unix.EAGAIN && !s.cut():
		s.readable = false
		return 0, nil
	case n > 0:
		s.readable = s.thorough || n == totalSize(pieces)
		return n, nil
	case s.cut():
		return 0, s.Broken
	case errno != 0:
		s.breakDown(errno)
		return 0, errno
	}
	s.ReadEOF = true
	return 0, io.EOF
}

func (s *socket) readInto(w *Worker, buf []byte) (int, error) {
	w.pieces = append(w.pieces[:0], buf)
	return s.read(w, w.pieces)
}

// write sends pieces and queues the rest. A broken socket discards them.
func (s *socket) write(w *Worker, pieces [][]byte) { s.writeWith(w, pieces, 0) }

// writeLast is write and finish in one packet, which wakes the reader once.
func (s *socket) writeLast(w *Worker, pieces [][]byte) {
	s.writeWith(w, pieces, unix.MSG_MORE)
	s.finish(w)
}

func (s *socket) writeWith(w *Worker, pieces [][]byte, flags uintptr) {
	sent := 0
	if s.queue.size == 0 && s.fd != noSocket && s.Broken == 0 {
		var errno unix.Errno
		sent, errno = w.send(s.fd, pieces, flags)
		s.noteSent(w, sent)
		if errno != 0 && errno != unix.EAGAIN {
			s.breakDown(errno)
		}
	}
	if s.Broken != 0 {
		s.spurned = true
		return
	}
	for _, p := range pieces {
		skip := min(sent, len(p))
		sent -= skip
		s.queue.push(p[skip:])
	}
	s.recount(w)
}

func (s *socket) flush(w *Worker) {
	if s.fd == noSocket {
		return
	}
	for s.queue.size > 0 {
		var room [batchRecords][]byte
		pieces := s.queue.peek(room[:0], len(room))
		want := totalSize(pieces)
		n, errno := w.send(s.fd, pieces, 0)
		if errno != 0 && errno != unix.EAGAIN {
			s.breakDown(errno)
			return
		}
		s.queue.drop(n)
		s.noteSent(w, n)
		if n < want {
			return
		}
	}
	if s.FinQueued && !s.FinSent {
		s.FinSent = true
		// It fails only after a reset, which epoll reports.
		_, _, _ = unix.RawSyscall(unix.SYS_SHUTDOWN, uintptr(s.fd), unix.SHUT_WR, 0)
	}
}

// finish ends the write side behind what is queued.
func (s *socket) finish(w *Worker) {
	s.FinQueued = true
	if s.queue.size == 0 {
		s.flush(w)
	}
}

// close releases the socket, with a reset unless the connection ended cleanly.
func (s *socket) close(w *Worker, clean bool) {
	fd := s.release(w)
	if fd == noSocket {
		return
	}
	// Neither can fail on an open socket.
	if clean {
		_ = finishOnClose(fd)
	} else {
		_ = ResetOnClose(fd)
	}
	_, _, _ = unix.RawSyscall(unix.SYS_CLOSE, uintptr(fd), 0, 0)
}

// release gives up the descriptor without touching the connection.
func (s *socket) release(w *Worker) int {
	fd := int(s.fd)
	if fd != noSocket {
		w.Unwatch(fd)
	}
	s.fd, s.readable = noSocket, false
	s.queue.drop(s.queue.size)
	s.withdraw(w)
	return fd
}
