package mesh_test

import (
	"fmt"
	"math/rand/v2"
	"net/netip"
	"slices"
	"testing"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/emptypb"

	"github.com/ambientd/ambientd/internal/mesh"
	"github.com/ambientd/ambientd/internal/mesh/xds/security"
)

func exact(s string) *security.StringMatch {
	return &security.StringMatch{MatchType: &security.StringMatch_Exact{Exact: s}}
}

func startsWith(s string) *security.StringMatch {
	return &security.StringMatch{MatchType: &security.StringMatch_Prefix{Prefix: s}}
}

func endsWith(s string) *security.StringMatch {
	return &security.StringMatch{MatchType: &security.StringMatch_Suffix{Suffix: s}}
}

// ruleOf has one clause for each match.
func ruleOf(matches ...*security.Match) *security.Group {
	rule := &security.Group{}
	for _, m := range matches {
		rule.Rules = append(rule.Rules, &security.Rules{Matches: []*security.Match{m}})
	}
	return rule
}

// crowd makes connections and rules from the same few dozen values, so that a rule matches now and then.
type crowd struct{ *rand.Rand }

func (r crowd) namespace() string { return fmt.Sprint("n", r.IntN(20)) }
func (r crowd) name() string      { return fmt.Sprint("a", r.IntN(3)) }
func (r crowd) port() uint32      { return r.Uint32N(40) }
func (r crowd) principal() string { return "td/ns/" + r.namespace() + "/sa/" + r.name() }

func (r crowd) ip() netip.Addr {
	return ip(fmt.Sprintf(oneOf(r.Rand, "10.0.0.%d", "::ffff:10.0.0.%d", "fd00::%d"), r.IntN(64)))
}

func (r crowd) cidr() *security.Address {
	a := r.ip()
	bits := a.BitLen() - r.IntN(4)
	if r.IntN(100) == 0 {
		bits = r.IntN(a.BitLen())
	}
	return &security.Address{Address: a.AsSlice(), Length: uint32(bits)}
}

func (r crowd) like(s string) *security.StringMatch {
	cut := r.IntN(2)
	if r.IntN(50) == 0 {
		cut = r.IntN(len(s) + 1)
	}
	if r.IntN(100) == 0 {
		return &security.StringMatch{MatchType: &security.StringMatch_Presence{Presence: &emptypb.Empty{}}}
	}
	return oneOf(r.Rand, exact(s), exact(s[cut:]), startsWith(s[:len(s)-cut]), endsWith(s[cut:]))
}

func (r crowd) match() *security.Match {
	m := &security.Match{}
	for range oneOf(r.Rand, 0, 1, 1, 1, 2, 2, 3, 4) {
		account := &security.ServiceAccountMatch{Namespace: r.namespace(), ServiceAccount: r.name()}
		type texts = []*security.StringMatch
		field := r.IntN(6)
		if r.IntN(40) == 0 {
			field += 6
		}
		proto.Merge(m, []*security.Match{
			{Namespaces: texts{r.like(r.namespace())}}, {Principals: texts{r.like(r.principal())}},
			{ServiceAccounts: []*security.ServiceAccountMatch{account}}, {DestinationPorts: []uint32{r.port()}},
			{SourceIps: []*security.Address{r.cidr()}}, {DestinationIps: []*security.Address{r.cidr()}},
			{NotNamespaces: texts{r.like(r.namespace())}}, {NotPrincipals: texts{r.like(r.principal())}},
			{NotServiceAccounts: []*security.ServiceAccountMatch{account}}, {NotDestinationPorts: []uint32{r.port()}},
			{NotSourceIps: []*security.Address{r.cidr()}}, {NotDestinationIps: []*security.Address{r.cidr()}},
		}[field])
	}
	return m
}

func (r crowd) rule() *security.Group {
	rule := &security.Group{}
	for range 1 + r.IntN(2) {
		rule.Rules = append(rule.Rules, &security.Rules{Matches: append(upTo(r.Rand, 1, r.match), r.match())})
	}
	switch r.IntN(400) {
	case 0:
		rule.Rules = nil
	case 1, 2, 3, 4:
		rule.Rules[0].Matches = nil
	}
	return rule
}

func (r crowd) policy() *policy {
	p := &policy{
		Namespace: oneOf(r.Rand, "shop", "shop", "bank"), Name: oneOf(r.Rand, "a", "b", "c", "d"),
		Scope: security.Scope(r.IntN(3)), DryRun: r.IntN(4) == 0, Groups: upTo(r.Rand, 30, r.rule),
	}
	if r.IntN(3) == 0 {
		p.Action = security.Action_DENY
	}
	return p
}

