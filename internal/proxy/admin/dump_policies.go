package admin

import (
	"net/netip"

	"github.com/ambientd/ambientd/internal/mesh"
)

type policyDump struct {
	Name      string          `json:"name"`
	Namespace string          `json:"namespace"`
	Scope     string          `json:"scope"`
	Action    string          `json:"action"`
	DryRun    bool            `json:"dryRun"`
	Rules     [][][]matchDump `json:"rules"`
}

type matchDump struct {
	Namespaces          []stringDump   `json:"namespaces,omitempty"`
	NotNamespaces       []stringDump   `json:"notNamespaces,omitempty"`
	Principals          []stringDump   `json:"principals,omitempty"`
	NotPrincipals       []stringDump   `json:"notPrincipals,omitempty"`
	ServiceAccounts     []accountDump  `json:"serviceAccounts,omitempty"`
	NotServiceAccounts  []accountDump  `json:"notServiceAccounts,omitempty"`
	SourceIPs           []netip.Prefix `json:"sourceIps,omitempty"`
	NotSourceIPs        []netip.Prefix `json:"notSourceIps,omitempty"`
	DestinationIPs      []netip.Prefix `json:"destinationIps,omitempty"`
	NotDestinationIPs   []netip.Prefix `json:"notDestinationIps,omitempty"`
	DestinationPorts    []uint16       `json:"destinationPorts,omitempty"`
	NotDestinationPorts []uint16       `json:"notDestinationPorts,omitempty"`
}

type stringDump struct {
	Exact    *string    `json:",omitempty"`
	Prefix   *string    `json:",omitempty"`
	Suffix   *string    `json:",omitempty"`
	Presence []struct{} `json:",omitzero"`
}

type accountDump struct {
	Namespace string `json:"namespace"`
	Name      string `json:"serviceAccount"`
}

func dumpPolicy(p *mesh.Policy) policyDump {
	return policyDump{
		Name: p.Name, Namespace: p.Namespace,
		Scope: camel(p.Scope.String()), Action: either(p.Deny, "Deny", "Allow"), DryRun: p.DryRun,
		Rules: mapList(p.Rules, func(rule mesh.Rule) [][]matchDump {
			return mapList(rule, func(clause mesh.Clause) []matchDump { return mapList(clause, dumpMatch) })
		}),
	}
}

func dumpMatch(m mesh.Match) matchDump {
	account := func(a mesh.Account) accountDump { return accountDump(a) }
	return matchDump{
		Namespaces: mapList(m.Namespaces.Any, dumpString), NotNamespaces: mapList(m.Namespaces.Not, dumpString),
		Principals: mapList(m.Principals.Any, dumpString), NotPrincipals: mapList(m.Principals.Not, dumpString),
		ServiceAccounts: mapList(m.ServiceAccounts.Any, account), NotServiceAccounts: mapList(m.ServiceAccounts.Not, account),
		SourceIPs: m.SourceIPs.Any, NotSourceIPs: m.SourceIPs.Not,
		DestinationIPs: m.DestinationIPs.Any, NotDestinationIPs: m.DestinationIPs.Not,
		DestinationPorts: m.DestinationPorts.Any, NotDestinationPorts: m.DestinationPorts.Not,
	}
}

func dumpString(m mesh.StringMatch) stringDump {
	switch m.Kind {
	case mesh.Prefix:
		return stringDump{Prefix: &m.Value}
	case mesh.Suffix:
		return stringDump{Suffix: &m.Value}
	case mesh.Presence:
		return stringDump{Presence: []struct{}{}}
	}
	return stringDump{Exact: &m.Value}
}
