package translate

import (
	"fmt"
	"slices"
	"strings"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/ambientd/ambientd/internal/kube/crd"
	"github.com/ambientd/ambientd/internal/mesh/xds/workload"
)

// Report tells how the mesh took an object.
type Report struct {
	Kind   string
	Object metav1.Object
	// Accepted is false when the object, as it was written, plays no part.
	Accepted bool
	// Problem is empty when the object has all the effect that it asks for.
	Problem string
}

// LeftToWaypoints reports whether the object is a policy that is in order, and that no proxy gets.
func (r Report) LeftToWaypoints() bool { return !r.Accepted && r.Problem == "" }

// Reports covers each of Istio's objects, and each Service or Namespace that has a
// problem. Call it after Flush. Its cost does not grow with pods.
func (t *Translator) Reports() (out []Report) {
	add := func(kind string, o metav1.Object, accepted bool, notes ...string) {
		if t.discovered(o.GetNamespace()) {
			out = append(out, Report{kind, o, accepted, strings.Join(notes, "; ")})
		}
	}
	for _, policy := range t.policies.sorted() {
		sent, notes := t.forProxies(policy)
		add("AuthorizationPolicy", policy, sent != nil && policy.SpecError == nil, append(notes, t.targetNotes(policy)...)...)
	}
	for _, auth := range t.peerAuths.sorted() {
		accepted, notes := t.peerAuthNotes(auth)
		add("PeerAuthentication", auth, accepted, notes...)
	}
	for _, entry := range t.serviceEntries.sorted() {
		add("ServiceEntry", entry, len(t.servicesOf(entry)) > 0, t.serviceEntryNotes(entry)...)
	}
	for _, entry := range t.workloadEntries.sorted() {
		if err := checkWorkloadEntry(entry); err != nil {
			add("WorkloadEntry", entry, false, err.Error())
		} else {
			add("WorkloadEntry", entry, true)
		}
	}
	for _, service := range t.services.sorted() {
		if _, err := t.bindService(&workload.Service{}, service); err != nil {
			add("Service", service, true, err.Error())
		}
	}
	for _, namespace := range t.namespaces.sorted() {
		if _, err := t.options.egressMode(namespace); err != nil && t.discovered(namespace.Name) {
			out = append(out, Report{"Namespace", namespace, true, err.Error()})
		}
	}
	return out
}

func (t *Translator) peerAuthNotes(auth *crd.PeerAuthentication) (accepted bool, notes []string) {
	wide := t.namespaceWide(auth.Namespace)
	switch {
	case hasSelector(auth) && auth.Namespace == t.options.RootNamespace:
		return false, []string{"a selector has no effect in the root namespace"}
	case !hasSelector(auth) && wide != auth:
		return false, []string{fmt.Sprintf("the older PeerAuthentication %s sets the mode of this namespace", wide.Name)}
	case auth.SpecError != nil:
		return false, []string{fmt.Sprintf("%v, so it counts as STRICT on every port", unreadError(auth.Unread, auth.SpecError))}
	case !hasSelector(auth) && len(auth.Spec.GetPortLevelMtls()) > 0:
		return true, []string{"portLevelMtls has no effect without a selector"}
	}
	for port := range auth.Spec.GetPortLevelMtls() {
		if !validPort(port) {
			notes = append(notes, fmt.Sprintf("port %d is not from 1 to 65535", port))
		}
	}
	slices.Sort(notes)
	return true, notes
}

func (t *Translator) serviceEntryNotes(entry *crd.ServiceEntry) (notes []string) {
	if err := checkServiceEntry(entry); err != nil {
		return []string{err.Error()}
	}
	if t.visibility(entry.Namespace) == visibleToNone {
		return []string{"the mesh's serviceEntryVisibility is NONE for this namespace"}
	}
	if _, seen := t.audienceOf(entry); !seen {
		return []string{"its exportTo names no namespace that may see it"}
	}
	for _, host := range entry.Spec.GetHosts() {
		switch first, own := inNamespace(t.resolved[host], entry.Namespace), madeFrom(t.resolved[host], source{fromServiceEntry, refOf(entry)}); {
		case first == nil:
		case first.source.kind == fromService:
			notes = append(notes, fmt.Sprintf("host %s belongs to the Service %s", host, first.source.name))
		case own == nil:
			notes = append(notes, fmt.Sprintf("host %s belongs to the older ServiceEntry %s, which has another waypoint", host, first.source.name))
		case hasUDPPort(entry) && wantsAllocation(entry, host) && datagramAddresses(entry) == nil && (len(entry.Spec.GetEndpoints()) > 0 || own.selector != nil || own.waypoint != nil):
			notes = append(notes, fmt.Sprintf("UDP to host %s is lost, since DNS gives an address that only the proxy serves; give the entry addresses", host))
		}
	}
	if _, err := t.bindService(&workload.Service{}, entry); err != nil {
		notes = append(notes, err.Error())
	}
	return notes
}

func unreadError(fields []string, cause error) error {
	return fmt.Errorf("cannot read %s (%w)", strings.Join(fields, ", "), cause)
}
