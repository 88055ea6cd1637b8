// Package ztunnelapi speaks ZDS, the protocol by which a node agent hands the
// network namespaces of pods to a node proxy. Either end works with Istio's
// counterpart: a [Server] with ztunnel, and a [Client] with istio-cni.
//
// The proxy dials a SOCK_SEQPACKET socket and says hello. The agent sends every
// pod that it has, marks the end of that snapshot, and then sends changes. The
// proxy acknowledges each request before the next is sent.
//
// # Several proxies
//
// Two proxies are connected during an upgrade. Each gets a whole snapshot.
// After that, new pods go to the newest proxy and deletions go to all. When the
// newest leaves, the one before it is told whatever it missed.
//
// # Descriptors
//
// [Server.Add] duplicates the namespace that it is given, and closes its copy
// when the pod is deleted or replaced, or when [Server.Run] returns. A
// [Handler] owns the file that it is given.
package ztunnelapi
