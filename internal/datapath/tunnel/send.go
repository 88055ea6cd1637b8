package tunnel

import (
	"crypto/tls"
	"encoding/binary"

	"golang.org/x/net/http2"
	"golang.org/x/sys/unix"

	"github.com/ambientd/ambientd/internal/datapath/tlsrecord"
)

const (
	frameHeaderSize = 9
	noRecord        = -1
	// maxUnsent bounds a tunnel's queue. Streams stop sending while anything is
	// in it, so only replies to a peer that does not read can reach this.
	maxUnsent = 4 * batchSize
)

// outbox is where a worker builds records, for one tunnel at a time. Frames of
// many streams share a record, and many records share a write.
type outbox struct {
	tunnel *Tunnel
	buf    []byte
	record int // where the record that is not yet sealed starts
}

// out returns the worker's outbox, turned to t.
func (t *Tunnel) out() *outbox {
	o := &t.w.out
	if o.tunnel != t {
		o.flush()
		o.tunnel = t
	}
	return o
}

// framer returns a Framer that writes to t.
func (t *Tunnel) framer() *http2.Framer {
	t.out()
	return t.w.framer
}

// reserve makes room for at least size bytes in the open record, and returns
// how much there is.
func (o *outbox) reserve(size int) int {
	if o.record != noRecord {
		if room := tlsrecord.MaxPlaintext - (len(o.buf) - o.record - tlsrecord.HeaderSize); room >= size {
			return room
		}
		o.seal()
	}
	if cap(o.buf)-len(o.buf) < tlsrecord.MaxSealed {
		o.write()
	}
	if len(o.buf) == 0 {
		var err error
		if o.buf, err = o.tunnel.tls.AppendUpdate(o.buf); err != nil {
			o.tunnel.sock.breakDown(unix.EPROTO)
		}
	}
	o.open()
	return tlsrecord.MaxPlaintext
}

func (o *outbox) open() {
	o.record = len(o.buf)
	o.buf = o.buf[:o.record+tlsrecord.HeaderSize]
}

func (o *outbox) seal() {
	switch {
	case o.record == noRecord:
	case len(o.buf) == o.record+tlsrecord.HeaderSize:
		o.buf = o.buf[:o.record]
	default:
		o.buf = o.tunnel.tls.Seal(o.buf, o.record)
	}
	o.record = noRecord
}

// Write adds p to the tunnel's byte stream. It never fails.
func (o *outbox) Write(p []byte) (int, error) {
	for rest := p; len(rest) > 0; {
		n := min(o.reserve(1), len(rest))
		o.buf = append(o.buf, rest[:n]...)
		rest = rest[n:]
	}
	return len(p), nil
}

// write sends what is there. A failure is left for the tunnel's next turn, so
// that no callback runs under a caller that only meant to send a frame.
func (o *outbox) write() {
	o.seal()
	t := o.tunnel
	if len(o.buf) > 0 && !t.sock.FinQueued {
		t.sock.write(t.w, [][]byte{o.buf})
		if t.sock.Broken != 0 || t.sock.queue.size > maxUnsent {
			t.schedule()
		}
	}
	o.buf = o.buf[:0]
}

func (o *outbox) flush() {
	if o.tunnel != nil {
		o.write()
		o.tunnel = nil
	}
}

// header adds a frame header, for which there must be room.
func (o *outbox) header(size int, kind http2.FrameType, flags http2.Flags, stream uint32) {
	o.buf = append(o.buf, byte(size>>16), byte(size>>8), byte(size), byte(kind), byte(flags))
	o.buf = binary.BigEndian.AppendUint32(o.buf, stream)
}

// readData reads up to limit bytes from s into DATA frames, one to a record.
// The payloads land where they will be sealed, with gaps left for the headers
// and trailers.
func (o *outbox) readData(s *Stream, limit int) (int, error) {
	const minPayload = 1024
	if s.bulk && len(o.buf) > batchSize/2 {
		o.write()
	}
	room := o.reserve(frameHeaderSize + minPayload)
	w := s.w
	w.pieces = w.pieces[:0]
	for at := len(o.buf); ; room = tlsrecord.MaxPlaintext {
		size := min(room-frameHeaderSize, limit)
		at += frameHeaderSize
		w.pieces = append(w.pieces, o.buf[at:at+size])
		limit -= size
		at += size + tlsrecord.TrailerSize
		if limit == 0 || !s.bulk || cap(o.buf)-at < tlsrecord.MaxSealed {
			break
		}
		at += tlsrecord.HeaderSize
	}
	n, err := s.sock.read(w, w.pieces)
	s.bulk = n >= len(w.pieces[0])
	for i, rest := 0, n; rest > 0; i++ {
		if i > 0 {
			o.seal()
			o.open()
		}
		size := min(rest, len(w.pieces[i]))
		o.header(size, http2.FrameData, 0, s.ID)
		o.buf = o.buf[:len(o.buf)+size]
		rest -= size
	}
	return n, err
}

func (t *Tunnel) sendEnd(stream uint32) {
	o := t.out()
	o.reserve(frameHeaderSize)
	o.header(0, http2.FrameData, http2.FlagDataEndStream, stream)
}

// The Framer fails only for arguments that these callers never pass.

func (t *Tunnel) sendWindowUpdate(stream uint32, increment int32) {
	_ = t.framer().WriteWindowUpdate(stream, uint32(increment))
}

func (t *Tunnel) sendReset(stream uint32, code http2.ErrCode) {
	t.Resets[stream/2%uint32(len(t.Resets))] = stream
	_ = t.framer().WriteRSTStream(stream, code)
}

func (t *Tunnel) sendPing(ack bool, data [8]byte) { _ = t.framer().WritePing(ack, data) }

func (t *Tunnel) sendGoAway(last uint32, code http2.ErrCode, reason string) {
	_ = t.framer().WriteGoAway(last, code, []byte(reason))
}

// sendAlert ends the tunnel's output.
func (t *Tunnel) sendAlert(alert tls.AlertError) {
	o := t.out()
	o.write()
	o.buf = t.tls.AppendAlert(o.buf, alert)
	o.flush()
	t.sock.finish(t.w)
}
