package dump

import (
	"net/netip"

	"github.com/ambientd/ambientd/internal/mesh"
)

// Policy is an authorization policy.
type Policy struct {
	Name      string      `json:"name"`
	Namespace string      `json:"namespace"`
	Scope     string      `json:"scope"`
	Action    string      `json:"action"`
	DryRun    bool        `json:"dryRun"`
	Rules     [][][]match `json:"rules"`
}

type match struct {
	Namespaces          []stringMatch  `json:"namespaces,omitempty"`
	NotNamespaces       []stringMatch  `json:"notNamespaces,omitempty"`
	Principals          []stringMatch  `json:"principals,omitempty"`
	NotPrincipals       []stringMatch  `json:"notPrincipals,omitempty"`
	ServiceAccounts     []account      `json:"serviceAccounts,omitempty"`
	NotServiceAccounts  []account      `json:"notServiceAccounts,omitempty"`
	SourceIPs           []netip.Prefix `json:"sourceIps,omitempty"`
	NotSourceIPs        []netip.Prefix `json:"notSourceIps,omitempty"`
	DestinationIPs      []netip.Prefix `json:"destinationIps,omitempty"`
	NotDestinationIPs   []netip.Prefix `json:"notDestinationIps,omitempty"`
	DestinationPorts    []uint16       `json:"destinationPorts,omitempty"`
	NotDestinationPorts []uint16       `json:"notDestinationPorts,omitempty"`
}

type stringMatch struct {
	Exact    *string    `json:",omitempty"`
	Prefix   *string    `json:",omitempty"`
	Suffix   *string    `json:",omitempty"`
	Presence []struct{} `json:",omitzero"`
}

type account struct {
	Namespace string `json:"namespace"`
	Name      string `json:"serviceAccount"`
}

func policyOf(p *mesh.Policy) Policy {
	return Policy{
		Name: p.Name, Namespace: p.Namespace,
		Scope: camel(p.Scope.String()), Action: either(p.Deny, "Deny", "Allow"), DryRun: p.DryRun,
		Rules: mapList(p.Rules, func(rule mesh.Rule) [][]match {
			return mapList(rule, func(clause mesh.Clause) []match { return mapList(clause, matchOf) })
		}),
	}
}

func matchOf(m mesh.Match) match {
	accountOf := func(a mesh.Account) account { return account(a) }
	return match{
		Namespaces: mapList(m.Namespaces.Any, stringMatchOf), NotNamespaces: mapList(m.Namespaces.Not, stringMatchOf),
		Principals: mapList(m.Principals.Any, stringMatchOf), NotPrincipals: mapList(m.Principals.Not, stringMatchOf),
		ServiceAccounts: mapList(m.ServiceAccounts.Any, accountOf), NotServiceAccounts: mapList(m.ServiceAccounts.Not, accountOf),
		SourceIPs: m.SourceIPs.Any, NotSourceIPs: m.SourceIPs.Not,
		DestinationIPs: m.DestinationIPs.Any, NotDestinationIPs: m.DestinationIPs.Not,
		DestinationPorts: m.DestinationPorts.Any, NotDestinationPorts: m.DestinationPorts.Not,
	}
}

func stringMatchOf(m mesh.StringMatch) stringMatch {
	switch m.Kind {
	case mesh.Prefix:
		return stringMatch{Prefix: &m.Value}
	case mesh.Suffix:
		return stringMatch{Suffix: &m.Value}
	case mesh.Presence:
		return stringMatch{Presence: []struct{}{}}
	}
	return stringMatch{Exact: &m.Value}
}
