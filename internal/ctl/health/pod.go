package health

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/ambientd/ambientd/ambient/membership"
	"github.com/ambientd/ambientd/ambient/status"
	"github.com/ambientd/ambientd/internal/agent/podcapture"
	"github.com/ambientd/ambientd/internal/mesh/dump"
	"github.com/ambientd/ambientd/netns/redirect"
)

// The values of a Pod's Listeners and Certificate. Unknown stands for what no part could report.
const (
	Unknown = "unknown"

	ListenersUp      = "up"
	ListenersMissing = "missing"

	CertificateValid       = "valid"
	CertificateNone        = "none"
	CertificatePending     = "pending"
	CertificateUnavailable = "unavailable"
)

// Pod sets side by side what should be true of a pod and what is.
type Pod struct {
	Namespace string `json:"namespace"`
	Name      string `json:"name"`
	Node      string `json:"node"`
	// Membership is what the labels ask for.
	Membership  membership.Decision `json:"membership"`
	Annotation  string              `json:"annotation,omitempty"`
	Rules       status.Rules        `json:"rules"`
	Listeners   string              `json:"listeners"`
	Certificate string              `json:"certificate"`
	Expires     time.Time           `json:"expires,omitzero"`
	// PlaintextConnections predate enrolment. Plaintext lists the first of them.
	PlaintextConnections int                 `json:"plaintextConnections"`
	Plaintext            []status.Connection `json:"plaintext,omitempty"`
	// Exclusions are the annotations that keep some of a member's traffic from the proxy.
	Exclusions []string `json:"exclusions,omitempty"`
	// Leaving is true while the pod's new connections are outside the mesh, and older ones finish through the proxy.
	Leaving bool `json:"leaving,omitempty"`
	// Problem is the cause of the pod's first Problem.
	Problem string `json:"problem,omitempty"`

	// byAgent is empty if no agent reported on the pod.
	byAgent status.Pod
	// inProxy is true if the proxy lists the pod, and certificateState is then in the proxy's words.
	inProxy          bool
	certificateState string
}

func (pod *Pod) String() string { return pod.Namespace + "/" + pod.Name }

// describe joins what the API, the proxy and the agent say of a pod. The agent reads the kernel, so its word is the last.
func (f *Facts) describe(object *corev1.Pod, node Node) Pod {
	pod := Pod{
		Namespace: object.Namespace, Name: object.Name, Node: object.Spec.NodeName, Annotation: object.Annotations[status.Annotation],
		Membership: f.Memberships.Decide(object, f.Namespaces[object.Namespace]),
		Rules:      status.RulesUnknown, Listeners: Unknown, Certificate: Unknown,
	}
	if node.held != nil {
		pod.readProxy(node.held, cmp.Or(object.Spec.ServiceAccountName, "default"), f.Now)
	} else if node.Proxy == nil || !node.Proxy.Running {
		pod.Listeners = ListenersMissing
	}
	if i := slices.IndexFunc(node.reported, func(p status.Pod) bool { return p.Namespace == pod.Namespace && p.Name == pod.Name }); i >= 0 {
		pod.readAgent(node.reported[i])
	}
	if pod.Membership.Member {
		capture, _ := podcapture.Permitted(redirect.Config{}, object.Annotations, pod.Membership) // The agent reports what is ignored.
		pod.Exclusions = podcapture.Exclusions(capture)
	}
	return pod
}

func (pod *Pod) readAgent(seen status.Pod) {
	pod.byAgent, pod.Membership, pod.Rules = seen, seen.Membership, seen.Rules
	pod.PlaintextConnections, pod.Plaintext = seen.PlaintextConnections, seen.Plaintext
	pod.Leaving = seen.State == status.StateLeaving
	if seen.Listening {
		pod.Listeners = ListenersUp
	} else if seen.Netns != "" && !pod.hasFault(status.Unreadable) {
		pod.Listeners = ListenersMissing
	}
}

func (pod *Pod) readProxy(held *dump.Local, account string, now time.Time) {
	pod.Listeners, pod.Certificate = ListenersMissing, CertificateNone
	for _, p := range held.Pods {
		if p.Info.Namespace == pod.Namespace && p.Info.Name == pod.Name {
			pod.inProxy, pod.Listeners = true, ListenersUp
		}
	}
	for _, c := range held.Certificates {
		if !pod.inProxy || !strings.HasSuffix(c.Identity, "/ns/"+pod.Namespace+"/sa/"+account) {
			continue
		}
		pod.Certificate, pod.certificateState = CertificateUnavailable, c.State
		switch {
		case c.State == dump.Available && len(c.CertChain) > 0 && c.CertChain[0].NotAfter.After(now):
			pod.Certificate, pod.Expires = CertificateValid, c.CertChain[0].NotAfter
		case c.State == dump.Available:
			pod.certificateState = "expired"
		case c.State == dump.Initializing:
			pod.Certificate = CertificatePending
		}
	}
}

func (pod *Pod) hasFault(code status.Code) bool {
	return slices.ContainsFunc(pod.byAgent.Faults, func(f status.Fault) bool { return f.Code == code })
}

func (pod *Pod) hasRules() bool {
	return pod.Rules == status.RulesCorrect || pod.Rules == status.RulesDiffer || pod.byAgent.NeedsRestart
}

