package handover

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net"
	"slices"

	"github.com/ambientd/ambientd/internal/sys/rawfd"
)

// A message is a header (kind, descriptor count and payload size), then one
// byte for each batch of descriptors, which carries them, then the payload.
// This framing, hello and welcome are the same in every version.
type kind byte

const (
	kindHello kind = iota + 1
	kindWelcome
	kindBegin
	kindOffer
	kindAccept
	kindDecline
	kindCommit
	kindDone
)

const (
	headerSize = 1 + 4 + 4
	// batchFDs is the kernel's limit for one message (SCM_MAX_FD).
	batchFDs   = 253
	maxFDs     = 1 << 16
	maxPayload = 1 << 30
)

type message struct {
	kind    kind
	payload []byte
	fds     []int
}

func send(conn *net.UnixConn, m message) error {
	if len(m.fds) > maxFDs || len(m.payload) > maxPayload {
		return fmt.Errorf("a message of %d bytes and %d descriptors is too large", len(m.payload), len(m.fds))
	}
	header := binary.BigEndian.AppendUint32([]byte{byte(m.kind)}, uint32(len(m.fds)))
	if _, err := conn.Write(binary.BigEndian.AppendUint32(header, uint32(len(m.payload)))); err != nil {
		return err
	}
	for batch := range slices.Chunk(m.fds, batchFDs) {
		if err := rawfd.Send(conn, []byte{0}, batch...); err != nil {
			return err
		}
	}
	if len(m.payload) == 0 {
		return nil
	}
	_, err := conn.Write(m.payload)
	return err
}

// receive reads a message of one of the kinds given. The caller owns its descriptors.
// After rawfd.ErrLost the message has been read to its end, so the next can follow.
func receive(conn *net.UnixConn, want ...kind) (m message, err error) {
	defer func() {
		if err != nil {
			rawfd.CloseAll(m.fds)
			m.fds = nil
		}
	}()
	var header [headerSize]byte
	if _, err := io.ReadFull(conn, header[:]); err != nil {
		return m, err
	}
	m.kind = kind(header[0])
	count, size := binary.BigEndian.Uint32(header[1:]), binary.BigEndian.Uint32(header[5:])
	switch {
	case !slices.Contains(want, m.kind):
		return m, fmt.Errorf("unexpected message of kind %d", m.kind)
	case count > maxFDs, size > maxPayload, count > 0 && m.kind != kindOffer:
		return m, fmt.Errorf("a message of %d bytes and %d descriptors is too large", size, count)
	}
	lost := false
	for range (count + batchFDs - 1) / batchFDs {
		_, fds, err := rawfd.Receive(conn, make([]byte, 1), batchFDs)
		if errors.Is(err, rawfd.ErrLost) {
			lost = true
		} else if err != nil {
			return m, err
		}
		m.fds = append(m.fds, fds...)
	}
	m.payload, err = io.ReadAll(io.LimitReader(conn, int64(size)))
	switch {
	case err != nil:
		return m, err
	case len(m.payload) < int(size):
		return m, io.ErrUnexpectedEOF
	case lost:
		return m, rawfd.ErrLost
	case len(m.fds) != int(count):
		return m, fmt.Errorf("%d descriptors came with a message that announced %d", len(m.fds), count)
	}
	return m, nil
}

type hello struct {
	Versions []int `json:"versions"`
	Revision int   `json:"revision"`
}

type welcome struct {
	// Version is 0 if the predecessor writes none that the successor reads.
	Version int            `json:"version"`
	Pods    map[string]Pod `json:"pods"`
}

// Pod describes a pod that the predecessor listens in.
type Pod struct {
	// Certified says that the predecessor has the pod's certificate, so the
	// successor should not begin without one.
	Certified bool `json:"certified"`
}
