package mesh

import (
	"hash/maphash"
	"maps"
	"math"
	"net/netip"
	"slices"
)

// minIndexedRules is the fewest rules that are worth an index.
const minIndexedRules = 9

// ruleIndex narrows a list of rules to those that might match a request.
//
// Most rules name something that the request must have, such as one of three principals. Each is filed under the
// terms of that kind which the fewest other rules share. The index only proposes: the rule itself still decides.
type ruleIndex struct {
	seed maphash.Seed
	// filed is sorted. Each element is a term's hash, above a rule's position.
	filed []uint64
	// shapes are those of the terms in filed.
	shapes []shape
}

// attribute is a part of a request.
type attribute uint8

const (
	// anything is the attribute of a rule that names nothing which a request must have.
	anything attribute = iota
	byNamespace
	byPrincipal
	byAccount
	bySource
	byDestination
	byPort
)

// shape is a way to cut a term out of a request. length is that of a prefix or a suffix, or a range's bits.
type shape struct {
	attribute attribute
	kind      StringKind
	length    int
}

// term is one value of a Field, in a form that equals what its shape cuts out of every request that it matches.
type term struct {
	shape
	text, name string
	ip         [16]byte
	port       uint16
}

func stringTerm(a attribute, m StringMatch) term {
	switch m.Kind {
	case Exact:
		return term{shape: shape{attribute: a}, text: m.Value}
	case Presence:
		return term{}
	}
	return term{shape: shape{a, m.Kind, len(m.Value)}, text: m.Value}
}

func accountTerm(a Account) term {
	return term{shape: shape{attribute: byAccount}, text: a.Namespace, name: a.Name}
}

func rangeTerm(a attribute, p netip.Prefix) term {
	return term{shape: shape{attribute: a, length: p.Bits()}, ip: p.Masked().Addr().As16()}
}

func portTerm(port uint16) term { return term{shape: shape{attribute: byPort}, port: port} }

// of returns the request's term. One that is too short for the shape gives a term of another shape, which is harmless.
func (s shape) of(r *request) term {
	switch s.attribute {
	case byNamespace:
		return s.ofString(r.account.Namespace)
	case byPrincipal:
		return s.ofString(r.principal)
	case byAccount:
		return accountTerm(r.account)
	case bySource:
		return rangeTerm(bySource, netip.PrefixFrom(r.source, s.length))
	case byDestination:
		return rangeTerm(byDestination, netip.PrefixFrom(r.destination.Addr(), s.length))
	case byPort:
		return portTerm(r.destination.Port())
	}
	return term{}
}

func (s shape) ofString(text string) term {
	switch {
	case len(text) < s.length:
	case s.kind == Prefix:
		text = text[:s.length]
	case s.kind == Suffix:
		text = text[len(text)-s.length:]
	}
	return term{shape: s, text: text}
}

// hashed is a term as the index keeps it.
type hashed struct {
	shape shape
	hash  uint32
}

// filer chooses the terms for each rule.
type filer struct {
	seed maphash.Seed
	// uses counts the mentions of each term, by its hash.
	uses map[uint32]int
}

// newRuleIndex returns nil for a list that is quicker to walk.
func newRuleIndex(rules []Rule) *ruleIndex {
	if len(rules) < minIndexedRules {
		return nil
	}
	f := filer{maphash.MakeSeed(), make(map[uint32]int, len(rules))}
	for _, rule := range rules {
		for _, clause := range rule {
			for i := range clause {
				for _, terms := range f.fields(&clause[i]) {
					for _, t := range terms {
						f.uses[t.hash]++
					}
				}
			}
		}
	}
	x, shapes := &ruleIndex{seed: f.seed, filed: make([]uint64, 0, len(rules))}, map[shape]bool{}
	for position, rule := range rules {
		for _, t := range f.choose(rule) {
			x.filed = append(x.filed, uint64(t.hash)<<32|uint64(position))
			shapes[t.shape] = true
		}
	}
	slices.Sort(x.filed)
	x.filed, x.shapes = slices.Compact(x.filed), slices.Collect(maps.Keys(shapes))
	return x
}

func (f filer) hash(t term) hashed { return hashed{t.shape, hashOf(f.seed, t)} }

// fields returns the terms that each field admits. A field that admits all but some has none.
func (f filer) fields(m *Match) [6][]hashed {
	return [...][]hashed{
		convert(m.Namespaces.Any, func(s StringMatch) hashed { return f.hash(stringTerm(byNamespace, s)) }),
		convert(m.Principals.Any, func(s StringMatch) hashed { return f.hash(stringTerm(byPrincipal, s)) }),
		convert(m.ServiceAccounts.Any, func(a Account) hashed { return f.hash(accountTerm(a)) }),
		convert(m.SourceIPs.Any, func(p netip.Prefix) hashed { return f.hash(rangeTerm(bySource, p)) }),
		convert(m.DestinationIPs.Any, func(p netip.Prefix) hashed { return f.hash(rangeTerm(byDestination, p)) }),
		convert(m.DestinationPorts.Any, func(port uint16) hashed { return f.hash(portTerm(port)) }),
	}
}

// choose returns terms of which a request must have one to match the rule: for one clause, one field of each match.
func (f filer) choose(rule Rule) []hashed {
	var clauses [][]hashed
	for _, clause := range rule {
		var terms []hashed
		for i := range clause {
			fields := f.fields(&clause[i])
			terms = append(terms, f.rarest(fields[:])...)
		}
		clauses = append(clauses, terms)
	}
	return f.rarest(clauses)
}

// rarest returns the list whose commonest term is the least used. An empty list demands nothing.
func (f filer) rarest(lists [][]hashed) (best []hashed) {
	least := math.MaxInt
	for _, terms := range lists {
		most := 0
		for _, t := range terms {
			most = max(most, f.uses[t.hash])
			if t.shape.attribute == anything {
				most = math.MaxInt
			}
		}
		if len(terms) > 0 && most < least {
			best, least = terms, most
		}
	}
	if best == nil {
		return []hashed{f.hash(term{})}
	}
	return best
}

// first returns the position of the first rule that matches, or -1. x was made from rules.
func (x *ruleIndex) first(rules []Rule, r *request) int {
	if x == nil {
		return slices.IndexFunc(rules, func(rule Rule) bool { return rule.matches(r) })
	}
	best := len(rules)
	for _, s := range x.shapes {
		start := uint64(hashOf(x.seed, s.of(r))) << 32
		i, _ := slices.BinarySearch(x.filed, start)
		for ; i < len(x.filed) && x.filed[i] < start|uint64(best); i++ {
			if position := int(uint32(x.filed[i])); rules[position].matches(r) {
				best = position
			}
		}
	}
	if best == len(rules) {
		return -1
	}
	return best
}
