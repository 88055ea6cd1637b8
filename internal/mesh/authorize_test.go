package mesh_test

import (
	"fmt"
	"math/rand/v2"
	"net"
	"net/netip"
	"regexp"
	"slices"
	"testing"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/emptypb"

	"github.com/ambientd/ambientd/internal/mesh"
	"github.com/ambientd/ambientd/internal/mesh/xds/security"
)

type policy = security.Authorization

// portPolicy applies to namespace shop, and has one rule for each port.
func portPolicy(name string, action security.Action, ports ...uint32) *policy {
	p := &policy{Name: name, Namespace: "shop", Scope: security.Scope_NAMESPACE, Action: action}
	for _, port := range ports {
		p.Groups = append(p.Groups, &security.Group{Rules: []*security.Rules{{Matches: []*security.Match{{DestinationPorts: []uint32{port}}}}}})
	}
	return p
}

func TestVerdictsNameTheirCause(t *testing.T) {
	type m = []proto.Message
	allow, deny := portPolicy("allow", security.Action_ALLOW, 1, 80), portPolicy("deny", security.Action_DENY, 80)
	listing := with(pod("db"), &wl{AuthorizationPolicies: []string{"shop/late"}})
	for name, c := range map[string]struct {
		mesh m
		want string
	}{
		"no policy":                  {nil, "200 no allow policies, allow, rule -1"},
		"allowed":                    {m{allow}, "200 allowed by: shop/allow, rule 1"},
		"deny beats allow":           {m{allow, deny}, "401 explicitly denied by: shop/deny, rule 0"},
		"empty allow":                {m{portPolicy("none", security.Action_ALLOW)}, "401 allow policies exist, but none allowed, rule -1"},
		"listed policy is missing":   {m{allow, listing}, "401 policy shop/late has not arrived, rule -1"},
		"a denial need not wait":     {m{deny, listing}, "401 explicitly denied by: shop/deny, rule 0"},
		"dry run counts for nothing": {m{with(deny, &policy{DryRun: true})}, "200 no allow policies, allow, rule -1; dry run: explicitly denied by: shop/deny"},
	} {
		t.Run(name, func(t *testing.T) {
			s := snapshot(t, append(m{pod("db")}, c.mesh...)...)
			v := s.Authorize(named(s, "db"), mesh.Connection{Destination: addr("10.0.0.2:80")})
			got := fmt.Sprintf("%d %s, rule %d", mesh.Status(v.Err()), v, v.Rule)
			if v.HasDryRun {
				got += "; dry run: " + v.DryRun.String()
			}
			if got != c.want {
				t.Errorf("got  %s\nwant %s", got, c.want)
			}
		})
	}
}

// peer is a connection as the model sees it. Plaintext has no trust domain.
type peer struct {
	domain, namespace, account string
	source, destination        net.IP
	port                       uint32
}

func (p peer) principal() string {
	if p.domain == "" {
		return ""
	}
	return p.domain + "/ns/" + p.namespace + "/sa/" + p.account
}

func count[T any](list []T, holds func(T) bool) (n int) {
	for _, v := range list {
		if holds(v) {
			n++
		}
	}
	return n
}

func fieldFails[T any](positive, negative []T, holds func(T) bool) bool {
	return len(positive) > 0 && count(positive, holds) == 0 || count(negative, holds) > 0
}

func modelString(m *security.StringMatch, s string) bool {
	pattern := "^.+$"
	switch t := m.MatchType.(type) {
	case *security.StringMatch_Exact:
		pattern = "^" + regexp.QuoteMeta(t.Exact) + "$"
	case *security.StringMatch_Prefix:
		pattern = "^" + regexp.QuoteMeta(t.Prefix)
	case *security.StringMatch_Suffix:
		pattern = regexp.QuoteMeta(t.Suffix) + "$"
	}
	return regexp.MustCompile(pattern).MatchString(s)
}

