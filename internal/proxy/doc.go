// Package proxy is the node proxy: it listens inside each enrolled pod, asks
// package mesh what to do with each connection, and has package tunnel carry it.
//
// Follow a connection through five files:
//
//  1. gate.go holds its SYN, within the pod's limits, until step 4 has succeeded.
//     listener.go then accepts it.
//  2. outbound.go routes it, takes a tunnel from the pool and sends the CONNECT.
//  3. link.go makes that tunnel, and accepts it at the far end.
//  4. inbound.go authorizes the request and dials the application.
//  5. conn.go counts its bytes, which package tunnel carries, and logs its end.
//
// In an upgrade, give.go sends it to the next proxy, and take.go resumes it there.
//
// A pod has one shard on each worker's event loop, and everything in a shard is
// touched only by that loop. With a pooled tunnel, no step leaves the loop.
// What must block (a handshake, a lookup, a wait for configuration) runs in a
// goroutine that posts its result back.
package proxy
