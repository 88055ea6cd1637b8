package tunnel

import (
	"encoding/binary"
	"fmt"

	"golang.org/x/net/http2"
)

// Input is where the parser stands in the peer's byte stream. Frames need not
// line up with records.
type Input struct {
	Preface int    // bytes of the client's preface that are still to come
	Frame   []byte // a frame header, or a frame other than DATA, in part

	// A DATA frame is passed on piece by piece, and so is one that is ignored.
	Stream    uint32 // receives the payload; 0 for nobody
	Left      int    // bytes of the frame that are still to come
	Padding   int    // how many of those are padding
	PadLength bool   // the next byte is the padding's length
	End       bool   // END_STREAM

	// A header block that waits for CONTINUATION frames.
	Block       []byte
	BlockStream uint32
	BlockEnd    bool
	BlockBad    bool // its stream depends on itself
}

// receive makes one read, and acts on every complete record.
func (t *Tunnel) receive() error {
	w := t.w
	kept := copy(w.in, t.unread)
	n, err := t.sock.readInto(w, w.in[kept:])
	if n == 0 || t.ending {
		return err
	}
	w.effort.spend(t, n)
	t.heard, t.pinged, t.silent = w.Now(), false, false
	buf := w.in[:kept+n]
	for size := -1; size != 0 && err == nil && !t.closed; buf = buf[size:] {
		var data []byte
		data, size, err = t.tls.Open(buf)
		if err == nil {
			err = t.parse(data)
		}
	}
	w.deliver()
	if err != nil {
		return err
	}
	if len(buf) == 0 && len(t.streams) == 0 {
		t.unread = nil
	} else {
		t.unread = append(t.unread[:0], buf...)
	}
	t.creditTunnel()
	return nil
}

func (t *Tunnel) parse(p []byte) (err error) {
	in := &t.Input
	for len(p) > 0 && err == nil && !t.closed {
		switch {
		case in.Preface > 0:
			want := http2.ClientPreface[len(http2.ClientPreface)-in.Preface:]
			n := min(len(want), len(p))
			if string(p[:n]) != want[:n] {
				return violation("the peer does not speak HTTP/2")
			}
			in.Preface, p = in.Preface-n, p[n:]
		case in.Left > 0:
			p, err = t.payload(p)
		default:
			p, err = t.nextFrame(p)
		}
	}
	return err
}

// gather returns the first size bytes of the current frame, and p as it is
// after them, or nil if more must come. They are copied only if they span records.
func (in *Input) gather(p []byte, size int) (frame, rest []byte) {
	if len(in.Frame) == 0 && len(p) >= size {
		return p[:size], p[size:]
	}
	n := min(max(size-len(in.Frame), 0), len(p))
	in.Frame = append(in.Frame, p[:n]...)
	if len(in.Frame) < size {
		return nil, nil
	}
	return in.Frame[:size], p[n:]
}

func (t *Tunnel) nextFrame(p []byte) ([]byte, error) {
	in := &t.Input
	raw, rest := in.gather(p, frameHeaderSize)
	if raw == nil {
		return nil, nil
	}
	h := http2.FrameHeader{
		Length: binary.BigEndian.Uint32(raw) >> 8, Type: http2.FrameType(raw[3]), Flags: http2.Flags(raw[4]),
		StreamID: binary.BigEndian.Uint32(raw[5:]) & maxStreamID,
	}
	if err := t.checkHeader(h); err != nil {
		return nil, err
	}
	switch {
	case h.Type == http2.FrameData:
		in.Frame = in.Frame[:0]
		return rest, t.beginData(h)
	case h.Type > http2.FrameContinuation: // extensions are skipped
		in.Frame, in.Stream, in.Left = in.Frame[:0], 0, int(h.Length)
		return rest, t.charge()
	}
	if len(in.Frame) > 0 {
		p = rest
	}
	raw, rest = in.gather(p, frameHeaderSize+int(h.Length))
	if raw == nil {
		return nil, nil
	}
	in.Frame = in.Frame[:0]
	return rest, t.onFrame(h, raw)
}

