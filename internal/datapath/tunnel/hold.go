package tunnel

import (
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/ambientd/ambientd/internal/datapath/loop"
)

// Bytes wait in three places for a socket: in its queue, in the kernel's send
// buffer, and in the kernel's receive buffer. They are bounded in four steps:
//
//  1. The first two share an allowance, which for a stream is its window.
//     Nothing is taken in beyond it (backlog, room).
//  2. The allowance and the receive buffer grow while bytes move fast, by loans
//     from the Account, and shrink when it has less to lend (resize, fitBuffer).
//  3. A socket that holds or has borrowed something is looked at regularly,
//     since the kernel does not say when its buffers empty (look).
//  4. If the minimums of very many sockets pass the Budget, that look resets
//     the stalled ones.
const (
	// leastWindow and leastBuffer are what a socket has without a loan. The latter is the kernel's default.
	leastWindow, leastBuffer = 16 << 10, 128 << 10
	// smallBuffer just takes the window that a TCP handshake has promised.
	smallBuffer = 72 << 10
	// firstWindow is the allowance that a socket starts with. A reader's own receive buffer takes that much.
	firstWindow = defaultWindow
	// usualWindow is the first step of growth, and what a slow socket falls back to.
	usualWindow = 256 << 10
	// maxBacklog is the largest allowance of a tunnel or a relay. What is under way does not count against it.
	maxBacklog = 4 << 20
	// A local application's socket gains nothing from a receive buffer beyond maxLocalBuffer.
	maxLocalBuffer, maxBuffer = 4 << 20, 1 << 30

	// A quarter of an allowance in less than fastQuarter doubles it, and in more
	// than slowQuarter halves it.
	fastQuarter, slowQuarter = 100 * time.Millisecond, time.Second
	// Until it has moved provenVolume, a socket may only be filling the buffers of
	// a reader that never reads. It does not grow, and is the first to shrink.
	provenVolume, unprovenPart = 256 << 10, 8
	// fitEvery is how many bytes are read between two checks of the receive buffer.
	fitEvery = 32 << 10

	// receiveLock is the bit of SO_BUF_LOCK, from Linux 5.14, that stops the kernel's sizing of the receive buffer.
	receiveLock = 2

	lookEvery = 250 * time.Millisecond
	// stalledAfter is how long a socket must have moved nothing to count as stalled, or if it holds nothing, as idle.
	stalledAfter = time.Second
)

// carrier is a Stream or a Relay.
type carrier interface{ Abort(error) }

// holding is a socket's entry in an Account.
type holding struct {
	account *Account    // nil once the socket is released
	carrier carrier     // nil for a tunnel, which is never reset for what its streams send
	watch   *loop.Timer // nil while the socket is idle

	sentAt, readAt, resizedAt time.Duration

	allowance int32
	lowWater  int32 // TCP_NOTSENT_LOWAT; 0 if it was never set, and -1 if it is not known
	buffer    int32 // the size of the receive buffer, when last checked
	ceiling   int32 // of buffer

	sending, received int32 // bytes in the kernel's buffers, when last measured
	sent              int32 // bytes given to the kernel since then
	unfitted          int32 // bytes read since buffer was checked
	volume            int32 // bytes moved, up to provenVolume
	held, lent        int32 // as last added to the account

	pinned   bool // the kernel no longer sizes the receive buffer
	squeezed bool // the account's limit has been reported for this socket
}

// enter starts to count the socket, which must not be copied afterwards.
func (s *socket) enter(w *Worker, account *Account, c carrier, ceiling int32) {
	now := w.Now()
	s.account, s.carrier, s.allowance, s.ceiling = account, c, firstWindow, ceiling
	s.sentAt, s.readAt, s.resizedAt = now, now, now
	if s.lowWater < 0 { // It comes from another worker or proxy.
		s.sending = s.unsent()
	}
	s.recount(w)
}

// withdraw gives back all that the socket holds and has borrowed.
func (s *socket) withdraw(w *Worker) {
	if s.account != nil {
		s.account.add(int64(-s.held), int64(-s.lent))
	}
	if s.watch != nil {
		w.Stop(s.watch)
	}
	s.holding = holding{}
}

func (s *socket) wake(w *Worker) {
	if s.watch == nil && s.account != nil {
		s.watch = &loop.Timer{Fire: func() { s.look(w) }}
		w.Start(s.watch, lookEvery)
	}
}

