package translate

import (
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"

	"github.com/ambientd/ambientd/internal/kube/crd"
	"github.com/ambientd/ambientd/internal/mesh/xds/workload"
)

// LabelEgress on a namespace says what its pods may reach outside the cluster.
const LabelEgress = "ambient.istio.io/egress"

// egressMode takes a value that it cannot read as the strictest, and says so.
func (o Options) egressMode(namespace *corev1.Namespace) (workload.EgressMode, error) {
	switch value, labelled := namespace.Labels[LabelEgress]; {
	case !labelled:
		return o.defaultEgress, nil
	case value == "allow":
		return workload.EgressMode_EGRESS_ALLOW, nil
	case value == "audit":
		return workload.EgressMode_EGRESS_AUDIT, nil
	case value == "restrict":
		return workload.EgressMode_EGRESS_RESTRICT, nil
	default:
		return workload.EgressMode_EGRESS_RESTRICT, fmt.Errorf("the label %s is %q and not allow, audit or restrict, so it counts as restrict", LabelEgress, value)
	}
}

// EgressMode returns that of a namespace's workloads.
func (t *Translator) EgressMode(namespace string) workload.EgressMode {
	mode, _ := t.options.egressMode(t.namespace(namespace)) // Reports has the error.
	return mode
}

func limitsEgress(namespace *corev1.Namespace) bool {
	mode, _ := Options{}.egressMode(namespace)
	return mode != workload.EgressMode_EGRESS_ALLOW
}

// targetedEntries returns the ServiceEntries that a policy names, whether they exist or not.
func targetedEntries(policy *crd.AuthorizationPolicy) (entries []ref) {
	for _, target := range Targets(policy) {
		if entry := (ref{policy.Namespace, target.GetName()}); target.GetKind() == "ServiceEntry" && !slices.Contains(entries, entry) {
			entries = append(entries, entry)
		}
	}
	return entries
}

// indexTargets files a policy that a proxy can enforce under the entries that it targets, or takes it out.
func (t *Translator) indexTargets(policy *crd.AuthorizationPolicy, add bool) {
	if policy == nil || !forWaypoint(policy) {
		return
	}
	if sent, _ := authorization(policy, t.options); sent == nil {
		return
	}
	for _, name := range targetedEntries(policy) {
		t.entryPolicies.update(name, refOf(policy), add)
		if entry := t.serviceEntries.get(name); entry != nil {
			t.staleHosts.Insert(entry.Spec.GetHosts()...)
		}
	}
}

// narrowsEntry reports whether a policy targets an entry that has no waypoint, for which the clients' proxies enforce it.
func (t *Translator) narrowsEntry(policy *crd.AuthorizationPolicy) bool {
	return slices.ContainsFunc(targetedEntries(policy), func(name ref) bool {
		entry := t.serviceEntries.get(name)
		return entry != nil && slices.ContainsFunc(t.servicesOf(entry), func(s *service) bool { return s.waypoint == nil })
	})
}

// policiesOn returns the keys of the policies that clients' proxies enforce for an entry.
func (t *Translator) policiesOn(s *service) (keys []string) {
	if s.waypoint == nil {
		for _, policy := range t.entryPolicies[s.source.ref] {
			keys = append(keys, policy.String())
		}
	}
	slices.Sort(keys)
	return keys
}

// markPoliciesOn marks the policies whose being sent depends on these claims.
func (t *Translator) markPoliciesOn(claims []*service) {
	for _, s := range claims {
		if s.source.kind == fromServiceEntry {
			for _, policy := range t.entryPolicies[s.source.ref] {
				t.stale.Insert(source{fromPolicy, policy})
			}
		}
	}
}
