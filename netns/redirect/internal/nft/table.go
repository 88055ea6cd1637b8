package nft

import (
	"fmt"
	"slices"

	"github.com/google/nftables/expr"
	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"
)

// Rule is a rule's expressions, in order.
type Rule []expr.Any

// Chain describes a chain. A base chain's policy is accept.
type Chain struct {
	Name  string
	Hook  Hook
	Rules []Rule
}

// Table describes a table, but for the elements of its sets.
type Table struct {
	ID       TableID
	Sets     []Set
	Timeouts []Timeouts
	Chains   []Chain
}

// Difference is how the kernel differs from a Table.
type Difference struct {
	// Reason is the first difference found, or "" if there is none.
	Reason string
	// Fresh is set if the repair makes the table anew, so that its sets start empty.
	Fresh bool
	// Missing is set if the table does not exist.
	Missing bool

	want   Table
	chains []ChainInfo
}

// maxRereads bounds Compare's work on a ruleset that never stands still.
const maxRereads = 8

// Compare reads the kernel's copy of want. chains is a recent result of Chains.
//
// Chains, tables and rules take a request each, and a transaction between two of them shows a state that never was,
// such as the chains of a deleted table without their rules. So a difference counts only once it has been read within
// one generation.
func (c *Conn) Compare(want Table, chains []ChainInfo) (Difference, error) {
	d, err := c.compare(want, chains)
	for range maxRereads {
		if err != nil || d.Reason == "" || d.Fresh {
			break
		}
		var steady bool
		d, steady, err = c.compareAfresh(want)
		if steady {
			break
		}
	}
	return d, err
}

// compareAfresh reads the chains too, and reports whether no transaction came between its reads.
func (c *Conn) compareAfresh(want Table) (d Difference, steady bool, err error) {
	before, err := c.Version()
	if err != nil {
		return d, false, err
	}
	chains, err := c.Chains(want.ID.Family)
	if err != nil {
		return d, false, err
	}
	if d, err = c.compare(want, chains); err != nil {
		return d, false, err
	}
	after, err := c.Version()
	return d, after == before, err
}

func (c *Conn) compare(want Table, chains []ChainInfo) (Difference, error) {
	d := Difference{want: want}
	for _, chain := range chains {
		if chain.Table == want.ID {
			d.chains = append(d.chains, chain)
		}
	}
	flags, exists, err := c.tableFlags(want.ID)
	switch {
	case err != nil:
		return d, err
	case !exists:
		d.Reason, d.Fresh, d.Missing = fmt.Sprintf("table %s is missing", want.ID.Name), true, true
		return d, nil
	case flags&unix.NFT_TABLE_F_DORMANT != 0:
		d.Reason, d.Fresh = fmt.Sprintf("table %s is dormant", want.ID.Name), true
		return d, nil
	}
	rules, err := c.Rules(want.ID, "")
	d.Reason = d.explain(rules)
	return d, err
}

func (d Difference) explain(rules []RuleInfo) string {
	for _, chain := range d.chains {
		if !d.wanted(chain) {
			return fmt.Sprintf("chain %q is unexpected or altered", chain.Name)
		}
	}
	for _, chain := range d.want.Chains {
		if !d.has(chain) {
			return fmt.Sprintf("chain %s is missing", chain.Name)
		}
		n := 0
		for _, rule := range rules {
			if rule.Chain != chain.Name {
				continue
			}
			if n < len(chain.Rules) && !rule.Is(chain.Rules[n]) {
				return fmt.Sprintf("rule %d of chain %s differs", n+1, chain.Name)
			}
			n++
		}
		if n != len(chain.Rules) {
			return fmt.Sprintf("chain %s has %d rules, not %d", chain.Name, n, len(chain.Rules))
		}
	}
	return ""
}

func (c Chain) is(info ChainInfo) bool {
	return c.Name == info.Name && c.Hook == info.Hook && !info.Drops
}

func (d Difference) has(chain Chain) bool { return slices.ContainsFunc(d.chains, chain.is) }

func (d Difference) wanted(info ChainInfo) bool {
	return slices.ContainsFunc(d.want.Chains, func(chain Chain) bool { return chain.is(info) })
}

