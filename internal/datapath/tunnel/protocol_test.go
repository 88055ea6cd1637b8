package tunnel

import (
	"bytes"
	"errors"
	"io"
	"strings"
	"testing"
	"time"

	"golang.org/x/net/http2"
	"golang.org/x/net/http2/hpack"

	"github.com/ambientd/ambientd/internal/testkit/expect"
)

// conversation opens a stream in the most roundabout way, and sends "hello world".
func conversation(id uint32) []byte {
	return frames(func(f *http2.Framer) {
		_ = f.WriteHeaders(http2.HeadersFrameParam{StreamID: id, BlockFragment: block(":method", "CONNECT"), PadLength: 3})
		_ = f.WriteContinuation(id, true, block(":authority", "app:80"))
		_ = f.WriteDataPadded(id, false, []byte("hello"), make([]byte, 4))
		_ = f.WriteRawFrame(0x77, 0, id, []byte("ignored"))
		_ = f.WriteWindowUpdate(id, 1)
		_ = f.WriteDataPadded(id, true, []byte(" world"), make([]byte, 2))
	})
}

func TestFramesMaySpanRecordsAnywhere(t *testing.T) {
	r := newServer(t, nil)
	for size := 1; size < 40; size++ {
		_, err := r.socket.Write(r.seal(conversation(uint32(2*size-1)), size))
		expect.NoError(t, err)
		expectAll(t, <-r.apps, "hello world")
	}
}

func TestAHeaderTableIsHonouredUntilSettingsAreAcknowledged(t *testing.T) {
	r := newRig(t, false, nil)
	_, err := io.WriteString(r.peer, http2.ClientPreface)
	expect.NoError(t, errors.Join(err, r.WriteSettings()))
	var buf bytes.Buffer
	encoder := hpack.NewEncoder(&buf)
	request := func(id uint32) {
		buf.Reset()
		expect.NoError(t, errors.Join(
			encoder.WriteField(hpack.HeaderField{Name: ":method", Value: "CONNECT"}),
			encoder.WriteField(hpack.HeaderField{Name: ":authority", Value: "app:80"}),
			r.WriteHeaders(http2.HeadersFrameParam{StreamID: id, EndHeaders: true, BlockFragment: buf.Bytes()})))
	}
	for _, id := range []uint32{1, 3} {
		request(id)
		next[*http2.HeadersFrame](t, r.peer)
	}
	expect.NoError(t, r.WriteSettingsAck())
	request(5)
	if f := next[*http2.GoAwayFrame](t, r.peer); f.ErrCode != http2.ErrCodeCompression {
		t.Errorf("an indexed field after the acknowledgement: %s", f.ErrCode)
	}
}

func TestMalformedRequestsResetOnlyTheirStream(t *testing.T) {
	r := newServer(t, nil)
	connect := []string{":method", "CONNECT", ":authority", "app:80"}
	for i, fields := range [][]string{
		connect[:2],
		append(connect, ":path", "/"),
		append(connect, ":scheme", "https"),
		append(connect, ":protocol", "websocket"),
		append(connect, ":authority", "other:80"),
		append(connect, "Upper", "case"),
		append(connect, "baggage", "a\r\nb"),
		append(connect, "connection", "close"),
		append([]string{"early", "field"}, connect...),
	} {
		id := uint32(2*i + 1)
		expect.NoError(t, r.WriteHeaders(http2.HeadersFrameParam{StreamID: id, EndHeaders: true, BlockFragment: block(fields...)}))
		if f := next[*http2.RSTStreamFrame](t, r.peer); f.StreamID != id || f.ErrCode != http2.ErrCodeProtocol {
			t.Errorf("%q: %v with %s", fields, f, f.ErrCode)
		}
	}
	r.open(101)
}

