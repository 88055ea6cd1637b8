package survey

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/ambientd/ambientd/ambient/membership"
	"github.com/ambientd/ambientd/ambient/status"
	"github.com/ambientd/ambientd/internal/mesh/dump"
)

// Unknown stands for what no part could report.
const Unknown = "unknown"

// Pod sets side by side what should be true of a pod and what is.
type Pod struct {
	Namespace string `json:"namespace"`
	Name      string `json:"name"`
	Node      string `json:"node"`
	// Membership is what the labels ask for.
	Membership membership.Decision `json:"membership"`
	Annotation string              `json:"annotation,omitempty"`
	Rules      status.Rules        `json:"rules"`
	// Listeners is "up", "missing" or Unknown.
	Listeners string `json:"listeners"`
	// Certificate is "valid", "none", "pending", "unavailable" or Unknown.
	Certificate string    `json:"certificate"`
	Expires     time.Time `json:"expires,omitzero"`
	// PlaintextConnections predate enrolment. Plaintext lists the first of them.
	PlaintextConnections int                 `json:"plaintextConnections"`
	Plaintext            []status.Connection `json:"plaintext,omitempty"`
	// Problem is the cause of the pod's first Problem.
	Problem string `json:"problem,omitempty"`
}

func (r *Report) judgePod(object *corev1.Pod, namespace *corev1.Namespace, node Node) {
	if object.DeletionTimestamp != nil || object.Spec.NodeName == "" || object.Status.Phase == corev1.PodSucceeded || object.Status.Phase == corev1.PodFailed {
		return
	}
	pod := Pod{
		Namespace: object.Namespace, Name: object.Name, Node: object.Spec.NodeName, Annotation: object.Annotations[status.Annotation],
		Membership: membership.Default().Decide(object, cmp.Or(namespace, &corev1.Namespace{})),
		Rules:      status.RulesUnknown, Listeners: Unknown, Certificate: Unknown,
	}
	var seen status.Pod
	if node.agent != nil {
		if i := slices.IndexFunc(node.agent.Pods, func(p status.Pod) bool { return p.Namespace == pod.Namespace && p.Name == pod.Name }); i >= 0 {
			seen = node.agent.Pods[i]
			pod.Membership, pod.Rules, pod.PlaintextConnections, pod.Plaintext = seen.Membership, seen.Rules, seen.PlaintextConnections, seen.Plaintext
		}
	}
	served, certificate := pod.readProxy(object, node.dump)
	if seen.Netns != "" {
		pod.Listeners = map[bool]string{true: "up", false: "missing"}[seen.Listening]
	}

	name := pod.Namespace + "/" + pod.Name
	problem := func(code, cause, remedy string) {
		if len(seen.Problems) > 0 {
			cause += ": " + strings.Join(seen.Problems, "; ")
		}
		pod.Problem = cause
		r.find(Problem, code, "pod "+name, cause, remedy)
	}
	const recreate = "The agent repairs it unless its repair mode says otherwise. Failing that, recreate the pod."
	// Causes come before their effects, and only the first is reported.
	switch member := pod.Membership.Member; {
	case !member && (pod.Annotation != "" || served || seen.Rules == status.RulesCorrect || seen.Rules == status.RulesDiffer || seen.NeedsRestart):
		problem("StillCaptured", "it should be outside the mesh, but is still in it", "Check the node's agent. Failing that, recreate the pod.")
	case !member:
	case node.Agent == nil:
		problem("NoAgent", "it is labelled, but its node has no agent", "Let the agent's DaemonSet run on node "+pod.Node+".")
	case object.Status.PodIP == "" && len(object.Status.PodIPs) == 0 && len(seen.Problems) == 0:
		// It has no network yet, and will be enrolled as it gets one.
	case pod.Rules == status.RulesAbsent && (pod.Annotation != "" || seen.State == status.StateBroken):
		problem("RulesMissing", "it was enrolled, but its capture rules are gone, so its traffic is plaintext", recreate)
	case pod.Rules == status.RulesDiffer:
		problem("RulesDiffer", "its capture rules have been changed", recreate)
	case slices.ContainsFunc(seen.Problems, isPortClash):
		problem("PortTaken", "a program in the pod holds one of the proxy's ports", "Move the program off ports 15001, 15006, 15008 and 15053, or unenroll the pod.")
	case pod.Annotation == "" && pod.Rules != status.RulesCorrect:
		problem("NotEnrolled", "it is labelled, but has not been enrolled, so its traffic is plaintext", "Check the node's agent.")
	case pod.Annotation == status.Pending || pod.Listeners == "missing":
		problem("NotServed", "it is captured, but no proxy listens in it, so its connections fail", "Check the node's proxy.")
	case pod.Annotation == "":
		problem("NotEnrolled", "it is captured, but not annotated, so its peers send it plaintext", "Check that the agent can patch pods/status.")
	case seen.State != "" && seen.State != status.StateEnrolled:
		problem("NotEnrolled", "the agent reports it as "+string(seen.State), recreate)
	case pod.Certificate == "unavailable" || pod.Certificate == "pending" || pod.Certificate == "none" && !node.Proxy.Istio:
		// ztunnel may wait for a first connection before it asks for one.
		problem("NoCertificate", "its proxy has no certificate for it ("+cmp.Or(certificate, "not asked for")+")", "Check control, and the proxy's log.")
	case len(seen.Problems) > 0:
		r.find(Warning, "AgentWarning", "pod "+name, strings.Join(seen.Problems, "; "), "Mend the pod's manifest, or recreate the pod.")
	}
	if len(pod.Plaintext) > 0 {
		r.find(Warning, "Plaintext", "pod "+name,
			fmt.Sprintf("connections that predate enrolment are still plaintext and outside policy: %d, such as %s <-> %s", pod.PlaintextConnections, pod.Plaintext[0].Local, pod.Plaintext[0].Remote),
			"Make the application reconnect, or restart the pod.")
	}
	r.Pods = append(r.Pods, pod)
}

// isPortClash knows the agent's words for it, and the kernel's as a proxy passes them on.
func isPortClash(problem string) bool {
	return strings.Contains(problem, "which the proxy needs") || strings.Contains(problem, "already in use")
}

// readProxy fills in what the node's proxy says, and returns the state of the certificate in its words.
func (pod *Pod) readProxy(object *corev1.Pod, held *dump.Dump) (served bool, state string) {
	if held == nil {
		return false, ""
	}
	for _, p := range held.Pods {
		served = served || p.Info.Namespace == pod.Namespace && p.Info.Name == pod.Name
	}
	if pod.Listeners, pod.Certificate = "missing", "none"; !served {
		return false, ""
	}
	pod.Listeners = "up"
	for _, c := range held.Certificates {
		if !strings.HasSuffix(c.Identity, "/ns/"+pod.Namespace+"/sa/"+cmp.Or(object.Spec.ServiceAccountName, "default")) {
			continue
		}
		switch state = c.State; {
		case state == "Available" && len(c.CertChain) > 0 && c.CertChain[0].NotAfter.After(time.Now()):
			pod.Certificate, pod.Expires = "valid", c.CertChain[0].NotAfter
		case state == "Available":
			pod.Certificate, state = "unavailable", "expired"
		case state == "Initializing":
			pod.Certificate = "pending"
		default:
			pod.Certificate = "unavailable"
		}
	}
	return true, state
}
