package tlsrecord

import (
	"bytes"
	"crypto/tls"
	"encoding/binary"
	"fmt"
	"io"
)

// CloseNotify is the alert that ends a connection in good order.
const CloseNotify tls.AlertError = 0

const (
	alertUnexpectedMessage tls.AlertError = 10
	alertBadRecordMAC      tls.AlertError = 20
	alertRecordOverflow    tls.AlertError = 22
	alertIllegalParameter  tls.AlertError = 47
	alertDecodeError       tls.AlertError = 50
	alertInternalError     tls.AlertError = 80
	alertUserCanceled      tls.AlertError = 90
)

const (
	// maxMessage bounds a session ticket, the only long message after a handshake.
	maxMessage = 1 << 17
	// maxIdleRecords bounds a run of records that carry no data.
	maxIdleRecords = 64
)

// Fault is a peer's breach of the protocol. The caller sends Alert and closes.
type Fault struct {
	Alert  tls.AlertError
	Reason string
}

func (f *Fault) Error() string { return "tls: " + f.Reason }

// Open decrypts the record at the start of buf in place. It returns the
// application data in it, which may be none, and the record's size, which is 0
// if buf does not hold all of it yet.
//
// The error is io.EOF for close_notify, wraps a tls.AlertError for any other
// alert of the peer, and otherwise is a *Fault. All of them are final.
func (c *Conn) Open(buf []byte) (data []byte, size int, err error) {
	if len(buf) < HeaderSize {
		return nil, 0, nil
	}
	size = HeaderSize + int(binary.BigEndian.Uint16(buf[3:]))
	switch {
	case buf[0] != typeData:
		return nil, 0, &Fault{alertUnexpectedMessage, fmt.Sprintf("unprotected record of type %d", buf[0])}
	case size > MaxRecord:
		return nil, 0, &Fault{alertRecordOverflow, fmt.Sprintf("record of %d bytes is too long", size)}
	case len(buf) < size:
		return nil, 0, nil
	}
	body := buf[HeaderSize:size]
	plain, err := c.read.aead.Open(body[:0], c.read.next(), body, buf[:HeaderSize])
	if err != nil {
		return nil, 0, &Fault{alertBadRecordMAC, "record failed authentication"}
	}
	if len(plain) > MaxPlaintext+1 {
		return nil, 0, &Fault{alertRecordOverflow, "record holds too much plaintext"}
	}
	plain = bytes.TrimRight(plain, "\x00")
	if len(plain) == 0 {
		return nil, 0, &Fault{alertUnexpectedMessage, "record has no content type"}
	}
	data, err = c.content(plain[len(plain)-1], plain[:len(plain)-1])
	return data, size, err
}

func (c *Conn) content(contentType byte, content []byte) ([]byte, error) {
	if len(c.message) > 0 && contentType != typeHandshake {
		return nil, &Fault{alertUnexpectedMessage, "record interrupts a handshake message"}
	}
	if contentType == typeData && len(content) > 0 {
		c.idleRecords = 0
		return content, nil
	}
	c.idleRecords++
	if c.idleRecords > maxIdleRecords {
		return nil, &Fault{alertUnexpectedMessage, "too many records without data"}
	}
	switch contentType {
	case typeData:
		return nil, nil
	case typeAlert:
		return nil, alert(content)
	case typeHandshake:
		return nil, c.handshake(content)
	}
	return nil, &Fault{alertUnexpectedMessage, fmt.Sprintf("record of unknown type %d", contentType)}
}

func alert(content []byte) error {
	if len(content) != 2 {
		return &Fault{alertDecodeError, "malformed alert"}
	}
	switch alert := tls.AlertError(content[1]); alert {
	case CloseNotify:
		return io.EOF
	case alertUserCanceled: // close_notify follows
		return nil
	default:
		return fmt.Errorf("remote error: %w", alert)
	}
}

func (c *Conn) handshake(content []byte) error {
	if len(content) == 0 {
		return &Fault{alertUnexpectedMessage, "empty handshake record"}
	}
	c.message = append(c.message, content...)
	for len(c.message) >= 4 {
		kind, size := c.message[0], int(binary.BigEndian.Uint32(c.message)&0xffffff)
		switch {
		case kind != messageKeyUpdate && (kind != messageTicket || !c.client):
			return &Fault{alertUnexpectedMessage, fmt.Sprintf("handshake message of type %d after the handshake", kind)}
		case size > maxMessage:
			return &Fault{alertDecodeError, fmt.Sprintf("handshake message of %d bytes is too long", size)}
		case len(c.message) < 4+size:
			return nil
		}
		body := c.message[4 : 4+size]
		c.message = c.message[4+size:]
		if len(c.message) == 0 {
			c.message = nil
		}
		if kind == messageKeyUpdate {
			return c.keyUpdate(body)
		}
	}
	return nil
}

func (c *Conn) keyUpdate(body []byte) error {
	switch {
	case len(c.message) > 0:
		return &Fault{alertUnexpectedMessage, "KeyUpdate does not end its record"}
	case len(body) != 1:
		return &Fault{alertDecodeError, "malformed KeyUpdate"}
	case body[0] > 1:
		return &Fault{alertIllegalParameter, "malformed KeyUpdate"}
	}
	c.updateOwed = c.updateOwed || body[0] == 1
	if err := c.read.update(c.suite); err != nil {
		return &Fault{alertInternalError, err.Error()}
	}
	return nil
}
