package live

import (
	"cmp"

	corev1 "k8s.io/api/core/v1"

	"github.com/ambientd/ambientd/ambient/membership"
	"github.com/ambientd/ambientd/ambient/status"
)

// Memberships says which pods the agents enrol. The zero value has the default policy.
type Memberships struct {
	byNode map[string]*membership.Policy
	// usual stands in for an agent that did not report its own.
	usual *membership.Policy
}

// MembershipsOf collects the policies that agents report. If none does, the defaults stand in.
func MembershipsOf(agents []Answer[*status.Node]) Memberships {
	m, assumed := Memberships{byNode: map[string]*membership.Policy{}}, membership.Default()
	for _, agent := range Serving(agents) {
		if agent.Err == nil && agent.Value.Membership != nil {
			m.byNode[agent.Node], m.usual = agent.Value.Membership, agent.Value.Membership
		} else if agent.variable("AMBIENT_ENROLL_BY_DEFAULT") == "true" {
			assumed.EnrollByDefault = true
		}
	}
	m.usual = cmp.Or(m.usual, &assumed)
	return m
}

// On returns the policy of a node's agent. For "" it is that of any agent.
func (m Memberships) On(node string) membership.Policy {
	if policy := cmp.Or(m.byNode[node], m.usual); policy != nil {
		return *policy
	}
	return membership.Default()
}

// Decide says whether a pod belongs in the mesh. Its namespace may be nil.
func (m Memberships) Decide(pod *corev1.Pod, namespace *corev1.Namespace) membership.Decision {
	return m.On(pod.Spec.NodeName).Decide(pod, cmp.Or(namespace, &corev1.Namespace{}))
}
