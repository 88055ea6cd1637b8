package nft

import (
	"encoding/binary"

	"github.com/google/nftables/expr"
	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"
)

// The expressions that google/nftables cannot write. Each embeds its nearest kin, to be an expr.Any.

// OriginalZone sets the conntrack zone of a connection's original direction alone, from a register.
type OriginalZone struct{ *expr.Ct }

// ShiftRight shifts a 32-bit register.
type ShiftRight struct {
	*expr.Bitwise
	Bits uint32
}

// From linux/netfilter/nf_tables.h.
const bitwiseOp, bitwiseData, rightShift = 6, 7, 2

func marshal(family uint8, x expr.Any) ([]byte, error) {
	switch x := x.(type) {
	case OriginalZone:
		return encode("ct", func(e *netlink.AttributeEncoder) {
			e.Uint32(unix.NFTA_CT_KEY, unix.NFT_CT_ZONE)
			e.Uint32(unix.NFTA_CT_SREG, x.Register)
			e.Uint8(unix.NFTA_CT_DIRECTION, 0)
		})
	case *expr.Objref: // which leaves out the end of the name that the kernel lists
		return encode("objref", func(e *netlink.AttributeEncoder) {
			e.Uint32(unix.NFTA_OBJREF_IMM_TYPE, uint32(x.Type))
			e.String(unix.NFTA_OBJREF_IMM_NAME, x.Name)
		})
	case ShiftRight:
		return encode("bitwise", func(e *netlink.AttributeEncoder) {
			e.Uint32(unix.NFTA_BITWISE_SREG, x.SourceRegister)
			e.Uint32(unix.NFTA_BITWISE_DREG, x.DestRegister)
			e.Uint32(unix.NFTA_BITWISE_LEN, 4)
			e.Uint32(bitwiseOp, rightShift)
			e.Nested(bitwiseData, func(e *netlink.AttributeEncoder) error {
				e.Bytes(unix.NFTA_DATA_VALUE, binary.NativeEndian.AppendUint32(nil, x.Bits))
				return nil
			})
		})
	}
	return expr.Marshal(family, x)
}

func encode(name string, fill func(*netlink.AttributeEncoder)) ([]byte, error) {
	e := netlink.NewAttributeEncoder()
	e.ByteOrder = binary.BigEndian
	e.String(unix.NFTA_EXPR_NAME, name)
	e.Nested(unix.NFTA_EXPR_DATA, func(e *netlink.AttributeEncoder) error {
		fill(e)
		return nil
	})
	return e.Encode()
}
