package translate

import (
	"fmt"
	"slices"
	"strconv"
	"strings"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/emptypb"
	istio "istio.io/api/security/v1beta1"
	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/ambientd/ambientd/internal/mesh/xds/security"
)

// ruleConverter turns a policy's rules into groups. What a proxy cannot check,
// whether it is HTTP or a value that does not parse, counts as met in a DENY rule
// and as not met in an ALLOW rule. So a policy is never laxer than it reads.
type ruleConverter struct {
	namespace     string
	deny          bool
	needsWaypoint sets.Set[string]
	invalid       sets.Set[string]

	sawHTTP bool // in the present rule
	unmet   bool // in the present match
}

func (c *ruleConverter) groups(rule *istio.Rule) []*security.Group {
	c.sawHTTP = false
	var to, from []*security.Match
	// A match has one list of principals, so a source that needs two becomes a
	// group of its own, in which they are two clauses.
	var split [][]*security.Match
	for _, t := range rule.GetTo() {
		to = append(to, c.operation(t.GetOperation()))
	}
	for _, f := range rule.GetFrom() {
		if match, also := c.source(f.GetSource()); match != nil && also != nil {
			split = append(split, []*security.Match{match, also})
		} else {
			from = append(from, match)
		}
	}
	var when [][]*security.Match
	for _, condition := range rule.GetWhen() {
		when = append(when, []*security.Match{c.condition(condition)})
	}
	if c.sawHTTP && !c.deny {
		return nil
	}
	var groups []*security.Group
	if len(from) > 0 || len(split) == 0 {
		groups = append(groups, group(append([][]*security.Match{to, from}, when...))...)
	}
	for _, pair := range split {
		groups = append(groups, group(append([][]*security.Match{to, pair[:1], pair[1:]}, when...))...)
	}
	return groups
}

// group joins clauses, unless one can never be met. In a clause, a nil match is
// never met and an empty one always. A proxy has neither, so both are folded away.
func group(clauses [][]*security.Match) []*security.Group {
	out := &security.Group{}
	for _, clause := range clauses {
		matches := slices.DeleteFunc(slices.Clone(clause), func(m *security.Match) bool { return m == nil })
		switch {
		case len(clause) == 0 || slices.ContainsFunc(matches, isEmpty):
		case len(matches) == 0:
			return nil
		default:
			out.Rules = append(out.Rules, &security.Rules{Matches: matches})
		}
	}
	return []*security.Group{out}
}

func isEmpty(m *security.Match) bool { return proto.Size(m) == 0 }

// finish returns nil for an ALLOW match that must not be met.
func (c *ruleConverter) finish(m *security.Match, what string, written proto.Message) *security.Match {
	unmet := c.unmet
	c.unmet = false
	if proto.Size(written) == 0 {
		c.invalid.Insert("empty " + what)
	}
	if !c.deny && (unmet || isEmpty(m)) {
		return nil
	}
	return m
}

func (c *ruleConverter) http(fields map[string][]string) {
	for name, values := range fields {
		if len(values) > 0 {
			c.needsWaypoint.Insert(name)
			c.sawHTTP = true
		}
	}
}

func (c *ruleConverter) operation(op *istio.Operation) *security.Match {
	c.http(map[string][]string{
		"hosts": op.GetHosts(), "notHosts": op.GetNotHosts(),
		"methods": op.GetMethods(), "notMethods": op.GetNotMethods(),
		"paths": op.GetPaths(), "notPaths": op.GetNotPaths(),
	})
	m := &security.Match{}
	m.DestinationPorts, m.NotDestinationPorts = convert(c, "port", op.GetPorts(), op.GetNotPorts(), parsePort)
	return c.finish(m, "operation", op)
}

// source returns a second match when both must be met.
func (c *ruleConverter) source(s *istio.Source) (match, also *security.Match) {
	c.http(map[string][]string{
		"remoteIpBlocks": s.GetRemoteIpBlocks(), "notRemoteIpBlocks": s.GetNotRemoteIpBlocks(),
		"requestPrincipals": s.GetRequestPrincipals(), "notRequestPrincipals": s.GetNotRequestPrincipals(),
	})
	m := &security.Match{}
	m.SourceIps, m.NotSourceIps = convert(c, "IP block", s.GetIpBlocks(), s.GetNotIpBlocks(), parseBlock)
	m.Namespaces, m.NotNamespaces = convert(c, "namespace", s.GetNamespaces(), s.GetNotNamespaces(), parsePattern)
	m.Principals, m.NotPrincipals = convert(c, "principal", s.GetPrincipals(), s.GetNotPrincipals(), parsePattern)
	m.ServiceAccounts, m.NotServiceAccounts = convert(c, "service account", s.GetServiceAccounts(), s.GetNotServiceAccounts(), c.parseAccount)
	domains, notDomains := convert(c, "trust domain", s.GetTrustDomains(), s.GetNotTrustDomains(), parseTrustDomain)
	m.NotPrincipals = append(m.NotPrincipals, notDomains...)
	if len(m.Principals) == 0 {
		m.Principals = domains
	} else if len(domains) > 0 {
		also = &security.Match{Principals: domains}
	}
	return c.finish(m, "source", s), also
}