func (t *Tunnel) checkHeader(h http2.FrameHeader) error {
	in := &t.Input
	switch {
	case !t.SettingsSeen && h.Type != http2.FrameSettings:
		return violation("the first frame is not SETTINGS")
	case int(h.Length) > t.MaxFrameSize:
		return &protocolError{http2.ErrCodeFrameSize, fmt.Sprintf("frame of %d bytes", h.Length)}
	case (h.Type == http2.FrameContinuation) != (in.BlockStream != 0), in.BlockStream != 0 && h.StreamID != in.BlockStream:
		return violation("header block is out of order")
	case h.Type != http2.FrameData && h.Type <= http2.FrameContinuation && len(in.Block)+int(h.Length) > t.config.MaxHeaderBytes:
		t.config.Account.reached(LimitHeaderSize)
		return &protocolError{http2.ErrCodeEnhanceYourCalm, fmt.Sprintf("%s is longer than %d bytes", h.Type, t.config.MaxHeaderBytes)}
	}
	return nil
}

func (t *Tunnel) beginData(h http2.FrameHeader) error {
	in, size := &t.Input, int32(h.Length)
	in.Stream, in.Left, in.Padding = 0, int(size), 0
	in.PadLength, in.End = h.Flags.Has(http2.FlagDataPadded), h.Flags.Has(http2.FlagDataEndStream)
	s, err := t.stream(h.StreamID)
	switch {
	case err != nil:
		return err
	case size > t.RecvWindow:
		return &protocolError{http2.ErrCodeFlowControl, "DATA exceeds the connection window"}
	case size == 0 && in.PadLength:
		return violation("padded DATA has no length")
	}
	t.RecvWindow -= size
	if size == 0 && (!in.End || s == nil && !t.wasReset(h.StreamID)) {
		if err := t.charge(); err != nil {
			return err
		}
	}
	switch {
	case s == nil:
		if !t.wasReset(h.StreamID) {
			t.sendReset(h.StreamID, http2.ErrCodeStreamClosed)
		}
		return nil
	case s.sock.FinQueued:
		return t.streamFault(s.ID, http2.ErrCodeStreamClosed)
	case t.client && s.Phase == phaseAsked:
		return t.streamFault(s.ID, http2.ErrCodeProtocol)
	case size > s.RecvWindow:
		return t.streamFault(s.ID, http2.ErrCodeFlowControl)
	}
	in.Stream = s.ID
	if size == 0 {
		t.endData()
	}
	return nil
}

// payload consumes what p holds of the current DATA frame.
func (t *Tunnel) payload(p []byte) ([]byte, error) {
	in, w := &t.Input, t.w
	n, isData := min(len(p), in.Left), false
	switch {
	case in.PadLength:
		n, in.PadLength, in.Padding = 1, false, int(p[0])
		if in.Padding >= in.Left {
			return nil, violation("padding is longer than its frame")
		}
		if in.Padding == in.Left-1 {
			if err := t.charge(); err != nil {
				return nil, err
			}
		}
	case in.Left > in.Padding:
		n, isData = min(n, in.Left-in.Padding), true
	}
	s := w.inbound.stream
	if s == nil || s.ID != in.Stream || len(w.inbound.pieces) == maxPieces {
		w.deliver()
		s = t.streams[in.Stream]
		w.inbound.stream = s
	}
	if s != nil {
		// Charged by the piece: credit counts whatever is neither in the
		// window nor in the queue as consumed.
		s.RecvWindow -= int32(n)
		if isData {
			w.inbound.pieces = append(w.inbound.pieces, p[:n])
			t.allowance++
		}
	}
	in.Left -= n
	if in.Left == 0 {
		t.endData()
	}
	return p[n:], nil
}

func (t *Tunnel) endData() {
	in := &t.Input
	if in.End {
		t.w.deliver()
		if s := t.streams[in.Stream]; s != nil {
			s.peerEnded()
		}
	}
	in.Stream, in.Padding, in.End = 0, 0, false
}

// deliver hands the gathered payloads to their stream. It comes before
// anything else that could touch the stream.
func (w *Worker) deliver() {
	s, pieces := w.inbound.stream, w.inbound.pieces
	w.inbound.stream, w.inbound.pieces = nil, pieces[:0]
	if s != nil && s.Phase != phaseClosed {
		s.deliver(pieces)
	}
}
