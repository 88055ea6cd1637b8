// Package ambient is the node agent. It decides which of a node's pods belong
// in the mesh, captures their traffic, hands them to the node's proxy, and
// keeps all of that true.
//
// A [Server] holds two parts. [K8sHandlers] follows the node's pods through
// the Kubernetes API and the CNI plugin, and decides. [MeshDataplane] acts: on
// the rules in a pod, on the proxy, and on the host's rules for kubelet probes.
//
// The kernel is the agent's only state. One function, in reconcile.go,
// compares what a pod's network namespace should hold with what it does hold,
// and fixes the difference. CNI ADD, watch events, start-up and the periodic
// sweep all call it. Annotations, labels, evictions and Events are written
// afterwards from a separate queue, so a slow API server delays no pod.
//
// The package runs on Linux only. Its subpackages membership and status build
// everywhere.
package ambient
