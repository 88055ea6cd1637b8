package tlsrecord

import (
	"crypto/tls"
	"encoding/binary"
	"slices"
)

// rekeyAfter is well below the 2^24.5 full records that one AES-GCM key may
// protect (RFC 8446, section 5.5), so a caller may seal a batch between two
// calls of AppendUpdate.
const rekeyAfter = 1 << 23

// UpdateSize is the most that AppendUpdate appends.
const UpdateSize = HeaderSize + 5 + TrailerSize

// Seal turns buf[start:] into a record of application data, in place, and
// returns buf with the trailer added. buf[start:] holds HeaderSize bytes of
// room and then at most MaxPlaintext bytes of data.
func (c *Conn) Seal(buf []byte, start int) []byte { return c.seal(buf, start, typeData) }

func (c *Conn) seal(buf []byte, start int, contentType byte) []byte {
	buf = append(slices.Grow(buf, TrailerSize), contentType)
	header, plain := buf[start:start+HeaderSize], buf[start+HeaderSize:]
	size := len(plain) + c.write.aead.Overhead()
	header[0], header[1], header[2] = typeData, 3, 3
	binary.BigEndian.PutUint16(header[3:], uint16(size))
	c.write.aead.Seal(plain[:0], c.write.next(), plain, header)
	return buf[:start+HeaderSize+size]
}

func (c *Conn) appendRecord(buf []byte, contentType byte, content ...byte) []byte {
	start := len(buf)
	buf = append(buf, make([]byte, HeaderSize)...)
	return c.seal(append(buf, content...), start, contentType)
}

// AppendUpdate appends a KeyUpdate and changes the write keys, if the peer
// asked for that or the keys are worn. Call it before each batch of records.
func (c *Conn) AppendUpdate(buf []byte) ([]byte, error) {
	if !c.updateOwed && c.write.Seq < rekeyAfter {
		return buf, nil
	}
	c.updateOwed = false
	buf = c.appendRecord(buf, typeHandshake, messageKeyUpdate, 0, 0, 1, 0)
	return buf, c.write.update(c.suite)
}

// AppendAlert appends an alert. Nothing may be sealed after it.
func (c *Conn) AppendAlert(buf []byte, alert tls.AlertError) []byte {
	const warning, fatal = 1, 2
	level := byte(fatal)
	if alert == CloseNotify {
		level = warning
	}
	return c.appendRecord(buf, typeAlert, level, byte(alert))
}
