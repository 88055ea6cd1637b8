// Package nft makes an nftables table equal to a description of it, and reads other programs' tables.
//
// Expressions come from google/nftables. Its Conn is not used: it has the kernel echo and acknowledge every rule, which
// overflows the socket on a long batch, and its decoder drops or refuses expressions that it does not know.
package nft

import (
	"encoding/binary"
	"errors"
	"fmt"
	"strings"

	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"

	"github.com/ambientd/ambientd/netns"
)

// Conn is a netfilter socket in one namespace. After an error it may hold stale replies, and must be closed.
type Conn struct {
	nl *netlink.Conn
}

// Dial opens a socket in ns.
func Dial(ns *netns.NS) (*Conn, error) {
	var c Conn
	err := ns.Do(func() (err error) {
		c.nl, err = netlink.Dial(unix.NETLINK_NETFILTER, nil)
		return err
	})
	if err != nil {
		return nil, fmt.Errorf("open a netfilter socket: %w", err)
	}
	return &c, nil
}

// Close can block for an RCU grace period after a recent transaction. On older kernels that includes transactions in
// other namespaces.
func (c *Conn) Close() error { return c.nl.Close() }

// Batch is a transaction in the making.
type Batch struct {
	messages []netlink.Message
	err      error
}

// Empty reports whether the batch changes nothing.
func (b *Batch) Empty() bool { return len(b.messages) == 0 && b.err == nil }

func (b *Batch) add(kind int, flags netlink.HeaderFlags, family uint8, fill func(*netlink.AttributeEncoder)) {
	m, err := message(kind, flags, family, fill)
	b.messages, b.err = append(b.messages, m), errors.Join(b.err, err)
}

// Commit applies all of the batch or none of it.
func (c *Conn) Commit(b *Batch) error {
	if len(b.messages) == 0 || b.err != nil {
		return b.err
	}
	edge := func(kind netlink.HeaderType) netlink.Message {
		return netlink.Message{
			Header: netlink.Header{Type: kind, Flags: netlink.Request},
			Data:   []byte{unix.AF_UNSPEC, unix.NFNETLINK_V0, 0, unix.NFNL_SUBSYS_NFTABLES},
		}
	}
	// Errors are reported unasked and come first, so one acknowledgement at the end tells all.
	all := append([]netlink.Message{edge(unix.NFNL_MSG_BATCH_BEGIN)}, b.messages...)
	all[len(all)-1].Header.Flags |= netlink.Acknowledge
	all = append(all, edge(unix.NFNL_MSG_BATCH_END))

	_, err := c.nl.SendMessages(all)
	if errors.Is(err, unix.EMSGSIZE) && c.nl.SetWriteBuffer(4<<20) == nil {
		_, err = c.nl.SendMessages(all)
	}
	if err == nil {
		_, err = c.nl.Receive()
	}
	if err != nil {
		return fmt.Errorf("nftables transaction: %w", err)
	}
	return nil
}

func message(kind int, flags netlink.HeaderFlags, family uint8, fill func(*netlink.AttributeEncoder)) (netlink.Message, error) {
	e := netlink.NewAttributeEncoder()
	e.ByteOrder = binary.BigEndian
	if fill != nil {
		fill(e)
	}
	data, err := e.Encode()
	return netlink.Message{
		Header: netlink.Header{Type: netlink.HeaderType(unix.NFNL_SUBSYS_NFTABLES<<8 | kind), Flags: netlink.Request | flags},
		Data:   append([]byte{family, unix.NFNETLINK_V0, 0, 0}, data...),
	}, err
}

// dump calls each with the family and attributes of every object that the kernel lists.
func (c *Conn) dump(kind int, family uint8, filter func(*netlink.AttributeEncoder), each func(uint8, attrs)) error {
	return c.get(kind, netlink.Dump, family, filter, each)
}

func (c *Conn) get(kind int, flags netlink.HeaderFlags, family uint8, filter func(*netlink.AttributeEncoder), each func(uint8, attrs)) error {
	request, err := message(kind, flags, family, filter)
	if err != nil {
		return err
	}
	replies, err := c.nl.Execute(request)
	if err != nil {
		return fmt.Errorf("read nftables: %w", err)
	}
	for _, reply := range replies {
		if len(reply.Data) >= 4 {
			each(reply.Data[0], reply.Data[4:])
		}
	}
	return nil
}

// attrs is a run of netlink attributes, read in place: a sweep reads every rule of every pod.
type attrs []byte

// all yields each attribute's type, flags included, and value. It stops at a malformed one.
func (a attrs) all(yield func(uint16, attrs) bool) {
	for len(a) >= unix.NLA_HDRLEN {
		n := int(binary.NativeEndian.Uint16(a))
		if n < unix.NLA_HDRLEN || n > len(a) || !yield(binary.NativeEndian.Uint16(a[2:]), a[unix.NLA_HDRLEN:n]) {
			return
		}
		a = a[min((n+3)&^3, len(a)):]
	}
}

// get follows a path of nested attributes, and returns nil if there is none.
func (a attrs) get(path ...uint16) attrs {
	if len(path) == 0 {
		return a
	}
	for kind, value := range a.all {
		if kind&^unix.NLA_F_NESTED == path[0] {
			return value.get(path[1:]...)
		}
	}
	return nil
}

func (a attrs) text(path ...uint16) string {
	return strings.TrimSuffix(string(a.get(path...)), "\x00")
}

func (a attrs) number(path ...uint16) (n uint64) {
	for _, b := range a.get(path...) {
		n = n<<8 | uint64(b)
	}
	return n
}