// modelMatches reads the message itself, and shares no code with the evaluator.
func modelMatches(p *policy, c peer) bool {
	holds := func(ip net.IP) func(*security.Address) bool {
		return func(a *security.Address) bool {
			return (&net.IPNet{IP: a.Address, Mask: net.CIDRMask(int(a.Length), 8*len(a.Address))}).Contains(ip)
		}
	}
	match := func(m *security.Match) bool {
		return proto.Size(m) > 0 && !slices.Contains([]bool{
			fieldFails(m.Namespaces, m.NotNamespaces, func(s *security.StringMatch) bool { return modelString(s, c.namespace) }),
			fieldFails(m.Principals, m.NotPrincipals, func(s *security.StringMatch) bool { return c.domain != "" && modelString(s, c.principal()) }),
			fieldFails(m.ServiceAccounts, m.NotServiceAccounts, func(a *security.ServiceAccountMatch) bool {
				return c.domain != "" && a.Namespace == c.namespace && a.ServiceAccount == c.account
			}),
			fieldFails(m.SourceIps, m.NotSourceIps, holds(c.source)),
			fieldFails(m.DestinationIps, m.NotDestinationIps, holds(c.destination)),
			fieldFails(m.DestinationPorts, m.NotDestinationPorts, func(port uint32) bool { return port == c.port }),
		}, true)
	}
	return count(p.Groups, func(g *security.Group) bool {
		return count(g.Rules, func(clause *security.Rules) bool { return len(clause.Matches) == 0 || count(clause.Matches, match) > 0 }) == len(g.Rules)
	}) > 0
}

func modelReason(policies map[string]*policy, w *wl, c peer, dryRunToo bool) mesh.Reason {
	var allows, denies []*policy
	for key, p := range policies {
		applies := p.Scope == security.Scope_GLOBAL || p.Scope == security.Scope_NAMESPACE && p.Namespace == w.Namespace ||
			slices.Contains(w.AuthorizationPolicies, key)
		switch {
		case !applies || p.DryRun && !dryRunToo:
		case p.Action == security.Action_DENY:
			denies = append(denies, p)
		default:
			allows = append(allows, p)
		}
	}
	matches := func(p *policy) bool { return modelMatches(p, c) }
	switch {
	case count(denies, matches) > 0:
		return mesh.DenyMatched
	case count(w.AuthorizationPolicies, func(key string) bool { return policies[key] == nil }) > 0:
		return mesh.PolicyMissing
	case len(allows) == 0:
		return mesh.NoAllowPolicy
	case count(allows, matches) > 0:
		return mesh.AllowMatched
	}
	return mesh.NoAllowMatched
}

func oneOf[T any](r *rand.Rand, options ...T) T { return options[r.IntN(len(options))] }

func upTo[T any](r *rand.Rand, most int, generate func() T) (list []T) {
	for range r.IntN(most + 1) {
		list = append(list, generate())
	}
	return list
}

func rarely[T any](r *rand.Rand, generate func() T) []T {
	if r.IntN(6) > 0 {
		return nil
	}
	return upTo(r, 2, generate)
}

