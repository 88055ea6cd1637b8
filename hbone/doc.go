// Package hbone speaks HBONE, the tunnel of Istio's ambient mode: TCP
// connections as HTTP/2 CONNECT streams inside mutual TLS 1.3.
//
// A Dialer opens streams over pooled tunnels, and a Server answers them. A
// Stream is a net.Conn that behaves like TCP: each direction ends on its own, a
// reset is an error and never io.EOF, and a stream that is not read holds back
// no other.
//
// Identities are the business of the tls.Config that the caller supplies.
//
// A Dialer and a Server own their tunnels' sockets. The caller closes each
// Stream, which holds two descriptors. The package needs Linux.
//
// # Where the tunnel is
//
// This package is the blocking API of the code that the node proxy runs. The
// protocol itself is under internal/datapath:
//
//   - tunnel has HTTP/2, flow control and the pool. Start at its doc.go, which
//     follows a byte from one application to the other.
//   - tlsrecord seals and opens TLS records, once crypto/tls has shaken hands.
//   - loop is the event loop that tunnels run on.
//
// To measure the tunnel alone, without capture or policy:
//
//	go test ./hbone -run '^$' -bench Throughput
package hbone
