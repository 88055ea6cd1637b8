package nft

import (
	"encoding/binary"
	"errors"
	"net/netip"

	"github.com/google/nftables"
	"github.com/google/nftables/userdata"
	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"
)

// MaxComment is the longest comment that the nft program shows.
const MaxComment = 128

// Set describes a set of addresses of one family, or of such addresses with a port.
type Set struct {
	Name        string
	IPv6, Ports bool
}

func (b *Batch) addSet(id TableID, set Set, serial uint32) {
	key := nftables.TypeIPAddr
	if set.IPv6 {
		key = nftables.TypeIP6Addr
	}
	if set.Ports {
		key = nftables.MustConcatSetType(key, nftables.TypeInetService)
	}
	b.add(unix.NFT_MSG_NEWSET, netlink.Create, id.Family, func(e *netlink.AttributeEncoder) {
		e.String(unix.NFTA_SET_TABLE, id.Name)
		e.String(unix.NFTA_SET_NAME, set.Name)
		e.Uint32(unix.NFTA_SET_KEY_TYPE, key.GetNFTMagic())
		e.Uint32(unix.NFTA_SET_KEY_LEN, key.Bytes)
		e.Uint32(unix.NFTA_SET_ID, serial)
	})
}

// Elements adds a set's addresses, with their comments, to into. A missing set has none.
func (c *Conn) Elements(id TableID, set string, into map[netip.Addr]string) error {
	return c.dumpSet(id, set, func(a attrs) { parseElements(a, into) })
}

// Ports adds the members of a set with ports to into. A missing set has none.
func (c *Conn) Ports(id TableID, set string, into map[netip.AddrPort]bool) error {
	return c.dumpSet(id, set, func(a attrs) {
		for _, element := range a.get(unix.NFTA_SET_ELEM_LIST_ELEMENTS).all {
			key := element.get(unix.NFTA_SET_ELEM_KEY, unix.NFTA_DATA_VALUE)
			portAt := max(len(key)-paddedPort, 0)
			if addr, ok := netip.AddrFromSlice(key[:portAt]); ok {
				into[netip.AddrPortFrom(addr, binary.BigEndian.Uint16(key[portAt:]))] = true
			}
		}
	})
}

func (c *Conn) dumpSet(id TableID, set string, read func(attrs)) error {
	err := c.dump(unix.NFT_MSG_GETSETELEM, id.Family, func(e *netlink.AttributeEncoder) {
		e.String(unix.NFTA_SET_ELEM_LIST_TABLE, id.Name)
		e.String(unix.NFTA_SET_ELEM_LIST_SET, set)
	}, func(_ uint8, a attrs) { read(a) })
	if errors.Is(err, unix.ENOENT) {
		return nil
	}
	return err
}

func parseElements(a attrs, into map[netip.Addr]string) {
	for _, element := range a.get(unix.NFTA_SET_ELEM_LIST_ELEMENTS).all {
		addr, ok := netip.AddrFromSlice(element.get(unix.NFTA_SET_ELEM_KEY, unix.NFTA_DATA_VALUE))
		if !ok {
			continue
		}
		into[addr] = ""
		if data := element.get(unix.NFTA_SET_ELEM_USERDATA); len(data) > 2 && data[0] == byte(userdata.TypeComment) {
			into[addr] = data[2:min(2+int(data[1]), len(data))].text()
		}
	}
}

// AddElement adds an address with a comment. It does not change the comment of one that is there.
func (b *Batch) AddElement(id TableID, set string, addr netip.Addr, comment string) {
	b.element(unix.NFT_MSG_NEWSETELEM, id, set, addr.AsSlice(), userdata.AppendString(nil, userdata.TypeComment, comment))
}

// DeleteElement deletes an address that is in the set.
func (b *Batch) DeleteElement(id TableID, set string, addr netip.Addr) {
	b.element(unix.NFT_MSG_DELSETELEM, id, set, addr.AsSlice(), nil)
}

// AddPort adds a member to a set with ports.
func (b *Batch) AddPort(id TableID, set string, member netip.AddrPort) {
	b.element(unix.NFT_MSG_NEWSETELEM, id, set, portKey(member), nil)
}

// DeletePort deletes a member that is in a set with ports.
func (b *Batch) DeletePort(id TableID, set string, member netip.AddrPort) {
	b.element(unix.NFT_MSG_DELSETELEM, id, set, portKey(member), nil)
}

// paddedPort is the size of a port in a key, in which each part fills whole registers.
const paddedPort = 4

func portKey(member netip.AddrPort) []byte {
	return append(binary.BigEndian.AppendUint16(member.Addr().AsSlice(), member.Port()), 0, 0)
}

func (b *Batch) element(kind int, id TableID, set string, key, note []byte) {
	b.add(kind, 0, id.Family, func(e *netlink.AttributeEncoder) {
		e.String(unix.NFTA_SET_ELEM_LIST_TABLE, id.Name)
		e.String(unix.NFTA_SET_ELEM_LIST_SET, set)
		e.Nested(unix.NFTA_SET_ELEM_LIST_ELEMENTS, func(e *netlink.AttributeEncoder) error {
			e.Nested(unix.NFTA_LIST_ELEM, func(e *netlink.AttributeEncoder) error {
				e.Nested(unix.NFTA_SET_ELEM_KEY, func(e *netlink.AttributeEncoder) error {
					e.Bytes(unix.NFTA_DATA_VALUE, key)
					return nil
				})
				if note != nil {
					e.Bytes(unix.NFTA_SET_ELEM_USERDATA, note)
				}
				return nil
			})
			return nil
		})
	})
}