func TestFaultsOnAnOpenStreamResetOnlyThatStream(t *testing.T) {
	r := newServer(t, func(c *Config) { c.MaxStreams = 1 })
	headers := func(id uint32, end bool, fields ...string) error {
		return r.WriteHeaders(http2.HeadersFrameParam{StreamID: id, EndHeaders: true, EndStream: end, BlockFragment: block(fields...)})
	}
	for i, c := range []struct {
		fault func(id uint32) error
		want  http2.ErrCode
	}{
		{func(id uint32) error { return r.WriteWindowUpdate(id, 0) }, http2.ErrCodeProtocol},
		{func(id uint32) error { return r.WriteWindowUpdate(id, maxWindow) }, http2.ErrCodeFlowControl},
		{func(id uint32) error { return headers(id, false, "a", "b") }, http2.ErrCodeProtocol},
		{func(id uint32) error { return headers(id, true, ":method", "POST") }, http2.ErrCodeProtocol},
		{func(id uint32) error {
			return errors.Join(r.WriteData(id, true, nil), r.WriteData(id, false, []byte{0}))
		}, http2.ErrCodeStreamClosed},
		{func(id uint32) error { return errors.Join(r.WriteRSTStream(id, 8), r.WriteData(id, false, []byte{0})) }, http2.ErrCodeStreamClosed},
		{func(id uint32) error { return writeConnect(r.Framer, id+2, "app:80") }, http2.ErrCodeRefusedStream},
	} {
		id := uint32(2*i + 1)
		r.open(id)
		expect.NoError(t, c.fault(id))
		if f := next[*http2.RSTStreamFrame](t, r.peer); f.ErrCode != c.want {
			t.Errorf("fault %d: reset with %s, want %s", i, f.ErrCode, c.want)
		}
	}
}

func TestDataBeyondTheWindowResetsTheStream(t *testing.T) {
	r := newServer(t, nil)
	expect.NoError(t, writeConnect(r.Framer, 1, "hold:1"))
	expect.NoError(t, r.WriteData(1, false, make([]byte, firstWindow)))
	r.sync()
	if n := r.config.Account.Buffered(); n != firstWindow {
		t.Errorf("%d bytes are buffered, want %d", n, firstWindow)
	}
	expect.NoError(t, r.WriteData(1, false, []byte{0}))
	if f := next[*http2.RSTStreamFrame](t, r.peer); f.ErrCode != http2.ErrCodeFlowControl {
		t.Errorf("reset with %s", f.ErrCode)
	}
}

func TestSendingKeepsToBothWindows(t *testing.T) {
	r := newServer(t, nil)
	expect.NoError(t, r.WriteSettings(http2.Setting{ID: http2.SettingInitialWindowSize, Val: 10}))
	app := r.open(1)
	go func() { _, _ = app.Write(make([]byte, 100000)) }()
	expectData := func(want int) {
		t.Helper()
		for want > 0 {
			want -= len(next[*http2.DataFrame](t, r.peer).Data())
		}
		expect.NoError(t, r.WritePing(false, [8]byte{}))
		if frame, err := r.ReadFrame(); want != 0 || err != nil || frame.Header().Type != http2.FramePing {
			t.Fatalf("%d bytes too many, then %v, %v", -want, frame, err)
		}
	}
	expectData(10)
	expect.NoError(t, r.WriteSettings(http2.Setting{ID: http2.SettingInitialWindowSize, Val: 4}))
	expect.NoError(t, r.WriteWindowUpdate(1, 7))
	expectData(1)
	expect.NoError(t, r.WriteWindowUpdate(1, 1<<20))
	expectData(defaultWindow - 11)
	expect.NoError(t, r.WriteWindowUpdate(0, 1<<20))
	expectData(100000 - defaultWindow)
}

func TestSilentPeersAreTimedOut(t *testing.T) {
	const soon = 20 * time.Millisecond
	r := newRig(t, false, func(c *Config) { c.SettingsTimeout = soon })
	if err := r.end(); err == nil || r.reached(LimitHandshakeTime) != 1 {
		t.Errorf("with no preface: %v, %v", err, r.limits)
	}

	r = newRig(t, false, func(c *Config) { c.PingInterval, c.PingTimeout = soon, soon })
	next[*http2.PingFrame](t, r.peer)
	if err := r.end(); err == nil || !strings.Contains(err.Error(), "ping") || r.reached(LimitPingTime) != 1 {
		t.Errorf("with no reply to a ping: %v, %v", err, r.limits)
	}

	r = newServer(t, func(c *Config) { c.IdleTimeout = soon })
	if f := next[*http2.GoAwayFrame](t, r.peer); f.ErrCode != http2.ErrCodeNo || r.reached(LimitIdleTime) != 1 {
		t.Errorf("with no stream: %s, %v", f.ErrCode, r.limits)
	}
}

