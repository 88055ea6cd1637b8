package translate

import (
	"fmt"
	"slices"

	typeapi "istio.io/api/type/v1beta1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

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
		var object metav1.Object
		switch {
		case kind == "Service" && t.services.get(name) != nil:
			object = t.services.get(name)
		case kind == "ServiceEntry" && t.serviceEntries.get(name) != nil:
			object = t.serviceEntries.get(name)
		case kind == "Service" || kind == "ServiceEntry":
			notes = append(notes, fmt.Sprintf("its target, the %s %s, does not exist", kind, name.name))
			continue
		default:
			continue
		}
		if via, _ := t.bindService(&workload.Service{}, object); via == nil {
			notes = append(notes, fmt.Sprintf("the %s %s has no waypoint, so the policy is not enforced there", kind, name.name))
		}
	}
	return notes
}
