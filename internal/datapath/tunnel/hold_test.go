package tunnel

import (
	"bytes"
	"errors"
	"io"
	"net"
	"sync"
	"syscall"
	"testing"

	"golang.org/x/net/http2"

	"github.com/ambientd/ambientd/internal/testkit/expect"
)

func TestLoansNeverPassTheirPoolAndLeaveSomeForOthers(t *testing.T) {
	budget := &Budget{MaxBuffered: 256 << 20}
	greedy, other := &Account{MaxBuffered: DefaultMaxBuffered, Budget: budget}, &Account{MaxBuffered: DefaultMaxBuffered, Budget: budget}
	if got := greedy.share(0); got != 4<<20 {
		t.Errorf("the first socket may borrow %d", got)
	}
	for range 100000 {
		greedy.add(0, int64(greedy.share(0)))
	}
	if lent := greedy.lent.Load(); lent > budget.MaxBuffered/4 || other.share(0) < 1<<20 {
		t.Errorf("one account has borrowed %d, and a socket of another may borrow %d", lent, other.share(0))
	}
}

func TestOnlyThoseWhoHoldTheMostAreOverBudget(t *testing.T) {
	for _, c := range []struct {
		heavy           int64
		over, overdrawn bool
	}{{90, false, false}, {91, true, false}, {103, true, true}} {
		budget := &Budget{MaxBuffered: 100}
		heavy, light, idle := &Account{Budget: budget}, &Account{Budget: budget}, &Account{Budget: budget}
		heavy.add(c.heavy, 0)
		light.add(10, 0)
		idle.add(5, 0)
		idle.add(-5, 0)
		if heavy.overBudget() != c.over || heavy.Overdrawn() != c.overdrawn || light.overBudget() || idle.overBudget() || budget.holders.Load() != 2 {
			t.Errorf("with %d: over %t, overdrawn %t, %d holders", c.heavy, heavy.overBudget(), heavy.Overdrawn(), budget.holders.Load())
		}
	}
}

// stall opens a stream to an application that does not read, and sends as much of data as it is given window for.
func (r *rig) stall(id uint32, data []byte) (app *net.TCPConn, sent int) {
	expect.NoError(r.t, writeConnect(r.Framer, id, "hold:1"))
	r.sync()
	fd, app := tcpPair(r.t)
	expect.NoError(r.t, app.SetReadBuffer(64<<10))
	r.w.Call(func() { r.tunnel.streams[id].Accept(fd, nil, silent{}) })
	for {
		n := r.send(id, data[sent:])
		if sent += n; n == 0 {
			return app, sent
		}
	}
}

// send uses a stream's present window.
func (r *rig) send(id uint32, data []byte) (n int) {
	r.w.Call(func() { n = min(int(r.tunnel.streams[id].RecvWindow), len(data), 1<<20) })
	if n > 0 {
		expect.NoError(r.t, r.WriteData(id, false, data[:n]))
		r.sync()
	}
	return n
}

func TestAStreamsWindowBoundsTheKernelsBufferToo(t *testing.T) {
	r, data := newServer(t, nil), noise(1, 2<<20)
	app, sent := r.stall(1, data)
	const overhead = 16 << 10 // of the kernel's packets
	if held := r.config.Account.Buffered(); held == 0 || held > firstWindow+overhead || sent > provenVolume {
		t.Errorf("%d bytes were taken, and %d wait", sent, held)
	}
	r.move()
	var reader sync.WaitGroup
	reader.Go(func() {
		if got, err := io.ReadAll(app); err != nil || !bytes.Equal(got, data) {
			t.Errorf("read %d bytes, or other ones: %v", len(got), err)
		}
	})
	expect.Eventually(t, "the rest to be taken", func() bool {
		sent += r.send(1, data[sent:])
		return sent == len(data)
	})
	expect.NoError(t, r.WriteData(1, true, nil))
	reader.Wait()
}

func TestAnAccountOverItsLimitStillServesAReaderInTheSameTunnel(t *testing.T) {
	r, data := newServer(t, func(c *Config) { c.ConnWindow, c.Account.MaxBuffered = 100000, 1000 }), noise(1, 1<<20)
	expect.NoError(t, writeConnect(r.Framer, 1, "hold:1"))
	expect.NoError(t, r.WriteData(1, false, data[:firstWindow]))
	app := r.open(3)
	for got := make([]byte, len(data)); len(data) > 0; {
		n := r.send(3, data) // Beyond the tunnel's window, that would close it.
		if _, err := io.ReadFull(app, got[:n]); n == 0 || err != nil || !bytes.Equal(got[:n], data[:n]) {
			t.Fatalf("with %d bytes to go, %d were taken: %v", len(data), n, err)
		}
		data = data[n:]
	}
	if r.reached(LimitBufferedBytes) != 1 {
		t.Errorf("counted %v", r.limits)
	}
}

