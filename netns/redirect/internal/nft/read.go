package nft

import (
	"bytes"
	"slices"

	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"

	"github.com/ambientd/ambientd/internal/sys/rawfd"
)

// TableID names a table. Family is one of unix.NFPROTO_*.
type TableID struct {
	Family uint8
	Name   string
}

// Hook says where a base chain runs. It is zero for a regular chain.
type Hook struct {
	Type     string // "filter", "nat" or "route"
	Point    uint32 // one of unix.NF_INET_*
	Priority int32
}

// ChainInfo is a chain that the kernel holds.
type ChainInfo struct {
	Table TableID
	Name  string
	Hook  Hook
	Drops bool // its policy is drop
}

// RuleInfo is a rule that the kernel holds.
type RuleInfo struct {
	Table  TableID
	Chain  string
	Handle uint64
	exprs  []attrs
}

const policyDrop, policyAccept = 0, 1

// Chains lists the chains of one family, or of all with unix.NFPROTO_UNSPEC.
func (c *Conn) Chains(family uint8) ([]ChainInfo, error) {
	var chains []ChainInfo
	err := c.dump(unix.NFT_MSG_GETCHAIN, family, nil, func(family uint8, a attrs) {
		chain := ChainInfo{Table: TableID{family, a.text(unix.NFTA_CHAIN_TABLE)}, Name: a.text(unix.NFTA_CHAIN_NAME)}
		if hook := a.get(unix.NFTA_CHAIN_HOOK); hook != nil {
			chain.Hook = Hook{
				Type:     a.text(unix.NFTA_CHAIN_TYPE),
				Point:    uint32(hook.number(unix.NFTA_HOOK_HOOKNUM)),
				Priority: int32(hook.number(unix.NFTA_HOOK_PRIORITY)),
			}
			chain.Drops = a.number(unix.NFTA_CHAIN_POLICY) == policyDrop
		}
		chains = append(chains, chain)
	})
	return chains, err
}

// Rules lists the rules of a chain in order, or of the whole table if chain is empty.
func (c *Conn) Rules(table TableID, chain string) ([]RuleInfo, error) {
	var rules []RuleInfo
	err := c.dump(unix.NFT_MSG_GETRULE, table.Family, func(e *netlink.AttributeEncoder) {
		e.String(unix.NFTA_RULE_TABLE, table.Name)
		if chain != "" {
			e.String(unix.NFTA_RULE_CHAIN, chain)
		}
	}, func(_ uint8, a attrs) { rules = append(rules, parseRule(table, a)) })
	return rules, err
}

func parseRule(table TableID, a attrs) RuleInfo {
	rule := RuleInfo{Table: table, Chain: a.text(unix.NFTA_RULE_CHAIN), Handle: a.number(unix.NFTA_RULE_HANDLE)}
	for _, e := range a.get(unix.NFTA_RULE_EXPRESSIONS).all {
		rule.exprs = append(rule.exprs, e)
	}
	return rule
}

// Target returns the chain that the rule jumps or goes to, or "".
func (r RuleInfo) Target() string {
	for _, e := range r.exprs {
		if e.text(unix.NFTA_EXPR_NAME) == "immediate" {
			if chain := e.text(unix.NFTA_EXPR_DATA, unix.NFTA_IMMEDIATE_DATA, unix.NFTA_DATA_VERDICT, unix.NFTA_VERDICT_CHAIN); chain != "" {
				return chain
			}
		}
	}
	return ""
}

// Is reports whether the rule does what want does. Counters are ignored.
func (r RuleInfo) Is(want Rule) bool {
	for _, got := range r.exprs {
		if string(got.get(unix.NFTA_EXPR_NAME)) == "counter\x00" {
			continue
		}
		if len(want) == 0 {
			return false
		}
		encoded, err := marshal(r.Table.Family, want[0])
		if err != nil || !covers(got, encoded) {
			return false
		}
		want = want[1:]
	}
	return len(want) == 0
}

// covers reports whether got has every attribute of want. The kernel adds defaults, and leaves out some zeros.
func covers(got, want attrs) bool {
	for kind, value := range want.all {
		have := got.get(kind &^ unix.NLA_F_NESTED)
		switch {
		case kind&unix.NLA_F_NESTED != 0:
			if !covers(have, value) {
				return false
			}
		case have == nil:
			if slices.ContainsFunc(value, func(b byte) bool { return b != 0 }) {
				return false
			}
		case !bytes.Equal(have, value):
			return false
		}
	}
	return true
}

// tableFlags reports a table's flags, and whether it exists.
func (c *Conn) tableFlags(table TableID) (flags uint64, exists bool, err error) {
	err = c.dump(unix.NFT_MSG_GETTABLE, table.Family, nil, func(_ uint8, a attrs) {
		if a.text(unix.NFTA_TABLE_NAME) == table.Name {
			flags, exists = a.number(unix.NFTA_TABLE_FLAGS), true
		}
	})
	return flags, exists, err
}

// Version names one state of one namespace's ruleset, and is never reused while the machine runs.
type Version struct {
	// Namespace is the namespace's cookie. It is 0 on a kernel that has none, and then the Version means nothing.
	Namespace  uint64
	Generation uint64 // counts transactions
}

// Version returns the ruleset's present version.
func (c *Conn) Version() (Version, error) {
	var v Version
	err := rawfd.Use(c.nl, func(fd int) error {
		v.Namespace, _ = unix.GetsockoptUint64(fd, unix.SOL_SOCKET, unix.SO_NETNS_COOKIE)
		return nil
	})
	if err == nil {
		err = c.get(unix.NFT_MSG_GETGEN, 0, unix.NFPROTO_UNSPEC, nil, func(_ uint8, a attrs) { v.Generation = a.number(unix.NFTA_GEN_ID) })
	}
	return v, err
}
