package mesh

import (
	"slices"
	"strings"
)

// policySet is the policies of the whole mesh, or of one namespace.
type policySet struct {
	namespace string
	// policies is sorted by key.
	policies []*Policy
	// kinds holds them by action and by whether they are dry runs. Of each kind, only the first match counts.
	kinds [4]policyKind
}

// policyKind is policies in order, with all their rules in one list.
type policyKind struct {
	policies []*Policy
	// ends has the position in rules that follows each policy's last.
	ends  []int
	rules []Rule
	index *ruleIndex
}

// with returns a set that has the policies of s after the changes, or nil if there are none. s may be nil.
// changes has nil for a key that is to go.
func (s *policySet) with(namespace string, changes map[string]*Policy) *policySet {
	if s == nil {
		s = &policySet{}
	}
	next := &policySet{namespace: namespace}
	for _, p := range s.policies {
		if _, changed := changes[p.Key]; !changed {
			next.policies = append(next.policies, p)
		}
	}
	for _, p := range changes {
		if p != nil {
			next.policies = append(next.policies, p)
		}
	}
	if len(next.policies) == 0 {
		return nil
	}
	slices.SortFunc(next.policies, func(a, b *Policy) int { return strings.Compare(a.Key, b.Key) })
	for _, p := range next.policies {
		kind := &next.kinds[p.kind()]
		kind.policies = append(kind.policies, p)
	}
	for i := range next.kinds {
		if kind := &next.kinds[i]; slices.Equal(kind.policies, s.kinds[i].policies) {
			*kind = s.kinds[i]
		} else {
			kind.gatherRules()
		}
	}
	return next
}

func (p *Policy) kind() (kind int) {
	if p.Deny {
		kind |= 1
	}
	if p.DryRun {
		kind |= 2
	}
	return kind
}

func (k *policyKind) gatherRules() {
	for _, p := range k.policies {
		k.rules = append(k.rules, p.Rules...)
		k.ends = append(k.ends, len(k.rules))
	}
	k.index = newRuleIndex(k.rules)
}

// finding is a policy, and its first rule that matches or -1.
type finding struct {
	policy *Policy
	rule   int
}

// find returns the first policy that matches. If none does, any of them stands for all.
func (k *policyKind) find(r *request) finding {
	position := k.index.first(k.rules, r)
	if position < 0 {
		return finding{k.policies[0], -1}
	}
	i, _ := slices.BinarySearch(k.ends, position+1)
	return finding{k.policies[i], position - (k.ends[i] - len(k.policies[i].Rules))}
}

// addSet has the effect of adding each policy in turn. s may be nil.
func (j *judgement) addSet(s *policySet) {
	if s == nil {
		return
	}
	findings := make([]finding, 0, len(s.kinds))
	for i := range s.kinds {
		if kind := &s.kinds[i]; len(kind.policies) > 0 {
			findings = append(findings, kind.find(&j.request))
		}
	}
	slices.SortFunc(findings, func(a, b finding) int { return strings.Compare(a.policy.Key, b.policy.Key) })
	for _, f := range findings {
		j.addFinding(f)
	}
}
