package membership

import (
	"cmp"
	"maps"

	corev1 "k8s.io/api/core/v1"
)

// ExclusionsLabel on a namespace says whether its pods may take themselves, or some of their traffic, out of the
// mesh. Any value but ExclusionsAllow forbids that. It overrides [Policy.ForbidExclusions].
const (
	ExclusionsLabel  = "ambient.istio.io/exclusions"
	ExclusionsAllow  = "allow"
	ExclusionsForbid = "forbid"
)

// ExemptLabelPrefix, followed by a service account's name, is a namespace label whose value ExclusionsAllow exempts
// that account's pods. Waypoints and gateways need it, but for the one that the namespace itself uses.
const ExemptLabelPrefix = "exclusions.ambient.istio.io/"

// isExempt goes by what the namespace says, since a pod's author can give it a waypoint's labels.
func isExempt(pod *corev1.Pod, namespace *corev1.Namespace) bool {
	account := cmp.Or(pod.Spec.ServiceAccountName, "default")
	return namespace.Labels[ExemptLabelPrefix+account] == ExclusionsAllow || namespace.Labels["istio.io/use-waypoint"] == account
}

func (p Policy) forbidsExclusions(namespace *corev1.Namespace) bool {
	if value, labelled := namespace.Labels[ExclusionsLabel]; labelled {
		return value != ExclusionsAllow
	}
	return p.ForbidExclusions
}

// withoutOptOuts returns a pod without what its author can write to keep it out of the mesh, or nil if it has none
// of that. Its word that it has a sidecar counts in a namespace that asks for them.
func withoutOptOuts(pod *corev1.Pod, namespace *corev1.Namespace) *corev1.Pod {
	_, claimsSidecar := pod.Annotations[SidecarAnnotation]
	claimsSidecar = claimsSidecar && namespace.Labels["istio-injection"] != "enabled" && namespace.Labels[RevisionLabel] == ""
	if !claimsSidecar && pod.Labels[ModeLabel] != ModeNone && pod.Labels[RevisionLabel] == "" {
		return nil
	}
	plain := *pod
	plain.Labels, plain.Annotations = maps.Clone(pod.Labels), maps.Clone(pod.Annotations)
	delete(plain.Labels, RevisionLabel)
	if pod.Labels[ModeLabel] == ModeNone {
		delete(plain.Labels, ModeLabel)
	}
	if claimsSidecar {
		delete(plain.Annotations, SidecarAnnotation)
	}
	return &plain
}