func TestAnExportedStreamSuitsEarlierReleases(t *testing.T) {
	r := newServer(t, func(c *Config) { c.Account.MaxBuffered = 1000 })
	r.stall(1, make([]byte, 1<<20))
	r.move()
	r.w.Call(func() {
		if s := r.tunnel.streams[1]; s.Window < defaultWindow || s.RecvWindow == 0 && s.sock.queue.size == 0 {
			t.Errorf("%+v, with %d bytes queued", s.Flow, s.sock.queue.size)
		}
	})
}

func TestATunnelWhoseWindowWasWithheldGetsItOnImport(t *testing.T) {
	r := newServer(t, nil)
	app := r.open(1)
	r.w.Call(func() { r.tunnel.RecvWindow = 0 })
	r.move()
	if f := next[*http2.WindowUpdateFrame](t, r.peer); f.StreamID != 0 {
		t.Fatalf("got %v", f)
	}
	expect.NoError(t, r.WriteData(1, true, []byte("more")))
	expectAll(t, app, "more")
}

// stalledRelay returns the end that does not read.
func stalledRelay(t *testing.T, w *Worker, account *Account, data []byte) *net.TCPConn {
	local, reader := tcpPair(t)
	remote, writer := tcpPair(t)
	var r *Relay
	w.Call(func() { r = w.NewRelay(local, remote, account, silent{}) })
	var writing sync.WaitGroup
	writing.Go(func() { _, _ = writer.Write(data); _ = writer.CloseWrite() })
	t.Cleanup(func() { w.Call(func() { r.Abort(nil) }); writing.Wait() })
	return reader
}

func TestBeyondTheBudgetOnlyTheHeaviestAccountLosesStalledConnections(t *testing.T) {
	w, data, budget := startWorker(t), noise(1, 1<<20), &Budget{MaxBuffered: 1 << 20}
	heavy, light := &Account{MaxBuffered: DefaultMaxBuffered, Budget: budget}, &Account{MaxBuffered: DefaultMaxBuffered, Budget: budget}
	shed := make(chan struct{})
	first := sync.OnceFunc(func() { close(shed) })
	heavy.OnLimit = func(limit Limit) {
		if limit == LimitTotalBytes {
			first()
		}
	}
	modest := stalledRelay(t, w, light, data)
	var readers []*net.TCPConn
	for range 20 {
		readers = append(readers, stalledRelay(t, w, heavy, data))
	}
	expect.Eventually(t, "the budget to be restored", func() bool {
		select {
		case <-shed:
			return budget.Buffered() <= budget.MaxBuffered
		default:
			return false
		}
	})
	expectAll(t, modest, string(data))
	kept := 0
	for _, reader := range readers {
		if got, err := io.ReadAll(reader); err == nil && bytes.Equal(got, data) {
			kept++
		} else if !errors.Is(err, syscall.ECONNRESET) {
			t.Errorf("a connection ended after %d bytes with %v", len(got), err)
		}
	}
	if kept == 0 || kept == len(readers) {
		t.Errorf("%d connections were kept", kept)
	}
	expect.Eventually(t, "all to be given back", func() bool { return budget.Buffered() == 0 && budget.lent.Load() == 0 })
}

// No event would ever come for a socket that has no room and is writable.
func TestASocketHasRoomWhileTheKernelCallsItWritable(t *testing.T) {
	r := newServer(t, nil)
	fd, app := tcpPair(t)
	expect.NoError(t, app.SetReadBuffer(4<<10))
	expect.NoError(t, syscall.SetsockoptInt(fd, syscall.SOL_SOCKET, syscall.SO_SNDBUF, 1<<20))
	r.w.Call(func() {
		s := &socket{fd: int32(fd)}
		defer s.close(r.w, false)
		s.enter(r.w, &Account{MaxBuffered: DefaultMaxBuffered}, nil, maxBuffer)
		for s.unsent() == 0 {
			s.write(r.w, [][]byte{make([]byte, 8<<10)})
		}
		for extra := range int32(3) {
			s.allowance, s.sent = 2*s.unsent()+extra, 1<<20
			if s.room(r.w) == 0 && s.writable() {
				t.Errorf("no room with %d unsent of %d", s.unsent(), s.allowance)
			}
		}
	})
}

func TestASqueezedWindowRecoversOnASlowPath(t *testing.T) {
	r := newServer(t, nil)
	var got int32
	r.w.Call(func() {
		s := socket{holding: holding{account: &Account{MaxBuffered: DefaultMaxBuffered}, volume: provenVolume, resizedAt: r.w.Now() - 3*fastQuarter}}
		got = s.resize(r.w, leastWindow, 0, maxBacklog)
	})
	expect.Equal(t, "the window", got, usualWindow)
}
