// Package tunnel carries TCP connections on event loops: as streams of an
// HBONE tunnel (HTTP/2 CONNECT in TLS 1.3), or relayed as they are.
//
// A byte takes these steps from one application to the other:
//
//  1. Stream.pump reads the application's socket straight into the records
//     that the Worker is filling (stream.go, send.go).
//  2. The records are sealed in place, and written once the buffer is full or
//     the loop's round is over.
//  3. At the far end, Tunnel.receive reads many records and opens them in
//     place (receive.go). Frames other than DATA go to frames.go and headers.go.
//  4. Stream.deliver writes the payloads to the application in one call, and
//     queues only what the socket does not take.
//  5. Stream.credit gives the window back once the kernel has sent them
//     (window.go). hold.go bounds what waits, and account.go counts it.
//
// A Worker owns its tunnels, streams and relays, and their descriptors. All of
// their methods and callbacks run on its loop, so nothing here takes a lock.
// Buffers belong to the Worker: an idle connection holds none.
//
// Everything is plain data, which Export and Import move between workers and
// between processes.
package tunnel