// recount brings the account up to date.
func (s *socket) recount(w *Worker) {
	if s.account == nil {
		return
	}
	held := int32(s.queue.size) + s.sending + s.received
	if held > 0 {
		s.wake(w)
	}
	// A window cannot be taken back. If sockets that hold nothing owed all of
	// theirs, a few thousand would leave nothing for a bulk transfer.
	free := int32(leastWindow)
	if s.watch == nil {
		free = usualWindow
	} else if held == 0 {
		free = firstWindow
	}
	lent := max(s.allowance-free, 0) + max(s.buffer-max(free, leastBuffer), 0)
	if held != s.held || lent != s.lent {
		s.account.add(int64(held-s.held), int64(lent-s.lent))
		s.held, s.lent = held, lent
	}
}

// share returns how large the allowance may be, and likewise the receive buffer.
func (s *socket) share() int32 {
	share := int32(s.account.share(s.lent))
	if s.volume < provenVolume {
		return min(max(share/unprovenPart, leastWindow), firstWindow)
	}
	return max(share, firstWindow)
}

func (s *socket) noteSent(w *Worker, n int) {
	if n > 0 {
		s.sent, s.sentAt = min(s.sent+int32(n), 1<<30), w.Now()
		s.volume = min(s.volume+int32(n), provenVolume)
	}
}

// unsent returns what the kernel has yet to send. A socket pair has no such
// count, and that of a broken socket is stale.
func (s *socket) unsent() int32 {
	if s.fd == noSocket || s.Broken != 0 {
		return 0
	}
	return int32(s.count(unix.SIOCOUTQNSD))
}

// backlog measures the bytes that wait to be sent. If they are half of size or
// more, an event will come when that is no longer so.
func (s *socket) backlog(w *Worker, size int32) int32 {
	unsent := s.unsent()
	behind := unsent >= half(size)
	if s.lowWater != size && (behind || s.lowWater != 0) {
		// The socket is then writable below half of size. It fails only for a socket pair.
		_ = unix.SetsockoptInt(int(s.fd), unix.SOL_TCP, unix.TCP_NOTSENT_LOWAT, int(size))
		s.lowWater = size
	}
	if behind && s.writable() {
		unsent = s.unsent()
	}
	s.sending, s.sent = unsent, 0
	s.wake(w)
	s.recount(w)
	return int32(s.queue.size) + unsent
}

// half rounds up, since the kernel calls a socket writable while twice its unsent bytes are below the mark.
func half(size int32) int32 { return (size + 1) / 2 }

// writable polls the socket. The kernel reports room only to one who has found none.
func (s *socket) writable() bool {
	fd, none := unix.PollFd{Fd: s.fd, Events: unix.POLLOUT}, unix.Timespec{}
	_, _, _ = unix.RawSyscall6(unix.SYS_PPOLL, uintptr(unsafe.Pointer(&fd)), 1, uintptr(unsafe.Pointer(&none)), 0, 0, 0)
	return fd.Revents&unix.POLLOUT != 0
}

// resize returns the allowance that follows size, of which a quarter or more has been used.
func (s *socket) resize(w *Worker, size, backlog, most int32) int32 {
	switch took := w.Now() - s.resizedAt; {
	case (took < fastQuarter || size < usualWindow) && backlog < half(size):
		size = max(2*min(size, most/2), usualWindow)
	case took > slowQuarter && size > usualWindow:
		size = max(size/2, usualWindow)
	}
	s.resizedAt = w.Now()
	share := s.share()
	if share < min(size, firstWindow) && !s.squeezed {
		s.squeezed = true
		s.account.reached(LimitBufferedBytes)
	}
	return min(size, most, share)
}

// room returns how many bytes a tunnel's or a relay's socket may be given. After 0, an event will come.
func (s *socket) room(w *Worker) int {
	if s.queue.size > 0 || s.account == nil {
		return 0
	}
	if s.sending+s.sent >= half(s.allowance) {
		backlog := s.backlog(w, s.allowance)
		if backlog < half(s.allowance) {
			if size := s.resize(w, s.allowance, backlog, maxBacklog); size != s.allowance {
				s.allowance = size
				backlog = s.backlog(w, size)
			}
		}
		if backlog >= half(s.allowance) {
			return 0
		}
	}
	return int(s.allowance - s.sending - s.sent)
}

// noteUnread counts the input of a socket that cannot be read for now.
func (s *socket) noteUnread(w *Worker) {
	if s.received == 0 {
		s.readAt = w.Now()
	}
	s.received, _ = s.kernelMemory()
	s.recount(w)
}

// noteRead follows a read of n bytes from a stream's or a relay's socket.
func (s *socket) noteRead(w *Worker, n int) {
	s.received, s.readAt = max(s.received-int32(n), 0), w.Now()
	s.volume = min(s.volume+int32(n), provenVolume)
	if s.unfitted += int32(n); s.unfitted >= fitEvery {
		s.unfitted = 0
		s.fitBuffer()
		s.wake(w)
	}
	s.recount(w)
}

