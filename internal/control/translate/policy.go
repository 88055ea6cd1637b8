package translate

import (
	"fmt"
	"slices"
	"strconv"
	"strings"

	istio "istio.io/api/security/v1beta1"
	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/ambientd/ambientd/internal/kube/crd"
	"github.com/ambientd/ambientd/internal/mesh/xds/security"
)

// forWaypoint reports whether a policy is a waypoint's business, and not that of a server's proxy.
func forWaypoint(policy *crd.AuthorizationPolicy) bool { return len(Targets(policy)) > 0 }

// authorization returns a policy as proxies get it, or nil, and a note on each
// way in which that differs from what was written.
func authorization(policy *crd.AuthorizationPolicy, options Options) (*security.Authorization, []string) {
	spec := policy.Spec
	out := &security.Authorization{Name: policy.Name, Namespace: policy.Namespace}
	out.DryRun, _ = strconv.ParseBool(policy.Annotations["istio.io/dry-run"])
	switch action := spec.GetAction(); {
	case action == istio.AuthorizationPolicy_AUDIT || action == istio.AuthorizationPolicy_CUSTOM:
		return nil, []string{fmt.Sprintf("the action %s needs a waypoint, so the policy is not enforced", action)}
	case out.DryRun && !options.DryRunPolicies:
		return nil, []string{"dry runs are off, so the policy is not sent; start control without --dry-run-policies=false"}
	case action != istio.AuthorizationPolicy_ALLOW:
		out.Action = security.Action_DENY
	}
	switch {
	case len(spec.GetSelector().GetMatchLabels()) > 0, forWaypoint(policy):
		out.Scope = security.Scope_WORKLOAD_SELECTOR
	case policy.Namespace != options.RootNamespace:
		out.Scope = security.Scope_NAMESPACE
	}

	if policy.SpecError != nil {
		cause := unreadError(policy.Unread, policy.SpecError)
		if out.Action == security.Action_ALLOW && slices.Equal(policy.Unread, []string{"rules"}) {
			return out, []string{fmt.Sprintf("%v, so the policy allows nothing", cause)}
		}
		// Any other field that is unread may have been meant to say DENY.
		out.Action, out.Groups = security.Action_DENY, []*security.Group{{}}
		return out, []string{fmt.Sprintf("%v, so the policy denies everything that it selects", cause)}
	}
	c := ruleConverter{namespace: policy.Namespace, deny: out.Action == security.Action_DENY, needsWaypoint: sets.New[string](), invalid: sets.New[string]()}
	for _, rule := range spec.GetRules() {
		out.Groups = append(out.Groups, c.groups(rule)...)
	}
	effect := "allows less than it says"
	if c.deny {
		effect = "denies more than it says"
	}
	var notes []string
	if len(c.needsWaypoint) > 0 {
		notes = append(notes, fmt.Sprintf("only a waypoint can check %s, so the policy %s", strings.Join(sets.List(c.needsWaypoint), ", "), effect))
	}
	if len(c.invalid) > 0 {
		notes = append(notes, fmt.Sprintf("invalid %s, so the policy %s", strings.Join(sets.List(c.invalid), ", "), effect))
	}
	return out, notes
}

// WrittenRule returns the index in spec.rules of the rule from which a group of
// the translated policy came, or -1. A rule can become several groups, or none.
func WrittenRule(policy *crd.AuthorizationPolicy, group int) int {
	if policy.SpecError != nil || group < 0 {
		return -1
	}
	deny := policy.Spec.GetAction() != istio.AuthorizationPolicy_ALLOW
	c := ruleConverter{namespace: policy.Namespace, deny: deny, needsWaypoint: sets.New[string](), invalid: sets.New[string]()}
	for i, rule := range policy.Spec.GetRules() {
		group -= len(c.groups(rule))
		if group < 0 {
			return i
		}
	}
	return -1
}

// forProxies is authorization, but with nothing for a policy that is left to waypoints.
func (t *Translator) forProxies(policy *crd.AuthorizationPolicy) (*security.Authorization, []string) {
	if forWaypoint(policy) && !t.narrowsEntry(policy) {
		return nil, nil
	}
	return authorization(policy, t.options)
}

func (t *Translator) sentPolicy(policy *crd.AuthorizationPolicy) *security.Authorization {
	sent, _ := t.forProxies(policy)
	return sent
}

// attachedBy returns the selector of a policy that is sent and has one.
func (t *Translator) attachedBy(policy *crd.AuthorizationPolicy) map[string]string {
	if policy == nil || forWaypoint(policy) || t.sentPolicy(policy) == nil {
		return nil
	}
	return policy.Spec.GetSelector().GetMatchLabels()
}

func (t *Translator) selectorPolicies(namespace string, labels map[string]string) (names []string) {
	matched := t.policyMatcher.match(namespace, labels)
	if root := t.options.RootNamespace; namespace != root {
		matched = append(matched, t.policyMatcher.match(root, labels)...)
	}
	for _, r := range matched {
		names = append(names, r.String())
	}
	slices.Sort(names)
	return names
}
