// Package mesh holds what a proxy knows about workloads, services and policies,
// and makes the decisions that follow from it.
//
// A Store publishes immutable Snapshots. Every decision is a method of a
// Snapshot that takes no lock and does no I/O, so it may run on an event loop,
// and a tool that explains a connection gets the proxy's own answer:
//
//   - Egress says whether a client may leave the cluster for a destination.
//   - Route says where an outbound connection goes.
//   - Accept and AcceptPlaintext say what an inbound connection may dial.
//   - Authorize says whether policy lets it.
//
// Records are shared between snapshots and goroutines. Never change one.
package mesh
