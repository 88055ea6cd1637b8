package sandbox

import "net/netip"

// Part is one of the three parts of the mesh.
type Part string

// The parts that the sandbox runs.
const (
	Agent   Part = "agent"
	Proxy   Part = "proxy"
	Control Part = "control"
)

// Where a proxy answers HTTP, inside its target.
const (
	ProxyAdminURL   = "http://127.0.0.1:15000"
	ProxyMetricsURL = "http://127.0.0.1:15020/metrics"
)

// Info is a snapshot of a sandbox.
type Info struct {
	Manifests string `json:"manifests"`
	// ClusterState is the directory of what is laid over the manifests.
	ClusterState string  `json:"clusterState"`
	Control      Process `json:"control"`
	Nodes        []Node  `json:"nodes"`
	Pods         []Pod   `json:"pods"`
}

// Node is a node and the parts that run on it.
type Node struct {
	Name string       `json:"name"`
	IPs  []netip.Addr `json:"ips"`
	// Dir holds the node's files. Its sockets are in the subdirectory "run".
	Dir   string  `json:"dir"`
	Agent Process `json:"agent"`
	Proxy Process `json:"proxy"`
}

// Process is the newest instance of a part.
type Process struct {
	// PID is as seen from outside the sandbox, and 0 while the part is down.
	PID int `json:"pid"`
	// Log holds the output of this instance and of all before it.
	Log string `json:"log"`
	// Crashes counts the times that the part ended without being asked to.
	Crashes int `json:"crashes"`
}

// Pod is a pod of the manifests.
type Pod struct {
	Name string       `json:"name"` // NAMESPACE/NAME
	Node string       `json:"node"`
	IPs  []netip.Addr `json:"ips"`
	// Enrolled is whether the agent has annotated the pod as captured.
	Enrolled bool `json:"enrolled"`
	// HBONE is whether it takes tunnels, through the proxy or on its own.
	HBONE bool `json:"hbone"`
	// Waiting says why the pod has not started. It is empty for a running pod.
	Waiting string `json:"waiting,omitempty"`
}

// Node finds a node by its name.
func (i *Info) Node(name string) (Node, bool) {
	for _, node := range i.Nodes {
		if node.Name == name {
			return node, true
		}
	}
	return Node{}, false
}

// Pod finds a pod by NAMESPACE/NAME.
func (i *Info) Pod(name string) (Pod, bool) {
	for _, pod := range i.Pods {
		if pod.Name == name {
			return pod, true
		}
	}
	return Pod{}, false
}

// Targets lists every network namespace that a program can run in.
func (i *Info) Targets() []string {
	var targets []string
	for _, pod := range i.Pods {
		targets = append(targets, pod.Name)
	}
	for _, node := range i.Nodes {
		targets = append(targets, "node/"+node.Name, "proxy/"+node.Name)
	}
	return append(targets, "control")
}
