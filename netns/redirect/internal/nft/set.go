package nft

import (
	"errors"
	"net/netip"

	"github.com/google/nftables"
	"github.com/google/nftables/userdata"
	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"
)

// MaxComment is the longest comment that the nft program shows.
const MaxComment = 128

// Set describes a set of addresses of one family.
type Set struct {
	Name string
	IPv6 bool
}

func (b *Batch) addSet(id TableID, set Set, serial uint32) {
	key := nftables.TypeIPAddr
	if set.IPv6 {
		key = nftables.TypeIP6Addr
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
	err := c.dump(unix.NFT_MSG_GETSETELEM, id.Family, func(e *netlink.AttributeEncoder) {
		e.String(unix.NFTA_SET_ELEM_LIST_TABLE, id.Name)
		e.String(unix.NFTA_SET_ELEM_LIST_SET, set)
	}, func(_ uint8, a attrs) { parseElements(a, into) })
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
	b.element(unix.NFT_MSG_NEWSETELEM, id, set, addr, userdata.AppendString(nil, userdata.TypeComment, comment))
}

// DeleteElement deletes an address that is in the set.
func (b *Batch) DeleteElement(id TableID, set string, addr netip.Addr) {
	b.element(unix.NFT_MSG_DELSETELEM, id, set, addr, nil)
}

func (b *Batch) element(kind int, id TableID, set string, addr netip.Addr, note []byte) {
	b.add(kind, 0, id.Family, func(e *netlink.AttributeEncoder) {
		e.String(unix.NFTA_SET_ELEM_LIST_TABLE, id.Name)
		e.String(unix.NFTA_SET_ELEM_LIST_SET, set)
		e.Nested(unix.NFTA_SET_ELEM_LIST_ELEMENTS, func(e *netlink.AttributeEncoder) error {
			e.Nested(unix.NFTA_LIST_ELEM, func(e *netlink.AttributeEncoder) error {
				e.Nested(unix.NFTA_SET_ELEM_KEY, func(e *netlink.AttributeEncoder) error {
					e.Bytes(unix.NFTA_DATA_VALUE, addr.AsSlice())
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
