package mesh

import "slices"

// AuthorizeByWalking is Authorize with no index: it adds every policy in turn, and tries its rules in order.
func (s *Snapshot) AuthorizeByWalking(w *Workload, c Connection) Verdict {
	j := newJudgement(c)
	for key, p := range s.PoliciesFor(w) {
		if p == nil {
			j.add(key, nil)
			continue
		}
		j.addFinding(finding{p, slices.IndexFunc(p.Rules, func(rule Rule) bool { return rule.matches(&j.request) })})
	}
	return j.Verdict
}

// RulesCompared returns how many rules Authorize holds a connection against.
func (s *Snapshot) RulesCompared(w *Workload, c Connection) int {
	j := newJudgement(c)
	j.addAll(s, w)
	return j.compared
}
