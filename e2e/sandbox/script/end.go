package script

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"math"
	"net"
	"os"
	"time"

	"golang.org/x/sys/unix"

	"github.com/ambientd/ambientd/e2e/sandbox/harness"
	"github.com/ambientd/ambientd/internal/sys/pace"
	"github.com/ambientd/ambientd/internal/sys/rawfd"
	"github.com/ambientd/ambientd/internal/testkit/expect"
)

// end is one application's socket.
type end struct {
	conn *net.TCPConn
	// output is what it sends, and input what it should receive.
	output, input io.Reader
	// last is closed when the latest background step is done. Each waits for the one before it.
	last chan struct{}
	// failures belongs to the background steps until then.
	failures []string
}

// do takes a step, and returns what there is to observe at once.
func (e *end) do(ctx context.Context, s step) string {
	switch s.verb {
	case send:
		e.inBackground(s, func() error {
			_, err := io.CopyN(e.conn, e.output, int64(s.n))
			return err
		})
	case shutdown:
		e.inBackground(s, e.conn.CloseWrite)
	case closing:
		e.inBackground(s, func() error { return e.close(ctx) })
	case linger:
		e.inBackground(s, func() error { return errors.Join(e.conn.SetLinger(30), e.close(ctx)) })
	case pause:
		pace.Sleep(ctx, time.Duration(s.n)*time.Millisecond)
	case reset:
		return harness.Outcome(errors.Join(e.conn.SetLinger(0), e.close(ctx)))
	case abandon:
		return harness.Outcome(errors.Join(e.await(ctx, unix.SIOCINQ, func(unread int) bool { return unread > 0 }), e.close(ctx)))
	case flush:
		e.wait()
		return harness.Outcome(e.await(ctx, unix.SIOCOUTQNSD, func(unsent int) bool { return unsent == 0 }))
	case receive:
		return e.read(s.n)
	case drain:
		return e.read(math.MaxInt)
	case poll:
		return harness.Outcome(rawfd.Use(e.conn, func(fd int) error {
			_, _, err := unix.Recvfrom(fd, make([]byte, 1), unix.MSG_PEEK|unix.MSG_DONTWAIT)
			return err
		}))
	case insist:
		return harness.Outcome(e.insist(ctx))
	}
	return ""
}

// close returns when the kernel has closed the socket. A child that another test has forked holds it until its exec.
// An epoll instance lists a socket for as long as any process has it.
func (e *end) close(ctx context.Context) error {
	watch, err := unix.EpollCreate1(unix.EPOLL_CLOEXEC)
	if err != nil {
		return err
	}
	defer unix.Close(watch)
	err = rawfd.Use(e.conn, func(fd int) error { return unix.EpollCtl(watch, unix.EPOLL_CTL_ADD, fd, &unix.EpollEvent{}) })
	return errors.Join(err, e.conn.Close(), expect.Usual.Poll(ctx, "the socket's release", func(context.Context) error {
		list, err := os.ReadFile(fmt.Sprint("/proc/self/fdinfo/", watch))
		if bytes.Contains(list, []byte("tfd:")) {
			return errors.New("a process has it")
		}
		return err
	}))
}

func (e *end) inBackground(s step, do func() error) {
	before, done := e.last, make(chan struct{})
	e.last = done
	go func() {
		defer close(done)
		if before != nil {
			<-before
		}
		if err := do(); err != nil {
			e.failures = append(e.failures, fmt.Sprintf("%s: %s", s, harness.Outcome(err)))
		}
	}()
}

// wait returns when the background steps are done.
func (e *end) wait() {
	if e.last != nil {
		<-e.last
	}
}

// finish closes the socket, and returns how background steps failed.
func (e *end) finish() []string {
	e.wait()
	e.conn.Close()
	return e.failures
}

// await waits for one of the socket's counters.
func (e *end) await(ctx context.Context, counter uint, reached func(int) bool) error {
	return expect.Usual.Poll(ctx, "the socket's queue", func(context.Context) error {
		return rawfd.Use(e.conn, func(fd int) error {
			n, err := unix.IoctlGetInt(fd, counter)
			if err == nil && !reached(n) {
				err = fmt.Errorf("it has %d bytes", n)
			}
			return err
		})
	})
}

func (e *end) read(limit int) string {
	got, want := make([]byte, 32<<10), make([]byte, 32<<10)
	var total int
	var err error
	for total < limit && err == nil {
		var n int
		n, err = e.conn.Read(got[:min(len(got), limit-total)])
		_, _ = e.input.Read(want[:n])
		if !bytes.Equal(got[:n], want[:n]) {
			return fmt.Sprintf("%d bytes, then some that were not sent", total)
		}
		total += n
	}
	return fmt.Sprintf("%d bytes, %s", total, harness.Outcome(err))
}

func (e *end) insist(ctx context.Context) error {
	e.wait()
	for pauses := expect.Usual.Pauses; ctx.Err() == nil; pauses.Sleep(ctx) {
		if _, err := e.conn.Write([]byte{0}); err != nil {
			return err
		}
	}
	return ctx.Err()
}
