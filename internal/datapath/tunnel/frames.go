package tunnel

import (
	"encoding/binary"
	"errors"
	"fmt"

	"golang.org/x/net/http2"
)

// stream returns the open stream with that id, nil for one that has closed,
// and an error for one that never was.
func (t *Tunnel) stream(id uint32) (*Stream, error) {
	if id%2 == 0 || id > t.LastStream {
		return nil, violation(fmt.Sprintf("frame for stream %d, which was never opened", id))
	}
	return t.streams[id], nil
}

func (t *Tunnel) wasReset(id uint32) bool { return t.Resets[id/2%uint32(len(t.Resets))] == id }

// streamFault resets one stream for a fault of the peer.
func (t *Tunnel) streamFault(id uint32, code http2.ErrCode) error {
	t.w.deliver()
	t.sendReset(id, code)
	if s := t.streams[id]; s != nil {
		s.close(fmt.Errorf("http2: the peer broke the protocol on this stream: %s", code))
	}
	return t.charge()
}

// onFrame acts on a whole frame other than DATA.
func (t *Tunnel) onFrame(h http2.FrameHeader, raw []byte) error {
	// Window updates belong to the steady data path, and the Framer allocates.
	if h.Type == http2.FrameWindowUpdate && h.Length == 4 {
		return t.onWindowUpdate(h.StreamID, binary.BigEndian.Uint32(raw[frameHeaderSize:])&maxWindow)
	}
	t.w.deliver()
	t.w.frame.Reset(raw)
	frame, err := t.w.framer.ReadFrame()
	if err != nil {
		code := http2.ErrCodeProtocol
		if known, ok := errors.AsType[http2.ConnectionError](err); ok {
			code = http2.ErrCode(known)
		}
		return &protocolError{code, "malformed " + h.Type.String()}
	}
	in := &t.Input
	switch f := frame.(type) {
	case *http2.HeadersFrame:
		in.BlockStream, in.BlockEnd, in.BlockBad = h.StreamID, f.StreamEnded(), f.HasPriority() && f.Priority.StreamDep == h.StreamID
		return t.onFragment(f.HeaderBlockFragment(), f.HeadersEnded())
	case *http2.ContinuationFrame:
		return t.onFragment(f.HeaderBlockFragment(), f.HeadersEnded())
	case *http2.RSTStreamFrame:
		return t.onReset(f)
	case *http2.SettingsFrame:
		return t.onSettings(f)
	case *http2.PingFrame:
		return t.onPing(f)
	case *http2.GoAwayFrame:
		return t.onGoAway(f)
	case *http2.PriorityFrame:
		if f.StreamDep == h.StreamID {
			return violation("stream depends on itself")
		}
		return t.charge()
	}
	return violation("unexpected " + h.Type.String())
}

func (t *Tunnel) onReset(f *http2.RSTStreamFrame) error {
	s, err := t.stream(f.StreamID)
	if s == nil {
		return err
	}
	abandoned := !t.client && s.Phase != phaseOpen
	if f.ErrCode == http2.ErrCodeRefusedStream && s.Phase == phaseAsked {
		s.lost(ErrRefused)
	} else {
		s.lost(&ResetError{f.ErrCode})
	}
	if abandoned {
		return t.charge()
	}
	return nil
}

func (t *Tunnel) onSettings(f *http2.SettingsFrame) error {
	if f.IsAck() {
		t.SettingsAcked, t.decoder = true, nil
		return t.charge()
	}
	if !t.SettingsSeen {
		t.SettingsSeen, t.PeerStreams = true, maxStreamID
	}
	err := f.ForeachSetting(func(s http2.Setting) error {
		if code, bad := errors.AsType[http2.ConnectionError](s.Valid()); bad {
			return &protocolError{http2.ErrCode(code), "bad setting " + s.String()}
		}
		switch s.ID {
		case http2.SettingMaxConcurrentStreams:
			t.PeerStreams = min(s.Val, maxStreamID)
		case http2.SettingInitialWindowSize:
			return t.setPeerWindow(int32(s.Val))
		}
		return nil
	})
	if err != nil {
		return err
	}
	_ = t.framer().WriteSettingsAck()
	return t.charge()
}

func (t *Tunnel) setPeerWindow(window int32) error {
	change := int64(window) - int64(t.PeerWindow)
	t.PeerWindow = window
	for _, s := range t.streams {
		if !widen(&s.SendWindow, change) {
			return &protocolError{http2.ErrCodeFlowControl, "stream window overflows"}
		}
		s.resume()
	}
	// One frame can repeat the setting thousands of times.
	return t.charge()
}

func (t *Tunnel) onPing(f *http2.PingFrame) error {
	switch {
	case !f.IsAck():
		t.sendPing(true, f.Data)
	case f.Data == drainPing && t.Draining && !t.GoneAway:
		t.goAway()
	}
	return t.charge()
}

func (t *Tunnel) onGoAway(f *http2.GoAwayFrame) error {
	if t.client {
		t.Draining, t.GoneAway = true, true
		for id, s := range t.streams {
			if id > f.LastStreamID {
				s.lost(ErrRefused)
			}
		}
	}
	if f.ErrCode != http2.ErrCodeNo {
		const most = 200
		reason := f.DebugData()
		return fmt.Errorf("http2: the peer went away with %s: %q", f.ErrCode, reason[:min(len(reason), most)])
	}
	return t.charge()
}
