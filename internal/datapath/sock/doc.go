// Package sock makes system calls on raw socket descriptors, with netip addresses.
//
// The sockets must not block. The calls are made on event loops for each
// connection, so they skip the Go scheduler and allocate nothing.
package sock
