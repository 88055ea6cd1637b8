package sandbox

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"syscall"

	"github.com/ambientd/ambientd/internal/sys/rawfd"
)

// Segment is a TCP segment as it was on the wire.
type Segment struct {
	From, To netip.AddrPort
	Payload  []byte
}

// Tap sees the packets on a target's eth0. The kernel queues them, up to the
// size of a socket's buffer, so it suits short exchanges and not bulk.
type Tap struct{ socket *os.File }

// Tap starts to record the packets on a target's eth0, in both directions.
func (s *Sandbox) Tap(ctx context.Context, target string) (*Tap, error) {
	fd, err := s.socket(ctx, request{Target: target, Tap: true})
	if err != nil {
		return nil, fmt.Errorf("tapping %s: %w", target, err)
	}
	return &Tap{os.NewFile(uintptr(fd), "tap on "+target)}, nil
}

// Segments returns the TCP segments that have passed since the last call. One
// whose data an application has received is sure to be among them.
func (t *Tap) Segments() (segments []Segment, err error) {
	packet := make([]byte, 1<<17)
	err = rawfd.Use(t.socket, func(fd int) error {
		for {
			n, err := syscall.Read(fd, packet)
			if errors.Is(err, syscall.EAGAIN) {
				return nil
			} else if err != nil {
				return err
			}
			if segment, ok := parseSegment(packet[:n]); ok {
				segments = append(segments, segment)
			}
		}
	})
	return segments, err
}

// Close ends the recording.
func (t *Tap) Close() error { return t.socket.Close() }

// parseSegment reads an IP packet that holds TCP directly.
func parseSegment(packet []byte) (Segment, bool) {
	var from, to netip.Addr
	var tcp []byte
	switch {
	case len(packet) < 40:
		return Segment{}, false
	case packet[0]>>4 == 4 && packet[9] == syscall.IPPROTO_TCP:
		from, to = netip.AddrFrom4([4]byte(packet[12:])), netip.AddrFrom4([4]byte(packet[16:]))
		tcp = packet[min(len(packet), 4*int(packet[0]&15)):]
	case packet[0]>>4 == 6 && packet[6] == syscall.IPPROTO_TCP:
		from, to = netip.AddrFrom16([16]byte(packet[8:])), netip.AddrFrom16([16]byte(packet[24:]))
		tcp = packet[40:]
	}
	if len(tcp) < 20 {
		return Segment{}, false
	}
	return Segment{
		From:    netip.AddrPortFrom(from, binary.BigEndian.Uint16(tcp)),
		To:      netip.AddrPortFrom(to, binary.BigEndian.Uint16(tcp[2:])),
		Payload: bytes.Clone(tcp[min(len(tcp), 4*int(tcp[12]>>4)):]),
	}, true
}
