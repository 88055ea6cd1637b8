package cli

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/ambientd/ambientd/internal/ctl/explain"
)

func printExplanation(p *printer, e *explain.Explanation) {
	const shownPaths = 10
	verdict := func(v explain.Verdict) string {
		paint := map[explain.Verdict]func(string) string{explain.Allow: p.good, explain.Deny: p.bad, explain.Unreachable: p.bad, explain.Depends: p.warn}
		return paint[v](strings.ToUpper(string(v)))
	}
	var rows [][]string
	row := func(label, text string) {
		if text != "" {
			rows = append(rows, []string{label, text})
		}
	}
	peer := func(label string, peer explain.Peer, port uint16) {
		text := peer.Name
		if peer.Address.IsValid() {
			text += " " + peer.Address.String()
		}
		if port != 0 {
			text += fmt.Sprintf(" port %d", port)
		}
		if peer.Node != "" {
			text += " on " + peer.Node
		}
		row(p.bold(label), strings.TrimSpace(text))
		if peer.Captured {
			row("  captured", "yes: "+peer.Capture)
		} else {
			row("  captured", "no: "+peer.Capture)
		}
	}
	peer("Source", e.Source, 0)
	if e.UDP {
		row(p.bold("Sends"), e.Destination.String()+" over UDP")
	} else {
		row(p.bold("Dials"), e.Destination.String())
	}
	row("  service", e.Service)
	// If some paths are left out, those that fail are the ones to see.
	paths := slices.Clone(e.Paths)
	slices.SortStableFunc(paths, func(a, b explain.Path) int { return cmp.Compare(b.Verdict, a.Verdict) })
	for i, path := range paths[:min(len(paths), shownPaths)] {
		if len(paths) > 1 {
			row(p.bold(fmt.Sprint("Path ", i+1)), fmt.Sprintf("%.3g%% of connections", 100*path.Share))
		}
		for _, hop := range path.Hops {
			if hop.Role != "" {
				peer(strings.ToUpper(hop.Role[:1])+hop.Role[1:], hop.To, hop.Port)
			}
			if hop.MTLS {
				transport := "mTLS (HBONE)"
				if hop.Role == "endpoint" && hop.TunnelPort == hop.Port {
					transport += ", on the application's port for the CNI to judge"
				}
				row("  transport", transport)
				if hop.Joined {
					row("  bytes go", "from socket to socket inside the node's proxy, and onto no network")
				}
				row("  client is", hop.ClientIdentity)
				row("  server is", hop.To.Identity)
			} else if hop.Role != "" {
				row("  transport", "plaintext")
			}
			if hop.NetworkPolicy != "" {
				row("  network", p.bad("BLOCKED")+": "+hop.NetworkPolicy)
			}
			row("  policies", strings.Join(hop.Policies, ", "))
			row("  decision", verdict(hop.Verdict)+": "+hop.Reason)
			row("  by", hop.Policy)
			if hop.Rule != nil {
				row(fmt.Sprintf("  rules[%d]", *hop.Rule), hop.RuleText)
			}
			if d := hop.DryRun; d != nil {
				row("  dry run", verdict(d.Verdict)+": "+cmp.Or(d.Policy, d.Reason))
			}
		}
	}
	if len(paths) > shownPaths {
		row(p.bold("More"), fmt.Sprintf("%d further paths are in -o yaml", len(paths)-shownPaths))
	}
	for _, note := range e.Notes {
		row(p.warn("Note"), note)
	}
	if e.Probe != nil && e.Probe.Open {
		row(p.bold("Probe"), "connected: "+e.Probe.Detail)
	} else if e.Probe != nil {
		row(p.bold("Probe"), "failed: "+e.Probe.Detail)
	}
	if e.Verdict != explain.Deny && e.Blocked() != "" {
		row(p.bold("Verdict"), verdict(e.Verdict)+" in the mesh, but a NetworkPolicy blocks it if the CNI enforces them")
	} else {
		row(p.bold("Verdict"), verdict(e.Verdict))
	}
	p.table(rows...)
}
