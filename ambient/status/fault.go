package status

// Fault is one thing that is wrong with a pod. Programs go by Code, since Message may change.
type Fault struct {
	Code    Code   `json:"code"`
	Message string `json:"message"`
}

// Code is a kind of Fault. Later releases may add codes.
type Code string

const (
	// PortTaken means that a program in the pod listens on one of the proxy's ports.
	PortTaken Code = "PortTaken"
	// NotServed means that no proxy has accepted the pod: none is connected, or it refused.
	NotServed Code = "NotServed"
	// NotLocated means that the pod's network namespace, or its Kubernetes namespace, is not known.
	NotLocated Code = "NotLocated"
	// Unreadable means that the pod's rules or sockets could not be read. It says nothing about their state.
	Unreadable Code = "Unreadable"
	// Unwritable means that the kernel refused a change to the pod.
	Unwritable Code = "Unwritable"
	// Drifted means that the pod's rules or listeners are not what they should be.
	Drifted Code = "Drifted"
	// IncompleteCapture means that the pod is captured, but not wholly as it or the settings ask.
	IncompleteCapture Code = "IncompleteCapture"
	// LegacyRules means that istio-cni's legacy iptables rules keep the pod in the mesh until it is restarted.
	LegacyRules Code = "LegacyRules"
)
