package mesh

import (
	"iter"
	"net/netip"
	"slices"
	"strings"
)

const identityScheme = "spiffe://"

// Connection is what policy knows about an inbound connection.
type Connection struct {
	// Source is the TCP peer's address.
	Source netip.Addr
	// Identity is the SPIFFE URI in the peer's certificate, or empty for plaintext.
	Identity string
	// Destination is the Target's Address.
	Destination netip.AddrPort
}

// Reason says why a connection is allowed or denied.
type Reason uint8

// The reasons.
const (
	// NoAllowMatched denies: there are ALLOW policies, and none matches.
	NoAllowMatched Reason = iota
	// DenyMatched denies: a DENY policy matches.
	DenyMatched
	// PolicyMissing denies for now: the workload lists a policy that the
	// snapshot lacks. Workloads and policies arrive in no fixed order, so
	// this is normal for a moment when a policy is created or deleted.
	PolicyMissing
	// NoAllowPolicy allows: nothing denies, and no ALLOW policy applies.
	NoAllowPolicy
	// AllowMatched allows: nothing denies, and an ALLOW policy matches.
	AllowMatched
	// NotDeclared denies: the client's egress is restricted, and no ServiceEntry declares the destination.
	NotDeclared
)

// Decision is the outcome of a set of policies.
type Decision struct {
	Allowed bool
	Reason  Reason
	// Policy is the key of the policy that matched or is missing.
	Policy string
	// Rule is the index of that policy's matching rule, or -1.
	Rule int
}

// String gives the reason, in ztunnel's words where it has them.
func (d Decision) String() string {
	switch d.Reason {
	case DenyMatched:
		return "explicitly denied by: " + d.Policy
	case PolicyMissing:
		return "policy " + d.Policy + " has not arrived"
	case NoAllowPolicy:
		return "no allow policies, allow"
	case AllowMatched:
		return "allowed by: " + d.Policy
	case NotDeclared:
		return "egress is restricted, and no ServiceEntry declares the destination"
	}
	return "allow policies exist, but none allowed"
}

// Verdict is the decision to enforce, and the result of a dry run.
type Verdict struct {
	Decision
	// HasDryRun says that dry-run policies apply. DryRun is what would be
	// decided if they were enforced too.
	HasDryRun bool
	DryRun    Decision
}

// Denial is the error of a denied connection.
type Denial struct{ Decision }

func (d *Denial) Error() string { return "connection closed due to policy rejection: " + d.String() }

// Err returns a *Denial, or nil if the connection is allowed.
func (v Verdict) Err() error {
	if v.Allowed {
		return nil
	}
	return &Denial{v.Decision}
}

// request is a Connection in the form that matches compare.
type request struct {
	source      netip.Addr
	destination netip.AddrPort
	principal   string
	account     Account
	// compared counts the rules that it has been held against.
	compared int
}

// unopposed is the verdict where no policy applies.
var unopposed = Verdict{
	Decision: Decision{Allowed: true, Reason: NoAllowPolicy, Rule: -1},
	DryRun:   Decision{Allowed: true, Reason: NoAllowPolicy, Rule: -1},
}

// Authorize applies w's policies to an inbound connection.
func (s *Snapshot) Authorize(w *Workload, c Connection) Verdict {
	j := newJudgement(c)
	j.addAll(s, w)
	return j.Verdict
}

// judgement is the verdict of the policies that have been added so far.
type judgement struct {
	request
	Verdict
}

func newJudgement(c Connection) judgement {
	r := request{source: plain(c.Source), destination: plainPort(c.Destination)}
	if principal, ok := strings.CutPrefix(c.Identity, identityScheme); ok {
		r.principal, r.account = principal, AccountOf(principal)
	}
	return judgement{r, unopposed}
}

// AccountOf reads an identity, with or without its scheme.
func AccountOf(identity string) (a Account) {
	_, path, _ := strings.Cut(identity, "/ns/")
	a.Namespace, a.Name, _ = strings.Cut(path, "/sa/")
	return a
}

// addAll adds what PoliciesFor yields.
func (j *judgement) addAll(s *Snapshot, w *Workload) {
	j.addSet(s.globalPolicies)
	j.addSet(s.policySet(w.Namespace))
	for _, key := range w.Policies {
		if p := s.Policy(key); !p.covers(w.Namespace) {
			j.add(key, p)
		}
	}
}

// add takes nil for a policy that has not arrived.
func (j *judgement) add(key string, p *Policy) {
	if p != nil {
		j.addFinding(finding{p, p.index.first(p.Rules, &j.request)})
		return
	}
	missing := Decision{Reason: PolicyMissing, Policy: key, Rule: -1}
	j.DryRun.consider(missing)
	j.consider(missing)
}

func (j *judgement) addFinding(f finding) {
	d := Decision{Reason: NoAllowMatched, Rule: -1}
	switch p := f.policy; {
	case f.rule >= 0 && p.Deny:
		d = Decision{Reason: DenyMatched, Policy: p.Key, Rule: f.rule}
	case f.rule >= 0:
		d = Decision{Allowed: true, Reason: AllowMatched, Policy: p.Key, Rule: f.rule}
	case p.Deny:
		d = unopposed.Decision
	}
	j.DryRun.consider(d)
	if f.policy.DryRun {
		j.HasDryRun = true
	} else {
		j.consider(d)
	}
}

// consider keeps the first decision of the strongest kind.
func (d *Decision) consider(other Decision) {
	strength := [...]int{NoAllowPolicy: 0, NoAllowMatched: 1, AllowMatched: 2, PolicyMissing: 3, DenyMatched: 4}
	if strength[other.Reason] > strength[d.Reason] {
		*d = other
	}
}

// PoliciesFor yields the key of each policy that applies to w: the mesh's, its
// namespace's, then those that it lists. A policy that has not arrived is nil.
func (s *Snapshot) PoliciesFor(w *Workload) iter.Seq2[string, *Policy] {
	return func(yield func(string, *Policy) bool) {
		for _, set := range []*policySet{s.globalPolicies, s.policySet(w.Namespace)} {
			if set != nil && slices.ContainsFunc(set.policies, func(p *Policy) bool { return !yield(p.Key, p) }) {
				return
			}
		}
		for _, key := range w.Policies {
			if p := s.Policy(key); !p.covers(w.Namespace) && !yield(key, p) {
				return
			}
		}
	}
}
