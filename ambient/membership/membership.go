package membership

import (
	"fmt"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
)

// Labels and annotations that take part in the decision.
const (
	// ModeLabel, on a pod or a namespace, is what the default selectors read.
	ModeLabel   = "istio.io/dataplane-mode"
	ModeAmbient = "ambient"
	ModeNone    = "none"

	// RevisionLabel, on a pod or a namespace, names the revision that serves it.
	RevisionLabel = "istio.io/rev"

	// SidecarAnnotation marks a pod that has a sidecar, whatever its value.
	SidecarAnnotation = "sidecar.istio.io/status"
	// ResetLabel, with the value "true" on a pod or its namespace, ends the connections that predate its enrolment.
	ResetLabel = "ambient.istio.io/reset-existing"
)

// Reason says why a pod is in the mesh or out of it.
type Reason string

// The reasons, in the order in which Decide considers them.
const (
	HostNetwork       Reason = "HostNetwork"
	Sidecar           Reason = "Sidecar"
	ExcludedNamespace Reason = "ExcludedNamespace"
	Finished          Reason = "Finished"
	NodeProxy         Reason = "NodeProxy"
	OtherRevision     Reason = "OtherRevision"
	Selected          Reason = "Selected"
	OptedOut          Reason = "OptedOut"
	EnrolledByDefault Reason = "EnrolledByDefault"
	NotSelected       Reason = "NotSelected"
	// OwnKernel takes the place of a reason for membership.
	OwnKernel Reason = "OwnKernel"
)

// Decision is the verdict on one pod.
type Decision struct {
	Member bool   `json:"member"`
	Reason Reason `json:"reason"`
	// Detail is the reason as a phrase for people.
	Detail string `json:"detail"`
	// OptOut says how the pod asks to stay out of a mesh that it would be in. A Member has asked in vain.
	OptOut string `json:"optOut,omitempty"`
	// ExclusionsForbidden says that neither that nor annotations that exclude some of its traffic have an effect.
	ExclusionsForbidden bool `json:"exclusionsForbidden,omitempty"`
}

// Policy holds the settings that decide membership. The zero value selects no pod.
type Policy struct {
	// Selectors admit a pod when any one of them matches.
	Selectors Selectors `json:"selectors"`
	// ExcludeNamespaces are never enrolled, whatever their labels.
	ExcludeNamespaces []string `json:"excludeNamespaces,omitempty"`
	// SystemNamespace is where pods labelled app=ztunnel are node proxies.
	SystemNamespace string `json:"systemNamespace"`
	// EnrollByDefault also admits every pod that no selector matches, unless
	// the pod or its namespace has ModeLabel set to ModeNone, or it is cluster DNS.
	EnrollByDefault bool `json:"enrollByDefault,omitempty"`
	// Revision, when set, admits only pods whose RevisionLabel, or else their
	// namespace's, has this value. No label counts as "default".
	Revision string `json:"revision,omitempty"`
	// ForbidExclusions is the default for namespaces without ExclusionsLabel.
	ForbidExclusions bool `json:"forbidExclusions,omitempty"`
}

// Default returns the policy of an agent that is given no settings.
func Default() Policy {
	return Policy{
		Selectors:         DefaultSelectors(),
		ExcludeNamespaces: []string{"kube-system", "istio-system"},
		SystemNamespace:   "istio-system",
	}
}

// Decide says whether pod belongs in the mesh. Only the labels of namespace are read.
func (p Policy) Decide(pod *corev1.Pod, namespace *corev1.Namespace) Decision {
	decision, exempt := p.decide(pod, namespace), isExempt(pod, namespace)
	forbidden := p.forbidsExclusions(namespace) && !exempt
	if plain := withoutOptOuts(pod, namespace); plain != nil && !decision.Member && !exempt {
		if otherwise := p.decide(plain, namespace); otherwise.Member {
			otherwise.OptOut, decision.OptOut = decision.Detail, decision.Detail
			if forbidden {
				decision = otherwise
			}
		}
	}
	decision.ExclusionsForbidden = forbidden
	if class := pod.Spec.RuntimeClassName; decision.Member && class != nil && hasOwnKernel(*class) {
		return out(OwnKernel, "runtime class "+*class+" has a network stack of its own, whose traffic the mesh cannot see")
	}
	return decision
}

// hasOwnKernel knows the usual names of gVisor's and Kata's runtime classes. The agent knows the
// others by their pods' interfaces. With host networking, gVisor uses the node's stack.
func hasOwnKernel(class string) bool {
	family, variant, _ := strings.Cut(class, "-")
	return slices.Contains([]string{"gvisor", "runsc", "kata"}, family) && !strings.Contains(variant, "host")
}

func (p Policy) decide(pod *corev1.Pod, namespace *corev1.Namespace) Decision {
	_, hasSidecar := pod.Annotations[SidecarAnnotation]
	switch {
	case pod.Spec.HostNetwork:
		return out(HostNetwork, "the pod uses the host's network")
	case hasSidecar:
		return out(Sidecar, "the pod has a sidecar")
	case slices.Contains(p.ExcludeNamespaces, pod.Namespace):
		return out(ExcludedNamespace, "namespace "+pod.Namespace+" is excluded")
	case HasFinished(pod):
		return out(Finished, "the pod has finished")
	case pod.Namespace == p.SystemNamespace && pod.Labels["app"] == "ztunnel":
		return out(NodeProxy, "the pod is a node proxy")
	}
	if revision := revisionOf(pod, namespace); p.Revision != "" && revision != p.Revision {
		return out(OtherRevision, fmt.Sprintf("the pod belongs to revision %q, and the agent serves %q", revision, p.Revision))
	}
	if selector, ok := p.Selectors.match(pod.Labels, namespace.Labels); ok {
		return Decision{Member: true, Reason: Selected, Detail: selector.description}
	}
	switch {
	case pod.Labels[ModeLabel] == ModeNone:
		return out(OptedOut, "the pod is labelled "+ModeLabel+"="+ModeNone)
	case namespace.Labels[ModeLabel] == ModeNone:
		return out(OptedOut, "the namespace is labelled "+ModeLabel+"="+ModeNone)
	case p.EnrollByDefault && isClusterDNS(pod):
		return out(NotSelected, "cluster DNS is not enrolled by default, since proxies need it to find control")
	case p.EnrollByDefault:
		return Decision{Member: true, Reason: EnrolledByDefault, Detail: "pods are enrolled by default"}
	}
	return out(NotSelected, "no selector matches the pod and its namespace")
}

// HasFinished reports whether a pod's containers have all ended for good.
func HasFinished(pod *corev1.Pod) bool {
	return pod.Status.Phase == corev1.PodSucceeded || pod.Status.Phase == corev1.PodFailed
}

func out(reason Reason, detail string) Decision {
	return Decision{Reason: reason, Detail: detail}
}

// isClusterDNS knows the labels of kubeadm's manifests, CoreDNS's chart and OpenShift's operator. An
// application's own name server may have them too, but only the cluster's cannot use the cluster's.
func isClusterDNS(pod *corev1.Pod) bool {
	app := pod.Labels["k8s-app"]
	labelled := app == "kube-dns" || app == "coredns" || pod.Labels["dns.operator.openshift.io/daemonset-dns"] != ""
	return labelled && pod.Spec.DNSPolicy == corev1.DNSDefault
}

func revisionOf(pod *corev1.Pod, namespace *corev1.Namespace) string {
	if revision := pod.Labels[RevisionLabel]; revision != "" {
		return revision
	}
	if revision := namespace.Labels[RevisionLabel]; revision != "" {
		return revision
	}
	return "default"
}