func (c *ruleConverter) condition(when *istio.Condition) *security.Match {
	m := &security.Match{}
	values, notValues := when.GetValues(), when.GetNotValues()
	switch key := when.GetKey(); key {
	case "source.ip":
		m.SourceIps, m.NotSourceIps = convert(c, "IP block", values, notValues, parseBlock)
	case "source.namespace":
		m.Namespaces, m.NotNamespaces = convert(c, "namespace", values, notValues, parsePattern)
	case "source.principal":
		m.Principals, m.NotPrincipals = convert(c, "principal", values, notValues, parsePattern)
	case "destination.ip":
		m.DestinationIps, m.NotDestinationIps = convert(c, "IP block", values, notValues, parseBlock)
	case "destination.port":
		m.DestinationPorts, m.NotDestinationPorts = convert(c, "port", values, notValues, parsePort)
	default:
		c.http(map[string][]string{key: {key}})
	}
	return c.finish(m, "condition", &istio.Condition{Values: values, NotValues: notValues})
}

// convert parses a field and its not form. A value that does not parse could
// have been meant as any value at all.
func convert[T any](c *ruleConverter, what string, values, notValues []string, parse func(string) (T, bool)) (is, isNot []T) {
	parseAll := func(texts []string) (parsed []T) {
		for _, text := range texts {
			if value, ok := parse(text); ok {
				parsed = append(parsed, value)
			} else {
				c.invalid.Insert(fmt.Sprintf("%s %q", what, text))
			}
		}
		return parsed
	}
	is, isNot = parseAll(values), parseAll(notValues)
	if c.deny && len(is) < len(values) {
		is = nil
	}
	if len(is) == 0 && len(values) > 0 || len(isNot) < len(notValues) {
		c.unmet = true
	}
	return is, isNot
}

func parsePort(text string) (uint32, bool) {
	port, err := strconv.ParseUint(text, 10, 16)
	return uint32(port), err == nil
}

func parseBlock(text string) (*security.Address, bool) {
	prefix, err := parsePrefix(text)
	return &security.Address{Address: prefix.Addr().AsSlice(), Length: uint32(prefix.Bits())}, err == nil
}

func parsePattern(text string) (*security.StringMatch, bool) { return stringMatch(text), true }

// parseTrustDomain matches the start of a principal, so it has no form for *suffix.
func parseTrustDomain(text string) (*security.StringMatch, bool) {
	if strings.HasSuffix(text, "*") {
		return stringMatch(text), strings.Count(text, "*") == 1 && !strings.Contains(text, "/")
	}
	return stringMatch(text + "/*"), text != "" && !strings.ContainsAny(text, "*/")
}

func (c *ruleConverter) parseAccount(text string) (*security.ServiceAccountMatch, bool) {
	namespace, name, qualified := strings.Cut(text, "/")
	if !qualified {
		namespace, name = c.namespace, text
	}
	return &security.ServiceAccountMatch{Namespace: namespace, ServiceAccount: name},
		namespace != "" && name != "" && !strings.Contains(text, "*") && !strings.Contains(name, "/")
}

func stringMatch(pattern string) *security.StringMatch {
	if pattern == "*" {
		return &security.StringMatch{MatchType: &security.StringMatch_Presence{Presence: &emptypb.Empty{}}}
	}
	if suffix, ok := strings.CutPrefix(pattern, "*"); ok {
		return &security.StringMatch{MatchType: &security.StringMatch_Suffix{Suffix: suffix}}
	}
	if prefix, ok := strings.CutSuffix(pattern, "*"); ok {
		return &security.StringMatch{MatchType: &security.StringMatch_Prefix{Prefix: prefix}}
	}
	return &security.StringMatch{MatchType: &security.StringMatch_Exact{Exact: pattern}}
}
