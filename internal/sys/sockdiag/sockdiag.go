// Package sockdiag writes and reads the messages of sock_diag(7), with which Linux finds, lists and aborts sockets.
package sockdiag

// ID is the kernel's own name for a socket. One that the kernel gave holds a cookie, so it never matches a later socket.
type ID struct {
	family, protocol uint8
	sockID           [48]byte
}
