package tunnel

import "golang.org/x/sys/unix"

// minSplice is the size of a read from which two splices cost less than two copies.
const minSplice = 32 << 10

// pipe lets a worker pass bytes between sockets without copying them. All its
// relays share it, so it is empty between calls.
type pipe struct {
	ends [2]int
	open bool
}

func (p *pipe) ready() bool {
	if !p.open && unix.Pipe2(p.ends[:], unix.O_CLOEXEC|unix.O_NONBLOCK) == nil {
		p.open = true
		// A smaller pipe only takes more calls.
		_, _ = unix.FcntlInt(uintptr(p.ends[0]), unix.F_SETPIPE_SZ, batchRecords*16<<10)
	}
	return p.open
}

func (p *pipe) close() {
	if p.open {
		p.open = false
		unix.Close(p.ends[0])
		unix.Close(p.ends[1])
	}
}

func splice(from, to, most int) (int, unix.Errno) {
	n, _, errno := unix.RawSyscall6(unix.SYS_SPLICE, uintptr(from), 0, uintptr(to), 0, uintptr(most), unix.SPLICE_F_NONBLOCK)
	if errno != 0 {
		return 0, errno
	}
	return int(n), 0
}

// noticeSplice keeps an error of the connection, which the kernel reports only
// once. After one of splice itself, copying takes over.
func (s *socket) noticeSplice(errno unix.Errno) {
	switch errno {
	case 0, unix.EAGAIN, unix.EINTR, unix.EINVAL, unix.ENOMEM, unix.ENOSYS, unix.EPERM:
	default:
		s.breakDown(errno)
	}
}

// splice moves up to most bytes to a socket whose queue is empty. If it moves nothing,
// a read must follow, since splice cannot tell an end from urgent data. from
// stays readable: a short splice may only mean that the pipe is full.
func (w *Worker) splice(from, to *socket, most int) int {
	if from.Broken != 0 || to.Broken != 0 || !w.pipe.ready() {
		return 0
	}
	n, errno := splice(int(from.fd), w.pipe.ends[1], most)
	if n == 0 {
		from.noticeSplice(errno)
		return 0
	}
	sent, errno := splice(w.pipe.ends[0], int(to.fd), n)
	to.noticeSplice(errno)
	to.noteSent(w, sent)
	if rest := w.in[:n-sent]; len(rest) > 0 {
		got, _ := unix.Read(w.pipe.ends[0], rest)
		if got != len(rest) {
			// Whatever is left in the pipe must never reach another connection.
			w.pipe.close()
			from.breakDown(unix.EIO)
		} else {
			to.write(w, [][]byte{rest})
		}
		// A splice that has sent something swallows a reset, which then looks like a peer that had finished.
		if sent > 0 && to.Broken == unix.EPIPE && !to.ReadEOF {
			to.Broken = unix.ECONNRESET
		}
	}
	return n
}
