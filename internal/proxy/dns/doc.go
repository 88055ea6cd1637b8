// Package dns is the proxy's DNS: a Server for the queries captured in pods,
// and a Resolver for workloads that have a hostname and no address.
//
// A captured query takes these steps:
//
//  1. One event loop reads every pod's sockets, so an idle pod costs no
//     goroutine and no buffer (udp.go, tcp.go).
//  2. An A or AAAA query for a mesh service is answered at once (answer.go).
//  3. For anything else, the kernel tells which server the pod had addressed
//     (original.go). The query goes there byte for byte, from a marked socket
//     in the pod, and the reply comes back the same way (upstream.go).
//  4. The addresses in that reply are remembered with their name (lookups.go).
package dns
