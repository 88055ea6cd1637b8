// Package flow is the format of a proxy's /flows: who has connected to whom, and what became of it.
package flow

import (
	"net/netip"
	"time"
)

// End is a client or a server. One that the mesh does not know has only its address.
type End struct {
	Namespace string `json:"namespace,omitempty"`
	Workload  string `json:"workload,omitempty"`
	Pod       string `json:"pod,omitempty"`
	// Identity is the end's SPIFFE URI. Only in mutual TLS has it been proved.
	Identity string     `json:"identity,omitempty"`
	Address  netip.Addr `json:"address,omitzero"`
}

// Verdict is what became of a flow's connections.
type Verdict string

// The verdicts.
const (
	Allow Verdict = "allow"
	// Deny is a refusal by policy, and Failed any other end before the server was reached.
	Deny   Verdict = "deny"
	Failed Verdict = "failed"
)

// Outcome is a verdict with its cause.
type Outcome struct {
	Verdict Verdict `json:"verdict"`
	// Policy is the NAMESPACE/NAME of the one that matched.
	Policy string `json:"policy,omitempty"`
	Reason string `json:"reason,omitempty"`
}

// Key is what the connections of one flow have in common.
type Key struct {
	// Inbound says that the server's proxy reports it, and not the client's.
	Inbound     bool `json:"inbound"`
	Source      End  `json:"source"`
	Destination End  `json:"destination"`
	// Port is the server's own. Outside the cluster, or where no server was chosen, it and the address are what was dialled.
	Port uint16 `json:"port"`
	// Service is the hostname of the Service or ServiceEntry that was addressed.
	Service string `json:"service,omitempty"`
	// Outside says that the destination is not the cluster's own. Name is then what the client had looked up, if that is known.
	Outside bool   `json:"outside,omitempty"`
	Name    string `json:"name,omitempty"`
	// Unverified says that Name came from a name server of the client's own choice, which restricted egress does not heed.
	Unverified bool `json:"unverified,omitempty"`
	MutualTLS  bool `json:"mtls"`
	// Old connections predate their pod's enrolment. They do not pass through its proxy, so their bytes are not counted.
	Old bool `json:"old,omitempty"`
	Outcome
	// DryRun is the outcome if dry-run policies were enforced and audited egress restricted. It is absent if there are none.
	DryRun Outcome `json:"dryRun,omitzero"`
}

// Counts are those of all of a flow's connections.
type Counts struct {
	Connections uint64 `json:"connections"`
	Open        int64  `json:"open"`
	// BytesUp go from source to destination.
	BytesUp   uint64 `json:"bytesUp"`
	BytesDown uint64 `json:"bytesDown"`
	// Last is when a connection was last open.
	First time.Time `json:"first"`
	Last  time.Time `json:"last"`
}

// Add takes in another flow's counts.
func (c *Counts) Add(other Counts) {
	c.Connections += other.Connections
	c.Open += other.Open
	c.BytesUp += other.BytesUp
	c.BytesDown += other.BytesDown
	if c.First.IsZero() || other.First.Before(c.First) {
		c.First = other.First
	}
	if other.Last.After(c.Last) {
		c.Last = other.Last
	}
}

// Flow is one row of a table.
type Flow struct {
	Key
	Counts
}

// Local returns the end whose proxy reports the flow.
func (k *Key) Local() *End {
	if k.Inbound {
		return &k.Destination
	}
	return &k.Source
}

// Coverage says how far back a table goes for the pods of one namespace.
type Coverage struct {
	Namespace string    `json:"namespace"`
	Since     time.Time `json:"since"`
	// Forgotten counts the flows that were dropped for lack of room. None of them was open after ForgottenUntil.
	Forgotten      uint64    `json:"forgotten,omitempty"`
	ForgottenUntil time.Time `json:"forgottenUntil,omitzero"`
}

// Table is what one proxy holds.
type Table struct {
	// Limit is how many flows it keeps. At 0 it records none.
	Limit    int        `json:"limit"`
	Coverage []Coverage `json:"coverage"`
	Flows    []Flow     `json:"flows"`
}
