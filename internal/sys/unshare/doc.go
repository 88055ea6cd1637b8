// Package unshare starts a process in new Linux namespaces, for root and for an ordinary user alike.
package unshare