func TestDrainingServesARequestThatCrossesTheGoAway(t *testing.T) {
	r := newServer(t, nil)
	r.sync()
	r.w.Call(r.tunnel.Drain)
	ping := next[*http2.PingFrame](t, r.peer).Data
	app := r.open(1)
	expect.NoError(t, r.WritePing(true, ping))
	if f := next[*http2.GoAwayFrame](t, r.peer); f.LastStreamID != 1 {
		t.Errorf("the last stream is %d", f.LastStreamID)
	}
	expect.NoError(t, writeConnect(r.Framer, 3, "app:80"))
	if f := next[*http2.RSTStreamFrame](t, r.peer); f.ErrCode != http2.ErrCodeRefusedStream {
		t.Errorf("a later request: %s", f.ErrCode)
	}
	expect.NoError(t, r.WriteData(1, true, []byte("last")))
	expectAll(t, app, "last")
	expect.NoError(t, app.Close())
	_, err := io.Copy(io.Discard, r.peer)
	expect.NoError(t, errors.Join(err, r.socket.Close(), r.end()))
}

func TestAClientLearnsWhichRequestsAGoAwayRefused(t *testing.T) {
	r := newRig(t, true, nil)
	outcomes := make(chan error, 2)
	r.w.Call(func() {
		for range 2 {
			r.tunnel.Open(Request{Authority: "app:80"}, func(s *Stream, _ Response, err error) { r.streams = append(r.streams, s); outcomes <- err })
		}
	})
	expect.NoError(t, errors.Join(r.WriteSettings(), r.WriteGoAway(1, http2.ErrCodeNo, nil),
		r.WriteHeaders(http2.HeadersFrameParam{StreamID: 1, EndHeaders: true, BlockFragment: block(":status", "200")})))
	if refused, served := <-outcomes, <-outcomes; !errors.Is(refused, ErrRefused) || served != nil {
		t.Errorf("outcomes: %v and %v", refused, served)
	}
	r.w.Call(func() {
		if r.tunnel.Usable() {
			t.Error("the tunnel would take another stream")
		}
	})
}

// FuzzSession feeds a server and a client arbitrary HTTP/2, in records of any size.
func FuzzSession(f *testing.F) {
	f.Add(conversation(1), uint16(7), false)
	f.Add(frames(func(f *http2.Framer) {
		_ = f.WriteHeaders(http2.HeadersFrameParam{StreamID: 1, EndHeaders: true, BlockFragment: block(":status", "200")})
		_ = f.WriteData(1, true, []byte("reply"))
		_ = f.WriteRSTStream(1, http2.ErrCodeNo)
		_ = f.WriteSettings(http2.Setting{ID: http2.SettingInitialWindowSize, Val: maxWindow})
		_ = f.WritePing(false, [8]byte{})
		_ = f.WriteGoAway(1, http2.ErrCodeNo, nil)
	}), uint16(100), true)
	f.Fuzz(func(t *testing.T, input []byte, recordSize uint16, client bool) {
		var r *rig
		if client {
			r = newRig(t, true, nil)
			expect.NoError(t, r.WriteSettings())
			fd, _ := localPair(t)
			r.w.Call(func() {
				r.streams = append(r.streams, r.tunnel.Open(Request{Authority: "app:80"}, func(s *Stream, _ Response, _ error) { s.Attach(fd, silent{}) }))
			})
		} else {
			r = newServer(t, nil)
		}
		go func() { _, _ = io.Copy(io.Discard, r.socket) }()
		_, _ = r.socket.Write(r.seal(input[:min(len(input), 1<<16)], 1+int(recordSize)%(1<<14)))
		_ = r.socket.CloseWrite()
		_ = r.end()
		if tunnel := r.tunnel; len(tunnel.streams) != 0 || tunnel.setups != 0 {
			t.Errorf("left behind: %d streams, %d requests", len(tunnel.streams), tunnel.setups)
		}
	})
}
