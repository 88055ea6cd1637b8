package mesh

import (
	"errors"
	"net/netip"
	"slices"
	"strings"

	"github.com/ambientd/ambientd/internal/mesh/xds/security"
)

// Policy is one authorization policy. It matches if any of its rules does.
type Policy struct {
	// Key is namespace/name.
	Key       string
	Name      string
	Namespace string
	Scope     security.Scope
	Deny      bool
	DryRun    bool
	Rules     []Rule

	version string
	// index is only for a policy that is listed by its key. The others are indexed with their policySet.
	index *ruleIndex
}

// Rule matches if all of its clauses do.
type Rule []Clause

// Clause matches if it is empty or any of its matches does.
type Clause []Match

// Match needs every field to pass, and at least one to be set.
type Match struct {
	Namespaces       Field[StringMatch]
	Principals       Field[StringMatch]
	ServiceAccounts  Field[Account]
	SourceIPs        Field[netip.Prefix]
	DestinationIPs   Field[netip.Prefix]
	DestinationPorts Field[uint16]
}

// Field passes if Any is empty or has a matching value, and Not has none.
type Field[T any] struct{ Any, Not []T }

// Account is a service account in any trust domain.
type Account struct{ Namespace, Name string }

// StringMatch compares a string with Value, case-sensitively.
type StringMatch struct {
	Kind  StringKind
	Value string
}

// StringKind is how a StringMatch compares.
type StringKind uint8

// The kinds of StringMatch. Presence matches any string that is not empty.
const (
	Exact StringKind = iota
	Prefix
	Suffix
	Presence
)

func (m StringMatch) matches(s string) bool {
	switch m.Kind {
	case Prefix:
		return strings.HasPrefix(s, m.Value)
	case Suffix:
		return strings.HasSuffix(s, m.Value)
	case Presence:
		return s != ""
	}
	return s == m.Value
}

func (f *Field[T]) size() int { return len(f.Any) + len(f.Not) }

func (f *Field[T]) passes(matches func(T) bool) bool {
	return (len(f.Any) == 0 || slices.ContainsFunc(f.Any, matches)) && !slices.ContainsFunc(f.Not, matches)
}

func (m *Match) matches(r *request) bool {
	size := m.Namespaces.size() + m.Principals.size() + m.ServiceAccounts.size() +
		m.SourceIPs.size() + m.DestinationIPs.size() + m.DestinationPorts.size()
	return size > 0 &&
		m.DestinationPorts.passes(func(port uint16) bool { return port == r.destination.Port() }) &&
		m.Principals.passes(func(s StringMatch) bool { return r.principal != "" && s.matches(r.principal) }) &&
		m.Namespaces.passes(func(s StringMatch) bool { return s.matches(r.account.Namespace) }) &&
		m.ServiceAccounts.passes(func(a Account) bool { return r.principal != "" && a == r.account }) &&
		m.SourceIPs.passes(func(p netip.Prefix) bool { return p.Contains(r.source) }) &&
		m.DestinationIPs.passes(func(p netip.Prefix) bool { return p.Contains(r.destination.Addr()) })
}

func (c Clause) matches(r *request) bool {
	for i := range c {
		if c[i].matches(r) {
			return true
		}
	}
	return len(c) == 0
}

func (rule Rule) matches(r *request) bool {
	r.compared++
	return !slices.ContainsFunc(rule, func(c Clause) bool { return !c.matches(r) })
}

// covers reports whether the policy applies to a namespace's workloads without their listing it. p may be nil.
func (p *Policy) covers(namespace string) bool {
	return p != nil && (p.Scope == security.Scope_GLOBAL || p.Scope == security.Scope_NAMESPACE && p.Namespace == namespace)
}

func decodePolicy(version string, m *security.Authorization) (*Policy, error) {
	if m.GetName() == "" {
		return nil, errors.New("the policy has no name")
	}
	var d decoder
	d.enums(m.Scope, m.Action)
	p := &Policy{
		Key:       m.Namespace + "/" + m.Name,
		Name:      m.Name,
		Namespace: m.Namespace,
		Scope:     m.Scope,
		Deny:      m.Action == security.Action_DENY,
		DryRun:    m.DryRun,
		Rules: convert(m.Groups, func(g *security.Group) Rule {
			return convert(g.GetRules(), func(c *security.Rules) Clause { return convert(c.GetMatches(), d.match) })
		}),
		version: version,
	}
	return p, d.err
}

func (d *decoder) match(m *security.Match) Match {
	prefix := func(a *security.Address) netip.Prefix { return d.prefix(a.GetAddress(), a.GetLength()) }
	account := func(a *security.ServiceAccountMatch) Account { return Account{a.GetNamespace(), a.GetServiceAccount()} }
	return Match{
		Namespaces:       field(m.GetNamespaces(), m.GetNotNamespaces(), d.stringMatch),
		Principals:       field(m.GetPrincipals(), m.GetNotPrincipals(), d.stringMatch),
		ServiceAccounts:  field(m.GetServiceAccounts(), m.GetNotServiceAccounts(), account),
		SourceIPs:        field(m.GetSourceIps(), m.GetNotSourceIps(), prefix),
		DestinationIPs:   field(m.GetDestinationIps(), m.GetNotDestinationIps(), prefix),
		DestinationPorts: field(m.GetDestinationPorts(), m.GetNotDestinationPorts(), d.port),
	}
}

func field[From, To any](positive, negative []From, f func(From) To) Field[To] {
	return Field[To]{Any: convert(positive, f), Not: convert(negative, f)}
}

func (d *decoder) stringMatch(m *security.StringMatch) StringMatch {
	switch t := m.GetMatchType().(type) {
	case *security.StringMatch_Exact:
		return StringMatch{Exact, t.Exact}
	case *security.StringMatch_Prefix:
		return StringMatch{Prefix, t.Prefix}
	case *security.StringMatch_Suffix:
		return StringMatch{Suffix, t.Suffix}
	case *security.StringMatch_Presence:
		return StringMatch{Kind: Presence}
	}
	d.failf("a string match has no known type")
	return StringMatch{}
}