// captureFault returns RulesMissing, RulesDiffer or NotServed for a pod that was captured and no longer works as such.
func (pod *Pod) captureFault() Code {
	wasCaptured := pod.Annotation != "" || pod.byAgent.State == status.StateBroken
	switch {
	case pod.Leaving:
	case pod.Rules == status.RulesAbsent && wasCaptured:
		return RulesMissing
	case pod.Rules == status.RulesDiffer:
		return RulesDiffer
	case pod.Annotation == status.Pending, pod.Listeners == ListenersMissing && (wasCaptured || pod.hasRules()):
		return NotServed
	}
	return ""
}

// CaptureFaults gives, by NAMESPACE/NAME, the code of each captured pod on some nodes whose connections do not pass through a proxy.
func (f *Facts) CaptureFaults(on map[string]bool) map[string]Code {
	nodes, faults := f.nodes(), map[string]Code{}
	for _, object := range f.Pods {
		if on[object.Spec.NodeName] {
			pod := f.describe(object, nodes[object.Spec.NodeName])
			faults[pod.String()] = pod.captureFault()
		}
	}
	return faults
}

const forbid = "The namespace label " + membership.ExclusionsLabel + "=" + membership.ExclusionsForbid + " forbids this."

const recreate = "The agent repairs it unless its repair mode says otherwise. Failing that, recreate the pod."

// firstProblem takes causes before their effects.
func (pod *Pod) firstProblem(node Node, hasAddress bool) (code Code, cause, remedy string) {
	// ztunnel may wait for a first connection before it asks for a certificate.
	unasked := pod.Certificate == CertificateNone && !node.Proxy.Istio
	switch member, fault := pod.Membership.Member, pod.captureFault(); {
	case !member && (pod.Annotation != "" || !pod.Leaving && (pod.inProxy || pod.hasRules())):
		return StillCaptured, "it should be outside the mesh, but is still in it", "Check the node's agent. Failing that, recreate the pod."
	case !member:
	case node.Agent == nil:
		return NoAgent, "it is labelled, but its node has no agent", "Let the agent's DaemonSet run on node " + pod.Node + "."
	case !hasAddress && len(pod.byAgent.Problems) == 0:
		// It will be enrolled as it gets its network.
	case fault == RulesMissing:
		return fault, "it was enrolled, but its capture rules are gone, so its traffic is plaintext", recreate
	case fault == RulesDiffer:
		return fault, "its capture rules have been changed", recreate
	case pod.hasFault(status.PortTaken):
		return PortTaken, "a program in the pod holds one of the proxy's ports", "Move the program off ports 15001, 15006, 15008 and 15053, or unenroll the pod."
	case pod.Annotation == "" && pod.Rules != status.RulesCorrect:
		return NotEnrolled, "it is labelled, but has not been enrolled, so its traffic is plaintext", "Check the node's agent."
	case fault == NotServed:
		return fault, "it is captured, but no proxy listens in it, so its connections fail", "Check the node's proxy."
	case pod.Annotation == "":
		return NotEnrolled, "it is captured, but not annotated, so its peers send it plaintext", "Check that the agent can patch pods/status."
	case pod.byAgent.State != "" && pod.byAgent.State != status.StateEnrolled:
		return NotEnrolled, "the agent reports it as " + string(pod.byAgent.State), recreate
	case pod.Certificate == CertificateUnavailable || pod.Certificate == CertificatePending || unasked:
		return NoCertificate, "its proxy has no certificate for it (" + cmp.Or(pod.certificateState, "not asked for") + ")", "Check control, and the proxy's log."
	}
	return "", "", ""
}

func (r *Report) judgePod(pod Pod, node Node, hasAddress bool) {
	subject, agentSays := "pod "+pod.String(), pod.byAgent.Problems
	if code, cause, remedy := pod.firstProblem(node, hasAddress); code != "" {
		pod.Problem = cause
		if len(agentSays) > 0 {
			pod.Problem += ": " + strings.Join(agentSays, "; ")
		}
		r.find(Problem, code, subject, pod.Problem, remedy)
	} else if pod.Membership.Reason == membership.OwnKernel {
		r.find(Warning, NotEnrolled, subject, "it is labelled, but its traffic is plaintext: "+pod.Membership.Detail, "Give it another runtime class, or unenroll the pod.")
	} else if pod.Membership.Member && len(agentSays) > 0 {
		r.find(Warning, AgentWarning, subject, strings.Join(agentSays, "; "), "Mend the pod's manifest, or recreate the pod.")
	}
	if len(pod.Plaintext) > 0 {
		r.find(Warning, Plaintext, subject,
			fmt.Sprintf("connections that predate enrolment are still plaintext: %d, such as %s <-> %s", pod.PlaintextConnections, pod.Plaintext[0].Local, pod.Plaintext[0].Remote),
			`Make the application reconnect, or run "ambientctl enroll --reset-existing".`)
	}
	if len(pod.Exclusions) > 0 {
		r.find(Warning, Excluded, subject, "annotations leave traffic without mutual TLS and policy: "+strings.Join(pod.Exclusions, "; "),
			"Remove them, unless the pod needs them. "+forbid)
	}
	if how := pod.Membership.OptOut; how != "" && !pod.Membership.Member {
		r.find(Warning, Excluded, subject, "it keeps itself out of the mesh, so it has no mutual TLS and no policy: "+how, "Enrol it, unless it must stay out. "+forbid)
	}
	r.Pods = append(r.Pods, pod)
}
