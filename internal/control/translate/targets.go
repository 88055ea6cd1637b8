package translate

import (
	"fmt"
	"slices"

	typeapi "istio.io/api/type/v1beta1"

	"github.com/ambientd/ambientd/internal/kube/crd"
	"github.com/ambientd/ambientd/internal/mesh/xds/workload"
)

// Targets returns what a policy names in targetRefs and targetRef.
func Targets(policy *crd.AuthorizationPolicy) []*typeapi.PolicyTargetReference {
	if one := policy.Spec.GetTargetRef(); one != nil {
		return append(slices.Clip(policy.Spec.GetTargetRefs()), one)
	}
	return policy.Spec.GetTargetRefs()
}

// targetNotes names the targets at which nothing enforces a policy. Gateways are another controller's to judge.
func (t *Translator) targetNotes(policy *crd.AuthorizationPolicy) (notes []string) {
	for _, target := range Targets(policy) {
		kind, name := target.GetKind(), ref{policy.Namespace, target.GetName()}
		service := t.services.get(name)
		switch {
		case kind == "Service" && service == nil, kind == "ServiceEntry" && t.serviceEntries.get(name) == nil:
			notes = append(notes, fmt.Sprintf("its target, the %s %s, does not exist", kind, name.name))
		case kind == "ServiceEntry" && t.servicesOf(t.serviceEntries.get(name)) == nil:
			notes = append(notes, fmt.Sprintf("its target, the ServiceEntry %s, is not accepted", name.name))
		case kind == "Service":
			if via, _ := t.bindService(&workload.Service{}, service); via == nil {
				notes = append(notes, fmt.Sprintf("the Service %s has no waypoint, so the policy is not enforced there", name.name))
			}
		}
	}
	return notes
}
