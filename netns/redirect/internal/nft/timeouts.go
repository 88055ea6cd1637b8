package nft

import (
	"maps"
	"slices"
	"time"

	"github.com/google/nftables/expr"
	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"
)

// Timeouts describes a policy that replaces some of conntrack's time-outs for a TCP connection.
type Timeouts struct {
	Name string
	// ByState has expr.CtStateTCP* for keys.
	ByState map[uint16]time.Duration
}

// Assign is the statement that gives a new connection the policy.
func (t Timeouts) Assign() expr.Any {
	return &expr.Objref{Type: unix.NFT_OBJECT_CT_TIMEOUT, Name: t.Name}
}

// addTimeouts leaves a policy of that name as it is.
func (b *Batch) addTimeouts(id TableID, t Timeouts) {
	b.add(unix.NFT_MSG_NEWOBJ, netlink.Create, id.Family, func(e *netlink.AttributeEncoder) {
		e.String(unix.NFTA_OBJ_TABLE, id.Name)
		e.String(unix.NFTA_OBJ_NAME, t.Name)
		e.Uint32(unix.NFTA_OBJ_TYPE, unix.NFT_OBJECT_CT_TIMEOUT)
		e.Nested(unix.NFTA_OBJ_DATA, func(e *netlink.AttributeEncoder) error {
			// The kernel applies it to both families, and the nft program needs one to be named.
			e.Uint16(expr.NFTA_CT_TIMEOUT_L3PROTO, unix.NFPROTO_IPV4)
			e.Uint8(expr.NFTA_CT_TIMEOUT_L4PROTO, unix.IPPROTO_TCP)
			e.Nested(expr.NFTA_CT_TIMEOUT_DATA, func(e *netlink.AttributeEncoder) error {
				for _, state := range slices.Sorted(maps.Keys(t.ByState)) {
					e.Uint32(state+1, uint32(t.ByState[state].Seconds()))
				}
				return nil
			})
			return nil
		})
	})
}
