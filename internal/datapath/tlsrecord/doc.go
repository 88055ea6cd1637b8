// Package tlsrecord is the TLS 1.3 record layer of a connection whose
// handshake is over.
//
// crypto/tls does the handshake and every certificate check. From then on a
// connection is two traffic secrets and two sequence numbers, as it is in
// kernel TLS. Holding those as plain data lets a caller seal and open records
// in its own buffers, and move a live connection to another process.
//
// A Conn does no I/O and is not safe for concurrent use.
package tlsrecord
