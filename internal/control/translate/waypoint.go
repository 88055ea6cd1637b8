package translate

import (
	"fmt"
	"slices"
	"strconv"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"

	"github.com/ambientd/ambientd/internal/kube/crd"
	"github.com/ambientd/ambientd/internal/mesh/xds/security"
	"github.com/ambientd/ambientd/internal/mesh/xds/workload"
)

const (
	labelUseWaypoint = "istio.io/use-waypoint"
	labelUseCanary   = "istio.io/use-waypoint-canary"
)

// chosenWaypoint reads a label that names a waypoint, and its -namespace
// companion. It takes both from the first set that has the label.
func chosenWaypoint(label, namespace string, sets ...map[string]string) (ref, bool) {
	for _, set := range sets {
		if name, ok := set[label]; ok {
			return ref{firstLabel(set, namespace, label+"-namespace"), name}, name != "none" && name != ""
		}
	}
	return ref{}, false
}

// usable returns a waypoint if it takes this kind of traffic from this namespace.
func (t *Translator) usable(name ref, namespace, traffic string) (*waypoint, error) {
	w := t.waypoints[name]
	switch {
	case w == nil || w.address == nil:
		return nil, fmt.Errorf("waypoint %s does not exist or has no address", name)
	case !w.admits(namespace, t.namespace(namespace).Labels):
		return nil, fmt.Errorf("the allowedRoutes of waypoint %s do not admit namespace %s", name, namespace)
	case w.traffic != traffic && w.traffic != "all":
		return nil, fmt.Errorf("waypoint %s is for %s traffic, not %s traffic", name, w.traffic, traffic)
	}
	return w, nil
}

func (w *waypoint) admits(namespace string, namespaceLabels labels.Set) bool {
	switch w.allowed.From {
	case "All":
		return true
	case "Selector":
		selector, err := metav1.LabelSelectorAsSelector(w.allowed.Selector)
		return err == nil && selector.Matches(namespaceLabels)
	}
	return namespace == w.namespace
}

// bindWorkload gives w its waypoint, and returns it. A waypoint's own pods have
// none, and get its inbound binding instead.
func (t *Translator) bindWorkload(w *workload.Workload, namespace string, own map[string]string) *waypoint {
	if self := t.waypoints[ref{namespace, own[labelGatewayName]}]; self != nil {
		w.ApplicationTunnel = self.binding
		return nil
	}
	name, ok := chosenWaypoint(labelUseWaypoint, namespace, own, t.namespace(namespace).Labels)
	if !ok {
		return nil
	}
	via, err := t.usable(name, namespace, "workload")
	if err != nil {
		return nil
	}
	w.Waypoint = via.address
	return via
}

// bindService gives m the waypoints that its Service or ServiceEntry chooses,
// and returns the primary one. With an error there may still be a primary.
func (t *Translator) bindService(m *workload.Service, o metav1.Object) (*waypoint, error) {
	own, namespace := o.GetLabels(), t.namespace(o.GetNamespace())
	if managed := own["gateway.istio.io/managed"]; managed == "istio.io-mesh-controller" || managed == "istio.io-eastwest-controller" {
		return nil, nil
	}
	usable := func(name ref) (*waypoint, error) {
		if _, entry := o.(*crd.ServiceEntry); entry && name.namespace != namespace.Name && t.visibility(namespace.Name) == visibleToNamespace {
			return nil, fmt.Errorf("an entry that only its namespace sees cannot use waypoint %s", name)
		}
		return t.usable(name, namespace.Name, "service")
	}
	name, ok := chosenWaypoint(labelUseWaypoint, namespace.Name, own, namespace.Labels)
	if !ok {
		return nil, nil
	}
	primary, err := usable(name)
	if err != nil {
		return nil, fmt.Errorf("%w, so traffic goes direct", err)
	}
	const labelIngress, annotationWeight = "istio.io/ingress-use-waypoint", "istio.io/use-waypoint-canary-weight"
	m.Waypoint = primary.address
	m.IngressUseWaypoint, _ = strconv.ParseBool(firstLabel(own, namespace.Labels[labelIngress], labelIngress))

	var inherited metav1.ObjectMeta
	if _, chosenHere := own[labelUseWaypoint]; !chosenHere {
		inherited = namespace.ObjectMeta
	}
	name, ok = chosenWaypoint(labelUseCanary, namespace.Name, own, inherited.Labels)
	if !ok {
		return primary, nil
	}
	weightText := firstLabel(o.GetAnnotations(), firstLabel(inherited.Annotations, "0", annotationWeight), annotationWeight)
	weight, err := strconv.Atoi(weightText)
	if err != nil || weight < 0 || weight > 100 {
		return primary, fmt.Errorf("the canary weight %q is not a number from 0 to 100", weightText)
	}
	canary, err := usable(name)
	if err != nil {
		return primary, fmt.Errorf("%w, so there is no canary", err)
	} else if canary == primary {
		return primary, fmt.Errorf("the canary %s is the primary waypoint", name)
	}
	m.WeightedWaypoints = []*workload.WeightedWaypoint{
		{Destination: primary.address, Weight: uint32(100 - weight)},
		{Destination: canary.address, Weight: uint32(weight)},
	}
	return primary, nil
}

// policyName names the policy that admits the waypoint, or is zero if there is none.
func (w *waypoint) policyName() ref {
	if w == nil || len(w.accounts) == 0 {
		return ref{}
	}
	return ref{w.namespace, "istio_allow_waypoint_" + w.namespace + "_" + w.name}
}

// waypointPolicyNames returns the policies of the waypoints that a workload is behind.
func waypointPolicyNames(own *waypoint, services []*service) (names []string) {
	add := func(w *waypoint) {
		if name := w.policyName(); name != (ref{}) {
			names = append(names, name.String())
		}
	}
	add(own)
	for _, s := range services {
		add(s.waypoint)
	}
	slices.Sort(names)
	return slices.Compact(names)
}

func (t *Translator) waypointPolicies() map[string]*security.Authorization {
	out := map[string]*security.Authorization{}
	for _, w := range t.waypoints {
		name := w.policyName()
		if name == (ref{}) {
			continue
		}
		match := &security.Match{}
		for _, account := range w.accounts {
			match.Principals = append(match.Principals, stringMatch(t.options.TrustDomain+"/ns/"+w.namespace+"/sa/"+account))
		}
		out[name.String()] = attachedPolicy(name, security.Action_ALLOW, allOf(match))
	}
	return out
}