func randomPolicy(r *rand.Rand) *policy {
	text := func() *security.StringMatch {
		s := oneOf(r, "", "shop", "sho", "Shop", "bank", "td/", "td/ns/shop/sa/web", "/sa/web", "spiffe://td")
		return oneOf(r,
			&security.StringMatch{MatchType: &security.StringMatch_Exact{Exact: s}},
			&security.StringMatch{MatchType: &security.StringMatch_Prefix{Prefix: s}},
			&security.StringMatch{MatchType: &security.StringMatch_Suffix{Suffix: s}},
			&security.StringMatch{MatchType: &security.StringMatch_Presence{Presence: &emptypb.Empty{}}})
	}
	cidr := func() *security.Address {
		p := netip.MustParsePrefix(oneOf(r, "0.0.0.0/0", "10.0.0.9/24", "10.0.1.1/32", "::/0", "fd00::/64"))
		return &security.Address{Address: p.Addr().AsSlice(), Length: uint32(p.Bits())}
	}
	account := func() *security.ServiceAccountMatch {
		return &security.ServiceAccountMatch{Namespace: oneOf(r, "", "shop", "bank"), ServiceAccount: oneOf(r, "", "web", "db")}
	}
	port := func() uint32 { return oneOf[uint32](r, 80, 443) }
	match := func() *security.Match {
		return &security.Match{
			Namespaces: rarely(r, text), NotNamespaces: rarely(r, text), Principals: rarely(r, text), NotPrincipals: rarely(r, text),
			ServiceAccounts: rarely(r, account), NotServiceAccounts: rarely(r, account),
			SourceIps: rarely(r, cidr), NotSourceIps: rarely(r, cidr), DestinationIps: rarely(r, cidr), NotDestinationIps: rarely(r, cidr),
			DestinationPorts: rarely(r, port), NotDestinationPorts: rarely(r, port),
		}
	}
	return &policy{
		Name: oneOf(r, "a", "b"), Namespace: oneOf(r, "shop", "bank"),
		Scope: security.Scope(r.IntN(3)), Action: security.Action(r.IntN(2)), DryRun: r.IntN(5) == 0,
		Groups: upTo(r, 2, func() *security.Group {
			return &security.Group{Rules: upTo(r, 4, func() *security.Rules { return &security.Rules{Matches: upTo(r, 3, match)} })}
		}),
	}
}

func TestAuthorizeAgreesWithANaiveModel(t *testing.T) {
	r := rand.New(rand.NewPCG(1, 2))
	store, policies, reasons := mesh.NewStore(), map[string]*policy{}, map[mesh.Reason]int{}
	key := func() string { return oneOf(r, "shop/a", "shop/b", "bank/a", "bank/b") }
	for step := range 600 {
		if r.IntN(4) == 0 {
			gone := key()
			delete(policies, gone)
			store.Update(func(tx *mesh.Tx) { tx.RemovePolicy(gone) })
		}
		p, w := randomPolicy(r), with(pod("db"), &wl{AuthorizationPolicies: upTo(r, 2, key)})
		policies[p.Namespace+"/"+p.Name] = p
		s := update(t, store, p, w)

		for range 5 {
			source, destination := ip(oneOf(r, "10.0.0.1", "10.0.1.1", "::ffff:10.0.0.1", "fd00::1")), ip(oneOf(r, "10.0.0.2", "10.0.1.1", "fd01::2"))
			c := peer{source: source.AsSlice(), destination: destination.AsSlice(), port: oneOf[uint32](r, 80, 443)}
			connection := mesh.Connection{Source: source, Destination: netip.AddrPortFrom(destination, uint16(c.port))}
			if r.IntN(4) > 0 {
				c.domain, c.namespace, c.account = oneOf(r, "td", "other"), oneOf(r, "shop", "bank", "ns"), oneOf(r, "web", "db")
				connection.Identity = "spiffe://" + c.principal()
			}
			v := s.Authorize(named(s, "db"), connection)
			want, wantDry := modelReason(policies, w, c, false), modelReason(policies, w, c, true)
			if v.Reason != want || v.DryRun.Reason != wantDry || v.Allowed != (want == mesh.AllowMatched || want == mesh.NoAllowPolicy) {
				t.Fatalf("step %d: %+v gets %#v, want reasons %d and %d\n%v\n%v", step, connection, v, want, wantDry, w, policies)
			}
			if v.Rule >= 0 && !modelMatches(&policy{Groups: policies[v.Policy].Groups[v.Rule : v.Rule+1]}, c) {
				t.Fatalf("step %d: rule %d of %s does not match %+v", step, v.Rule, v.Policy, connection)
			}
			reasons[want]++
		}
	}
	for reason := range mesh.AllowMatched + 1 {
		if reasons[reason] < 100 {
			t.Errorf("only %d cases had reason %d", reasons[reason], reason)
		}
	}
}
