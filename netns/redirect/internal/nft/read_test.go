package nft

import (
	"net/netip"
	"testing"

	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"
)

var (
	testTable = TableID{unix.NFPROTO_INET, "t"}
	testRule  = Rule{&expr.Cmp{Register: 1, Data: []byte{6}}, &expr.Verdict{Kind: expr.VerdictJump, Chain: "next"}}
)

// encoded returns the attributes of a rule and of a set element.
func encoded() (rule, element []byte) {
	var b Batch
	b.addRule(testTable, "c", testRule)
	b.AddElement(testTable, "s", netip.MustParseAddr("10.0.0.1"), "uid")
	return b.messages[0].Data[4:], b.messages[1].Data[4:]
}

func TestRuleIsOnlyItself(t *testing.T) {
	data, _ := encoded()
	r := parseRule(testTable, data)
	if !r.Is(testRule) || r.Target() != "next" || r.Chain != "c" {
		t.Errorf("the rule does not read back: %+v", r)
	}
	for name, other := range map[string]Rule{
		"shorter":        testRule[:1],
		"longer":         {testRule[0], testRule[1], testRule[1]},
		"other value":    {&expr.Cmp{Register: 1, Data: []byte{17}}, testRule[1]},
		"other operator": {&expr.Cmp{Op: expr.CmpOpNeq, Register: 1, Data: []byte{6}}, testRule[1]},
		"other chain":    {testRule[0], &expr.Verdict{Kind: expr.VerdictJump, Chain: "else"}},
	} {
		if r.Is(other) {
			t.Errorf("the rule passes for one with a difference: %s", name)
		}
	}
}

func FuzzAttributes(f *testing.F) {
	rule, element := encoded()
	f.Add(rule)
	f.Add(element)
	f.Add(element[:len(element)-3])
	f.Fuzz(func(t *testing.T, data []byte) {
		if r := parseRule(testTable, data); r.Is(testRule) && r.Target() != "next" {
			t.Errorf("the rule is ours, but jumps to %q", r.Target())
		}
		parseElements(data, map[netip.Addr]string{})
	})
}
