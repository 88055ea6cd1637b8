package explain

import (
	"fmt"
	"net/netip"

	"github.com/ambientd/ambientd/internal/sys/probe"
)

// Verdict is what becomes of a connection.
type Verdict string

// The verdicts.
const (
	Allow Verdict = "allow"
	// Deny is a refusal by policy.
	Deny Verdict = "deny"
	// Unreachable is any other refusal, such as of a service with no endpoint.
	Unreachable Verdict = "unreachable"
	// Depends means that the outcome turns on the endpoint chosen, on an HTTP
	// request, on a sidecar or another cluster, or on something that is not known.
	Depends Verdict = "depends"
)

// Explanation is the account of one connection.
type Explanation struct {
	Verdict Verdict `json:"verdict"`
	Source  Peer    `json:"source"`
	// Destination is the address that the source dials.
	Destination netip.AddrPort `json:"destination"`
	UDP         bool           `json:"udp,omitempty"`
	Service     string         `json:"service,omitempty"`
	// Paths has one entry for each way that the connection can go.
	Paths []Path   `json:"paths"`
	Notes []string `json:"notes,omitempty"`
	// Probe is what became of a real connection, if one was made.
	Probe *probe.Result `json:"probe,omitempty"`
}

// Objection says how the outcome departs from an expected verdict, which may be
// empty, or from the probe. It returns "" if all agree.
func (e *Explanation) Objection(expected Verdict) string {
	opened, failed := e.Probe != nil && e.Probe.Open, e.Probe != nil && !e.Probe.Open
	switch {
	case expected != "" && expected != e.Verdict:
		return fmt.Sprintf("expected %s, but the verdict is %s", expected, e.Verdict)
	case e.Verdict == Allow && e.Blocked() != "" && (failed || expected != "" && !opened):
		return "the mesh allows it, but " + e.Blocked()
	case e.Verdict == Allow && failed:
		return `the mesh should allow it, but the probe failed: check that the application listens on that port, then "ambientctl status"`
	case opened && (e.Verdict == Deny || e.Verdict == Unreachable):
		return "the probe was not refused"
	}
	return ""
}

// Peer is one end of a hop.
type Peer struct {
	// Name is NAMESPACE/NAME, or empty for an address that the mesh does not know.
	Name     string     `json:"name,omitempty"`
	Address  netip.Addr `json:"address,omitzero"`
	Node     string     `json:"node,omitempty"`
	Identity string     `json:"identity,omitempty"`
	// Captured is true if this connection passes through the peer's proxy. Capture says why, or why not.
	Captured bool   `json:"captured"`
	Capture  string `json:"capture"`
}

// Path is one way from the source to an application.
type Path struct {
	// Share is the part of all connections that go this way.
	Share   float64 `json:"share"`
	Verdict Verdict `json:"verdict"`
	Hops    []Hop   `json:"hops"`
}

// Hop is one connection on the wire, and the decision at its end.
type Hop struct {
	To Peer `json:"to"`
	// Role is "endpoint", "waypoint" or "gateway", or empty if no route was found.
	Role string `json:"role,omitempty"`
	Port uint16 `json:"port,omitempty"`
	MTLS bool   `json:"mtls"`
	// TunnelPort is the port that the network sees, if the hop has a tunnel.
	TunnelPort uint16 `json:"tunnelPort,omitempty"`
	// Joined says that only the request takes the tunnel, and that the node's proxy then joins the two sockets.
	Joined bool `json:"joined,omitempty"`
	// ClientIdentity is what the client's certificate proves.
	ClientIdentity string `json:"clientIdentity,omitempty"`
	Decision
	// Policies are all those that were considered.
	Policies []string `json:"policies,omitempty"`
	// NetworkPolicy says what stops this hop before the mesh decides, on a CNI that enforces them.
	NetworkPolicy string `json:"networkPolicy,omitempty"`
	// DryRun is the decision if dry-run policies were enforced too.
	DryRun *Decision `json:"dryRun,omitempty"`
}

// Decision names what decides a hop.
type Decision struct {
	Verdict Verdict `json:"verdict"`
	Reason  string  `json:"reason"`
	// Policy is "KIND NAMESPACE/NAME".
	Policy string `json:"policy,omitempty"`
	// Rule is an index of spec.rules.
	Rule     *int   `json:"rule,omitempty"`
	RuleText string `json:"ruleText,omitempty"`
}
