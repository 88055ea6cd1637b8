package translate

import (
	"maps"
	"slices"

	istio "istio.io/api/security/v1beta1"

	"github.com/ambientd/ambientd/internal/kube/crd"
	"github.com/ambientd/ambientd/internal/kube/resource"
	"github.com/ambientd/ambientd/internal/mesh/xds/security"
)

// Names of generated policies have an underscore, which no object's name can.

func (t *Translator) strictPolicyName() ref {
	return ref{t.options.RootNamespace, "istio_converted_static_strict"}
}

func portPolicyName(auth ref) ref {
	return ref{auth.namespace, "converted_peer_authentication_" + auth.name}
}

func attachedPolicy(name ref, action security.Action, groups ...*security.Group) *security.Authorization {
	return &security.Authorization{Name: name.name, Namespace: name.namespace, Scope: security.Scope_WORKLOAD_SELECTOR, Action: action, Groups: groups}
}

// allOf returns a group that needs every one of the matches.
func allOf(matches ...*security.Match) *security.Group {
	group := &security.Group{}
	for _, match := range matches {
		group.Rules = append(group.Rules, &security.Rules{Matches: []*security.Match{match}})
	}
	return group
}

// plaintext matches a peer with no identity, on the given ports or on all.
func plaintext(ports ...uint32) *security.Match {
	return &security.Match{NotPrincipals: []*security.StringMatch{stringMatch("*")}, DestinationPorts: ports}
}

// strictPolicy is there as soon as any PeerAuthentication is, so that it has
// reached the proxies before a workload names it.
func (t *Translator) strictPolicy() *security.Authorization {
	for namespace := range t.peerAuths {
		if t.discovered(namespace) {
			return attachedPolicy(t.strictPolicyName(), security.Action_DENY, allOf(plaintext()))
		}
	}
	return nil
}

func isStrict(setting *istio.PeerAuthentication_MutualTLS, inherited bool) bool {
	switch setting.GetMode() {
	case istio.PeerAuthentication_MutualTLS_UNSET:
		return inherited
	case istio.PeerAuthentication_MutualTLS_PERMISSIVE, istio.PeerAuthentication_MutualTLS_DISABLE:
		return false
	}
	return true
}

// demandsTLS takes an object that cannot be read as STRICT.
func demandsTLS(auth *crd.PeerAuthentication, inherited bool) bool {
	if auth == nil {
		return inherited
	}
	return auth.SpecError != nil || isStrict(auth.Spec.GetMtls(), inherited)
}

func hasSelector(auth *crd.PeerAuthentication) bool {
	return len(auth.Spec.GetSelector().GetMatchLabels()) > 0
}

func oldest(auths []*crd.PeerAuthentication) *crd.PeerAuthentication {
	if len(auths) == 0 {
		return nil
	}
	return slices.MinFunc(auths, resource.ByAge)
}

// namespaceWide returns the object that sets the mode of a whole namespace.
func (t *Translator) namespaceWide(namespace string) *crd.PeerAuthentication {
	return oldest(t.widePeerAuths[namespace])
}

func (t *Translator) namespaceIsStrict(namespace string) bool {
	return demandsTLS(t.namespaceWide(namespace), demandsTLS(t.namespaceWide(t.options.RootNamespace), false))
}

// portModes returns a workload-level object's mode, and the ports that differ from it.
func (t *Translator) portModes(auth *crd.PeerAuthentication) (strict bool, exceptions []uint32) {
	strict = demandsTLS(auth, t.namespaceIsStrict(auth.Namespace))
	if auth.SpecError != nil {
		return strict, nil
	}
	ports := auth.Spec.GetPortLevelMtls()
	for _, port := range slices.Sorted(maps.Keys(ports)) {
		if validPort(port) && isStrict(ports[port], strict) != strict {
			exceptions = append(exceptions, port)
		}
	}
	return strict, exceptions
}

// portPolicy returns nil for an object that treats all ports alike.
func (t *Translator) portPolicy(auth *crd.PeerAuthentication) *security.Authorization {
	strict, exceptions := t.portModes(auth)
	if len(exceptions) == 0 || !hasSelector(auth) || auth.Namespace == t.options.RootNamespace {
		return nil
	}
	var groups []*security.Group
	if strict {
		matches := []*security.Match{plaintext()}
		for _, port := range exceptions {
			matches = append(matches, &security.Match{NotDestinationPorts: []uint32{port}})
		}
		groups = append(groups, allOf(matches...))
	} else {
		for _, port := range exceptions {
			groups = append(groups, allOf(plaintext(port)))
		}
	}
	return attachedPolicy(portPolicyName(refOf(auth)), security.Action_DENY, groups...)
}

// StrictBecause returns the PeerAuthentication that has the last word on a
// workload's mode, or nil. Call it after Flush.
func (t *Translator) StrictBecause(namespace string, labels map[string]string) *crd.PeerAuthentication {
	for _, auth := range []*crd.PeerAuthentication{t.selecting(namespace, labels), t.namespaceWide(namespace), t.namespaceWide(t.options.RootNamespace)} {
		if auth != nil && (demandsTLS(auth, false) || hasSelector(auth) && len(auth.Spec.GetPortLevelMtls()) > 0) {
			return auth
		}
	}
	return nil
}

// selecting returns the workload-level object that is in force for a workload, or nil.
func (t *Translator) selecting(namespace string, labels map[string]string) *crd.PeerAuthentication {
	if namespace == t.options.RootNamespace {
		return nil
	}
	return oldest(t.peerMatcher.match(namespace, labels))
}

// peerPolicies names the policy, if any, that keeps plaintext from a workload.
func (t *Translator) peerPolicies(namespace string, labels map[string]string) []string {
	own := t.selecting(namespace, labels)
	strict := t.namespaceIsStrict(namespace)
	if own != nil {
		var exceptions []uint32
		strict, exceptions = t.portModes(own)
		if len(exceptions) > 0 {
			return []string{portPolicyName(refOf(own)).String()}
		}
	}
	if strict {
		return []string{t.strictPolicyName().String()}
	}
	return nil
}