// Repair adds what removes the difference. Chains that are right stay hooked and only swap their rules, so no packet
// can slip between an old chain and a new one.
func (b *Batch) Repair(d Difference) {
	if d.Reason == "" {
		return
	}
	id := d.want.ID
	if d.Fresh {
		d.chains = nil
		b.DeleteTable(id)
		b.table(unix.NFT_MSG_NEWTABLE, id)
	} else {
		b.FlushChain(id, "")
	}
	for _, chain := range d.chains {
		if !d.wanted(chain) {
			b.DeleteChain(id, chain.Name)
		}
	}
	for i, set := range d.want.Sets {
		b.addSet(id, set, uint32(i+1))
	}
	for _, timeouts := range d.want.Timeouts {
		b.addTimeouts(id, timeouts)
	}
	for _, chain := range d.want.Chains {
		if !d.has(chain) {
			b.addChain(id, chain)
		}
	}
	for _, chain := range d.want.Chains {
		for _, rule := range chain.Rules {
			b.addRule(id, chain.Name, rule)
		}
	}
}

// Create adds a table, in place of any of that name.
func (b *Batch) Create(t Table) { b.Repair(Difference{Reason: "it is new", Fresh: true, want: t}) }

// DeleteTable deletes a table with all that it holds, if it exists.
func (b *Batch) DeleteTable(id TableID) {
	b.table(unix.NFT_MSG_NEWTABLE, id)
	b.table(unix.NFT_MSG_DELTABLE, id)
}

func (b *Batch) table(kind int, id TableID) {
	b.add(kind, 0, id.Family, func(e *netlink.AttributeEncoder) { e.String(unix.NFTA_TABLE_NAME, id.Name) })
}

// FlushChain deletes the rules of a chain, or of the whole table if chain is empty.
func (b *Batch) FlushChain(id TableID, chain string) {
	b.DeleteRule(RuleInfo{Table: id, Chain: chain})
}

// DeleteRule deletes one rule.
func (b *Batch) DeleteRule(r RuleInfo) {
	b.add(unix.NFT_MSG_DELRULE, 0, r.Table.Family, func(e *netlink.AttributeEncoder) {
		e.String(unix.NFTA_RULE_TABLE, r.Table.Name)
		if r.Chain != "" {
			e.String(unix.NFTA_RULE_CHAIN, r.Chain)
		}
		if r.Handle != 0 {
			e.Uint64(unix.NFTA_RULE_HANDLE, r.Handle)
		}
	})
}

// DeleteChain deletes a chain to which no rule refers.
func (b *Batch) DeleteChain(id TableID, chain string) {
	b.add(unix.NFT_MSG_DELCHAIN, 0, id.Family, func(e *netlink.AttributeEncoder) {
		e.String(unix.NFTA_CHAIN_TABLE, id.Name)
		e.String(unix.NFTA_CHAIN_NAME, chain)
	})
}

func (b *Batch) addChain(id TableID, chain Chain) {
	b.add(unix.NFT_MSG_NEWCHAIN, netlink.Create, id.Family, func(e *netlink.AttributeEncoder) {
		e.String(unix.NFTA_CHAIN_TABLE, id.Name)
		e.String(unix.NFTA_CHAIN_NAME, chain.Name)
		if chain.Hook == (Hook{}) {
			return
		}
		e.String(unix.NFTA_CHAIN_TYPE, chain.Hook.Type)
		e.Uint32(unix.NFTA_CHAIN_POLICY, policyAccept)
		e.Nested(unix.NFTA_CHAIN_HOOK, func(e *netlink.AttributeEncoder) error {
			e.Uint32(unix.NFTA_HOOK_HOOKNUM, chain.Hook.Point)
			e.Int32(unix.NFTA_HOOK_PRIORITY, chain.Hook.Priority)
			return nil
		})
	})
}

func (b *Batch) addRule(id TableID, chain string, rule Rule) {
	b.add(unix.NFT_MSG_NEWRULE, netlink.Create|netlink.Append, id.Family, func(e *netlink.AttributeEncoder) {
		e.String(unix.NFTA_RULE_TABLE, id.Name)
		e.String(unix.NFTA_RULE_CHAIN, chain)
		e.Nested(unix.NFTA_RULE_EXPRESSIONS, func(e *netlink.AttributeEncoder) error {
			for _, x := range rule {
				e.Do(unix.NLA_F_NESTED|unix.NFTA_LIST_ELEM, func() ([]byte, error) { return marshal(id.Family, x) })
			}
			return nil
		})
	})
}
