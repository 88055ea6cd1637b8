// Package ambient is the node agent. It decides which of a node's pods belong
// in the mesh, captures their traffic, hands them to the node's proxy, and
// keeps all of that true.
//
// A [Server] holds two parts. [K8sHandlers] follows the node's pods through
// the Kubernetes API and the CNI plugin, and decides. It acts only through the
// methods of [MeshDataplane]: on the rules in a pod, on the proxy, and on the
// host's rules for kubelet probes.
//
// The kernel is the agent's only lasting state. CNI ADD, watch events, start-up
// and the periodic sweep all reconcile a pod in the same steps, under its lock:
//
//  1. observe.go reads what the API and the kernel show;
//  2. plan.go turns that into a phase and a list of actions, and does no I/O;
//  3. apply.go carries the actions out, and stores the outcome;
//  4. publish.go writes annotations, labels, evictions and Events from a queue
//     of its own, so that a slow API server delays no pod.
//
// The package runs on Linux only. Its subpackages membership and status build
// everywhere.
package ambient
