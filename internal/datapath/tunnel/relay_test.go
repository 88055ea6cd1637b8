package tunnel

import (
	"bytes"
	"errors"
	"io"
	"math/rand/v2"
	"net"
	"sync"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/ambientd/ambientd/internal/datapath/loop"
	"github.com/ambientd/ambientd/internal/sys/rawfd"
	"github.com/ambientd/ambientd/internal/testkit/expect"
)

// tcpPair returns a descriptor for a worker, and its other end.
func tcpPair(t testing.TB) (int, *net.TCPConn) {
	l, err := net.ListenTCP("tcp", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)})
	expect.NoError(t, err)
	defer l.Close()
	far, err := net.DialTCP("tcp", nil, l.Addr().(*net.TCPAddr))
	expect.NoError(t, err)
	t.Cleanup(func() { far.Close() })
	near, err := l.AcceptTCP()
	expect.NoError(t, err)
	fd, err := rawfd.Dup(near)
	near.Close()
	expect.NoError(t, errors.Join(err, far.SetDeadline(time.Now().Add(patience))))
	return fd, far
}

func relayed(t *testing.T, w *Worker) (client, server *net.TCPConn) {
	local, client := tcpPair(t)
	remote, server := tcpPair(t)
	var r *Relay
	w.Call(func() { r = w.NewRelay(local, remote, &Account{MaxBuffered: DefaultMaxBuffered}, silent{}) })
	t.Cleanup(func() { w.Call(func() { r.Abort(nil) }) })
	return client, server
}

func noise(seed byte, size int) []byte {
	data := make([]byte, size)
	_, _ = rand.NewChaCha8([32]byte{seed}).Read(data)
	return data
}

func TestRelaysThatShareThePipeKeepTheirBytesApart(t *testing.T) {
	w := startWorker(t)
	var wg sync.WaitGroup
	for seed := range byte(6) {
		client, server := relayed(t, w)
		data := noise(seed, 16<<20)
		wg.Go(func() {
			_, _ = client.Write(data)
			_ = client.CloseWrite()
		})
		wg.Go(func() {
			// Half of the readers leave in the middle, with a reset.
			if seed%2 == 1 {
				_, _ = io.CopyN(io.Discard, server, 1<<20)
				server.Close()
			} else if got, err := io.ReadAll(server); err != nil || !bytes.Equal(got, data) {
				t.Errorf("relay %d passed %d bytes, intact: %v, %v", seed, len(got), bytes.HasPrefix(data, got), err)
			}
		})
	}
	wg.Wait()
	w.Call(func() {
		if left, err := unix.IoctlGetInt(w.pipe.ends[0], unix.TIOCINQ); !w.pipe.open || err != nil || left != 0 {
			t.Errorf("the pipe is open: %v, with %d bytes, %v", w.pipe.open, left, err)
		}
	})
}

func TestABulkRelayPassesUrgentDataAndEndsInAReset(t *testing.T) {
	client, server := relayed(t, startWorker(t))
	data := noise(1, 8<<20)
	var wg sync.WaitGroup
	wg.Go(func() {
		_, _ = client.Write(data[:len(data)/2])
		raw, _ := client.SyscallConn()
		_ = raw.Write(func(fd uintptr) bool { return unix.Send(int(fd), []byte{0}, unix.MSG_OOB) == nil })
		_, _ = client.Write(data[len(data)/2:])
	})
	got := make([]byte, len(data))
	if _, err := io.ReadFull(server, got); err != nil || !bytes.Equal(got, data) {
		t.Fatalf("the bytes around the urgent one differ: %v", err)
	}
	wg.Wait()
	wg.Go(func() {
		_, _ = client.Write(data)
		_ = client.SetLinger(0)
		client.Close()
	})
	if _, err := io.Copy(io.Discard, server); !errors.Is(err, syscall.ECONNRESET) {
		t.Errorf("a cut transfer ended with %v", err)
	}
	wg.Wait()
}

func TestAResetInTheMiddleOfASpliceNeverLooksLikeAnEnd(t *testing.T) {
	w, data := startWorker(t), make([]byte, 2<<20)
	account := &Account{MaxBuffered: DefaultMaxBuffered}
	for i := range 500 {
		local, client := tcpPair(t)
		remote, server := tcpPair(t)
		// Large buffers, which need root, make for long splices.
		_ = unix.SetsockoptInt(local, unix.SOL_SOCKET, unix.SO_RCVBUFFORCE, 2*len(data))
		_ = unix.SetsockoptInt(remote, unix.SOL_SOCKET, unix.SO_SNDBUFFORCE, 2*len(data))
		expect.NoError(t, client.SetWriteDeadline(time.Now().Add(20*time.Millisecond)))
		sent, _ := client.Write(data)
		w.Call(func() { w.NewRelay(local, remote, account, silent{}) })
		_, err := io.ReadFull(server, data[:sent*(i%16+1)/32])
		expect.NoError(t, errors.Join(err, server.SetLinger(0), server.Close()))
		if _, err := client.Read(data); !errors.Is(err, syscall.ECONNRESET) {
			t.Fatalf("upload %d ended with %v", i, err)
		}
		client.Close()
	}
}

func TestALastMessageAndItsEndTravelInOnePacket(t *testing.T) {
	w := startWorker(t)
	client, server := relayed(t, w)
	received := func() (segments uint32) {
		expect.NoError(t, expect.Must(client.SyscallConn()).Control(func(fd uintptr) {
			segments = expect.Must(unix.GetsockoptTCPInfo(int(fd), unix.SOL_TCP, unix.TCP_INFO)).Segs_in
		}))
		return segments
	}
	before := received()
	w.Call(func() { // The loop is held, so it finds both at once.
		_, err := server.Write([]byte("goodbye"))
		expect.NoError(t, errors.Join(err, server.CloseWrite()))
	})
	expect.Equal(t, "the message", string(expect.Must(io.ReadAll(client))), "goodbye")
	expect.Equal(t, "packets", received()-before, 1)
}

func TestOnlyOneWhoAnsweredAtOnceIsWaitedForAwake(t *testing.T) {
	w := startWorker(t)
	w.Call(func() {
		r := &Relay{w: w}
		client, server := &relayEnd{relay: r}, &relayEnd{relay: r}
		for took, want := range map[time.Duration]bool{loop.QuickAnswer / 2: true, 2 * loop.QuickAnswer: false} {
			client.passed(server, 64)
			server.askedAt -= took
			server.passed(client, 64)
			expect.Equal(t, "quick after "+took.String(), server.quick, want)
		}
		client.bulk = true
		client.passed(server, 1<<20)
		expect.Equal(t, "a bulk transfer asks for an answer", server.askedAt != 0, false)
	})
}
