package explain

import (
	"encoding/json"
	"maps"
	"slices"
	"strings"

	istio "istio.io/api/security/v1beta1"
	typeapi "istio.io/api/type/v1beta1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"

	"github.com/ambientd/ambientd/internal/control/translate"
	"github.com/ambientd/ambientd/internal/kube/crd"
	"github.com/ambientd/ambientd/internal/mesh"
)

const peerAuthentication = "PeerAuthentication"

// PoliciesOf names the objects whose policy a workload's proxy enforces.
func (w *World) PoliciesOf(server *mesh.Workload) (names []string) {
	for key := range w.Snapshot.PoliciesFor(server) {
		names = append(names, w.origin(key, server))
	}
	return names
}

// origin names the object from which a proxy's policy was made.
func (w *World) origin(policy string, server *mesh.Workload) string {
	if w.policies[policy] != nil {
		return "AuthorizationPolicy " + policy
	}
	if !strings.Contains(policy, "converted_") {
		return "the generated policy " + policy
	}
	var podLabels map[string]string
	if pod := w.podOf(server); pod != nil {
		podLabels = pod.Labels
	}
	if auth := w.translator.StrictBecause(server.Namespace, podLabels); auth != nil {
		return peerAuthentication + " " + key(auth)
	}
	return peerAuthentication
}

// RefusesPlaintext reports whether a workload's policies keep out a client with no identity.
func (w *World) RefusesPlaintext(server *mesh.Workload) bool {
	return !w.Snapshot.Authorize(server, mesh.Connection{}).Allowed
}

func (e *explainer) authorize(w *World, hop *Hop, server *mesh.Workload, c mesh.Connection) {
	verdict := w.Snapshot.Authorize(server, c)
	hop.Decision, hop.Policies = w.Describe(verdict.Decision, server), w.PoliciesOf(server)
	if verdict.HasDryRun {
		hop.DryRun = new(w.Describe(verdict.DryRun, server))
	}
	for _, report := range w.Reports {
		if name := report.Kind + " " + key(report.Object); w == e.World && report.Problem != "" && slices.Contains(hop.Policies, name) {
			e.note("%s: %s", name, report.Problem)
		}
	}
}

// noteUnsent names the policies that select a pod and that no proxy is given.
func (e *explainer) noteUnsent(server *mesh.Workload) {
	pod := e.podOf(server)
	for _, report := range e.Reports {
		policy, ok := report.Object.(*crd.AuthorizationPolicy)
		if ok && pod != nil && len(translate.Targets(policy)) == 0 && !report.Accepted && report.Problem != "" && (policy.Namespace == pod.Namespace || policy.Namespace == e.options.RootNamespace) &&
			labels.SelectorFromValidatedSet(policy.Spec.GetSelector().GetMatchLabels()).Matches(labels.Set(pod.Labels)) {
			e.note("%s %s: %s", report.Kind, key(policy), report.Problem)
		}
	}
}

// Describe puts a proxy's decision in terms of the objects that users wrote.
func (w *World) Describe(d mesh.Decision, server *mesh.Workload) Decision {
	out := Decision{Verdict: Deny, Reason: map[mesh.Reason]string{
		mesh.NoAllowMatched: "there are ALLOW policies, and none matches",
		mesh.DenyMatched:    "a DENY policy matches",
		mesh.PolicyMissing:  "a policy is missing",
		mesh.NoAllowPolicy:  "nothing denies it, and no ALLOW policy applies",
		mesh.AllowMatched:   "an ALLOW policy matches",
		mesh.NotDeclared:    d.String(),
	}[d.Reason]}
	if d.Allowed {
		out.Verdict = Allow
	}
	if d.Policy == "" {
		return out
	}
	out.Policy = w.origin(d.Policy, server)
	if strings.HasPrefix(out.Policy, peerAuthentication) {
		out.Reason = "STRICT mode refuses plaintext"
	}
	if policy := w.policies[d.Policy]; policy != nil {
		if rule := translate.WrittenRule(policy, d.Rule); rule >= 0 {
			text, _ := json.Marshal(policy.Spec.GetRules()[rule]) // It was read from JSON.
			out.Rule, out.RuleText = &rule, string(text)
		}
	}
	return out
}

