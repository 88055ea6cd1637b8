package tunnel

import (
	"os"
	"unsafe"

	"golang.org/x/sys/unix"
)

// The calls here never block, so they skip the Go scheduler's bookkeeping. The
// socket calls are used because read and write pass through the file layer first.

func (w *Worker) recv(fd int32, pieces [][]byte) (int, unix.Errno) {
	return w.transfer(unix.SYS_RECVFROM, unix.SYS_RECVMSG, fd, pieces, unix.MSG_DONTWAIT)
}

func (w *Worker) send(fd int32, pieces [][]byte, flags uintptr) (int, unix.Errno) {
	return w.transfer(unix.SYS_SENDTO, unix.SYS_SENDMSG, fd, pieces, flags|unix.MSG_DONTWAIT|unix.MSG_NOSIGNAL)
}

// transfer moves bytes between fd and pieces, none of which is empty.
func (w *Worker) transfer(single, vectored uintptr, fd int32, pieces [][]byte, flags uintptr) (int, unix.Errno) {
	var n uintptr
	var errno unix.Errno
	if len(pieces) == 1 {
		p := pieces[0]
		n, _, errno = unix.RawSyscall6(single, uintptr(fd), uintptr(unsafe.Pointer(&p[0])), uintptr(len(p)), flags, 0, 0)
	} else {
		for i, p := range pieces {
			w.vectors[i].Base = &p[0]
			w.vectors[i].SetLen(len(p))
		}
		message := unix.Msghdr{Iov: &w.vectors[0]}
		message.SetIovlen(len(pieces))
		n, _, errno = unix.RawSyscall(vectored, uintptr(fd), uintptr(unsafe.Pointer(&message)), flags)
	}
	if errno != 0 {
		return 0, errno
	}
	return int(n), 0
}

// ResetOnClose makes the last close of fd send a reset, even if the process is
// killed, so that a cut connection never looks complete. Accepted sockets
// inherit it from their listener. A connection that ends cleanly undoes it.
func ResetOnClose(fd int) error {
	return unix.SetsockoptLinger(fd, unix.SOL_SOCKET, unix.SO_LINGER, &unix.Linger{Onoff: 1})
}

func finishOnClose(fd int) error {
	return unix.SetsockoptLinger(fd, unix.SOL_SOCKET, unix.SO_LINGER, &unix.Linger{})
}

func totalSize(pieces [][]byte) (n int) {
	for _, p := range pieces {
		n += len(p)
	}
	return n
}

// SocketPair returns two joined sockets. A stream attached to one can be read
// and written through the other, even by another tunnel.
func SocketPair() ([2]int, error) {
	pair, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0)
	return pair, os.NewSyscallError("socketpair", err)
}
