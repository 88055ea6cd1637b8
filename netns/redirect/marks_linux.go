package redirect

import (
	"github.com/google/nftables/expr"

	"github.com/ambientd/ambientd/internal/sys/wellknown"
	"github.com/ambientd/ambientd/netns/redirect/internal/nft"
)

// The words of nftables rules that read and write marks.

var (
	loadMark           = &expr.Meta{Key: expr.MetaKeyMARK, Register: 1}
	storeMark          = &expr.Meta{Key: expr.MetaKeyMARK, Register: 1, SourceRegister: true}
	loadConnectionMark = &expr.Ct{Key: expr.CtKeyMARK, Register: 1}
)

func proxyMark(op expr.CmpOp) nft.Rule {
	return nft.Rule{loadMark, masked(native32(MarkMask)), compare(op, native32(ProxyMark))}
}

func proxySocket() nft.Rule {
	return nft.Rule{&expr.Socket{Key: expr.SocketKeyMark, Register: 1}, masked(native32(MarkMask)), compare(expr.CmpOpEq, native32(ProxyMark))}
}

func hasMarkBit(bit uint32) nft.Rule {
	return nft.Rule{loadMark, masked(native32(bit)), compare(expr.CmpOpEq, native32(bit))}
}

func clearMarkBit(bit uint32) nft.Rule { return nft.Rule{loadMark, masked(native32(^bit)), storeMark} }

// rememberReturn notes that the proxy's end of a connection may have an address that is not the pod's.
func rememberReturn() nft.Rule {
	return nft.Rule{
		loadConnectionMark, rewritten(native32(^uint32(MarkMask)), native32(ReturnMark)),
		&expr.Ct{Key: expr.CtKeyMARK, Register: 1, SourceRegister: true},
	}
}

// markIfReturning gives ReturnMark to a packet of such a connection.
func markIfReturning() nft.Rule {
	return nft.Rule{loadConnectionMark, masked(native32(MarkMask)), compare(expr.CmpOpEq, native32(ReturnMark)), loadConnectionMark, storeMark}
}

// unpackCarriedMark replaces the proxy's mark with the application's, which it carries.
func unpackCarriedMark() nft.Rule {
	return nft.Rule{
		loadMark, masked(native32(wellknown.CarryBit | MarkMask)), compare(expr.CmpOpEq, native32(wellknown.CarryBit|ProxyMark)),
		loadMark, masked(native32(^uint32(wellknown.CarryBit))), nft.ShiftRight{Bitwise: &expr.Bitwise{SourceRegister: 1, DestRegister: 1}, Bits: wellknown.CarryShift}, storeMark,
	}
}