func targetsService(policy *crd.AuthorizationPolicy, svc *mesh.Service) bool {
	return svc != nil && policy.Namespace == svc.Namespace && slices.ContainsFunc(translate.Targets(policy), func(ref *typeapi.PolicyTargetReference) bool {
		return (ref.GetKind() == "Service" || ref.GetKind() == "ServiceEntry") && ref.GetName() == svc.Name
	})
}

// noteProblems passes on what control says of a service, and of the policies that target it.
func (e *explainer) noteProblems(svc *mesh.Service) {
	for _, report := range e.Reports {
		o := report.Object
		policy, isPolicy := o.(*crd.AuthorizationPolicy)
		itself := strings.HasPrefix(report.Kind, "Service") && o.GetNamespace() == svc.Namespace && o.GetName() == svc.Name
		if report.Problem != "" && (itself || isPolicy && targetsService(policy, svc)) {
			e.note("%s %s: %s", report.Kind, key(o), report.Problem)
		}
	}
}

// atWaypoint judges the policies that target a waypoint or its service as a
// proxy would, which takes every HTTP condition at its strictest. So what it
// allows is allowed, and what it denies is denied unless HTTP plays a part.
func (e *explainer) atWaypoint(c mesh.Candidate) Hop {
	hop := Hop{To: e.peer(c.Workload, c.NextHop.Addr()), Role: "waypoint", Port: c.NextHop.Port(), MTLS: true, ClientIdentity: e.client.Identity}
	hop.To.Capture = "it ends the tunnel itself"
	var gateway string
	if pod := e.podOf(c.Workload); pod != nil {
		gateway = pod.Labels[gatewayLabel]
	}
	var attached []metav1.Object
	custom := false
	for _, name := range slices.Sorted(maps.Keys(e.policies)) {
		policy := e.policies[name]
		targets := func(ref *typeapi.PolicyTargetReference) bool {
			switch ref.GetKind() {
			case "Gateway":
				return policy.Namespace == c.Workload.Namespace && ref.GetName() == gateway
			case "GatewayClass":
				return policy.Namespace == e.options.RootNamespace
			}
			return false
		}
		if !e.options.Owns(policy) || !slices.ContainsFunc(translate.Targets(policy), targets) && !targetsService(policy, c.Service) {
			continue
		}
		custom = custom || policy.Spec.GetAction() == istio.AuthorizationPolicy_CUSTOM
		attached = append(attached, &crd.AuthorizationPolicy{
			ObjectMeta: policy.ObjectMeta, SpecError: policy.SpecError, Unread: policy.Unread,
			Spec: &istio.AuthorizationPolicy{Action: policy.Spec.GetAction(), Rules: policy.Spec.GetRules()},
		})
	}
	inner, err := NewWorld(e.options, attached)
	if err != nil {
		hop.Decision = Decision{Verdict: Depends, Reason: err.Error()}
		return hop
	}
	// In a namespace of its own, this stand-in meets exactly the policies that it lists.
	standIn := &mesh.Workload{Profile: &mesh.Profile{}}
	for policy := range inner.Snapshot.Policies() {
		standIn.Policies = append(standIn.Policies, policy.Key)
	}
	slices.Sort(standIn.Policies)
	e.authorize(inner, &hop, standIn, mesh.Connection{Source: e.Source.Address, Identity: e.client.Identity, Destination: e.Destination})
	inexact := slices.ContainsFunc(inner.Reports, func(r translate.Report) bool { return r.Accepted && r.Problem != "" })
	if hop.Verdict == Deny && inexact || hop.Verdict == Allow && custom {
		hop.Decision = Decision{Verdict: Depends, Reason: "the waypoint decides for each HTTP request"}
	}
	return hop
}
