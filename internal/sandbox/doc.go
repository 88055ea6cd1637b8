// Package sandbox runs a whole mesh on one machine, with nodes and pods made of
// network namespaces and a directory of manifests in place of the API server.
//
// [Up] starts a supervisor in new network, mount and PID namespaces, and in a
// user namespace unless the caller is root. The supervisor plays the kubelet,
// the container runtime and the primary CNI. It is the first process of its PID
// namespace, so however it ends, the kernel takes everything else with it.
//
// A Go program cannot join a user namespace, so a [Sandbox] is only a client. It
// asks the supervisor to start programs and to make sockets, and descriptors
// travel over the supervisor's socket.
//
// A target names a network namespace:
//
//	NAMESPACE/POD   a pod
//	node/NAME       a node, where its agent runs
//	proxy/NODE      the pod of that node's newest proxy
//	control         the network between the nodes, where control and DNS run
package sandbox
