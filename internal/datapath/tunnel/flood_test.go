package tunnel

import (
	"errors"
	"io"
	"strings"
	"testing"
	"time"

	"golang.org/x/net/http2"
	"golang.org/x/sys/unix"

	"github.com/ambientd/ambientd/internal/testkit/expect"
)

func TestFloodsEndTheTunnelAfterBoundedWork(t *testing.T) {
	header := func(f *http2.Framer, i uint32) {
		if i == 0 {
			_ = f.WriteHeaders(http2.HeadersFrameParam{StreamID: 3, BlockFragment: block(":method", "CONNECT")})
		}
	}
	for name, c := range map[string]struct {
		frame func(f *http2.Framer, i uint32)
		limit Limit
	}{
		"rapid resets": {func(f *http2.Framer, i uint32) {
			_ = writeConnect(f, 3+2*i, "hold:1")
			_ = f.WriteRSTStream(3+2*i, http2.ErrCodeCancel)
		}, LimitControlFrames},
		"resets provoked by faults": {func(f *http2.Framer, i uint32) {
			_ = writeConnect(f, 3+2*i, "hold:1")
			_ = f.WriteWindowUpdate(3+2*i, 0)
		}, LimitControlFrames},
		"streams beyond the limit": {func(f *http2.Framer, i uint32) { _ = writeConnect(f, 3+2*i, "hold:1") }, LimitStreams},
		"empty CONTINUATION":       {func(f *http2.Framer, i uint32) { header(f, i); _ = f.WriteContinuation(3, false, nil) }, LimitControlFrames},
		"full CONTINUATION": {func(f *http2.Framer, i uint32) {
			header(f, i)
			_ = f.WriteContinuation(3, false, block("a", strings.Repeat("b", 200)))
		}, LimitHeaderSize},
		"PING":         {func(f *http2.Framer, _ uint32) { _ = f.WritePing(false, [8]byte{}) }, LimitControlFrames},
		"SETTINGS":     {func(f *http2.Framer, _ uint32) { _ = f.WriteSettings() }, LimitControlFrames},
		"PRIORITY":     {func(f *http2.Framer, _ uint32) { _ = f.WritePriority(1, http2.PriorityParam{}) }, LimitControlFrames},
		"empty DATA":   {func(f *http2.Framer, _ uint32) { _ = f.WriteData(1, false, nil) }, LimitControlFrames},
		"only padding": {func(f *http2.Framer, _ uint32) { _ = f.WriteDataPadded(1, false, nil, []byte{0}) }, LimitControlFrames},
		"unknown type": {func(f *http2.Framer, _ uint32) { _ = f.WriteRawFrame(0x77, 0, 0, nil) }, LimitControlFrames},
	} {
		t.Run(name, func(t *testing.T) {
			r := newServer(t, nil)
			r.open(1)
			go func() {
				_, _ = r.Write(frames(func(f *http2.Framer) {
					for i := range uint32(20000) {
						c.frame(f, i)
					}
				}))
			}()
			if f := next[*http2.GoAwayFrame](t, r.peer); f.ErrCode != http2.ErrCodeEnhanceYourCalm {
				t.Errorf("GOAWAY with %s: %s", f.ErrCode, f.DebugData())
			}
			if err := r.end(); err == nil || r.reached(c.limit) == 0 {
				t.Errorf("it ended with %v, and counted %v", err, r.limits)
			}
		})
	}
}

func TestAPeerThatNeverReadsItsRepliesIsDropped(t *testing.T) {
	r := newServer(t, nil)
	app := r.open(1)
	go func() { _, _ = io.Copy(io.Discard, app) }()
	// Each byte of data pays for one ping.
	round := frames(func(f *http2.Framer) {
		for range 500 {
			_ = f.WriteData(1, false, []byte{0})
			_ = f.WritePing(false, [8]byte{})
		}
	})
	for range 1000 {
		if _, err := r.Write(round); err != nil {
			break
		}
	}
	if err := r.end(); err == nil || r.reached(LimitUnsentFrames) != 1 {
		t.Errorf("it ended with %v, and counted %v", err, r.limits)
	}
}

func TestRealTrafficIsNoFlood(t *testing.T) {
	r := newServer(t, func(c *Config) { c.ControlBurst = 10 })
	for i := range uint32(300) {
		id := 1 + 4*i
		// A connection that is aborted at once, as a health check's is.
		app := r.open(id)
		expect.NoError(t, errors.Join(r.WriteRSTStream(id, http2.ErrCodeCancel), app.Close()))
		// One with tiny writes, each measured with a ping as gRPC does.
		app = r.open(id + 2)
		expect.NoError(t, errors.Join(r.WriteData(id+2, false, []byte("x")), r.WriteWindowUpdate(0, 1)))
		r.sync()
		expect.NoError(t, r.WriteData(id+2, true, nil))
		expectAll(t, app, "x")
		expect.NoError(t, app.Close())
		next[*http2.DataFrame](t, r.peer)
	}
	if len(r.limits) > 0 {
		t.Errorf("limits reached: %v", r.limits)
	}
}

func TestAPeerCannotPutOffADrainByIgnoringItsPing(t *testing.T) {
	r := newServer(t, func(c *Config) { c.PingTimeout = 20 * time.Millisecond })
	r.open(1)
	r.w.Call(r.tunnel.Drain)
	next[*http2.GoAwayFrame](t, r.peer)
	if f := next[*http2.GoAwayFrame](t, r.peer); f.LastStreamID != 1 {
		t.Fatalf("the last stream is %d", f.LastStreamID)
	}
	expect.NoError(t, writeConnect(r.Framer, 3, "app:80"))
	if f := next[*http2.RSTStreamFrame](t, r.peer); f.ErrCode != http2.ErrCodeRefusedStream {
		t.Errorf("a later request got %s", f.ErrCode)
	}
}

func TestStreamsThatEndWhileWaitingForWindowAreForgotten(t *testing.T) {
	r := newServer(t, nil)
	r.sync()
	r.w.Call(func() { r.tunnel.SendWindow = 0 })
	waiting := func() (n int) {
		r.w.Call(func() { n = len(r.tunnel.waiting) })
		return n
	}
	_, err := r.open(1).Write([]byte("greeting"))
	expect.NoError(t, err)
	expect.Eventually(t, "the stream to wait", func() bool { return waiting() > 0 })
	expect.NoError(t, r.WriteRSTStream(1, http2.ErrCodeCancel))
	r.sync()
	if waiting() != 0 {
		t.Error("the tunnel still holds the closed stream")
	}
}

func TestResetStreamsCannotLeaveMoreThanTheLimitBehind(t *testing.T) {
	const limit = 100 << 10
	r := newServer(t, func(c *Config) { c.Account.MaxBuffered = limit })
	for id := uint32(1); id < 10; id += 2 {
		r.open(id) // the application never reads
		var err error
		r.w.Call(func() {
			err = unix.SetsockoptInt(int(r.tunnel.streams[id].sock.fd), unix.SOL_SOCKET, unix.SO_SNDBUF, 4096)
		})
		expect.NoError(t, errors.Join(err, r.WriteData(id, true, make([]byte, firstWindow)), r.WriteRSTStream(id, http2.ErrCodeCancel)))
	}
	r.sync()
	if n := r.config.Account.Buffered(); n == 0 || n > limit || r.reached(LimitBufferedBytes) == 0 {
		t.Errorf("%d bytes are buffered, and the limit was reached %d times", n, r.reached(LimitBufferedBytes))
	}
}
