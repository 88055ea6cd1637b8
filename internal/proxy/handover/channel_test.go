package handover

import (
	"bytes"
	"errors"
	"net"
	"os"
	"slices"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/ambientd/ambientd/internal/sys/rawfd"
)

func connected(t *testing.T) (a, b *net.UnixConn) {
	t.Helper()
	pair, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		t.Fatal(err)
	}
	var ends [2]*net.UnixConn
	for i, fd := range pair {
		file := os.NewFile(uintptr(fd), "test")
		conn, err := net.FileConn(file)
		file.Close()
		if err != nil {
			t.Fatal(err)
		}
		t.Cleanup(func() { conn.Close() })
		ends[i] = conn.(*net.UnixConn)
	}
	return ends[0], ends[1]
}

func inode(t *testing.T, fd int) uint64 {
	var stat unix.Stat_t
	if err := unix.Fstat(fd, &stat); err != nil {
		t.Fatal(err)
	}
	return stat.Ino
}

func TestDescriptorsBeyondOneBatchArriveInOrder(t *testing.T) {
	a, b := connected(t)
	var pipes [3][2]int
	for i := range pipes {
		if err := unix.Pipe(pipes[i][:]); err != nil {
			t.Fatal(err)
		}
		defer rawfd.CloseAll(pipes[i][:])
	}
	sent := message{kindOffer, bytes.Repeat([]byte("state"), 1<<18), slices.Repeat([]int{pipes[0][0], pipes[1][0], pipes[2][0]}, 200)}
	go func() { _ = send(a, sent) }()
	got, err := receive(b, kindOffer)
	defer rawfd.CloseAll(got.fds)
	if err != nil || !bytes.Equal(got.payload, sent.payload) || len(got.fds) != len(sent.fds) {
		t.Fatalf("got %d bytes and %d descriptors, %v", len(got.payload), len(got.fds), err)
	}
	for i, fd := range got.fds {
		if inode(t, fd) != inode(t, sent.fds[i]) {
			t.Fatalf("descriptor %d is another file", i)
		}
	}
}

func TestDescriptorsThatDoNotFitAreNoticed(t *testing.T) {
	a, b := connected(t)
	if err := errors.Join(send(a, message{kindOffer, []byte("first"), slices.Repeat([]int{0}, 100)}), send(a, message{kind: kindDone})); err != nil {
		t.Fatal(err)
	}
	var limit unix.Rlimit
	if err := errors.Join(unix.Getrlimit(unix.RLIMIT_NOFILE, &limit), unix.Setrlimit(unix.RLIMIT_NOFILE, &unix.Rlimit{Cur: 50, Max: limit.Max})); err != nil {
		t.Fatal(err)
	}
	got, err := receive(b, kindOffer)
	if err := unix.Setrlimit(unix.RLIMIT_NOFILE, &limit); err != nil {
		t.Fatal(err)
	}
	if !errors.Is(err, rawfd.ErrLost) || len(got.fds) > 0 {
		t.Errorf("got %d descriptors, %v", len(got.fds), err)
	}
	if _, err := receive(b, kindDone); err != nil {
		t.Errorf("the next message: %v", err)
	}
}

func FuzzReceive(f *testing.F) {
	f.Add([]byte("\x04\x00\x00\x00\x00\x00\x00\x00\x02hi"))
	f.Add([]byte("\x04\x00\x00\x00\x01\x00\x00\x00\x00\x00"))
	f.Add([]byte("\x04\xff\xff\xff\xff\xff\xff\xff\xff"))
	f.Fuzz(func(t *testing.T, input []byte) {
		a, b := connected(t)
		go func() { _, _ = a.Write(input); a.Close() }()
		m, err := receive(b, kindOffer, kindDone)
		if len(m.fds) > 0 || err == nil && !bytes.HasPrefix(input[headerSize:], m.payload) {
			t.Errorf("%q gave %+v", input, m)
		}
	})
}