// startSmall gives a new connection less than the kernel would, while many others are stalled.
func (s *socket) startSmall() {
	if s.account.crowded() && s.bufferSize() > smallBuffer {
		s.setBuffer(smallBuffer)
	}
}

// fitBuffer leaves the receive buffer to the kernel, which enlarges it during
// reads, until its next step could pass the socket's share.
func (s *socket) fitBuffer() {
	if s.buffer == 0 { // Another worker or proxy may have pinned it.
		locks, _ := unix.GetsockoptInt(int(s.fd), unix.SOL_SOCKET, unix.SO_BUF_LOCK)
		s.pinned = locks&receiveLock != 0
	}
	if !s.pinned || s.buffer == 0 {
		s.buffer = s.bufferSize()
	}
	share := min(s.share(), s.ceiling)
	most := max(share, leastBuffer)
	switch {
	case !s.pinned && s.buffer > most:
		s.setBuffer(most)
	case !s.pinned && s.buffer > most/2:
		if !s.pin(true) {
			s.setBuffer(s.buffer)
		}
	case !s.pinned:
	case s.buffer/2 >= most:
		// In steps, since the kernel drops what the peer was told it could send.
		s.setBuffer(s.buffer / 2)
	case s.buffer <= share/4:
		// The kernel enlarges a buffer only when more is read than ever before, which takes a larger one.
		before := s.buffer
		s.setBuffer(2 * before)
		if !s.pin(false) && s.buffer <= before {
			s.ceiling = s.buffer
		}
	}
}

// pin stops or resumes the kernel's sizing of the receive buffer, and reports whether it could.
func (s *socket) pin(pinned bool) bool {
	locks := 0
	if pinned {
		locks = receiveLock
	}
	if unix.SetsockoptInt(int(s.fd), unix.SOL_SOCKET, unix.SO_BUF_LOCK, locks) != nil {
		return false
	}
	s.pinned = pinned
	return true
}

func (s *socket) bufferSize() int32 {
	size, _ := unix.GetsockoptInt(int(s.fd), unix.SOL_SOCKET, unix.SO_RCVBUF)
	return int32(size)
}

func (s *socket) setBuffer(size int32) {
	// The kernel doubles the value. Without privilege it also caps it at net.core.rmem_max.
	fd := int(s.fd)
	if unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_RCVBUFFORCE, int(size/2)) != nil {
		_ = unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_RCVBUF, int(size/2))
	}
	// The limit of TCP's window does not follow a pinned buffer.
	_ = unix.SetsockoptInt(fd, unix.SOL_TCP, unix.TCP_WINDOW_CLAMP, int(size))
	s.pinned, s.buffer = true, s.bufferSize()
}

func (s *socket) look(w *Worker) {
	now, before := w.Now(), s.sending+s.sent
	received, sending := s.kernelMemory()
	s.sending, s.sent = sending, 0
	if s.sending < before {
		s.sentAt = now
	}
	if s.received > 0 {
		s.received = received
	}
	s.recount(w)
	switch {
	case s.held == 0 && now-max(s.sentAt, s.readAt) >= stalledAfter:
		if _, promised := s.carrier.(*Stream); !promised {
			s.allowance = min(s.allowance, usualWindow)
		}
		s.watch = nil
		s.recount(w)
	case s.mustGo(now):
		s.account.reached(LimitTotalBytes)
		s.carrier.Abort(ErrStalled)
	default:
		w.Start(s.watch, lookEvery)
	}
}

// kernelMemory returns what a TCP socket's buffers cost, which for small packets is far more than their bytes.
func (s *socket) kernelMemory() (received, sending int32) {
	var info [unix.SK_MEMINFO_VARS]int32
	size := uint32(unsafe.Sizeof(info))
	// It fails only for a stream that has no socket yet.
	_, _, _ = unix.RawSyscall6(unix.SYS_GETSOCKOPT, uintptr(s.fd), unix.SOL_SOCKET, unix.SO_MEMINFO,
		uintptr(unsafe.Pointer(&info)), uintptr(unsafe.Pointer(&size)), 0)
	return info[unix.SK_MEMINFO_RMEM_ALLOC], info[unix.SK_MEMINFO_WMEM_QUEUED]
}

// mustGo reports whether the socket's connection is stalled, and has to make room.
func (s *socket) mustGo(now time.Duration) bool {
	if s.carrier == nil || s.fd == noSocket || !s.account.overBudget() {
		return false
	}
	patience := stalledAfter
	if s.account.Overdrawn() {
		patience = lookEvery
	}
	return s.held > s.received && now-s.sentAt >= patience || s.received > 0 && now-s.readAt >= patience
}
