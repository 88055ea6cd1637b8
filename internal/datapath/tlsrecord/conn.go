package tlsrecord

import (
	"bytes"
	"fmt"
)

// Sizes of a record and its parts.
const (
	HeaderSize   = 5
	MaxPlaintext = 1 << 14
	TrailerSize  = 1 + 16 // the content type and the authentication tag
	// MaxSealed is the largest record that Seal makes.
	MaxSealed = HeaderSize + MaxPlaintext + TrailerSize
	// MaxRecord is the largest record that a peer may send.
	MaxRecord = HeaderSize + MaxPlaintext + 256
)

const (
	typeAlert     = 21
	typeHandshake = 22
	typeData      = 23

	messageTicket    = 4
	messageKeyUpdate = 24
)

// State is everything that a Conn knows. It holds keys: never log or store it.
type State struct {
	Suite      uint16
	Client     bool
	Read       Keys
	Write      Keys
	Message    []byte // the start of a handshake message that spans records
	UpdateOwed bool   // the peer asked for a KeyUpdate
}

// Conn seals and opens the records of one connection.
type Conn struct {
	suiteID     uint16
	suite       suite
	client      bool
	read, write direction
	message     []byte
	updateOwed  bool
	idleRecords int
}

// Resume builds the Conn that s describes. A second live Conn from the same
// State would repeat nonces, so whoever gave s must have stopped using it.
func Resume(s State) (*Conn, error) {
	suite, err := suiteByID(s.Suite)
	if err != nil {
		return nil, err
	}
	c := &Conn{suiteID: s.Suite, suite: suite, client: s.Client, message: bytes.Clone(s.Message), updateOwed: s.UpdateOwed}
	if err := c.read.install(suite, s.Read); err != nil {
		return nil, fmt.Errorf("read keys: %w", err)
	}
	if err := c.write.install(suite, s.Write); err != nil {
		return nil, fmt.Errorf("write keys: %w", err)
	}
	return c, nil
}

// Export returns the connection's state and makes c unusable, so that no
// sequence number can be used both here and by whoever resumes it.
func (c *Conn) Export() State {
	s := State{
		Suite: c.suiteID, Client: c.client, Read: c.read.Keys, Write: c.write.Keys,
		Message: c.message, UpdateOwed: c.updateOwed,
	}
	*c = Conn{}
	return s
}

// Client reports whether this end opened the connection.
func (c *Conn) Client() bool { return c.client }