func (r crowd) connection() mesh.Connection {
	c := mesh.Connection{Source: r.ip(), Destination: netip.AddrPortFrom(r.ip(), uint16(r.port()))}
	if r.IntN(5) > 0 {
		c.Identity = "spiffe://" + r.principal()
	}
	return c
}

func TestTheIndexChangesNoVerdictPolicyOrRule(t *testing.T) {
	r, store := crowd{rand.New(rand.NewPCG(3, 4))}, mesh.NewStore()
	key := func() string { return oneOf(r.Rand, "shop/", "bank/") + oneOf(r.Rand, "a", "b", "c", "d") }
	reasons, lateRules := map[mesh.Reason]int{}, 0
	for step := range 300 {
		store.Update(func(tx *mesh.Tx) { tx.RemovePolicy(key()) })
		s := update(t, store, r.policy(), r.policy(), with(pod("db"), &wl{AuthorizationPolicies: upTo(r.Rand, 2, key)}))
		for range 40 {
			c := r.connection()
			got, want := s.Authorize(named(s, "db"), c), s.AuthorizeByWalking(named(s, "db"), c)
			if got != want {
				t.Fatalf("step %d: %+v\n got %#v\nwant %#v", step, c, got, want)
			}
			reasons[want.Reason]++
			if want.Rule > 8 {
				lateRules++
			}
		}
	}
	for _, reason := range []mesh.Reason{mesh.NoAllowMatched, mesh.DenyMatched, mesh.PolicyMissing, mesh.AllowMatched} {
		if reasons[reason] < 500 || lateRules < 500 {
			t.Errorf("only %d cases had reason %d, and %d a late rule", reasons[reason], reason, lateRules)
		}
	}
}

func TestAuthorizingComparesFewOfManyRules(t *testing.T) {
	const rules, last = 10_000, 9_999
	// Rule i names the client i in one of these ways, and a port that all rules share.
	source := func(i int) netip.Addr { return netip.AddrFrom4([4]byte{10, byte(i >> 8), byte(i), 1}) }
	principal := func(i int) string { return fmt.Sprintf("td/ns/n%d/sa/a%d", i, i) }
	var list []*security.Group
	for i := range rules {
		type texts = []*security.StringMatch
		list = append(list, ruleOf(&security.Match{DestinationPorts: []uint32{80}}, []*security.Match{
			{Principals: texts{exact(principal(i))}},
			{Principals: texts{startsWith(fmt.Sprintf("td/ns/n%d/", i))}},
			{Principals: texts{endsWith(fmt.Sprint("/sa/a", i))}},
			{Namespaces: texts{exact(fmt.Sprint("n", i))}},
			{ServiceAccounts: []*security.ServiceAccountMatch{{Namespace: fmt.Sprint("n", i), ServiceAccount: fmt.Sprint("a", i)}}},
			{SourceIps: []*security.Address{{Address: source(i).AsSlice(), Length: 24}}},
		}[i%6]))
	}
	var small []proto.Message
	for part := range slices.Chunk(list, 2) {
		small = append(small, &policy{Namespace: "shop", Name: fmt.Sprintf("p%04d", len(small)), Scope: security.Scope_NAMESPACE, Groups: part})
	}
	for name, c := range map[string]struct {
		mesh []proto.Message
		rule int
	}{
		"the mesh's policy": {[]proto.Message{pod("db"), &policy{Namespace: "root", Name: "big", Scope: security.Scope_GLOBAL, Groups: list}}, last},
		"a listed policy": {[]proto.Message{
			with(pod("db"), &wl{AuthorizationPolicies: []string{"shop/big"}}),
			&policy{Namespace: "shop", Name: "big", Scope: security.Scope_WORKLOAD_SELECTOR, Groups: list},
		}, last},
		"many small policies": {append(small, pod("db")), 1},
	} {
		t.Run(name, func(t *testing.T) {
			s := snapshot(t, c.mesh...)
			db := named(s, "db")
			from := func(i int) mesh.Connection {
				return mesh.Connection{Source: source(i), Identity: "spiffe://" + principal(i), Destination: addr("10.0.0.2:80")}
			}
			for i := last - 6; i < last+6; i++ {
				if v, n := s.Authorize(db, from(i)), s.RulesCompared(db, from(i)); v.Allowed != (i <= last) || n > 3 {
					t.Errorf("client %d: %v, after %d rules", i, v, n)
				}
			}
			client := from(last)
			if v := s.Authorize(db, client); v.Rule != c.rule {
				t.Errorf("the last client is let in by rule %d of %s", v.Rule, v.Policy)
			}
			if n := testing.AllocsPerRun(10, func() { s.Authorize(db, client) }); n > 0 {
				t.Errorf("authorizing allocates %v times", n)
			}
		})
	}
}
