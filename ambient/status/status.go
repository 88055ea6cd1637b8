// Package status is the report that an agent gives of its node: for each pod,
// what should be true and what the kernel and the proxy really hold.
//
// The package builds on every platform, so a tool can decode the output of
// "ambientd status -o json" anywhere. Fields are only ever added.
package status

import (
	"net/netip"

	"github.com/ambientd/ambientd/ambient/membership"
)

// The annotation that the agent writes on each pod, and its values.
const (
	// Annotation is absent from a pod that is not captured.
	Annotation = "ambient.istio.io/redirection"
	// Enabled tells the control plane that peers can reach the pod over HBONE.
	Enabled = "enabled"
	// Pending marks a captured pod that no proxy has accepted yet.
	Pending = "pending"
)

// Node is one agent's report.
type Node struct {
	Name     string `json:"name"`
	Version  string `json:"version"`
	Revision string `json:"revision,omitempty"`
	// Membership is the policy by which the agent chooses its pods.
	Membership *membership.Policy `json:"membership,omitempty"`
	// Backend captures newly enrolled pods.
	Backend    string `json:"backend"`
	RepairMode string `json:"repairMode"`
	Ready      bool   `json:"ready"`
	// Problems are what keeps the node from enrolling pods.
	Problems []string `json:"problems,omitempty"`
	// TellsKubelet is true if only the node's own processes skip policy on probe ports, and hostNetwork pods do not.
	TellsKubelet bool `json:"tellsKubelet,omitempty"`
	// Proxies counts the proxies connected over ZDS: two during an upgrade.
	Proxies int `json:"proxies"`
	// Pods are sorted by namespace and name.
	Pods []Pod `json:"pods"`
}

// State is where a pod stands with the mesh.
type State string

const (
	// StateEnrolled is a captured pod that a proxy has accepted.
	StateEnrolled State = "Enrolled"
	// StatePending is a captured pod that no proxy has accepted, so its new connections fail.
	StatePending State = "Pending"
	// StateWaiting is a pod whose sandbox or namespace is not known yet.
	StateWaiting State = "Waiting"
	// StateFailed is a pod that could not be enrolled or un-enrolled. The agent keeps trying.
	StateFailed State = "Failed"
	// StateBroken is an enrolled pod that has drifted and was not repaired in place.
	StateBroken State = "Broken"
	// StateLeaving is a pod whose new connections are outside the mesh, while older ones finish through the proxy.
	StateLeaving State = "Leaving"
	// StateOutside is a pod that does not belong in the mesh and is not captured.
	StateOutside State = "Outside"
)

// States lists every State.
func States() []State {
	return []State{StateEnrolled, StatePending, StateWaiting, StateFailed, StateBroken, StateLeaving, StateOutside}
}

// Rules says how a pod's capture rules compare with what they should be.
type Rules string

const (
	// RulesCorrect are exactly what the settings and annotations ask for.
	RulesCorrect Rules = "Correct"
	// RulesDiffer are present but are not what they should be.
	RulesDiffer Rules = "Differ"
	// RulesAbsent means that the agent has no rules in the pod.
	RulesAbsent Rules = "Absent"
	// RulesUnknown means that the agent could not look, or had no cause to.
	RulesUnknown Rules = "Unknown"
)

// Pod is the report on one pod. Everything from Netns on is read from the
// kernel and the proxy when the report is made.
type Pod struct {
	Namespace  string              `json:"namespace"`
	Name       string              `json:"name"`
	UID        string              `json:"uid"`
	IPs        []netip.Addr        `json:"ips,omitempty"`
	Membership membership.Decision `json:"membership"`
	State      State               `json:"state"`
	// Annotation is the value of the pod's Annotation in the API.
	Annotation string `json:"annotation,omitempty"`
	// Problems are the messages of Faults.
	Problems []string `json:"problems,omitempty"`
	Faults   []Fault  `json:"faults,omitempty"`

	// Netns is the network namespace that the agent holds, as in /proc/PID/ns/net.
	Netns   string `json:"netns,omitempty"`
	Rules   Rules  `json:"rules"`
	Backend string `json:"backend,omitempty"`
	// Listeners are the proxy's sockets in the pod, such as "tcp [::]:15008".
	Listeners []string `json:"listeners,omitempty"`
	// Listening is true when Listeners has every socket that the rules point to.
	Listening bool `json:"listening"`
	// Served is true when the newest connected proxy has accepted the pod.
	Served bool `json:"served"`
	// EarlyConnect is true when the proxy does not hold the pod's SYNs, because it is ztunnel or the kernel has no
	// netfilter queue. connect() then succeeds before the server is reached, and a failure shows as a reset.
	EarlyConnect bool `json:"earlyConnect,omitempty"`
	// PlaintextConnections counts connections that predate enrolment and so bypass the proxy.
	PlaintextConnections int `json:"plaintextConnections"`
	// Plaintext lists the first MaxPlaintext of them.
	Plaintext []Connection `json:"plaintext,omitempty"`
	// NeedsRestart marks a pod with legacy iptables rules from istio-cni,
	// which keep it in the mesh until it is restarted.
	NeedsRestart bool `json:"needsRestart,omitempty"`
}

// MaxPlaintext is the most connections that a report lists for one pod.
const MaxPlaintext = 100

// Connection is a TCP connection as seen from inside a pod.
type Connection struct {
	Local  netip.AddrPort `json:"local"`
	Remote netip.AddrPort `json:"remote"`
}
